"""Waiting for descriptors and processes. A kqueue with events is readable, so kqueues nest."""

import select
import sys
import time

assert sys.platform == "darwin"

READABLE, WRITABLE, READER_CLOSED, WRITER_CLOSED = 1, 2, 4, 8
_MAX_EVENTS = 256


class Poll:
    """Replaces `select.poll`, which some builds lack, and which reports POLLHUP on a half-close.

    A forked child does not inherit it.
    """

    def __init__(self) -> None:
        self._queue = select.kqueue()
        self._events_by_fd: dict[int, int] = {}

    def register(self, fd: int, event: int) -> None:
        """A close is EV_EOF on a readiness event. With EV_CLEAR, the others wake only once."""
        edge_flag = select.KQ_EV_CLEAR if event in (READER_CLOSED, WRITER_CLOSED) else 0
        change = select.kevent(fd, _get_filter(event), select.KQ_EV_ADD | edge_flag)
        self._queue.control([change], 0)
        self._events_by_fd[fd] = event

    def unregister(self, fd: int) -> None:
        change = select.kevent(fd, _get_filter(self._events_by_fd.pop(fd)), select.KQ_EV_DELETE)
        self._queue.control([change], 0)

    def poll(self, timeout_ms: float | None) -> list[tuple[int, int]]:
        deadline = None if timeout_ms is None else time.monotonic() + timeout_ms / 1000
        while True:
            remaining_seconds = None if deadline is None else max(0, deadline - time.monotonic())
            ready = [
                (kevent.ident, event)
                for kevent in self._queue.control(None, _MAX_EVENTS, remaining_seconds)
                if (event := self._events_by_fd[kevent.ident]) in (READABLE, WRITABLE)
                or kevent.flags & select.KQ_EV_EOF
            ]
            if ready or remaining_seconds == 0:
                return ready


class ProcessWatch:
    """`fd` is readable once a watched process has exited, or, with `watches_forks`, has forked."""

    def __init__(self, watches_forks: bool = False) -> None:
        self._queue = select.kqueue()
        self._note = select.KQ_NOTE_FORK if watches_forks else select.KQ_NOTE_EXIT
        self.fd = self._queue.fileno()

    def add_process(self, pid: int) -> bool:
        """Returns False if the process has exited, or may not be watched."""
        flags = select.KQ_EV_ADD | select.KQ_EV_CLEAR
        try:
            self._queue.control([select.kevent(pid, select.KQ_FILTER_PROC, flags, self._note)], 0)
        except OSError:
            return False
        return True

    def clear_events(self) -> None:
        self._queue.control(None, _MAX_EVENTS, 0)


def _get_filter(event: int) -> int:
    return select.KQ_FILTER_WRITE if event in (WRITABLE, READER_CLOSED) else select.KQ_FILTER_READ
