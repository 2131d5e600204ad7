"""Which sessions may own each process of a shared adapter. It only narrows a verified tree."""

from collections.abc import Iterable, Mapping

from leash_process import system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.identity import Identity
from leash_process.model.process import Process, ProcessMap, ProcessSnapshot
from leash_process.model.relations import Relations
from leash_process.teardown.probes import read_connections

_MIN_ID_LENGTH = 8  # a shorter id, such as "1", is the value of unrelated variables
_MAX_PID_GAP = 64  # within one tick; a process further below a boundary counts as newer

type Owners[S] = dict[int, frozenset[S]]
"""By PID, the sessions that may own the process. The adapter and its helpers are absent."""


def attribute_processes[S](
    members: ProcessMap,
    relations: Relations,
    named_sessions: Mapping[int, frozenset[S]],
    starts: Mapping[S, Identity],
) -> Owners[S]:
    """A pure function. `named_sessions` has, by PID, those whose id is in its environment.

    A session may have started any process that is newer than its entry in `starts`.
    """
    detached = relations.find_detached_processes()
    owners: Owners[S] = {}
    names: Owners[S] = {}
    for pid, process in members.items():  # parents first
        if pid in relations.agent_pids:
            continue
        names[pid] = named_sessions[pid] | names.get(process.parent_pid, frozenset())
        if names[pid]:
            owners[pid] = names[pid]
        elif process.parent_pid in owners:
            owners[pid] = owners[process.parent_pid]
        elif pid in detached:
            owners[pid] = frozenset(s for s, start in starts.items() if _may_follow(process, start))
    return _share_daemons(members, owners)


def _may_follow(process: Process, start: Identity) -> bool:
    """Within one tick, a much lower PID is a later one: the PIDs have wrapped."""
    has_wrapped = (
        process.start_ticks == start.start_ticks and process.pid < start.pid - _MAX_PID_GAP
    )
    return process.is_newer_than(start) or has_wrapped


def _share_daemons[S](members: ProcessMap, owners: Owners[S]) -> Owners[S]:
    """A process that runs another session's job is that session's too, with its other children."""
    shared = dict(owners)
    children = [members[pid] for pid in owners if owners.get(members[pid].parent_pid)]
    for child in reversed(children):
        shared[child.parent_pid] |= shared[child.pid]
    for child in children:
        if owners[child.pid] == owners[child.parent_pid]:
            shared[child.pid] = shared[child.parent_pid]
    return shared


def find_owners[S](
    criteria: TreeCriteria,
    snapshot: ProcessSnapshot,
    members: ProcessMap,
    sessions_by_id: Mapping[str, S],
    starts: Mapping[S, Identity],
    known_owners: Mapping[Identity, frozenset[S]] | None = None,
) -> Owners[S]:
    """Read the evidence for `attribute_processes`, and return its result.

    `known_owners` are from an earlier scan, when the parent that named them was still alive.
    """
    sockets = read_connections(members.values(), criteria.report)
    relations = Relations(criteria, snapshot, members, sockets)
    named_sessions = find_named_sessions(members, sessions_by_id)
    for pid, process in members.items():
        named_sessions[pid] |= (known_owners or {}).get(process.identity, frozenset())
    return attribute_processes(members, relations, named_sessions, starts)


def find_named_sessions[S](pids: Iterable[int], sessions_by_id: Mapping[str, S]) -> Owners[S]:
    """Return the sessions whose id is the value of a variable of each process."""
    ids = {each for each in sessions_by_id if len(each) >= _MIN_ID_LENGTH}
    found = (
        (pid, ids.intersection(system.processes.read_environment(pid).values())) for pid in pids
    )
    return {pid: frozenset(map(sessions_by_id.__getitem__, values)) for pid, values in found}
