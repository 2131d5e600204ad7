"""Which processes belong to a lease, as a pure function for the wrapper and the reaper alike."""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Callable

from .criteria import TreeCriteria
from .disposition import SIGNALLED_KINDS, SPARED_KINDS, Disposition, DispositionKind
from .evidence import Evidence
from .identity import Identity
from .process import Process, ProcessMap, ProcessSnapshot
from .sparing import classify_processes

_MEMBER_KINDS = (DispositionKind.PROVEN, *SIGNALLED_KINDS, *SPARED_KINDS)

type Probe = Callable[[TreeCriteria, ProcessSnapshot, ProcessMap], Evidence]
"""Gathers evidence about the members. It may also set their `open_files`."""


class ProcessTree:
    """The live processes that match some criteria. Each list has parents before children."""

    def __init__(self) -> None:
        self.targets: list[Process] = []
        """Members to be terminated."""
        self.spared: list[Process] = []
        self.protected: list[Process] = []
        """Members that are not signalled: ancestors of the calling process, and whatever may
        descend from those. Their role in JSON is `held`."""
        self.doubted: list[Process] = []
        """Not members: some evidence ties them to the lease, but not enough."""
        self.membership_reasons: dict[int, str] = {}
        """By PID, for the members and the doubted."""
        self.spared_dispositions: dict[int, Disposition] = {}
        self.agent_pids: set[int] = set()
        self.unreachable_pids: set[int] = set()
        self.listening_ports: dict[int, tuple[int, ...]] = {}

    @property
    def members(self) -> list[Process]:
        return self.targets + self.protected + self.spared

    @property
    def doubted_dispositions(self) -> dict[Identity, Disposition]:
        return {
            p.identity: Disposition(DispositionKind.DOUBTED, p.name, self.membership_reasons[p.pid])
            for p in self.doubted
        }


def select_tree(
    criteria: TreeCriteria,
    snapshot: ProcessSnapshot,
    caller_pids: list[int],
    probe: Probe | None = None,
) -> ProcessTree:
    """Find the members and classify them. No ancestor of `caller_pids` becomes a target."""
    tree = ProcessTree()
    members, reasons = find_members(criteria, snapshot)
    evidence = probe(criteria, snapshot, members) if probe else Evidence()
    if criteria.searches_all_processes:  # again, now that their open files are known
        members, reasons = find_members(criteria, snapshot)
    lineage = {pid for caller_pid in caller_pids for pid in snapshot.get_lineage(caller_pid)}
    orphans = (p for p in members.values() if p.parent_pid not in members)
    from_caller = (p for p in orphans if _may_descend_from_caller(criteria, p))
    ancestors = (members[pid] for pid in lineage & members.keys())
    protected = snapshot.get_subtrees([*from_caller, *ancestors])
    spared, relations = classify_processes(criteria, snapshot, members, evidence)
    tree.agent_pids, tree.unreachable_pids = relations.agent_pids, evidence.unreachable_pids
    for pid, process in members.items():
        tree.listening_ports[pid] = relations.graph.get_listening_ports(process)
        reasons.setdefault(pid, f"descends from PID {process.parent_pid}")
        unspared = tree.protected if pid in protected else tree.targets
        (tree.spared if pid in spared else unspared).append(process)
    if criteria.searches_all_processes and not criteria.select_subset:
        for process in (*_find_by_ids(criteria, snapshot), *_find_by_session(criteria, snapshot)):
            if process.pid not in reasons and not process.is_zombie:
                tree.doubted.append(process)
                reasons[process.pid] = _describe_doubt(criteria, process)
    tree.spared_dispositions, tree.membership_reasons = spared, reasons
    return tree


def find_members(
    criteria: TreeCriteria, snapshot: ProcessSnapshot
) -> tuple[ProcessMap, dict[int, str]]:
    """Return the live members by PID, and the reasons of those that are proven directly."""
    report, reasons = criteria.report, {}
    if adapter := snapshot.find_process(report.adapter):
        reasons[adapter.pid] = "is the recorded adapter"
    if keeper := snapshot.find_process(report.keeper):
        for process in snapshot.get_children(keeper):
            reasons.setdefault(process.pid, "is the keeper's child")
    for identity in report.select_identities(*_MEMBER_KINDS):
        if snapshot.find_process(identity):
            reasons.setdefault(identity.pid, "was proven earlier")
    if criteria.searches_all_processes:
        _search_all_processes(criteria, snapshot, reasons)
    proven = _get_proven_subtrees(snapshot, reasons).values()
    live = (p for p in proven if not p.is_zombie and p.identity not in criteria.wrapper_identities)
    members = {process.pid: process for process in live}
    select_subset = criteria.select_subset
    return select_subset(snapshot, members) if select_subset else members, reasons


def _search_all_processes(
    criteria: TreeCriteria, snapshot: ProcessSnapshot, reasons: dict[int, str]
) -> None:
    """Add to `reasons` the members that no subreaper holds."""
    report = criteria.report
    for pid, start_ticks in report.descendants.items():
        if snapshot.find_process(Identity(pid, start_ticks)):
            reasons.setdefault(pid, "was recorded in the tree by the keeper")
    for process in snapshot.by_tag.get(report.tag, ()) if report.tag else ():
        reasons.setdefault(process.pid, "has the lease's tag")
    adopter = snapshot.find_process(report.adopter)
    # The ids can be passed to an unrelated process. The tag can only be inherited.
    for process in () if report.tag else _find_by_ids(criteria, snapshot):
        if process.parent_pid == 1 or (adopter and process.parent_pid == adopter.pid):
            reasons.setdefault(process.pid, "is an orphan that has the lease's ids")
        elif process.session_id == report.adapter.pid:
            reasons.setdefault(process.pid, "has the lease's ids in the adapter's session")
    # A session id is not reused while it has a member, so one proven member proves them all.
    session, proven = _find_by_session(criteria, snapshot), _get_proven_subtrees(snapshot, reasons)
    if criteria.owns_session_id or any(process.pid in proven for process in session):
        for process in session:
            reasons.setdefault(process.pid, "shares the adapter's session with a proven process")


def _get_proven_subtrees(snapshot: ProcessSnapshot, reasons: dict[int, str]) -> ProcessMap:
    return snapshot.get_subtrees(snapshot.by_pid[pid] for pid in reasons if pid > 1)


def _find_by_ids(criteria: TreeCriteria, snapshot: ProcessSnapshot) -> list[Process]:
    """A nested lease's keeper is excluded: it tears down its own tree when its front dies."""
    return [
        p
        for p in snapshot.by_ids.get(criteria.ids, ())
        if p.start_ticks >= criteria.min_start_ticks
        and p.identity not in criteria.wrapper_identities
        and not p.holds_lease_file
    ]


def _find_by_session(criteria: TreeCriteria, snapshot: ProcessSnapshot) -> list[Process]:
    pid, start_ticks = criteria.report.adapter
    leader = snapshot.by_pid.get(pid)
    if pid <= 1 or (leader and leader.start_ticks != start_ticks):  # the id has been reused
        return []
    session = snapshot.by_session.get(pid, ())
    return [p for p in session if p.start_ticks >= criteria.min_start_ticks]


def _may_descend_from_caller(criteria: TreeCriteria, orphan: Process) -> bool:
    if not criteria.searches_all_processes or criteria.caller_start_ticks is None:
        return False
    is_adapter = orphan.identity == criteria.report.adapter
    return not is_adapter and orphan.start_ticks >= criteria.caller_start_ticks


def _describe_doubt(criteria: TreeCriteria, process: Process) -> str:
    if process.ids == criteria.ids:
        if criteria.report.tag:
            return "has the lease's ids, but not its tag"
        return f"has the lease's ids, but is the child of unrelated PID {process.parent_pid}"
    if process.environment is None:
        return "is in a session with the adapter's id, but its environment cannot be read"
    return "is in a session with the adapter's id, but nothing else ties it to the lease"
