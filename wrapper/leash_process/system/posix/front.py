"""The POSIX half of the front: it forks the keeper, and relays signals to it as bytes on a pipe."""

__lazy_modules__ = [
    "collections.abc",
    "leash_process.model.process",
    "leash_process.system.posix.inspection",
    "resource",
    "typing",
]

import posix
import resource
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from ... import LeashError
from ...model.identity import Identity
from ...model.process import ProcessState
from ...native import signal, start_new_thread
from ...request import LaunchRequest
from . import backend, files
from .execute import exec_command
from .inspection import processes
from .keeper import Keeper
from .signal_pipe import STOP_SIGNALS, SignalPipe
from .signals import send_signal

_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *STOP_SIGNALS)
"""At a terminal the adapter is in the front's group, and gets these from the terminal itself."""


class Front:
    """A `contract.FrontProcess`."""

    def __init__(
        self, request: LaunchRequest, run_keeper: Callable[[LaunchRequest, Keeper], None]
    ) -> None:
        signal_pipe = SignalPipe()
        files.reserve_standard_descriptors()
        from_front, self._to_keeper = posix.pipe()
        self._from_keeper, to_front = posix.pipe()
        for fd in (*request.report_fds, to_front, self._to_keeper):
            posix.set_inheritable(fd, False)
            posix.set_blocking(fd, False)
        keeper = Keeper(request, signal_pipe, from_front, to_front)
        try:
            self._child_pid = posix.fork()  # 0 again once it has been reaped
        except OSError as error:
            raise LeashError(f"cannot start the keeper: {error.strerror}") from None
        if self._child_pid == 0:
            try:
                posix.close(self._to_keeper)
                keeper.detach_from_owner()
                run_keeper(request, keeper)
            finally:  # no exception may unwind into the front's code
                for fd in request.report_fds:  # the file first: EOF on a pipe implies a free lock
                    posix.closerange(fd, fd + 1)
                posix._exit(0)
        posix.close(from_front)
        posix.close(to_front)
        time.sleep(0.003)  # leaves the CPUs to the adapter's start; signals stay blocked meanwhile
        self._at_terminal = keeper.at_terminal
        self._signal_fd = signal_pipe.open(_TERMINAL_SIGNALS if self._at_terminal else ())
        if sys.platform == "linux" and self._at_terminal:  # macOS has no sigwaitinfo
            start_new_thread(self._relay_non_terminal_signals, ())
        self._own_fds = [self._to_keeper, self._from_keeper, *signal_pipe.fds, *request.report_fds]

    def release_inherited_files(self) -> None:
        files.close_inherited_descriptors(self._own_fds)

    def read_report(self, keeper: Identity, timeout_seconds: float | None = None) -> bytes | None:
        poll = files.Poll()
        poll.register(self._signal_fd, files.READABLE)
        poll.register(self._from_keeper, files.READABLE)
        while ready := dict(poll.poll(timeout_seconds and timeout_seconds * 1000)):
            self._reap_children()
            if self._from_keeper in ready:
                return posix.read(self._from_keeper, 65536) or None
            signal_numbers = posix.read(self._signal_fd, 256)
            for signal_number in sorted(signal_numbers, key=lambda n: n != signal.SIGTERM):
                self._relay_signal(signal_number, keeper)
        return b""

    def kill_stopped_keeper(self, keeper: Identity) -> bool:
        """Before the keeper is reported, it is the child that is about to fork or become it."""
        keeper = keeper if keeper.pid else backend.get_identity(self._child_pid)
        process = processes.read_process(keeper.pid)
        if not (process and process.identity == keeper and process.state is ProcessState.STOPPED):
            return False
        send_signal(keeper, signal.SIGKILL)
        return True

    def exit_like_adapter(self, status: int, signal_number: int, wait_for_keeper: bool) -> NoReturn:
        if self._child_pid and wait_for_keeper:  # no other process would reap it
            posix.waitpid(self._child_pid, posix.WUNTRACED)
        if self._at_terminal and signal_number:  # a shell then ends its loop, and resets the tty
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if signal_number != signal.SIGKILL:
                signal.signal(signal_number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal_number])
            signal.raise_signal(signal_number)
        posix._exit(status)

    def _relay_signal(self, signal_number: int, keeper: Identity) -> None:
        if signal_number != signal.SIGCHLD:
            files.write_if_possible(self._to_keeper, bytes([signal_number]))
        if signal_number == signal.SIGTERM:  # a stopped keeper would never read it
            send_signal(keeper, signal.SIGCONT)
        if signal_number in STOP_SIGNALS:
            # Stop, as the shell expects. In an orphaned group the kernel discards this signal and
            # no SIGCONT follows, so the adapter is continued explicitly in both cases.
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
            files.write_if_possible(self._to_keeper, bytes([signal.SIGCONT]))

    def _relay_non_terminal_signals(self) -> None:
        """The terminal, or a sender in this group such as vim, has signalled the whole job."""
        while True:
            info = signal.sigwaitinfo(_TERMINAL_SIGNALS)  # type: ignore[attr-defined, unused-ignore]
            if info.si_pid and not _is_in_own_group(info.si_pid):
                files.write_if_possible(self._to_keeper, bytes([info.si_signo]))

    def _reap_children(self) -> None:
        try:
            while pid := posix.waitpid(-1, posix.WNOHANG)[0]:
                if pid == self._child_pid:
                    self._child_pid = 0
        except ChildProcessError:
            pass


def _is_in_own_group(pid: int) -> bool:
    try:
        return posix.getpgid(pid) == posix.getpgrp()
    except OSError:
        return False


def evaluate_in_child(predicate: Callable[[], bool]) -> bool:
    """Return `predicate()`, or False on any failure, without using memory in this process."""
    try:
        if not (child_pid := posix.fork()):
            try:
                posix._exit(predicate())
            finally:
                posix._exit(0)
        _, status = posix.waitpid(child_pid, posix.WUNTRACED)  # raises if SIGCHLD is ignored
    except OSError:
        return False
    if posix.WIFSTOPPED(status):
        posix.kill(child_pid, signal.SIGKILL)  # it is unreaped, so its PID cannot have been reused
    return posix.WIFEXITED(status) and bool(posix.WEXITSTATUS(status))


def spawn_in_background(command: list[str]) -> None:
    """At low priority, in a new session, with no inherited descriptor. A failure is ignored."""
    try:
        if posix.fork():
            return
    except OSError:
        return
    try:
        posix.setsid()
        files.close_inherited_descriptors([])
        for fd in (1, 2):
            posix.dup2(posix.open("/dev/null", posix.O_WRONLY), fd)
        posix.chdir("/")
        posix.nice(10)
        exec_command(command, posix.environ)
    finally:
        posix._exit(0)
