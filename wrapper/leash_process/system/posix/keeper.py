"""The POSIX half of the keeper: it forks the adapter, forwards signals, and reaps orphans."""

__lazy_modules__ = [
    "leash_process.model.events",
    "leash_process.model.keeper_event",
    "leash_process.model.limits",
    "leash_process.system.contract",
    "leash_process.system.kernel_limits",
    "leash_process.system.portable.descendants",
    "typing",
]

import posix
import sys
import time
from typing import NoReturn

from ... import SPARING_VARIABLES, LeashError
from ...model import tag
from ...model.entries import format_entries
from ...model.events import DescendantsRecorded
from ...model.identity import NULL_IDENTITY
from ...model.keeper_event import KeeperEvent
from ...model.limits import Limits
from ...native import signal
from ...request import LaunchRequest
from ..contract import ReportSink
from ..kernel_limits import KernelLimits
from ..portable.descendants import DescendantTracker
from . import backend, files
from .execute import exec_command, get_caller_environment
from .signal_pipe import STOP_SIGNALS, SignalPipe
from .signals import send_group_signal, send_signal

if sys.platform == "linux":
    from ..linux.stdio import StdinWatch, get_stream_target
else:
    from ..macos.stdio import StdinWatch, get_stream_target

_OWNER_POLL_INTERVAL_SECONDS = 0.55  # only where the owner's exit cannot be waited for
_EXEC_TIMEOUT_SECONDS = 1


class Keeper:
    """A `contract.KeeperProcess`. It is created in the front, before the forks."""

    def __init__(
        self, request: LaunchRequest, signal_pipe: SignalPipe, from_front: int, to_front: int
    ) -> None:
        self.report_fds = [*request.report_fds, to_front]
        self.at_terminal = _is_controlling_terminal(0)
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._watches_hangup = self.at_terminal and _is_controlling_terminal(1) and not is_nohup
        self._request, self._signal_pipe, self._from_front = request, signal_pipe, from_front
        self._environment = request.add_ids(get_caller_environment())
        self._front = backend.get_identity(posix.getpid())
        self._owner_pid = posix.getppid() if request.owner_pid is None else request.owner_pid
        self._tag = tag.create_tag(posix.urandom(7))
        self._kernel_limits: KernelLimits | None = None
        self._tracker: DescendantTracker | None = None
        self._intermediate_pid = 0  # the parent of a double fork
        self._adapter_pid = 0  # 0 again once it has been reaped
        self._forwards_signals = self._has_children = True
        self._polls_owner = False

    def detach_from_owner(self) -> None:
        """In the front's child: leave the owner's group and tree.

        If init reaps no orphans, that costs a zombie. But an owner such as acpx would kill the
        keeper with all that it spares, so only the launcher's keeper stays the front's child.
        """
        if not self.at_terminal:
            posix.setsid()
        if self._front.pid == 1:  # it would adopt the keeper
            return
        if self._request.is_from_launcher and (
            self._owner_pid == 1 or not backend.does_init_reap()
        ):
            return
        self._intermediate_pid = posix.getpid()
        try:
            keeper_pid = posix.fork()
        except OSError:
            self._intermediate_pid = keeper_pid = 0
        if keeper_pid:  # reported here, in case the keeper is stopped before it can report
            entry = format_entries({"keeper": backend.get_identity(keeper_pid)}).encode()
            for fd in self.report_fds:
                files.write_if_possible(fd, entry)
            posix._exit(0)

    def create_kernel_limits(self, limits: Limits) -> KernelLimits:
        self._kernel_limits = backend.create_kernel_limits(limits)
        return self._kernel_limits

    def start_adapter(self, reporter: ReportSink) -> None:
        self._reporter, request = reporter, self._request
        self._is_subreaper = backend.become_subreaper()
        names = (name.encode() for name in SPARING_VARIABLES)
        inherited = (b"%s=%s" % (n, self._environment[n]) for n in names if n in self._environment)
        reporter.send_entries(
            tag=self._tag if backend.set_tag(0, self._tag) else 0,  # for the adapter to inherit
            terminal=self.at_terminal,
            stdin=get_stream_target(0),
            stdout=get_stream_target(1),
            stderr=get_stream_target(2),
            inherited=b"\n".join(inherited).decode(errors="surrogateescape"),
        )
        if not backend.IS_NATIVE:
            ids = request.lease_id, request.instance_id
            self._tracker = DescendantTracker(ids, self._record_descendants)
        exec_read_fd, exec_write_fd = posix.pipe()  # the adapter's exec closes it
        self._adapter_pid = posix.fork()
        if self._adapter_pid == 0:
            self._exec_adapter()
        posix.close(exec_write_fd)
        if self.at_terminal:  # the adapter stays in the front's job
            posix.setsid()
        backend.set_tag(0, self._tag | tag.KEEPER)
        self._stdin_watch = StdinWatch(self._owner_pid)
        files.wait_until_readable(exec_read_fd, _EXEC_TIMEOUT_SECONDS)
        own_fds = [self._from_front, *self.report_fds, *self._stdin_watch.fds]
        files.close_inherited_descriptors(own_fds)
        posix.chdir("/")
        self._start_polling()
        backend.set_process_title(f"acp-leash keeper {request.lease_id}")
        self._report_identities()

    def wait_for_events(self, timeout_seconds: float | None) -> set[KeeperEvent]:
        events: set[KeeperEvent] = set()
        tracker, has_forked = self._tracker, False
        timeouts = (
            timeout_seconds,
            tracker.get_timeout_seconds() if tracker else None,
            _OWNER_POLL_INTERVAL_SECONDS if self._polls_owner else None,
        )
        timeout_ms = min((max(0, t) * 1000 for t in timeouts if t is not None), default=None)
        for fd, _ in self._poll.poll(timeout_ms):
            if fd in (self._signal_fd, self._from_front) and (received := posix.read(fd, 256)):
                if fd == self._signal_fd:  # a SIGCONT sent to the keeper is not for the adapter
                    received = received.replace(bytes([signal.SIGCONT]), b"")
                events |= self._handle_signals(received)
            elif tracker and fd == tracker.fd:
                tracker.handle_fork()
                has_forked = True  # possibly a hook, whose sparing depends on when stdin closed
            else:
                events.add(self._unwatch_descriptor(fd))
        if tracker and tracker.get_timeout_seconds() == 0:
            tracker.scan_descendants()
        if self._polls_owner and self._has_owner_exited():
            events.add(KeeperEvent.OWNER_EXITED)
            self._polls_owner = False
        events |= self._reap_children()
        may_be_closing = has_forked or KeeperEvent.ADAPTER_EXITED in events
        if may_be_closing and self._forwards_signals and self._stdin_watch.has_missed_eof():
            events.add(KeeperEvent.STDIN_CLOSED)
        return events

    def is_tree_empty(self) -> bool:
        return self._is_subreaper and not self._has_children

    def begin_teardown(self) -> None:
        self._forwards_signals = self._polls_owner = False
        backend.set_tag(0, self._tag | tag.KEEPER_IN_TEARDOWN)
        for fd in self._events_by_fd.keys() - {self._from_front}:
            self._unwatch_descriptor(fd)
        self._stdin_watch.close()
        if tracker := self._tracker:  # the teardown's own scans take over
            self._reporter.send_event(DescendantsRecorded(tracker.scan_descendants()))
            self._tracker = None
            if tracker.fd is not None:
                self._poll.unregister(tracker.fd)

    def release_front(self) -> None:
        send_signal(self._front, signal.SIGCONT)  # a stopped front could not exit
        self.at_terminal = False  # no more stops are mirrored to the front
        if self._from_front in self._events_by_fd:
            self._unwatch_descriptor(self._from_front)
        for fd in (1, 2):
            posix.dup2(0, fd)  # /dev/null

    def wait_for_spared(self, timeout_seconds: float | None) -> None:
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        events = self._reap_children()
        while KeeperEvent.TERMINATION_REQUESTED not in events and not self.is_tree_empty():
            if deadline is not None and time.monotonic() >= deadline:
                return
            events = self.wait_for_events(None if deadline is None else deadline - time.monotonic())

    def _exec_adapter(self) -> NoReturn:
        failure = LeashError("the adapter could not be started")
        try:
            if not self.at_terminal:
                posix.setsid()
            # Before the exec, so that no adapter ever runs with its session id unrecorded.
            self._reporter.send_entries(adapter=backend.get_identity(posix.getpid()))
            if self._kernel_limits:
                self._kernel_limits.add_current_process()
            self._signal_pipe.restore_caller_state()
            failure = exec_command(self._request.command, self._environment)
        finally:
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            self._reporter.send_entries(error=str(failure))
            posix._exit(failure.status)

    def _report_identities(self) -> None:
        for _ in range(1000):  # until the intermediate process has exited
            if not self._intermediate_pid or posix.getppid() != self._intermediate_pid:
                break
            time.sleep(0.001)
        else:  # it is stopped, and nothing else knows it
            intermediate = backend.get_identity(self._intermediate_pid)
            if posix.getppid() == intermediate.pid:
                send_signal(intermediate, signal.SIGKILL)
        has_front_died = files.wait_until_ready(self._from_front, files.WRITER_CLOSED)
        self._reporter.send_entries(
            owner=backend.get_identity(self._owner_pid),
            root=NULL_IDENTITY if has_front_died else self._front,
            keeper=backend.get_identity(posix.getpid()),
            adopter=backend.get_identity(posix.getppid()),
            adapter=backend.get_identity(self._adapter_pid),
            subreaper=self._is_subreaper,
        )

    def _record_descendants(self, descendants: dict[int, int]) -> None:
        """In the lease file and to the front. The launcher's pipe may have no active reader."""
        for fd in self.report_fds:
            if fd == self.report_fds[-1] or files.is_regular_file(fd):
                files.write_if_possible(fd, DescendantsRecorded(descendants).encode().encode())

    def _start_polling(self) -> None:
        self._signal_fd = self._signal_pipe.open()
        self._poll = files.Poll()
        self._poll.register(self._signal_fd, files.READABLE)
        self._events_by_fd: dict[int, KeeperEvent] = {}
        self._watch_descriptor(self._from_front, files.READABLE, KeeperEvent.FRONT_DIED)
        owner_fd = backend.open_exit_watch(self._owner_pid) if self._owner_pid else None
        # If the front is still the owner's child, the PID had not been reused when it was opened.
        if owner_fd is not None and not self._has_owner_exited():
            self._watch_descriptor(owner_fd, files.READABLE, KeeperEvent.OWNER_EXITED)
        else:
            self._polls_owner = bool(self._owner_pid)
        if (watch := self._stdin_watch).fd is not None:
            self._watch_descriptor(watch.fd, watch.poll_event, KeeperEvent.STDIN_CLOSED)
        if files.is_pipe_or_socket(1):
            self._watch_descriptor(1, files.READER_CLOSED, KeeperEvent.STDOUT_CLOSED)
        elif self._watches_hangup:
            try:
                self._watch_descriptor(1, files.READER_CLOSED, KeeperEvent.TERMINAL_HUNG_UP)
            except OSError:  # kqueue refuses a terminal that was opened as /dev/tty
                pass
        if tracker := self._tracker:
            tracker.start_tracking(backend.get_identity(self._adapter_pid))
            if tracker.fd is not None:
                self._poll.register(tracker.fd, files.READABLE)

    def _watch_descriptor(self, fd: int, poll_event: int, event: KeeperEvent) -> None:
        self._poll.register(fd, poll_event)
        self._events_by_fd[fd] = event

    def _unwatch_descriptor(self, fd: int) -> KeeperEvent:
        self._poll.unregister(fd)
        return self._events_by_fd.pop(fd)

    def _has_owner_exited(self) -> bool:
        return backend.get_parent_pid(self._front.pid) not in (None, self._owner_pid)

    def _handle_signals(self, signal_numbers: bytes) -> set[KeeperEvent]:
        if signal.SIGTERM in signal_numbers:
            return {KeeperEvent.TERMINATION_REQUESTED}
        for number in signal_numbers if self._forwards_signals and self._adapter_pid else b"":
            if number == signal.SIGCHLD:
                continue
            if self.at_terminal:
                send_signal(backend.get_identity(self._adapter_pid), number)  # an unreaped child
            else:  # in a group with no terminal, the kernel discards the other stop signals
                forwarded = signal.SIGSTOP if number in STOP_SIGNALS else number
                send_group_signal(self._adapter_pid, forwarded)
        return set()

    def _reap_children(self) -> set[KeeperEvent]:
        """At a terminal the shell sees only the front, so that stops whenever the adapter does."""
        events: set[KeeperEvent] = set()
        flags = posix.WNOHANG | (posix.WUNTRACED | posix.WCONTINUED if self.at_terminal else 0)
        try:
            while (result := posix.waitpid(-1, flags))[0]:
                pid, status = result
                if pid != self._adapter_pid:
                    continue
                if posix.WIFSTOPPED(status):
                    send_signal(self._front, signal.SIGSTOP)
                elif posix.WIFCONTINUED(status):
                    send_signal(self._front, signal.SIGCONT)
                else:
                    self._adapter_pid = 0
                    if (code := posix.waitstatus_to_exitcode(status)) >= 0:
                        self._reporter.send_entries(status=code)
                    else:
                        self._reporter.send_entries(status=128 - code, signal=-code)
                    events.add(KeeperEvent.ADAPTER_EXITED)
        except ChildProcessError:
            self._has_children = False
        return events


def _is_controlling_terminal(fd: int) -> bool:
    try:
        posix.tcgetpgrp(fd)
    except OSError:
        return False
    return True
