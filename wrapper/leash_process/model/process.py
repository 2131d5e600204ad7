"""A process, and a snapshot of many with the indexes that the rules need."""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from .. import INSTANCE_VARIABLE, LEASE_VARIABLE, SPARING_VARIABLES
from .identity import NULL_IDENTITY, Identity
from .tag import strip_role

_ID_VARIABLES = (LEASE_VARIABLE, INSTANCE_VARIABLE)
RETAINED_VARIABLES = (*_ID_VARIABLES, *SPARING_VARIABLES, "DISPLAY", "PWD", "pm2_env")
"""The only variables of another process's environment that are kept in memory."""
NO_DETAILS = 10**15
"""As `min_start_ticks`: later than any start time, so no argv or environment is read."""
_LEASE_ID_LENGTH = 36


class ProcessState(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"
    ZOMBIE = "dead"


@dataclass(frozen=True)
class OpenFile:
    target: str
    """A path, or a name such as `pipe:[7]` that both ends of a pipe share."""
    is_writable: bool


@dataclass(kw_only=True)
class Process:
    """Not frozen: the last four fields are expensive to read, and are set only where needed."""

    pid: int
    parent_pid: int
    group_id: int
    session_id: int
    start_ticks: int
    state: ProcessState
    name: str
    resident_bytes: int = 0
    cpu_ticks: int = 0
    """Including the CPU time of the children that it has reaped."""
    reaped_cpu_ticks: int = 0
    handles_sigterm: bool = False
    ignores_sighup: bool = False
    has_window: bool = False
    """A visible one. Where the system cannot tell, a connection to a display is the evidence."""
    may_die_with_parent: bool = False
    tag: int = 0
    argv: list[str] = field(default_factory=list)
    environment: dict[str, str] | None = None
    """Only RETAINED_VARIABLES. None if it was not read, or is unreadable."""
    open_files: dict[int, OpenFile] | None = None
    """By descriptor. None if they were not read, or are unreadable."""

    def __hash__(self) -> int:
        return hash((self.pid, self.start_ticks))

    @property
    def identity(self) -> Identity:
        return Identity(self.pid, self.start_ticks)

    @property
    def own_cpu_ticks(self) -> int:
        return self.cpu_ticks - self.reaped_cpu_ticks

    @property
    def is_zombie(self) -> bool:
        return self.state is ProcessState.ZOMBIE

    @property
    def ids(self) -> tuple[str | None, str | None]:
        """The lease id and the instance id in its environment."""
        environment = self.environment or {}
        return environment.get(LEASE_VARIABLE), environment.get(INSTANCE_VARIABLE)

    @property
    def file_targets(self) -> set[str]:
        return {file.target for file in (self.open_files or {}).values()}

    @property
    def stdin(self) -> OpenFile | None:
        return (self.open_files or {}).get(0)

    @property
    def holds_lease_file(self) -> bool:
        """Only a front and its keeper keep a lease file open for writing."""
        paths = (file.target for file in (self.open_files or {}).values() if file.is_writable)
        return any(path[:-_LEASE_ID_LENGTH].endswith("/leases/") for path in paths)

    def is_newer_than(self, boundary: Identity) -> bool:
        """`boundary` is as from `system.get_newest_identity`. Nothing is newer than a null one."""
        threshold = boundary.start_ticks, boundary.pid
        return bool(boundary.start_ticks) and (self.start_ticks, self.pid) > threshold

    def get_own_variable(self, name: str, inherited_variables: str) -> str:
        """Return the variable's value, or "" if the adapter was started with that same value."""
        value = (self.environment or {}).get(name, "")
        return "" if f"\n{name}={value}\n" in f"\n{inherited_variables}\n" else value


type ProcessMap = dict[int, Process]
"""By PID."""


class ProcessSnapshot:
    def __init__(self, processes: Iterable[Process]) -> None:
        self.by_pid = {process.pid: process for process in processes}
        self.by_parent: dict[int, list[Process]] = {}
        self.by_session: dict[int, list[Process]] = {}
        self.by_ids: dict[tuple[str | None, str | None], list[Process]] = {}
        self.by_tag: dict[int, list[Process]] = {}
        for process in self.by_pid.values():
            self.by_tag.setdefault(strip_role(process.tag), []).append(process)
            self.by_parent.setdefault(process.parent_pid, []).append(process)
            self.by_session.setdefault(process.session_id, []).append(process)
            self.by_ids.setdefault(process.ids, []).append(process)

    def find_process(self, identity: Identity) -> Process | None:
        """Return that process, even as a zombie, but never a later process with its PID."""
        process = self.by_pid.get(identity.pid)
        return process if process and process.start_ticks == identity.start_ticks else None

    def find_live_process(self, identity: Identity) -> Process | None:
        process = self.find_process(identity)
        return process if process and not process.is_zombie else None

    def get_children(self, parent: Process) -> list[Process]:
        """A process older than `parent` is the child of an earlier process with the same PID."""
        children = self.by_parent.get(parent.pid, ())
        return [p for p in children if p.start_ticks >= parent.start_ticks]

    def get_subtrees(self, roots: Iterable[Process]) -> ProcessMap:
        """Return `roots` and all their descendants by PID, each parent before its children."""
        found: ProcessMap = {}
        queue = list(roots)
        for process in queue:
            if process.pid not in found:
                found[process.pid] = process
                queue += self.get_children(process)
        ordered = [
            p
            for p in found.values()
            if p.parent_pid not in found or found[p.parent_pid].start_ticks > p.start_ticks
        ]
        for process in ordered:
            ordered += self.get_children(process)
        return {process.pid: process for process in ordered}

    def get_lineage(self, pid: int) -> ProcessMap:
        """Return the process and then its ancestors, by PID."""
        lineage: ProcessMap = {}
        while pid in self.by_pid and pid not in lineage:
            lineage[pid] = self.by_pid[pid]
            pid = lineage[pid].parent_pid
        return lineage


def get_earliest_boundary(*boundaries: Identity) -> Identity:
    """See `Process.is_newer_than`. Null ones are ignored."""
    known = (boundary for boundary in boundaries if boundary.start_ticks)
    return min(known, key=lambda each: (each.start_ticks, each.pid), default=NULL_IDENTITY)


def get_identities(processes: Iterable[Process]) -> set[Identity]:
    return {process.identity for process in processes}
