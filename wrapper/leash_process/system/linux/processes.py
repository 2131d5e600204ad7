"""A `contract.Processes` that reads /proc."""

__lazy_modules__ = [
    "collections.abc",
    "leash_process.model.sockets",
    "leash_process.system.linux.sockets",
]

import posix
import stat
import sys
from collections.abc import Collection

from ...model import tag
from ...model.evidence import ActivityCounters
from ...model.process import RETAINED_VARIABLES, OpenFile, Process, ProcessSnapshot, ProcessState
from ...model.sockets import Socket
from ...native import signal
from ..snapshot import build_snapshot, list_subtree_pids
from . import procfs
from .procfs import ABSENT_ERRORS, read_file, read_optional_file
from .sockets import query_sockets

_PAGE_BYTES = posix.sysconf("SC_PAGE_SIZE")
_VARIABLE_PREFIXES = {name: f"\0{name}=".encode() for name in RETAINED_VARIABLES}


def read_process(pid: int, min_start_ticks: int | None = None) -> Process | None:
    try:
        directory_fd = posix.open(f"/proc/{pid}", posix.O_RDONLY)  # immune to PID reuse
    except ABSENT_ERRORS:
        return _read_hidden_child(pid)
    try:
        process = _parse_stat(pid, read_file("stat", directory_fd))
        is_recent = min_start_ticks is not None and process.start_ticks >= min_start_ticks
        if is_recent and not process.is_zombie:
            _add_details(process, directory_fd)
        return process
    except ABSENT_ERRORS:
        return _read_hidden_child(pid)
    finally:
        posix.close(directory_fd)


def take_snapshot(
    min_start_ticks: int, root_pids: Collection[int] = (), extra_pids: Collection[int] = ()
) -> ProcessSnapshot:
    return build_snapshot(
        lambda: [*list_pids(root_pids), *extra_pids], read_process, min_start_ticks
    )


def list_pids(root_pids: Collection[int] = ()) -> list[int]:
    """Return the subtrees of `root_pids` if the kernel lists children, and otherwise every PID."""
    if root_pids and posix.access("/proc/thread-self/children", posix.R_OK):
        return list_subtree_pids(root_pids, list_children)
    return [int(name) for name in posix.listdir("/proc") if name.isdigit()]


def list_children(pid: int) -> list[int]:
    return [int(child) for text in _read_thread_files(pid, "children") for child in text.split()]


def read_open_files(pid: int) -> dict[int, OpenFile] | None:
    directory, files = f"/proc/{pid}/fd", {}
    for fd in (fds := _list_directory(directory)):
        try:
            target, status = posix.readlink(f"{directory}/{fd}"), posix.lstat(f"{directory}/{fd}")
        except OSError:  # it has been closed, or its path is too long
            continue
        files[int(fd)] = OpenFile(target, is_writable=bool(status.st_mode & stat.S_IWUSR))
    # An exiting process closes all of them, which says nothing about what its children hold.
    return files if files and (len(files) == len(fds) or _list_directory(directory)) else None


def read_environment(pid: int) -> dict[str, str]:
    entries = _decode_text(read_optional_file(f"/proc/{pid}/environ")).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


def read_sockets(targets: set[str]) -> dict[str, Socket]:
    try:
        return query_sockets(targets)
    except ImportError, OSError:  # the interpreter has been removed, or the kernel has no sock_diag
        return {}


def read_counters(pid: int) -> ActivityCounters:
    """The byte counts include those of the children that it has reaped."""
    lines = read_optional_file(f"/proc/{pid}/io").splitlines()
    counters = {name: int(value) for name, value in (line.split(b": ") for line in lines)}
    states = (procfs.split_stat(content)[1][:1] for content in _read_thread_files(pid, "stat"))
    written_bytes = counters.get(b"wchar", 0)
    return ActivityCounters(
        is_runnable=any(state in ([b"R"], [b"D"]) for state in states),
        written_bytes=written_bytes,
        stored_bytes=counters[b"write_bytes"] if written_bytes else 0,  # an atime counts there too
    )


def read_signal_handling(pid: int) -> tuple[bool, bool]:
    """Return `Process.handles_sigterm` and `Process.ignores_sighup`."""
    process = read_process(pid)
    return (process.handles_sigterm, process.ignores_sighup) if process else (False, False)


def read_executable_path(pid: int) -> str:
    return _read_link(f"/proc/{pid}/exe")


def read_directory(pid: int) -> str:
    return _read_link(f"/proc/{pid}/cwd")


def _read_link(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


def _list_directory(path: str) -> list[str]:
    try:
        return posix.listdir(path)
    except ABSENT_ERRORS:
        return []


def _read_thread_files(pid: int, name: str) -> list[bytes]:
    thread_ids = _list_directory(f"/proc/{pid}/task")
    return [read_optional_file(f"/proc/{pid}/task/{tid}/{name}") for tid in thread_ids]


def _read_hidden_child(pid: int) -> Process | None:
    if not procfs.is_live_child(pid):
        return None
    try:
        group_id, session_id = posix.getpgid(pid), posix.getsid(pid)
    except OSError:
        return None
    return Process(
        pid=pid,
        parent_pid=posix.getpid(),
        group_id=group_id,
        session_id=session_id,
        start_ticks=procfs.HIDDEN_CHILD_START_TICKS,
        state=ProcessState.RUNNING,
        name="?",
    )


def _parse_stat(pid: int, content: bytes) -> Process:
    name, fields = procfs.split_stat(content)
    start_ticks, parent_pid, is_zombie = procfs.parse_status(fields)
    blocked, ignored, caught = map(int, fields[29:32])
    handled = caught | blocked & ~ignored  # mysqld blocks SIGTERM, and takes it with `sigwait`
    state = ProcessState.STOPPED if fields[0] in b"Tt" else ProcessState.RUNNING
    return Process(
        pid=pid,
        parent_pid=parent_pid,
        group_id=int(fields[2]),
        session_id=int(fields[3]),
        start_ticks=start_ticks,
        state=ProcessState.ZOMBIE if is_zombie else state,
        name=_decode_text(name),
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
        handles_sigterm=bool(handled & 1 << (signal.SIGTERM - 1)),
        ignores_sighup=bool(ignored & 1 << (signal.SIGHUP - 1)),
        cpu_ticks=procfs.convert_clock_ticks(sum(map(int, fields[11:15]))),
        reaped_cpu_ticks=procfs.convert_clock_ticks(sum(map(int, fields[13:15]))),
    )


def _add_details(process: Process, directory_fd: int) -> None:
    """An exiting process loses argv and environment together. So argv is read last: if it is
    present, the environment that was read is real."""
    try:
        environment = b"\0" + read_file("environ", directory_fd)
        if b"=" in environment or len(environment) == 1:  # otherwise a title has overwritten it
            process.environment = {
                name: _decode_text(environment.partition(prefix)[2].partition(b"\0")[0])
                for name, prefix in _VARIABLE_PREFIXES.items()
                if prefix in environment
            }
    except ABSENT_ERRORS:
        pass
    limit = read_file("limits", directory_fd).partition(b"Max file locks")[2].split()[:1]
    if limit and limit[0].isdigit() and tag.is_tag(int(limit[0])):
        process.tag = int(limit[0])
    command_line = _decode_text(read_file("cmdline", directory_fd))
    process.argv = command_line.removesuffix("\0").split("\0") if command_line else []


def _decode_text(raw: bytes) -> str:
    return raw.decode(sys.getfilesystemencoding(), "surrogateescape")
