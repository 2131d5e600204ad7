"""The machine, its clock, and this process's PID namespace."""

import posix
import time

from ... import TICKS_PER_SECOND, LeashError
from ...model.identity import Host, Identity
from .procfs import read_optional_file, split_stat

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"
_MAX_INIT_CHILDREN_READ = 16


def get_host() -> Host:
    links = ("/proc/self/ns/pid", "/proc/self/ns/time")  # a time namespace shifts start times
    namespace = " ".join(posix.readlink(link) for link in links if posix.access(link, posix.F_OK))
    machine_id, boot_id = (
        read_optional_file(path).decode(errors="replace").strip()
        for path in ("/etc/machine-id", "/proc/sys/kernel/random/boot_id")
    )
    return Host(machine_id or posix.uname().nodename, boot_id, namespace)


def get_ticks() -> int:
    """Return the present time, on the clock of process start times."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND)  # type: ignore[attr-defined, unused-ignore]


def get_newest_identity() -> Identity:
    """Any process that starts later has a later start time, or the same and a higher PID."""
    return Identity(int(read_optional_file("/proc/loadavg").split()[-1]), get_ticks())


def check_proc_namespace() -> None:
    if not posix.access("/proc/self", 0) or posix.readlink("/proc/self") != str(posix.getpid()):
        raise LeashError("/proc does not show this PID namespace; mount it (unshare --mount-proc)")


def does_init_reap() -> bool:
    """A container's PID 1 may be `sleep infinity`. A zombie among its children shows that."""
    if posix.readlink("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE:
        return True
    pids = read_optional_file("/proc/1/task/1/children").split()[-_MAX_INIT_CHILDREN_READ:]
    stats = (read_optional_file(f"/proc/{int(pid)}/stat") for pid in pids)
    return not any(split_stat(stat)[1][:1] == [b"Z"] for stat in stats)
