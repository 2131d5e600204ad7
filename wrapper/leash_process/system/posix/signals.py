"""The only module that signals other processes, except for a caller's own unreaped child."""

__lazy_modules__ = ["leash_process.system.linux.kernel"]

import posix
import sys

from ...model.identity import Identity
from ...native import signal
from . import backend

if sys.platform == "linux":
    from ..linux.kernel import send_pidfd_signal

SIGCONT, SIGKILL, SIGSTOP, SIGTERM = signal.SIGCONT, signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM


def send_signal(identity: Identity, *signal_numbers: int) -> bool:
    """Open a pidfd, compare the start time, then signal. Returns whether all signals were sent.

    The PID may be reused at any moment. If that happens before the pidfd is opened, the check
    fails; if after, the pidfd still refers to the dead process. Without pidfds, a race remains
    between the check and the `kill`.
    """
    pid = identity.pid
    if pid <= 1 or pid == posix.getpid():
        return False
    pidfd = None
    try:
        pidfd = backend.open_pidfd(pid)
        for signal_number in signal_numbers:
            start_ticks, _, _ = backend.read_status(pid) or (None, 0, False)
            if start_ticks != identity.start_ticks:
                return False
            if pidfd is None:
                posix.kill(pid, signal_number)
            elif sys.platform == "linux":
                send_pidfd_signal(pidfd, signal_number)
    except OSError:
        return False  # it has exited, or is another user's
    finally:
        if pidfd is not None:
            posix.close(pidfd)
    return True


def has_group(group_id: int) -> bool:
    """Whether the group has a member. The kernel's answer is atomic, unlike a scan."""
    try:
        posix.getpriority(posix.PRIO_PGRP, group_id)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def send_group_signal(group_id: int, signal_number: int) -> None:
    """An unreaped child of the caller must be in the group, so that `group_id` cannot be reused."""
    if group_id <= 1 or group_id == posix.getpgrp():
        return
    try:
        posix.killpg(group_id, signal_number)
    except ProcessLookupError, PermissionError:
        pass
