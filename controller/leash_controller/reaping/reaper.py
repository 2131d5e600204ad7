"""Acting on verdicts: closing leases, and reaping those that are abandoned."""

__lazy_modules__ = ["logging"]

import logging
import os
import time
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial

from leash_launcher import State
from leash_launcher.lease import Lease, LeaseState
from leash_process import escape_unprintable, system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.disposition import SIGNALLED_KINDS, SPARED_KINDS, DispositionKind
from leash_process.model.events import TeardownFinished, TeardownRequested
from leash_process.model.process import Process, ProcessSnapshot, ProcessState, get_identities
from leash_process.teardown import driver
from leash_process.teardown.driver import SnapshotSource, Teardown, run_teardowns, settle_teardowns
from leash_process.teardown.messages import describe_grace_wait
from leash_process.teardown.signal_order import terminate_children_first
from leash_process.teardown.suspension import is_retaining, is_session_open

from . import inspection
from .outcome import Action, Outcome, remove_earlier_pids, sort_pids, summarize_lease
from .proxy_status import remove_stale_statuses
from .verify import PROVEN_FINDINGS, Finding, Verdict, VerifiedLease

_WRAPPER_KILL_TIMEOUT_SECONDS = 2
_MIN_POLL_INTERVAL_SECONDS = 0.0005
_MAX_POLL_INTERVAL_SECONDS = 0.02


def reap_leases(
    state: State,
    *,
    dry_run: bool = False,
    session_key: str | None = None,
    keep: Container[str] = (),
) -> list[Outcome]:
    """Tear down the trees whose owner or wrapper has died, except for the lease ids in `keep`.

    With `session_key`, only that key's leases are examined. Without it, old leases also expire.
    """
    current = state.store.list_current_leases(session_key)
    leases = [lease for lease in current if lease.lease_id not in keep]
    outcomes = _run_pass(state, leases, force=False, dry_run=dry_run)
    remove_earlier_pids(outcomes, leases)
    if not dry_run and session_key is None:
        state.store.expire_leases()
        remove_stale_statuses(state)
    return outcomes


def close_leases(
    state: State,
    lease_ids: list[str],
    include_spared: bool = False,
    suspended_ids: Container[str] = (),
) -> list[Outcome]:
    """Tear down these leases' trees, even if their owners are alive. Unknown ids are skipped.

    This closes their sessions, except those of `suspended_ids`, whose retention continues.
    """
    leases = []
    for lease in filter(None, map(state.store.get_lease, dict.fromkeys(lease_ids))):
        is_session_closed = lease.lease_id not in suspended_ids
        request = TeardownRequested(None, include_spared or None, is_session_closed or None)
        leases.append(lease.apply_entries(request.encode()))
    outcomes = _run_pass(state, leases, force=True)
    # If nothing was running, the caller gets the recorded outcome of the teardown.
    remove_earlier_pids((each for each in outcomes if each.action is not Action.NONE), leases)
    return outcomes


def get_max_teardown_seconds(lease: Lease) -> float:
    return driver.get_max_teardown_seconds(lease.policy)


def tear_down_trees(
    all_criteria: list[TreeCriteria],
    snapshot: ProcessSnapshot,
    take_snapshot: SnapshotSource,
    record_targets: Callable[[Sequence[Teardown]], None] = lambda teardowns: None,
) -> list[Teardown]:
    """Signal the trees concurrently, starting from `snapshot`. The caller finishes each teardown.

    `record_targets` is called before new targets are signalled, and again after SIGTERM.
    """
    teardowns = [Teardown(criteria, [os.getpid()], _log_wait) for criteria in all_criteria]
    for teardown in teardowns:
        teardown.scan_processes(snapshot)
    record = partial(record_targets, teardowns)
    send_sigterms = partial(terminate_children_first, record_targets=record)
    run_teardowns(teardowns, send_sigterms, take_snapshot)
    settle_teardowns(teardowns, send_sigterms, take_snapshot)
    return teardowns


def _run_pass(
    state: State, leases: list[Lease], force: bool, dry_run: bool = False, is_first: bool = True
) -> list[Outcome]:
    """Verify `leases` on one snapshot, and act on the verdicts. `force` includes healthy sessions.

    The first pass delegates a teardown to the wrapper, if that is alive, and does not trust a
    tree that seems gone, since a snapshot can miss a forking process. Both get a second pass.
    """
    context = inspection.build_context(state, leases)
    verified = inspection.verify_leases(state, leases, context)
    outcomes = {x.lease_id: _plan_outcome(x, verdict, force, is_first) for x, verdict in verified}
    if dry_run:
        return list(outcomes.values())
    delegated: list[VerifiedLease] = []
    direct: list[VerifiedLease] = []
    unconfirmed = []
    for lease, verdict in verified:
        outcome, report = outcomes[lease.lease_id], lease.report
        if outcome.action is Action.ENDED:
            cause = None if lease.has_ended else "closed" if force else "reaped"
            event = replace(inspection.get_close_request(lease), cause=cause)
            if _has_retention_ended(lease, verdict):
                event = replace(event, is_session_closed=True)
            state.store.record_state(lease, LeaseState.CLOSING, event)
            group = delegated if is_first and verdict.wrapper_processes else direct
            group.append((lease, verdict))
        elif _has_unattended_processes(verdict):
            direct.append((lease, verdict))
        elif verdict.finding is Finding.GONE and lease.may_have_processes:
            if is_first and (report.has_spared_processes or not report.finished_at_ms):
                unconfirmed.append(lease)
            else:
                state.store.record_state(lease, outcome.state, _build_final_event(lease, verdict))

    start_time = time.monotonic()
    for process in _list_wrapper_processes(delegated):
        system.send_signal(process.identity, system.SIGTERM, system.SIGCONT)
    if direct and context.snapshot:
        _tear_down_directly(state, direct, context.snapshot, outcomes)
    for lease, verdict in delegated:
        _wait_for_wrapper(state, lease, verdict, start_time)

    unconfirmed += (lease for lease, _ in delegated)
    if pending := [*filter(None, (inspection.reload_lease(state, x) for x in unconfirmed))]:
        verdicts = {lease.lease_id: verdict for lease, verdict in verified}
        for outcome in _run_pass(state, pending, force, is_first=False):
            if (planned := outcomes[outcome.lease_id]).action is Action.ENDED:
                _add_planned_pids(outcome, verdicts[outcome.lease_id])
                if outcome.action is Action.NONE:
                    outcome.action, outcome.reason = planned.action, planned.reason
            outcomes[outcome.lease_id] = outcome
    return list(outcomes.values())


def _add_planned_pids(outcome: Outcome, planned: Verdict) -> None:
    """A keeper does not report the processes that it spares after its first teardown."""
    processes = planned.tree.targets + planned.wrapper_processes
    outcome.add_ended_pids(p.pid for p in processes if not system.is_alive(p.identity))
    surviving_pids = {p.pid for p in planned.tree.targets}.difference(outcome.ended_pids)
    outcome.spared_pids = sorted(surviving_pids.union(outcome.spared_pids) - {*outcome.left_pids})


def _plan_outcome(lease: Lease, verdict: Verdict, force: bool, is_first: bool) -> Outcome:
    finding, tree = verdict.finding, verdict.tree
    spared_pids = sort_pids(get_identities(tree.spared))
    # A second pass bypasses the keeper, which it must not do for a session that has just closed.
    may_act = is_first or lease.report.is_session_closed or not verdict.wrapper_processes
    has_retention_ended = may_act and _has_retention_ended(lease, verdict)
    must_rescan = lease.report.unspare_requested or has_retention_ended
    keeps_sparing = finding is Finding.SPARING and not must_rescan
    if lease.has_ended and (keeps_sparing or finding is Finding.GONE):
        return replace(summarize_lease(lease), spared_pids=spared_pids)
    lease_id, session_key = lease.lease_id, lease.session_key
    outcome = Outcome(lease_id, session_key, Action.REFUSED, lease.state, verdict.reason)
    outcome.spared_pids = spared_pids
    outcome.left_pids = sort_pids(get_identities(tree.doubted + tree.protected))
    is_healthy = finding is Finding.RUNNING and lease.state is LeaseState.OPEN
    if finding is Finding.GONE:
        was_observed = lease.report.finished_at_ms or lease.state is LeaseState.CLOSING
        outcome.action = Action.NONE
        outcome.state = LeaseState.CLOSED if was_observed else LeaseState.LOST
    elif not force and (is_healthy or finding in (Finding.STARTING, Finding.FOREIGN)):
        outcome.action = Action.SKIPPED
    elif verdict.criteria:
        outcome.action = Action.ENDED
        outcome.ended_pids = sort_pids(get_identities(tree.targets + verdict.wrapper_processes))
        if finding is not Finding.ORPHANED and force:
            outcome.reason = "it was asked to close"
    elif finding in PROVEN_FINDINGS:
        outcome.reason = verdict.checks[-1].detail  # the failed check on the caller
    return outcome


def _has_retention_ended(lease: Lease, verdict: Verdict) -> bool:
    """The timeout is left to a live keeper: only it knows when the last adapter exited."""
    if not (lease.report.is_retaining and (criteria := verdict.criteria)):
        return False
    if verdict.wrapper_processes:
        report = replace(criteria.report, retainer_seen_ticks=system.get_ticks())
        criteria = replace(criteria, report=report)
    return not is_session_open(criteria)


def _has_unattended_processes(verdict: Verdict) -> bool:
    """Whether some are spared only while they are in use, and no keeper observes that."""
    kinds = {disposition.kind for disposition in verdict.tree.spared_dispositions.values()}
    can_expire = kinds & {DispositionKind.NEEDED, DispositionKind.FINISHING}
    return bool(can_expire and verdict.criteria and not verdict.wrapper_processes)


def _build_final_event(lease: Lease, verdict: Verdict) -> TeardownFinished:
    """For a lease that has no proven process left."""
    exited = {
        identity: replace(disposition, kind=DispositionKind.EXITED)
        for identity, disposition in lease.report.dispositions.items()
        if disposition.kind in SPARED_KINDS
    }
    dispositions = exited | verdict.tree.doubted_dispositions
    return TeardownFinished(dispositions, has_spared_processes=False, is_retaining=False)


def _tear_down_directly(
    state: State,
    verified: list[VerifiedLease],
    snapshot: ProcessSnapshot,
    outcomes: dict[str, Outcome],
) -> None:
    """Update `outcomes`. The wrappers are killed last, so that each keeper still adopts orphans."""
    leases = [lease for lease, _ in verified]

    def record_targets(teardowns: Sequence[Teardown]) -> None:
        """If this process is killed, the next reaper can still prove the orphaned targets."""
        for lease, teardown in zip(leases, teardowns, strict=True):
            event = teardown.build_target_event(teardown.tree.targets)
            state.store.record_state(lease, LeaseState.CLOSING, event)

    all_criteria = [verdict.criteria for _, verdict in verified if verdict.criteria]
    take_snapshot = partial(inspection.take_snapshot, leases)
    teardowns = tear_down_trees(all_criteria, snapshot, take_snapshot, record_targets)
    wrapper_processes = _list_wrapper_processes(verified)
    for process in wrapper_processes:
        system.send_signal(process.identity, system.SIGKILL)
    _wait_for_exits(wrapper_processes, time.monotonic() + _WRAPPER_KILL_TIMEOUT_SECONDS)
    for lease, teardown in zip(leases, teardowns, strict=True):
        event, outcome = teardown.finish_teardown(), outcomes[lease.lease_id]
        has_signalled = any(each.kind in SIGNALLED_KINDS for each in event.dispositions.values())
        if outcome.action is Action.ENDED or has_signalled:
            outcome.apply_teardown(teardown)
        outcome.spared_pids = sort_pids(get_identities(teardown.tree.spared))
        event = replace(event, is_retaining=is_retaining(teardown.criteria))
        state.store.record_state(lease, outcome.state, event)


def _list_wrapper_processes(verified: list[VerifiedLease]) -> list[Process]:
    return [process for _, verdict in verified for process in verdict.wrapper_processes]


def _wait_for_wrapper(state: State, lease: Lease, verdict: Verdict, start_time: float) -> None:
    """Wait until it has finished the teardown that was requested at the monotonic `start_time`."""
    wait = partial(
        _wait_for_exits,
        verdict.wrapper_processes,
        is_exempt=partial(_is_sparing_keeper, state, lease),
    )
    if not wait(start_time + 2 * driver.QUIET_WAIT_SECONDS):
        if running := [p for p in verdict.tree.targets if system.is_alive(p.identity)]:
            _log_wait(describe_grace_wait(running, lease.policy, time.monotonic() - start_time))
        wait(start_time + get_max_teardown_seconds(lease))


def _log_wait(message: str) -> None:
    logging.getLogger(__name__).warning("%s", escape_unprintable(message))


def _is_sparing_keeper(state: State, lease: Lease, process: Process) -> bool:
    """Whether `process` is a keeper that has finished its teardown, and stays for the spared."""
    current = state.files.read_lease(lease.lease_id)
    if not current or process.identity != lease.report.keeper:
        return False
    report = current.report
    if report.unspare_requested or (report.is_session_closed and report.is_retaining):
        return False
    if report.finished_at_ms:
        return report.has_spared_processes
    return inspection.is_finished_keeper(system.processes.read_process(process.pid, 0))


def _wait_for_exits(
    processes: Iterable[Process],
    deadline: float,
    is_exempt: Callable[[Process], bool] = lambda process: False,
) -> bool:
    """Return whether each has exited, is stopped or `is_exempt` before the monotonic `deadline`."""
    for process in processes:
        interval_seconds = _MIN_POLL_INTERVAL_SECONDS
        while not is_exempt(process):
            current = system.processes.read_process(process.pid)
            is_same = current and current.identity == process.identity
            if not (current and is_same and current.state is ProcessState.RUNNING):
                break
            if time.monotonic() >= deadline:
                return False
            interval_seconds = min(interval_seconds * 1.2, _MAX_POLL_INTERVAL_SECONDS)
            time.sleep(interval_seconds)
    return True
