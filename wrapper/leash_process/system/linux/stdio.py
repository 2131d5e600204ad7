"""The session's standard streams, as the keeper observes them."""

import posix
import select
import stat
import sys

from ..posix.files import is_pipe_or_socket

assert sys.platform == "linux"


def get_stream_target(fd: int) -> str:
    """Return the `OpenFile.target` of a pipe or a socket, and otherwise ""."""
    return posix.readlink(f"/proc/self/fd/{fd}") if is_pipe_or_socket(fd) else ""


class StdinWatch:
    """`fd` has `poll_event` when the owner has closed the adapter's stdin. `fds` must stay open.

    If the keeper held a pipe's read end, the owner could not detect that the adapter has closed
    it. But epoll watches a pipe while any process holds it, and an O_PATH descriptor is no reader.
    """

    poll_event = select.POLLIN

    def __init__(self, owner_pid: int) -> None:
        self._epoll = select.epoll()
        self.fd = self._epoll.fileno()
        self.fds = [self.fd]
        self._is_pipe = stat.S_ISFIFO(posix.fstat(0).st_mode)
        if is_pipe_or_socket(0):
            self._epoll.register(0, select.EPOLLRDHUP)
            fd = posix.open("/proc/self/fd/0", posix.O_PATH) if self._is_pipe else posix.dup(0)
            self.fds.append(fd)

    def has_missed_eof(self) -> bool:
        """epoll drops a pipe when the adapter exits, which can happen before the keeper wakes."""
        try:
            read_fd = posix.open(f"/proc/self/fd/{self.fds[-1]}", posix.O_RDONLY | posix.O_NONBLOCK)
        except OSError:
            return False
        try:
            poll = select.poll()
            poll.register(read_fd, select.POLLIN)
            has_data = any(event & select.POLLIN for _, event in poll.poll(0))
            return self._is_pipe and not has_data and not posix.read(read_fd, 1)
        except BlockingIOError:
            return False
        finally:
            posix.close(read_fd)

    def close(self) -> None:
        self._epoll.close()
        for fd in self.fds[1:]:
            posix.close(fd)
