"""The Windows half of the front. There is no fork, so it runs the wrapper again as the keeper."""

import _winapi
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ...model.identity import NULL_IDENTITY, Identity
from ...request import LaunchRequest
from . import execute, files, pipes, signals
from .keeper import CALLERS_VARIABLE, Keeper
from .process_handle import is_access_denied, open_current_process


class Front:
    """A `contract.FrontProcess`. In the keeper's process, the constructor runs the keeper."""

    def __init__(
        self, request: LaunchRequest, run_keeper: Callable[[LaunchRequest, Keeper], None]
    ) -> None:
        files.reserve_standard_descriptors()
        signals.ignore_console_interrupts()
        if CALLERS_VARIABLE in os.environ:
            try:
                run_keeper(request, Keeper(request))
            finally:  # no exception may unwind into the front's code
                os._exit(0)
        callers = _list_callers()
        # Held from now on, so that it records a SIGTERM that is sent before the keeper waits.
        self._termination_event = signals.create_termination_event(callers[0])
        self._from_keeper, to_front = pipes.create_pipe()
        handles = list(map(files.duplicate_inheritable, (*request.report_fds, to_front)))
        os.close(to_front)
        environment = request.add_ids(execute.get_caller_environment())
        environment[CALLERS_VARIABLE.encode()] = ",".join(map(str, callers)).encode()
        arguments = request.format_arguments([*handles])
        self._keeper = execute.create_breakaway_process(
            [open_current_process().executable_path, "-IS", request.wrapper_path, *arguments],
            environment,
            flags=0 if files.has_console_stream() else _winapi.DETACHED_PROCESS,
            handles=handles,
        )

    def release_inherited_files(self) -> None:
        files.redirect_to_null(0)

    def read_report(self, keeper: Identity, timeout_seconds: float | None = None) -> bytes | None:
        """It never times out: the timeout only detects a stopped keeper."""
        return os.read(self._from_keeper, 65536) or None

    def kill_stopped_keeper(self, keeper: Identity) -> bool:
        return False  # there is no job control to stop it

    def exit_like_adapter(self, status: int, signal_number: int, wait_for_keeper: bool) -> NoReturn:
        if wait_for_keeper:
            self._keeper.wait_for_exit()
        _winapi.ExitProcess(status)


def _list_callers() -> list[Identity]:
    """Return this process, then the launcher stubs above it, and then the owner.

    An installed command is a stub .exe that runs Python on itself, and a virtual environment's
    python.exe is a stub for the real one. An owner that has exited gets the start time 0, which
    matches no process. One that may not be opened is NULL_IDENTITY.
    """
    callers = [open_current_process()]
    stub_paths = set(map(os.path.realpath, [sys.executable, *sys.orig_argv[1:3]]))
    while parent := callers[-1].open_parent():
        callers.append(parent)
        path = parent.executable_path
        if path == callers[0].executable_path or os.path.realpath(path) not in stub_paths:
            return [process.identity for process in callers]
    owner_pid = callers[-1].creator_pid
    owner = NULL_IDENTITY if is_access_denied(owner_pid) else Identity(owner_pid, 0)
    return [*(process.identity for process in callers), owner]
