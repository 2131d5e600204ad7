"""CPython's `select` in a macOS build that has no `poll`. Its kqueue is implemented with epoll."""

import _thread
import errno
import glob
import os
import select
import stat
import time
from collections import namedtuple

from ..system.linux.kernel import open_pidfd
from .os import find_process

# XNU, sys/event.h
KQ_FILTER_READ, KQ_FILTER_WRITE, KQ_FILTER_PROC = -1, -2, -5
KQ_EV_ADD, KQ_EV_DELETE, KQ_EV_CLEAR, KQ_EV_EOF = 0x1, 0x2, 0x20, 0x8000
KQ_NOTE_EXIT, KQ_NOTE_FORK = 0x80000000, 0x40000000

kevent = namedtuple("kevent", "ident filter flags fflags", defaults=[KQ_FILTER_READ, KQ_EV_ADD, 0])

# XNU, uipc_socket.c: `filt_soread` sets EV_EOF on SS_CANTRCVMORE, and `filt_sowrite` only on
# SS_CANTSENDMORE. sys_pipe.c: both filters set it when the other end has been closed.
_EPOLL_MASKS = {
    KQ_FILTER_READ: select.EPOLLIN | select.EPOLLRDHUP,
    KQ_FILTER_WRITE: select.EPOLLOUT,
}
_EOF_MASK = select.EPOLLHUP | select.EPOLLERR | select.EPOLLRDHUP


class kqueue:  # noqa: N801
    def __init__(self):
        self._epoll, self._creator_pid = select.epoll(), os.getpid()
        self._kevents_by_fd, self._regular_files, self._fork_monitor = {}, {}, None

    def fileno(self):
        return self._epoll.fileno()

    def control(self, changes, max_events, timeout_seconds=None):
        if os.getpid() != self._creator_pid:  # kqueue(2): a child does not inherit the queue
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        if timeout_seconds is not None and timeout_seconds < 0:  # CPython, selectmodule.c
            raise ValueError("timeout must be positive or None")
        for change in changes or ():
            (self._watch_process if change.filter == KQ_FILTER_PROC else self._watch_file)(change)
        if not max_events:
            return []
        events = [*self._regular_files.values()]
        for fd, mask in self._epoll.poll(0 if events else timeout_seconds, max_events):
            if self._fork_monitor and fd == self._fork_monitor.fd:
                events += self._fork_monitor.read_events()
            else:
                events.append(
                    self._kevents_by_fd[fd]._replace(flags=KQ_EV_EOF if mask & _EOF_MASK else 0)
                )
        return events

    def _watch_file(self, change):
        fd = change.ident
        if change.flags & KQ_EV_DELETE:
            del self._kevents_by_fd[fd]
            self._epoll.unregister(fd)
            return
        edge_flag = select.EPOLLET if change.flags & KQ_EV_CLEAR else 0
        try:
            self._epoll.register(fd, _EPOLL_MASKS[change.filter] | edge_flag)
            self._kevents_by_fd[fd] = change
        except PermissionError:  # XNU, vfs_vnops.c, `vn_kqfilter`: files, but not most devices
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL)) from None
            self._regular_files[fd] = change._replace(flags=0)

    def _watch_process(self, change):
        """XNU, kern_event.c, `filt_procattach`: no NOTE_TRACK, and ESRCH for a zombie."""
        if change.fflags not in (KQ_NOTE_EXIT, KQ_NOTE_FORK):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        pid = find_process(change.ident)
        if change.fflags == KQ_NOTE_EXIT:
            self._kevents_by_fd[pidfd := open_pidfd(pid)] = change
            self._epoll.register(pidfd, select.EPOLLIN | select.EPOLLONESHOT)
            return
        if not self._fork_monitor:
            self._fork_monitor = _ForkMonitor()
            self._epoll.register(self._fork_monitor.fd, select.EPOLLIN)
        self._fork_monitor.add_process(pid)


class _ForkMonitor:
    """NOTE_FORK has no child PID (kern_event.c, `filt_procevent`), and its events are coalesced.

    Linux has no unprivileged fork notification, so a thread polls. It is up to 10 ms late, and
    misses a child that has been reaped by then.
    """

    def __init__(self):
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._children, self._forked_pids = {}, set()
        _thread.start_new_thread(self._poll_for_forks, ())

    def add_process(self, pid):
        self._children[pid] = list_children(pid)

    def read_events(self):
        os.eventfd_read(self.fd)
        forked_pids, self._forked_pids = self._forked_pids, set()
        return [kevent(pid, KQ_FILTER_PROC, 0, KQ_NOTE_FORK) for pid in forked_pids]

    def _poll_for_forks(self):
        loadavg_fd, last_pid = os.open("/proc/loadavg", os.O_RDONLY), None
        while not time.sleep(0.01):
            previous_pid, last_pid = last_pid, os.pread(loadavg_fd, 100, 0).split()[-1]
            for pid, known_children in (
                list(self._children.items()) if last_pid != previous_pid else ()
            ):
                self._children[pid] = list_children(pid)
                if self._children[pid] - known_children:
                    self._forked_pids.add(pid)
                    os.eventfd_write(self.fd, 1)
                if not os.path.exists(f"/proc/{pid}"):
                    del self._children[pid]


def list_children(pid):
    child_pids = set()
    try:
        for path in glob.glob(f"/proc/{pid}/task/*/children"):
            with open(path, "rb") as file:
                child_pids.update(map(int, file.read().split()))
    except FileNotFoundError, ProcessLookupError:
        pass
    return child_pids
