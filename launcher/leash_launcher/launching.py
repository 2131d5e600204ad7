"""The launcher's Python interface: lease a command, and start it as a child process."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from subprocess import PIPE, Popen
from typing import Self

from leash_process import EXIT_FAILED, LeashError, system
from leash_process.model.entries import format_entries
from leash_process.model.events import CloseStarted, SessionSuspended
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.model.policy import Policy
from leash_process.model.process import ProcessState
from leash_process.model.report import Report
from leash_process.reporter import ReportBuffer
from leash_process.request import LaunchRequest

from .generated.runtime import pin_wrapper
from .lease import Lease, LeaseState
from .state_directory import State
from .store.database import StoreError
from .store.leases import KeyInUseError

_START_TIMEOUT_SECONDS = 30
_STOP_CHECK_INTERVAL_SECONDS = 0.5
_MAX_EXCLUSIVE_ATTEMPTS = 8


class Launch:
    """An adapter under a lease. `process` is its front, with the adapter's standard streams."""

    def __init__(self, state: State, lease: Lease, process: Popen[bytes], report_fd: int) -> None:
        self.process = process
        self.report_fd = report_fd
        """A pipe that reaches EOF when the wrapper has finished its teardown."""
        self._state, self._lease, self._buffer = state, lease, ReportBuffer()
        self._at_eof = self._is_released = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def report(self) -> Report:
        """As far as it has been read from `report_fd`."""
        return self._buffer.get_report()

    @property
    def lease(self) -> Lease:
        return self._lease if self._is_released else replace(self._lease, report=self.report)

    def read_report(self) -> bool:
        """Read once from `report_fd`. Returns False at EOF."""
        if self._at_eof or self._is_released:
            return False
        return self.feed_report(os.read(self.report_fd, 65536))

    def feed_report(self, chunk: bytes) -> bool:
        """As `read_report`, for a caller that has read `chunk` itself."""
        self._buffer.feed(chunk)
        self._at_eof = not chunk
        return not self._at_eof

    def record_close_start(self, boundary: Identity | None = None) -> None:
        """A process that starts after `boundary`, or this call, may be an end-of-session hook."""
        event = CloseStarted(boundary or system.get_newest_identity())
        self._state.files.append_event(self._lease.lease_id, event)

    def record_suspension(self, is_suspended: bool = True) -> None:
        """Have the teardown retain detached processes, until `acp-leash close` or our exit."""
        event = SessionSuspended(
            system.get_identity(os.getpid()) if is_suspended else NULL_IDENTITY
        )
        self._state.files.append_event(self._lease.lease_id, event)

    def request_teardown(self) -> None:
        if self.process.poll() is None:  # an unreaped child, so its PID cannot have been reused
            front = system.get_identity(self.process.pid)
            system.send_signal(front, system.SIGTERM, system.SIGCONT)

    def close(self) -> Lease:
        """Have the wrapper tear down the tree, and wait for that. Returns the final lease."""
        self.request_teardown()
        while self.read_report():
            pass
        return self.release()

    def release(self) -> Lease:
        """Kill the front and close the pipes, without waiting: the keeper tears down the tree."""
        if self._is_released:
            return self._lease
        if not self._at_eof:
            self.process.kill()
        self.process.wait()
        known = replace(self.lease, is_locked=False)
        self._is_released = True
        os.close(self.report_fd)
        for stream in filter(None, (self.process.stdin, self.process.stdout, self.process.stderr)):
            with suppress(OSError):  # stdin has no reader
                stream.close()
        lease = self._state.files.read_lease(known.lease_id) or known
        if self.report.finished_at_ms and not lease.report.finished_at_ms:  # the disk is full
            lease = lease.apply_entries(self.report.encode())
        self._lease = lease.infer_closed_state()
        with suppress(StoreError, OSError):  # then the store's next user archives the file
            self._state.store.archive_leases([self._lease] if self._lease.is_archivable else [])
        return self._lease

    def _wait_until_started(self) -> None:
        pid, read_process = self.process.pid, system.processes.read_process
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self.report.has_started and not self._at_eof:
            if system.wait_until_readable(self.report_fd, _STOP_CHECK_INTERVAL_SECONDS):
                self.read_report()
            elif (front := read_process(pid)) and front.state is ProcessState.STOPPED:
                raise LeashError(f"wrapper PID {pid} was stopped before it had started the adapter")
            elif time.monotonic() > deadline:
                raise LeashError(
                    f"wrapper PID {pid} sent no start-up report within {_START_TIMEOUT_SECONDS} s"
                )
        if self.report.error or not self.report.has_started:
            self.close()
            message = self.report.error or f"the wrapper died with status {self.process.returncode}"
            raise LeashError(message, self.report.exit_status or EXIT_FAILED)


def launch(
    state: State,
    command: Sequence[str],
    *,
    session_key: str = "",
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    grace: float | None = None,
    linger: float | None = None,
    spare: Sequence[str] = (),
    max_memory: int | str | None = None,
    max_processes: int | None = None,
    max_cpus: float | None = None,
    exclusive: bool = False,
    stdin: int | None = PIPE,
    stdout: int | None = PIPE,
    stderr: int | None = None,
) -> Launch:
    """Write a lease, start `command` under it, and return once it runs. Raises LeashError.

    `cwd`, `env` and the streams are as for `subprocess.Popen`; `grace`, `linger`, `spare` and the
    limits are as for `acp-leash run`. With `exclusive`, a `session_key` that is already running
    raises KeyInUseError. The tree is torn down when the calling process exits.
    """
    if isinstance(command, str):
        raise LeashError(f"command takes a list of arguments, such as {command.split()!r}")
    policy = Policy(grace, spare, max_memory, max_processes, max_cpus, linger)
    request = LaunchRequest(list(command), policy)
    request.session_key, request.owner_pid = session_key, os.getpid()
    request.wrapper_path = pin_wrapper(state)
    if exclusive and session_key:
        _create_exclusive_lease(state, request)
    else:
        state.create_lease(request)
    wrapper_command = [system.launching.find_interpreter(), "-IS", request.wrapper_path]
    lease, report_fd = Lease(lease_id=request.lease_id, is_locked=True), -1
    try:
        lease = lease.apply_entries(system.read_if_file(request.report_fds[0]).decode())
        report_fd, report_writer = system.launching.create_pipe()
        request.report_fds.append(report_writer)
        variables = (os.environ if env is None else env).items()
        process = system.launching.spawn_wrapper(
            lambda child_fds: [*wrapper_command, *request.format_arguments(child_fds)],
            request.report_fds,
            request.add_ids({os.fsencode(name): os.fsencode(value) for name, value in variables}),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
        )
    except (OSError, ValueError) as error:
        if report_fd >= 0:
            os.close(report_fd)
        state.files.append_entries(lease.lease_id, format_entries({"error": error}))
        state.store.record_state(lease, LeaseState.CLOSED)
        raise LeashError(f"cannot start the wrapper: {error}") from None
    finally:
        for fd in request.report_fds:
            os.close(fd)
    started = Launch(state, lease, process, report_fd)
    try:
        started._wait_until_started()
    except BaseException:
        started.release()
        raise
    return started


def _create_exclusive_lease(state: State, request: LaunchRequest) -> None:
    """Write, then check. Two launchers cannot both miss the other; on a tie, both retry."""
    for _ in range(_MAX_EXCLUSIVE_ATTEMPTS):
        state.store.check_key_available(request.session_key)
        state.create_lease(request)
        leases = state.files.read_leases(request.session_key)
        if sum(lease.is_active for lease in leases) == 1:
            return
        state.files.remove_file(request.lease_id)
        os.close(request.report_fds.pop())
        time.sleep(random.uniform(0, 0.02))
    raise KeyInUseError(f"{request.session_key} is being started by another process")
