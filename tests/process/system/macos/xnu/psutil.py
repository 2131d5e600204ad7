"""psutil, as it behaves on macOS."""

import os
from contextlib import contextmanager

import psutil
from psutil import _pslinux

from . import BOOT_TIME_TICKS
from .os import is_zombie

LINUX = False
_HOMEBREW_PROGRAMS = ("python", "node", "tmux", "redis", "emacs")  # so they are not restricted
_UNCHANGED_METHODS = {
    "cwd",
    *("oneshot", "is_running", "exe", "memory_info", "num_threads", "children", "net_connections"),
}


def pids():
    """_psosx.py, `pids`: the kernel's own process is listed."""
    return [0, *psutil.pids()]


class _PlatformProcess:
    """XNU, kern_fork.c: `p_start` is the wall clock at the fork. `p_comm` is the program's name."""

    def __init__(self, pid):
        self._linux_process = _pslinux.Process(pid)

    def create_time(self, monotonic):
        return self._linux_process.create_time(monotonic=True) + BOOT_TIME_TICKS / 100

    def ppid(self):
        return self._linux_process.ppid()

    def name(self):
        return self._linux_process.name().removesuffix(": server").removesuffix(": client")


class Process:
    """It has only the methods that the wrapper may use. For example, macOS has no `io_counters`."""

    def __init__(self, pid):
        self.pid, self._linux_process, self._proc = pid, psutil.Process(pid), _PlatformProcess(pid)

    def __getattr__(self, name):
        if name in _UNCHANGED_METHODS:
            return getattr(self._linux_process, name)
        raise AttributeError(name)

    def status(self):
        """XNU leaves `p_stat` at SRUN while a process sleeps, or waits for the disk."""
        if is_zombie(self.pid):
            return psutil.STATUS_ZOMBIE
        is_stopped = self._linux_process.status() in (
            psutil.STATUS_STOPPED,
            psutil.STATUS_TRACING_STOP,
        )
        return psutil.STATUS_STOPPED if is_stopped else psutil.STATUS_RUNNING

    def cpu_times(self):
        """_psosx.py, `cpu_times`: the children's times are 0."""
        return (*self._linux_process.cpu_times()[:2], 0.0, 0.0)

    def memory_full_info(self):
        """arch/osx/proc.c: it needs `task_for_pid`, which requires privileges."""
        raise psutil.AccessDenied(self.pid)

    def cmdline(self):
        with _convert_exit_errors():
            return self._linux_process.cmdline()

    def environ(self):
        """Empty, and no error, for a restricted program or one that has set a title.

        XNU, kern_sysctl.c: `sysctl_procargsx` omits the environment if `cs_restricted`, as the
        system's own programs are. psutil, arch/osx/proc.c: `psutil_proc_environ` stops at the
        first empty string after the arguments, and libuv pads a title with those.
        """
        with _convert_exit_errors():
            with open(f"/proc/{self.pid}/cmdline", "rb") as file:
                has_title = file.read().endswith(b"\0\0\0")
            directory, name = os.path.split(self._linux_process.exe())
            is_restricted = directory in ("/bin", "/usr/bin") and not name.startswith(
                _HOMEBREW_PROGRAMS
            )
            return {} if has_title or is_restricted else self._linux_process.environ()


@contextmanager
def _convert_exit_errors():
    """arch/osx/proc.c: `psutil_proc_environ` may raise these if the process exits meanwhile."""
    try:
        yield
    except psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError:
        raise (SystemError, RuntimeError)[os.urandom(1)[0] % 2]("exited during the read") from None


def __getattr__(name):
    return getattr(psutil, name)
