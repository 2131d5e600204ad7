"""The system calls that the guarantees depend on."""

import errno
import posix
import resource
import sys

from ... import native
from ...native import signal

assert sys.platform == "linux"

_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434


# Interpreters built against old kernel headers, as conda's are, lack both pidfd functions.
def open_pidfd(pid: int) -> int | None:
    """Return None if the kernel or a seccomp filter has no pidfds. Raises other OSErrors."""
    try:
        if hasattr(posix, "pidfd_open"):
            return int(posix.pidfd_open(pid))
        return native.call_libc("syscall", _SYS_PIDFD_OPEN, pid, 0)
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
        return None


def send_pidfd_signal(pidfd: int, signal_number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, signal_number)
    else:
        native.call_libc("syscall", _SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0)


def become_subreaper() -> bool:
    try:
        native.call_prctl(_PR_SET_CHILD_SUBREAPER, 1)
    except ImportError, OSError:
        return False
    return True


def set_tag(pid: int, tag: int) -> bool:
    """The tag is the soft limit on file locks, which the kernel has ignored since 2.4."""
    try:
        resource.prlimit(pid, _RLIMIT_LOCKS, (tag, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))
    except OSError, ValueError:  # it has exited, is another user's, or has a lower hard limit
        return False
    return True
