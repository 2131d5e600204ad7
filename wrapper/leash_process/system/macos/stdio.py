"""The session's standard streams, as the keeper observes them."""

import posix
import sys

from . import kqueue, libproc

assert sys.platform == "darwin"


def get_stream_target(fd: int) -> str:
    """Return the `OpenFile.target` of a pipe or a socket, and otherwise ""."""
    file = libproc.read_pipe_or_socket(posix.getpid(), fd)
    return file.target if file else ""


class StdinWatch:
    """`fd`, unless None, has `poll_event` when the owner has closed the adapter's stdin.

    If the keeper held a pipe's read end, the owner could not detect that the adapter has closed
    it, and kqueue watches only open descriptors. So only a socket is watched. For a pipe,
    `has_missed_eof` inspects the owner's descriptors.
    """

    poll_event = kqueue.WRITER_CLOSED

    def __init__(self, owner_pid: int) -> None:
        self._owner_pid, self._target = owner_pid, get_stream_target(0)
        self.fd = posix.dup(0) if self._target.startswith("socket:") else None
        self.fds = [] if self.fd is None else [self.fd]
        is_pipe = self._target.startswith("pipe:")
        owner_fds = libproc.read_descriptor_types(owner_pid) if is_pipe else {}
        self._write_handles = {
            fd: libproc.read_pipe_handle(owner_pid, fd) for fd in owner_fds if self._is_writer(fd)
        }

    def has_missed_eof(self) -> bool:
        """Always False if the pipe's writer is a process other than the owner."""
        return bool(self._write_handles) and all(
            libproc.read_pipe_handle(self._owner_pid, fd) != handle
            for fd, handle in self._write_handles.items()
        )

    def close(self) -> None:
        for fd in self.fds:
            posix.close(fd)

    def _is_writer(self, owner_fd: int) -> bool:
        file = libproc.read_pipe_or_socket(self._owner_pid, owner_fd)
        return bool(file and file.is_writable and file.target == self._target)
