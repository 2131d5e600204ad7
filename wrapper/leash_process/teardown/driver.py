"""The one teardown algorithm: SIGTERM, the grace period, then SIGKILL until no target is left."""

# These would delay the first SIGTERM by 7 ms.
__lazy_modules__ = [
    "collections.abc",
    "leash_process.model.events",
    "leash_process.model.programs",
    "leash_process.teardown.messages",
]

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import TICKS_PER_SECOND, system
from ..model import tag
from ..model.criteria import TreeCriteria
from ..model.disposition import SIGNALLED_KINDS, SPARED_KINDS, Disposition
from ..model.disposition import DispositionKind as Kind
from ..model.events import DispositionsAssigned, TeardownFinished
from ..model.identity import Identity
from ..model.membership import ProcessTree, select_tree
from ..model.policy import Policy
from ..model.process import Process, ProcessSnapshot, get_identities
from ..model.programs import describe_program
from ..model.report import Report
from .grace import MAX_SCAN_GAP_SECONDS, GracePeriod, find_hooks, get_max_grace_seconds
from .messages import describe_expiry_wait, describe_grace_wait
from .probes import EvidenceCollector

type SnapshotSource = Callable[[], ProcessSnapshot]
type SigtermSender = Callable[[Sequence[Teardown], SnapshotSource], None]
"""As the functions of `signal_order`. It starts each grace period."""

_UNKILLABLE_TIMEOUT_SECONDS = 2.0  # from the last new victim until the rest count as stuck
_MAX_KILL_SECONDS = 30.0  # for a tree that keeps forking
_MIN_SCAN_INTERVAL_SECONDS = 0.0005
_MAX_SCAN_INTERVAL_SECONDS = 0.1
_MAX_POLL_SECONDS = 2.0
_MAX_DUTY_CYCLE = 0.25  # of scans, while there is nothing to kill
_KILL_REASONS = {
    **dict.fromkeys((Kind.ENDED, Kind.STUCK), "it did not exit after SIGTERM"),
    Kind.PROVEN: "it was still running at the deadline",
}
QUIET_WAIT_SECONDS = 1.0
"""A longer wait is explained to the user."""


def get_max_teardown_seconds(policy: Policy) -> float:
    return get_max_grace_seconds(policy) + _MAX_KILL_SECONDS


def get_poll_seconds(policy: Policy) -> float:
    """Return the time between two scans of temporarily spared processes."""
    return min(max(policy.linger_seconds / 5, _MAX_SCAN_INTERVAL_SECONDS), _MAX_POLL_SECONDS)


def assign_role(process: Process, role: int) -> None:
    """Set a role in its tag, unless it has one. All that it starts from now on inherits it."""
    is_plain_member = process.tag and tag.get_role(process.tag) == tag.MEMBER
    if is_plain_member and system.get_identity(process.pid) == process.identity:
        system.set_tag(process.pid, process.tag | role)


class Teardown:
    """The state of one tree's teardown. A proven member stays proven when its parent dies."""

    def __init__(
        self, criteria: TreeCriteria, caller_pids: list[int], notify: Callable[[str], None]
    ) -> None:
        """`notify` shows the user what a long wait is for."""
        self.criteria, self.notify = criteria, notify
        self.tree = ProcessTree()
        """As of the last scan."""
        self.grace_period = GracePeriod(criteria.policy, self.tree)
        self.is_killing = False
        """The last scan found overdue targets."""
        self._caller_pids, self._probe = caller_pids, EvidenceCollector().collect_evidence
        self._reported_kinds = {key: value.kind for key, value in self.report.dispositions.items()}
        self._has_finished, self._has_notified = bool(self.report.finished_at_ms), False
        self._reserved_group_ids: set[int] = set()  # cannot be reused, and have no spared member
        self._spared_groups: set[int] = set()  # from every scan, since one can miss a member
        self._zombies: set[Identity] = set()
        self._kill_start_time = self._progress_time = 0.0
        self._empty_scan_count = 0
        self._scan_ticks = system.get_ticks()
        if not self.report.teardown_start_ticks:
            self._open_hook_window()
        self._restart_timeouts()  # the lease does not store when a process was last in use

    @property
    def report(self) -> Report:
        """The lease's report, with the dispositions that this teardown has assigned."""
        return self.criteria.report

    @report.setter
    def report(self, report: Report) -> None:
        self.criteria = replace(self.criteria, report=report)

    @property
    def unsignalled_targets(self) -> list[Process]:
        return [p for p in self.tree.targets if self._get_kind(p) not in SIGNALLED_KINDS]

    @property
    def sigterm_recipients(self) -> list[Process]:
        """It omits an agent that waits for a hook, if SIGTERM would simply kill it; and a replaced
        ssh-agent, whose handler would remove its successor's socket."""
        waiting_pids = {hook.parent_pid for hook in find_hooks(self.criteria.policy, self.tree)}
        targets = (p for p in self.unsignalled_targets if p.pid not in self.tree.unreachable_pids)
        return [p for p in targets if p.handles_sigterm or p.pid not in waiting_pids]

    def assign_dispositions(self, dispositions: dict[Identity, Disposition]) -> None:
        self.report = replace(self.report, dispositions=self.report.dispositions | dispositions)

    def merge_dispositions(self, stored: Report) -> None:
        """Adopt what `spare PID` has spared, and what another teardown has sent SIGTERM."""
        decided = self.report.select_identities(*SIGNALLED_KINDS, Kind.EXITED)
        spared = stored.select_identities(Kind.SPARED) - decided
        ended = filter(system.is_alive, stored.select_identities(Kind.ENDED) - decided)
        self.assign_dispositions({each: stored.dispositions[each] for each in (*spared, *ended)})

    def scan_processes(self, snapshot: ProcessSnapshot) -> None:
        """Update `tree` and the dispositions from `snapshot`. It sends no signal."""
        last_ticks, self._scan_ticks = self._scan_ticks, system.get_ticks()
        gap_seconds = (self._scan_ticks - last_ticks) / TICKS_PER_SECOND
        if gap_seconds > 1 + self.criteria.policy.linger_seconds / 2:  # the machine has slept
            self.report = replace(self.report, teardown_start_ticks=self._scan_ticks)
            self._restart_timeouts()
        if not self.criteria.first_finish_ticks:
            self.criteria = replace(self.criteria, first_finish_ticks=self.report.only_spared_ticks)
        self.tree = tree = select_tree(self.criteria, snapshot, self._caller_pids, self._probe)
        agent = get_identities(p for p in tree.targets if p.pid in tree.agent_pids)
        agent_identities = self.criteria.agent_identities | agent
        self.criteria = replace(self.criteria, agent_identities=agent_identities)
        # Not when a hook expires, or each hook could start the next.
        if {Kind.RETAINED, Kind.NEEDED} & {*map(self._get_kind, tree.targets)}:
            self._open_hook_window()
        self._record_dispositions({p: tree.spared_dispositions[p.pid] for p in tree.spared})
        self._mark_processes(self.unsignalled_targets, Kind.PROVEN)
        for process in tree.spared:
            if self._get_kind(process) is Kind.SPARED:
                assign_role(process, tag.RULE_SPARED)
        self._spared_groups = set(filter(system.has_group, self._spared_groups))
        self._spared_groups |= {process.group_id for process in tree.spared}
        # An unreaped child reserves its group's id if it leads the group, or is a zombie and so
        # cannot leave it. Only at a terminal can that group have been created outside the tree.
        self._reserved_group_ids = {
            child.group_id
            for child in self._get_own_children(snapshot)
            if child.group_id == child.pid or (child.is_zombie and not self.report.at_terminal)
        } - self._spared_groups

    def start_grace_period(self) -> None:
        """Call it when every target has just been sent SIGTERM."""
        signalled = self.report.select_identities(Kind.ENDED)
        killed = self.report.select_identities(Kind.KILLED)
        self.grace_period = GracePeriod(self.criteria.policy, self.tree, signalled, killed)
        self.report = replace(self.report, only_spared_ticks=0)
        self._kill_start_time = self._progress_time = self._empty_scan_count = 0
        self._mark_processes(self.sigterm_recipients, Kind.ENDED)

    def advance_teardown(self, snapshot: ProcessSnapshot) -> bool:
        """Scan again, and kill the overdue targets. Returns True when nothing is left to do."""
        self.scan_processes(snapshot)
        # A scan can miss a process whose parent forks and exits during it, and leaves a new
        # zombie. One that was a zombie at the last scan too is only held by a debugger.
        zombies = get_identities(p for p in self._get_own_children(snapshot) if p.is_zombie)
        is_empty, self._zombies = not self.tree.targets and zombies <= self._zombies, zombies
        self._empty_scan_count = self._empty_scan_count + 1 if is_empty else 0
        grace = self.grace_period
        victims, now = grace.find_overdue_targets(self.tree), time.monotonic()
        extended = {*self.tree.targets}.difference(victims)
        self.is_killing = bool(victims)
        if extended and grace.elapsed_seconds >= QUIET_WAIT_SECONDS and not self._has_notified:
            awaited = grace.awaited or [p for p in self.tree.targets if p in extended]
            self.notify(describe_grace_wait(awaited, self.criteria.policy, grace.elapsed_seconds))
            self._has_notified = True
        if is_empty or grace.remaining_seconds > 0:
            return self._empty_scan_count > 1  # twice in a row, since one scan can miss a fork
        # Both timeouts restart for as long as a grace period is being extended.
        has_new_victim = any(self._get_kind(p) is not Kind.KILLED for p in victims)
        if extended or not victims or has_new_victim or not self._progress_time:
            self._progress_time = now
        self._kill_start_time = now if extended else self._kill_start_time or now
        self._kill_processes(victims, self._reserved_group_ids - {p.group_id for p in extended})
        return now > min(
            self._progress_time + _UNKILLABLE_TIMEOUT_SECONDS,
            self._kill_start_time + _MAX_KILL_SECONDS,
        )

    def list_unconfirmed_processes(self, start_ticks: int) -> list[Process]:
        """Return the hooks, and what is spared temporarily but not in use since `start_ticks`."""
        dispositions = ((p, self.tree.spared_dispositions[p.pid]) for p in self.tree.spared)
        return [
            process
            for process, d in dispositions
            if d.kind is Kind.FINISHING
            or (d.kind is Kind.NEEDED and d.confirmed_ticks <= start_ticks)
        ]

    def build_target_event(self, targets: list[Process]) -> DispositionsAssigned:
        """For whoever takes over: it proves `targets`, and says which have had their SIGTERM."""
        known = (
            (process.identity, self.report.dispositions[process.identity]) for process in targets
        )
        return DispositionsAssigned({k: Disposition(d.kind, d.process_name) for k, d in known})

    def finish_teardown(self) -> TeardownFinished:
        """Assign the final dispositions. The event has those that changed since the last call."""
        tree, dispositions = self.tree, {}
        alive = get_identities(tree.spared + tree.protected)
        for identity, previous in self.report.dispositions.items():
            if previous.kind in (*SPARED_KINDS, Kind.PROVEN, Kind.STUCK) and identity not in alive:
                kind = Kind.ENDED if previous.kind is Kind.STUCK else Kind.EXITED
                dispositions[identity] = replace(previous, kind=kind)
        dispositions |= tree.doubted_dispositions
        event = TeardownFinished({}, bool(tree.spared), self.report.teardown_start_ticks)
        if tree.spared:
            is_permanent = bool(self.report.select_identities(Kind.SPARED))
            event = replace(
                event,
                only_spared_ticks=self.report.only_spared_ticks or system.get_ticks(),
                has_spared_permanently=self.report.has_spared_permanently or is_permanent,
                stdin="",  # the streams are about to be closed, and their names may be reused
                stdout="",
                stderr="",
            )
        self.report = self.report.apply_entries(event.encode())
        self.assign_dispositions(dispositions)
        self._mark_processes(tree.targets, Kind.STUCK, "it survived SIGKILL")
        event = replace(event, dispositions=self._take_unreported_dispositions())
        self._has_finished = True
        return event

    def _take_unreported_dispositions(self) -> dict[Identity, Disposition]:
        """Return those that changed since the last call. Spared processes that appear after the
        first `finish_teardown` are omitted, or the lease file could grow for weeks."""
        unreported, retained = {}, {}
        for identity, disposition in self.report.dispositions.items():
            is_new = self._has_finished and identity not in self._reported_kinds
            if is_new and disposition.kind is Kind.EXITED:
                continue
            retained[identity] = disposition
            has_changed = self._reported_kinds.get(identity) != disposition.kind
            if has_changed and not (is_new and disposition.kind in SPARED_KINDS):
                unreported[identity], self._reported_kinds[identity] = disposition, disposition.kind
        self.report = replace(self.report, dispositions=retained)
        return unreported

    def _restart_timeouts(self) -> None:
        now_ticks, dispositions = self._scan_ticks, self.report.dispositions.items()
        self.assign_dispositions(
            {k: replace(d, confirmed_ticks=now_ticks) for k, d in dispositions}
        )

    def _open_hook_window(self) -> None:
        """What starts from now on may be a hook, for `linger` seconds."""
        boundary = system.get_newest_identity()
        self.report = replace(self.report, teardown_start_ticks=system.get_ticks())
        if self.criteria.policy.explicit_grace_seconds is None:
            self.criteria = replace(self.criteria, teardown_boundary=boundary)

    def _kill_processes(self, victims: list[Process], group_ids: set[int]) -> None:
        for group_id in group_ids:  # first, because a fork cannot escape a signal to its group
            system.send_group_signal(group_id, system.SIGKILL)
        for process in victims:
            system.send_signal(process.identity, system.SIGKILL)
        for kind, reason in _KILL_REASONS.items():
            self._mark_processes(
                [p for p in victims if self._get_kind(p) is kind], Kind.KILLED, reason
            )

    def _mark_processes(self, processes: list[Process], kind: Kind, reason: str = "") -> None:
        self._record_dispositions({p: Disposition(kind, p.name, reason) for p in processes})

    def _record_dispositions(self, dispositions: dict[Process, Disposition]) -> None:
        """Add the details for the user. An exiting process loses them, so earlier ones are kept."""
        described = {}
        for process, disposition in dispositions.items():
            previous = self.report.dispositions.get(process.identity, disposition)
            # A new target is named when it has been signalled, from the same snapshot.
            is_new = disposition.kind is Kind.PROVEN and not self.criteria.in_grace_period
            program = describe_program(process) if process.argv and not is_new else previous.program
            described[process.identity] = replace(
                disposition,
                program=program,
                ports=self.tree.listening_ports[process.pid] or previous.ports,
                directory=previous.directory or system.processes.read_directory(process.pid),
            )
        self.assign_dispositions(described)

    def _get_kind(self, process: Process) -> Kind | None:
        disposition = self.report.dispositions.get(process.identity)
        return disposition.kind if disposition else None

    def _get_own_children(self, snapshot: ProcessSnapshot) -> list[Process]:
        """Return the keeper's children if this process is the keeper, and otherwise none."""
        keeper_pid = self.report.keeper.pid
        return snapshot.by_parent.get(keeper_pid, []) if keeper_pid == system.getpid() else []


def run_teardowns(
    teardowns: Sequence[Teardown],
    send_sigterms: SigtermSender,
    take_snapshot: SnapshotSource,
    sleep: Callable[[float], object] = time.sleep,
) -> None:
    """Run `teardowns` concurrently, on shared snapshots. Each must have just been scanned.

    `sleep` may return early.
    """
    for teardown in teardowns:
        teardown.criteria = replace(teardown.criteria, in_grace_period=True)
    send_sigterms(teardowns, take_snapshot)
    running, interval_seconds = teardowns, _MIN_SCAN_INTERVAL_SECONDS
    while running:
        remaining = [s for t in running if (s := t.grace_period.remaining_seconds) > 0]
        sleep(min([interval_seconds, *remaining]) if any(t.tree.targets for t in running) else 0)
        start_time, snapshot = time.thread_time(), take_snapshot()
        running = [teardown for teardown in running if not teardown.advance_teardown(snapshot)]
        is_waiting = not any(teardown.is_killing for teardown in running)
        period_seconds = (time.thread_time() - start_time) / _MAX_DUTY_CYCLE * is_waiting
        if remaining and min(remaining) <= interval_seconds:  # a grace period has just expired
            interval_seconds = _MIN_SCAN_INTERVAL_SECONDS
        else:
            max_seconds = max(_MAX_SCAN_INTERVAL_SECONDS, min(period_seconds, MAX_SCAN_GAP_SECONDS))
            interval_seconds = min(interval_seconds * 2, max_seconds)
    for teardown in teardowns:
        teardown.criteria = replace(teardown.criteria, in_grace_period=False)


def settle_teardowns(
    teardowns: Sequence[Teardown], send_sigterms: SigtermSender, take_snapshot: SnapshotSource
) -> None:
    """After `run_teardowns`, for trees that have no keeper to terminate what expires later.

    Returns when each temporarily spared process has proved to be in use, or has been terminated.
    """
    start_ticks, has_notified = system.get_ticks(), False
    while teardowns := [t for t in teardowns if t.list_unconfirmed_processes(start_ticks)]:
        time.sleep(min(get_poll_seconds(t.criteria.policy) for t in teardowns) / 4)
        snapshot = take_snapshot()
        for teardown in teardowns:
            teardown.scan_processes(snapshot)
        run_teardowns([t for t in teardowns if t.unsignalled_targets], send_sigterms, take_snapshot)
        elapsed_seconds = (system.get_ticks() - start_ticks) / TICKS_PER_SECOND
        if elapsed_seconds > 2 * QUIET_WAIT_SECONDS and not has_notified:
            has_notified = True
            for teardown in teardowns:
                if processes := teardown.list_unconfirmed_processes(start_ticks):
                    timeout_seconds = teardown.criteria.policy.linger_seconds - elapsed_seconds
                    teardown.notify(describe_expiry_wait(processes, timeout_seconds))
