"""A cgroup that enforces a tree's limits.

It is created beside the keeper's own, under a delegated cgroup:

    a delegated cgroup     the caller's, or else a scope from the user's systemd manager
    ├─ the keeper's        unlimited, so the keeper can read the counters until the end
    └─ acp-leash-PID       the tree's, named after its keeper
"""

__lazy_modules__ = ["leash_process.system.linux.systemd"]

import os
from contextlib import suppress

from ... import LeashError
from ...model.limits import Limits, Resource
from ..kernel_limits import KernelLimits
from .procfs import read_file
from .systemd import enter_scope

_MOUNT_POINT = "/sys/fs/cgroup"
_NAME_PREFIX = "acp-leash-"
_CONTROLLERS = {Resource.MEMORY: "memory", Resource.PROCESSES: "pids", Resource.CPUS: "cpu"}
_HIT_COUNTERS = {
    Resource.MEMORY: ("memory.events", b"oom_kill"),
    Resource.PROCESSES: ("pids.events", b"max"),
}
_CPU_PERIOD_MICROSECONDS = 100_000
_MAX_OOM_SCORE_ADJUSTMENT = 1000  # it adds the whole memory limit to a process's size


def create_cgroup(limits: Limits) -> KernelLimits:
    try:
        return Cgroup(*_obtain_delegated_cgroup(), limits)
    except LeashError as error:
        return KernelLimits(str(error))
    except OSError as error:
        return KernelLimits(f"no cgroup could be created ({error})")


class Cgroup(KernelLimits):
    kills_for_memory = True

    def __init__(self, parent_path: str, name: str, limits: Limits) -> None:
        available = read_file(f"{parent_path}/cgroup.controllers").decode().split()
        super().__init__(f"{name} has only the controllers: {', '.join(available) or 'none'}")
        self.name = name
        self.enforced_resources = tuple(
            resource
            for resource, controller in _CONTROLLERS.items()
            if getattr(limits, resource) and controller in available
        )
        self._inherited_oom_adjustment = int(read_file("/proc/self/oom_score_adj"))
        self._path = f"{parent_path}/{_NAME_PREFIX}{os.getpid()}"
        for resource in self.enforced_resources:
            _write_value(f"{parent_path}/cgroup.subtree_control", f"+{_CONTROLLERS[resource]}")
        _remove_stale_cgroups(parent_path)
        os.mkdir(self._path)
        self.set_limits(limits)

    def add_current_process(self) -> None:
        _write_value(f"{self._path}/cgroup.procs", 0)

    def read_hit_counts(self) -> dict[Resource, int]:
        counts = {}
        for resource in _HIT_COUNTERS.keys() & self.enforced_resources:
            file_name, counter = _HIT_COUNTERS[resource]
            words = read_file(f"{self._path}/{file_name}").split()
            counts[resource] = int(words[words.index(counter) + 1])
        return counts

    def set_limits(self, limits: Limits) -> None:
        if Resource.MEMORY in self.enforced_resources:
            _write_value(f"{self._path}/memory.max", limits.memory or "max")
            with suppress(FileNotFoundError):  # a kernel without swap
                _write_value(f"{self._path}/memory.swap.max", 0 if limits.memory else "max")
        if Resource.PROCESSES in self.enforced_resources:
            _write_value(f"{self._path}/pids.max", limits.processes or "max")
        if Resource.CPUS in self.enforced_resources:
            quota = round(limits.cpus * _CPU_PERIOD_MICROSECONDS) or "max"
            _write_value(f"{self._path}/cpu.max", f"{quota} {_CPU_PERIOD_MICROSECONDS}")

    def set_kill_bias(self, pid: int, bias: float) -> None:
        """The inherited adjustment is the base, since an ordinary user may not go below it."""
        adjustment = self._inherited_oom_adjustment + round(bias * _MAX_OOM_SCORE_ADJUSTMENT)
        with suppress(OSError):  # it has exited, is another user's, or is not dumpable
            _write_value(f"/proc/{pid}/oom_score_adj", min(adjustment, _MAX_OOM_SCORE_ADJUSTMENT))

    def close(self) -> None:
        with suppress(OSError):  # a process has survived SIGKILL, or created a nested cgroup
            os.rmdir(self._path)


def _obtain_delegated_cgroup() -> tuple[str, str]:
    """Make sure that this process's parent cgroup is delegated. Return its path and description."""
    if not os.path.exists(f"{_MOUNT_POINT}/cgroup.controllers"):
        raise LeashError(f"{_MOUNT_POINT} is not a cgroup v2 hierarchy")
    if _is_inside_limited_lease(own_path := _get_own_cgroup()):
        raise LeashError("a new cgroup would escape the limits of the session around this one")
    if _is_delegated(parent_path := os.path.dirname(own_path)):
        return parent_path, "a delegated cgroup"
    unit = f"{_NAME_PREFIX}{os.urandom(6).hex()}.scope"
    enter_scope(unit, is_inside=lambda: _get_own_cgroup().endswith(unit))
    scope_path = _get_own_cgroup()
    os.mkdir(leaf_path := f"{scope_path}/keeper")  # a cgroup with processes cannot limit children
    _write_value(f"{leaf_path}/cgroup.procs", 0)
    return scope_path, "a systemd scope"


def _is_inside_limited_lease(path: str) -> bool:
    parent_path, prefix, remainder = path.rpartition(f"/{_NAME_PREFIX}")
    pid = remainder.partition("/")[0]
    files = (f"{parent_path}{prefix}{pid}/{name}.max" for name in _CONTROLLERS.values())
    return pid.isdigit() and any(os.path.exists(f) and read_file(f)[:1].isdigit() for f in files)


def _is_delegated(path: str) -> bool:
    """systemd marks each cgroup that it delegates. That of `user@` is for the user's manager."""
    try:
        is_marked = os.getxattr(path, "user.delegate") == b"1"  # type: ignore[attr-defined, unused-ignore]
    except OSError:
        return False
    is_manager = os.path.basename(path).startswith("user@")
    return is_marked and not is_manager and os.access(f"{path}/cgroup.procs", os.W_OK)


def _remove_stale_cgroups(parent_path: str) -> None:
    """A keeper that is killed leaves its cgroup behind."""
    for name in (name for name in os.listdir(parent_path) if name.startswith(_NAME_PREFIX)):
        pid = name.removeprefix(_NAME_PREFIX)
        if pid == str(os.getpid()) or not os.path.exists(f"/proc/{pid}"):
            with suppress(OSError):  # the kernel refuses unless it is empty
                os.rmdir(f"{parent_path}/{name}")


def _get_own_cgroup() -> str:
    path = read_file("/proc/self/cgroup").rpartition(b"0::")[2].rstrip(b"/\n")
    return _MOUNT_POINT + os.fsdecode(path)


def _write_value(path: str, value: object) -> None:
    """Without O_CREAT, so that a missing control file raises FileNotFoundError."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
