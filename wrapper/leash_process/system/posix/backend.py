"""Selects the facilities of the `linux` or the `portable` back end.

Each is detected separately, so a kernel without pidfds still has its subreaper.
"""

__lazy_modules__ = [
    "leash_process.model.limits",
    "leash_process.system.kernel_limits",
    "leash_process.system.linux.cgroup",
    "leash_process.system.macos.kqueue",
    "leash_process.system.portable.processes",
]

import posix
import sys

from ... import LeashError, native
from ...model.identity import Identity
from ...model.limits import Limits
from ..kernel_limits import KernelLimits
from ..linux.cgroup import create_cgroup

_REQUESTED_BACKEND = posix.environ.get(b"ACP_LEASH_BACKEND") or b"linux"
IS_NATIVE = sys.platform == "linux" and _REQUESTED_BACKEND == b"linux"
BACKEND = "linux" if IS_NATIVE else "portable"

if sys.platform == "linux":
    from ..linux import machine
else:
    from ..macos import machine
    from ..macos.kqueue import ProcessWatch

if IS_NATIVE:
    from ..linux import kernel
    from ..linux.procfs import read_status as read_status
else:
    from ..portable.processes import read_status as read_status

get_host, get_ticks = machine.get_host, machine.get_ticks
get_newest_identity, does_init_reap = machine.get_newest_identity, machine.does_init_reap


def check_prerequisites() -> None:
    """Raise LeashError if processes cannot be inspected. Call it before a launch or a reap."""
    if _REQUESTED_BACKEND not in (b"linux", b"portable"):
        raise LeashError("ACP_LEASH_BACKEND must be linux or portable")
    if sys.platform == "linux":
        machine.check_proc_namespace()
    try:
        get_identity(posix.getpid())
        describe_signal_mechanism()  # loads what a signal needs, while the files are still there
    except ImportError as error:
        raise LeashError(f"cannot load psutil ({error}); is the state directory noexec?") from None


def get_identity(pid: int) -> Identity:
    """Of the process that has `pid` now. The start time is 0 if there is none, or it is hidden."""
    start_ticks, _, _ = (pid and read_status(pid)) or (0, 0, False)
    return Identity(pid, start_ticks)


def is_alive(identity: Identity) -> bool:
    """False for a zombie."""
    start_ticks, _, is_zombie = read_status(identity.pid) or (None, 0, True)
    return start_ticks == identity.start_ticks and not is_zombie


def get_parent_pid(pid: int) -> int | None:
    _, parent_pid, _ = read_status(pid) or (0, None, False)
    return parent_pid


def open_pidfd(pid: int) -> int | None:
    """Return None where there are no pidfds. Raises OSError if there is no such process."""
    if sys.platform == "linux" and IS_NATIVE:
        return kernel.open_pidfd(pid)
    return None


def describe_signal_mechanism() -> str:
    """For `doctor`. Returns "" if signals are sent to bare PIDs."""
    if (pidfd := open_pidfd(posix.getpid())) is None:
        return ""
    posix.close(pidfd)
    return "pidfds"


def open_exit_watch(pid: int) -> int | None:
    """Return a descriptor that is readable once the process has exited, or None if unsupported."""
    try:
        if sys.platform == "linux":
            return open_pidfd(pid)
        else:
            watch = ProcessWatch()
            return posix.dup(watch.fd) if watch.add_process(pid) else None
    except OSError:
        return None


def become_subreaper() -> bool:
    """Have orphaned descendants reparented to this process. Returns False if unsupported."""
    return sys.platform == "linux" and IS_NATIVE and kernel.become_subreaper()


def set_tag(pid: int, tag: int) -> bool:
    """`pid` 0 is this process. Returns False if the system has no tags, or refuses."""
    return sys.platform == "linux" and IS_NATIVE and kernel.set_tag(pid, tag)


def set_process_title(title: str, has_runtime: bool = True) -> None:
    """See `native.set_process_title`. On macOS a title would hide the ids in the environment."""
    if sys.platform == "linux" and IS_NATIVE:
        native.set_process_title(title, has_runtime)


def create_kernel_limits(limits: Limits) -> KernelLimits:
    return create_cgroup(limits) if IS_NATIVE else KernelLimits("it needs Linux's cgroups")
