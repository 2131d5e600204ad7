"""A `contract.Processes` that uses psutil."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

from ... import TICKS_PER_SECOND
from ...model.process import RETAINED_VARIABLES, Process, ProcessSnapshot, ProcessState
from ..snapshot import build_snapshot, list_subtree_pids

# psutil imports these for functions that a keeper never calls. They are a tenth of its memory.
_UNUSED_MODULES = {"array", "base64", "datetime", "glob", "selectors", "subprocess", "warnings"}
_lazy_mode, _lazy_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
sys.set_lazy_imports_filter(lambda importer, name, fromlist: name in _UNUSED_MODULES)
sys.set_lazy_imports("all")
try:
    import psutil

    from . import queries
finally:
    sys.set_lazy_imports(_lazy_mode)
    sys.set_lazy_imports_filter(_lazy_filter)

if sys.platform == "linux":
    from ..linux import processes as native
else:
    from ..macos import libproc as native

read_open_files, read_sockets = native.read_open_files, native.read_sockets
read_counters = native.read_counters
read_environment, read_directory = queries.read_environment, queries.read_directory

_STATES: dict[str, ProcessState] = {
    psutil.STATUS_ZOMBIE: ProcessState.ZOMBIE,
    psutil.STATUS_DEAD: ProcessState.ZOMBIE,
    psutil.STATUS_STOPPED: ProcessState.STOPPED,
    psutil.STATUS_TRACING_STOP: ProcessState.STOPPED,
}
_ABSENT_ERRORS = (
    *(psutil.Error, FileNotFoundError, ProcessLookupError, PermissionError),
    *(RuntimeError, SystemError),  # on macOS, if the process exits or execs during the read
)


def read_process(pid: int, min_start_ticks: int | None = None) -> Process | None:
    try:
        source = psutil.Process(pid)
        process = _read_without_details(source)
        is_recent = min_start_ticks is not None and process.start_ticks >= min_start_ticks
        if is_recent and not process.is_zombie:
            _add_details(process, source)
            if not source.is_running():  # the PID may have been reused during the read
                return None
        return process
    except _ABSENT_ERRORS:
        return None


def read_status(pid: int) -> tuple[int, int, bool] | None:
    """Return a process's start time in ticks, its parent's PID, and whether it is a zombie."""
    process = read_process(pid)
    return (process.start_ticks, process.parent_pid, process.is_zombie) if process else None


def take_snapshot(
    min_start_ticks: int, root_pids: Collection[int] = (), extra_pids: Collection[int] = ()
) -> ProcessSnapshot:
    return build_snapshot(
        lambda: [*list_pids(root_pids), *extra_pids], read_process, min_start_ticks
    )


def list_pids(root_pids: Collection[int] = ()) -> list[int]:
    """Return the subtrees of `root_pids`, or every PID if there are no roots."""
    if root_pids:
        return list_subtree_pids(root_pids, native.list_children)
    return [pid for pid in psutil.pids() if pid]  # macOS lists its kernel as PID 0


def read_executable_path(pid: int) -> str:
    try:
        return psutil.Process(pid).exe()
    except queries.READ_ERRORS:
        return ""


def _read_without_details(source: psutil.Process) -> Process:
    """The parent, the start time and the name come from psutil's platform layer.

    Its public `ppid` reads the process twice, its `create_time` changes when the clock is set,
    and its `name` may read argv, and fail if that is unreadable.
    """
    platform_process = source._proc  # type: ignore[attr-defined]
    with source.oneshot():
        state = _STATES.get(source.status(), ProcessState.RUNNING)
        if state is ProcessState.ZOMBIE and psutil.LINUX and source.num_threads() > 1:
            state = ProcessState.RUNNING  # only its main thread has exited
        try:
            group_id, session_id = os.getpgid(source.pid), os.getsid(source.pid)
        except ProcessLookupError:  # on macOS, once the process has begun to exit
            group_id, session_id, state = 0, 0, ProcessState.ZOMBIE
        parent_pid = platform_process.ppid()
        if sys.platform == "darwin":
            parent_pid = native.read_original_parent_pid(source.pid) or parent_pid
        return Process(
            pid=source.pid,
            parent_pid=parent_pid,
            group_id=group_id,
            session_id=session_id,
            start_ticks=round(platform_process.create_time(monotonic=True) * TICKS_PER_SECOND),
            state=state,
            name=platform_process.name(),
        )


def _add_details(process: Process, source: psutil.Process) -> None:
    """macOS returns an empty environment for a restricted binary, and after a title is set."""
    with suppress(*queries.READ_ERRORS):
        if variables := source.environ():
            process.environment = {n: variables[n] for n in RETAINED_VARIABLES if n in variables}
    with suppress(*queries.READ_ERRORS):
        process.argv = source.cmdline()
    with suppress(*queries.READ_ERRORS):
        process.resident_bytes = source.memory_info().rss
        cpu_seconds = source.cpu_times()
        process.cpu_ticks = round(sum(cpu_seconds[:4]) * TICKS_PER_SECOND)
        process.reaped_cpu_ticks = round(sum(cpu_seconds[2:4]) * TICKS_PER_SECOND)
    process.handles_sigterm, process.ignores_sighup = native.read_signal_handling(process.pid)
