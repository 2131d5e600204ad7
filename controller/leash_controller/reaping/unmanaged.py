"""Finding the agents that no lease holds, and what they left behind.

Names and variables prove no ownership, so this evidence is only listed, and permits no signal.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum

from leash_launcher import State
from leash_launcher.lease_files import LeaseFiles
from leash_launcher.state_directory import resolve_state_directory
from leash_process import LEASE_VARIABLE, TICKS_PER_SECOND, LeashError, system
from leash_process.model import tag
from leash_process.model.criteria import TreeCriteria
from leash_process.model.evidence import Evidence, MultiplexerUsage
from leash_process.model.policy import Policy
from leash_process.model.process import NO_DETAILS, Process, ProcessMap, ProcessSnapshot
from leash_process.model.programs import describe_program
from leash_process.model.report import Report
from leash_process.model.sparing import SparingRules
from leash_process.request import LAUNCHER_FLAG
from leash_process.teardown.probes import read_connections

_WRAPPER_NAME_PATTERN = re.compile("python|acp-leash", re.IGNORECASE)
_RUNTIME_NAME_PATTERN = r"node|bun|deno|MainThread|^\d+\.\d"  # an executable named by its version
_LEASE_PATH_PATTERN = re.compile(r"/leases/[-0-9a-f]{36}( \(deleted\))?$")


class Kind(StrEnum):
    AGENT = "agent"
    LEFTOVER = "leftover"
    LEASE = "lease"


@dataclass(frozen=True)
class Origin:
    """Processes with equal origins are listed together."""

    kind: Kind
    key: int | str
    """An agent's PID, a session id, or a lease's tag or id."""
    evidence: str


@dataclass(frozen=True)
class UnmanagedTree:
    origin: Origin
    age_seconds: int
    """Of its first root, as is `directory`."""
    directory: str
    processes: list[Process]
    """Each parent precedes its children."""


def find_unmanaged(
    state: State, programs: Collection[str], session_variables: Collection[str]
) -> list[UnmanagedTree]:
    """Return the trees, oldest first.

    `programs` are the agents' executables and npm packages. An agent sets one of
    `session_variables` to its session id in each tool command.
    """
    snapshot = _take_snapshot(programs)
    detailed = [process for process in snapshot.by_pid.values() if process.argv]
    lease_paths = {p: path for p in detailed if (path := _find_lease_path(p))}
    held = _find_held_processes(state, snapshot, lease_paths)
    caller_lineage = snapshot.get_lineage(os.getpid())

    def find_origin(process: Process) -> Origin | None:
        if path := lease_paths.get(process):
            return Origin(Kind.LEASE, system.get_basename(path), "its lease's file was deleted")
        is_orphan = _is_orphan(process, snapshot) and process.pid not in caller_lineage
        if is_orphan and (key := tag.strip_role(process.tag) or process.ids[0]):
            mark = "a lease's tag" if process.tag else LEASE_VARIABLE
            return Origin(Kind.LEASE, key, f"has {mark}, but no open lease was found")
        if program := _find_agent_program(process, programs):
            return Origin(Kind.AGENT, process.pid, f"runs {program}")
        variables = system.processes.read_environment(process.pid) if is_orphan else {}
        if name := next(filter(variables.get, session_variables), None):
            return Origin(Kind.LEFTOVER, variables[name], f"has {name}={variables[name]}")
        return None

    roots = {p: origin for p in detailed if p.pid not in held and (origin := find_origin(p))}
    subtrees = snapshot.get_subtrees(roots).values()
    members = {p.pid: _add_details(p) for p in subtrees if not (p.is_zombie or p.pid in held)}
    user_pids = _find_user_pids(snapshot, members)
    origins: dict[int, Origin] = {}
    trees: dict[Origin, UnmanagedTree] = {}
    for pid, process in members.items():
        origin = origins.get(process.parent_pid) or roots.get(process)
        is_caller = pid in caller_lineage and not _find_agent_program(process, programs)
        if origin and not is_caller and (origin.kind is Kind.AGENT or pid not in user_pids):
            origins[pid] = origin
            if origin not in trees:
                age_seconds = (system.get_ticks() - process.start_ticks) // TICKS_PER_SECOND
                directory = system.processes.read_directory(pid)
                trees[origin] = UnmanagedTree(origin, age_seconds, directory, [])
            trees[origin].processes.append(process)
    # Another user's directory is unreadable, as are the files that would show that user's leases.
    return sorted((x for x in trees.values() if x.directory), key=lambda x: -x.age_seconds)


def _take_snapshot(programs: Collection[str]) -> ProcessSnapshot:
    """Only possible roots get details, which take three quarters of the time to read a process."""
    system.check_prerequisites()
    snapshot = system.processes.take_snapshot(NO_DETAILS)
    prefixes = (re.escape(program[:15]) for program in programs)  # the kernel truncates names
    pattern = "|".join([_WRAPPER_NAME_PATTERN.pattern, _RUNTIME_NAME_PATTERN, *prefixes])
    is_root_name = re.compile(pattern, re.IGNORECASE).search
    return ProcessSnapshot(
        _add_details(p) if is_root_name(p.name) or _is_orphan(p, snapshot) else p
        for p in snapshot.by_pid.values()
    )


def _add_details(process: Process) -> Process:
    """On Windows, only a snapshot has the right parent and `has_window`."""
    current = None if process.argv else system.processes.read_process(process.pid, 0)
    if not current or current.identity != process.identity:
        return process
    return replace(current, parent_pid=process.parent_pid, has_window=process.has_window)


def _is_orphan(process: Process, snapshot: ProcessSnapshot) -> bool:
    """Any other parent may be a user's program, which was only passed the variables.

    A child has its parent's POSIX session or leads a new one, so a third shows a subreaper.
    """
    parent = snapshot.by_pid.get(process.parent_pid)
    if not parent or parent.pid == 1 or parent.name == "systemd":
        return True
    return process.session_id not in (parent.session_id, process.pid)


def _find_agent_program(process: Process, programs: Collection[str]) -> str | None:
    """By its executable, or an interpreter's script. No other argument counts."""
    description = describe_program(process)
    script = description if description == process.name else description.partition(" ")[2]
    names = script, *map(system.get_basename, process.argv[:1])
    return next((x for name in names if (x := name.removesuffix(".exe")) in programs), None)


def _find_lease_path(process: Process) -> str | None:
    """Of a front or a keeper. Windows shows no open files, but there a keeper has the flag."""
    if not _WRAPPER_NAME_PATTERN.search(process.argv[0]):
        return None
    for file in (system.processes.read_open_files(process.pid) or {}).values():
        if file.is_writable and _LEASE_PATH_PATTERN.search(file.target):
            return file.target
    if process.argv[3:4] == [LAUNCHER_FLAG]:
        return f"{process.argv[2].rpartition('/wrappers/')[0]}/leases/{process.ids[0]}"
    return None


def _find_held_processes(
    state: State, snapshot: ProcessSnapshot, lease_paths: dict[Process, str]
) -> ProcessMap:
    """Return those of each wrapper whose lease file exists, and of the leases that `reap` would
    find: in `state`, or in the state directory that an orphan's environment implies."""
    wrappers = {p: path for p, path in lease_paths.items() if not system.is_deleted(path)}
    orphans = (p for p in snapshot.by_pid.values() if p.ids[0] and _is_orphan(p, snapshot))
    environments = (system.processes.read_environment(orphan.pid) for orphan in orphans)
    current = state.store.list_current_leases()
    for directory in {environment.get("ACP_LEASH_STATE_DIR") for environment in environments}:
        with suppress(LeashError, OSError):
            current += LeaseFiles(f"{resolve_state_directory(directory)}/leases").read_leases()
    leases = [lease for lease in current if lease.may_have_processes]
    ids = {*(lease.lease_id for lease in leases), *map(system.get_basename, wrappers.values())}
    tags = {*(lease.report.tag for lease in leases), *(tag.strip_role(p.tag) for p in wrappers)}
    tagged = (p for each in tags - {0} for p in snapshot.by_tag.get(each, ()))
    named = (p for p in snapshot.by_pid.values() if p.ids[0] in ids)
    return snapshot.get_subtrees([*wrappers, *tagged, *named])


def _find_user_pids(snapshot: ProcessSnapshot, members: ProcessMap) -> Collection[int]:
    """Return what a teardown would spare as the user's, such as a window or a tmux server."""
    criteria = TreeCriteria(
        ids=("", ""),
        min_start_ticks=NO_DETAILS,  # or a tmux in which the agent ran would spare its leftovers
        policy=Policy(),
        report=Report(),
        wrapper_identities=set(),
        searches_all_processes=True,
    )
    sockets = read_connections(members.values(), criteria.report)
    # No multiplexer is queried. Each counts as the user's, with only the jobs of its windows.
    usage = dict.fromkeys(members, MultiplexerUsage(name="default", was_attached=False))
    evidence = Evidence(sockets=sockets, multiplexer_usage=usage)
    rules = SparingRules(criteria, snapshot, members, evidence)
    rules.spare_windowed_programs()
    rules.spare_known_servers()
    return rules.spared
