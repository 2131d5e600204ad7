"""Descriptors, file locks, and waiting for one descriptor."""

__lazy_modules__ = ["os"]

import fcntl
import os
import posix
import stat
import sys

if sys.platform == "linux":
    import select

    Poll, READABLE, WRITABLE = select.poll, select.POLLIN, select.POLLOUT
    READER_CLOSED = WRITER_CLOSED = select.POLLHUP
else:
    from ..macos import kqueue

    Poll, READABLE, WRITABLE = kqueue.Poll, kqueue.READABLE, kqueue.WRITABLE
    READER_CLOSED, WRITER_CLOSED = kqueue.READER_CLOSED, kqueue.WRITER_CLOSED


def wait_until_ready(fd: int, event: int, timeout_seconds: float = 0) -> bool:
    """Return whether `event`, one of the constants above, occurs within the timeout."""
    poll = Poll()
    try:
        poll.register(fd, event)
    except OSError:  # kqueue refuses a device such as /dev/null, which poll reports as ready
        return event in (READABLE, WRITABLE)
    return bool(poll.poll(max(0, timeout_seconds) * 1000))


def wait_until_readable(fd: int, timeout_seconds: float) -> bool:
    return wait_until_ready(fd, READABLE, timeout_seconds)


def write_if_possible(fd: int, data: bytes) -> None:
    """Ignores errors: a closed pipe, a full non-blocking one, or a full disk."""
    try:
        posix.write(fd, data)
    except OSError:
        return


def write_with_timeout(fd: int, data: bytes, timeout_seconds: float) -> None:
    """Drops `data` at the timeout. It must be at most PIPE_BUF bytes, or the write may block."""
    if wait_until_ready(fd, WRITABLE, timeout_seconds):
        write_if_possible(fd, data)


def is_regular_file(fd: int) -> bool:
    return stat.S_ISREG(posix.fstat(fd).st_mode)


def is_pipe_or_socket(fd: int) -> bool:
    return stat.S_IFMT(posix.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def read_if_file(fd: int) -> bytes:
    """Return a regular file's whole content without moving the shared offset; otherwise b""."""
    return posix.pread(fd, posix.fstat(fd).st_size, 0) if is_regular_file(fd) else b""


def lock_file(fd: int) -> None:
    """The lock lasts until every process that inherits the descriptor has closed it."""
    fcntl.flock(fd, fcntl.LOCK_EX)


def is_deleted(target: str) -> bool:
    """Of an `OpenFile.target`. On Linux it may be a path of another mount namespace."""
    if sys.platform == "linux":
        return target.endswith(" (deleted)")
    else:
        return not posix.access(target, posix.F_OK)


def is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def open_inherited_descriptor(number: int) -> int:
    """Return the descriptor that the parent passed as `number`. Here that is the same number."""
    return number


def reserve_standard_descriptors() -> None:
    """If the caller closed 0, 1 or 2, keep other files from getting it. An exec closes it again."""
    while (fd := posix.open("/dev/null", posix.O_RDWR)) <= 2:
        pass
    posix.close(fd)


def close_inherited_descriptors(kept_fds: list[int]) -> None:
    """Close all but stdout, stderr and `kept_fds`. Stdin becomes /dev/null."""
    for fd in map(int, posix.listdir("/dev/fd")):
        if fd not in (1, 2, *kept_fds):
            posix.closerange(fd, fd + 1)  # unlike close, it ignores listdir's own descriptor
    posix.open("/dev/null", posix.O_RDONLY)


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_state_home() -> str:
    directory = os.environ.get("XDG_STATE_HOME", "")
    return directory if os.path.isabs(directory) else "~/.local/state"


def get_config_home() -> str:
    """Every launch calls this, so it imports `os` only if HOME is unset."""
    directory = posix.environ.get(b"XDG_CONFIG_HOME", b"")
    if not directory.startswith(b"/"):
        directory = (posix.environ.get(b"HOME") or os.path.expanduser(b"~")) + b"/.config"
    return directory.decode(sys.getfilesystemencoding(), "surrogateescape")


def is_private(directory: str) -> bool:
    """Whether this user owns it, and no other can write to it."""
    status = posix.stat(directory)
    return status.st_uid == posix.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
