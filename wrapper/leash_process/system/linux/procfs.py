"""The part of reading /proc that the wrapper needs before it loads the model."""

import posix

from ... import TICKS_PER_SECOND

ABSENT_ERRORS = (FileNotFoundError, ProcessLookupError, PermissionError)
"""What reading raises for a process that has exited or is hidden."""
HIDDEN_CHILD_START_TICKS = 10**14  # later than any real start time
_CLOCK_TICKS_PER_SECOND = posix.sysconf("SC_CLK_TCK")


def read_file(path: str, directory_fd: int | None = None) -> bytes:
    fd = posix.open(path, posix.O_RDONLY, dir_fd=directory_fd)
    try:
        chunks = []
        while chunk := posix.read(fd, 16384):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        posix.close(fd)


def read_optional_file(path: str) -> bytes:
    """Return b"" in place of any of ABSENT_ERRORS."""
    try:
        return read_file(path)
    except ABSENT_ERRORS:
        return b""


def split_stat(stat: bytes) -> tuple[bytes, list[bytes]]:
    """Split /proc/PID/stat into the name and the later fields. Index 0 is proc(5)'s field 3."""
    head, _, tail = stat.rpartition(b") ")
    return head.partition(b"(")[2], tail.split()


def convert_clock_ticks(clock_ticks: int) -> int:
    return clock_ticks * TICKS_PER_SECOND // _CLOCK_TICKS_PER_SECOND


def parse_status(stat_fields: list[bytes]) -> tuple[int, int, bool]:
    # The main thread is a zombie while other threads are still running.
    is_zombie = stat_fields[0] in b"ZX" and int(stat_fields[17]) <= 1
    return convert_clock_ticks(int(stat_fields[19])), int(stat_fields[1]), is_zombie


def read_status(pid: int) -> tuple[int, int, bool] | None:
    """Return a process's start time in ticks, its parent's PID, and whether it is a zombie."""
    if stat := read_optional_file(f"/proc/{pid}/stat"):
        return parse_status(split_stat(stat)[1])
    return (HIDDEN_CHILD_START_TICKS, posix.getpid(), False) if is_live_child(pid) else None


def is_live_child(pid: int) -> bool:
    """With `hidepid`, /proc hides even a child of this process if it is not dumpable."""
    try:
        return not posix.waitid(posix.P_PID, pid, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)  # type: ignore[attr-defined, unused-ignore]
    except OSError:
        return False
