"""Reading the processes that some leases need for their verification, and no others."""

import os

from leash_launcher import Lease, State
from leash_process import get_epoch_ms, system
from leash_process.model import tag
from leash_process.model.events import TeardownFinished, TeardownRequested
from leash_process.model.process import Process, ProcessSnapshot
from leash_process.teardown.probes import EvidenceCollector

from . import verify
from .verify import Finding, VerificationContext, VerifiedLease, verify_lease

_FINDINGS_TO_CONFIRM = (Finding.ORPHANED, Finding.GONE, Finding.UNPROVEN)


def inspect_leases(state: State, leases: list[Lease]) -> list[VerifiedLease]:
    """`leases` are read before the snapshot, so no process that they record is too new for it."""
    return verify_leases(state, leases, build_context(state, leases))


def build_context(state: State, leases: list[Lease]) -> VerificationContext:
    system.check_prerequisites()
    snapshot, snapshot_error = None, ""
    try:
        if active := [x for x in filter(state.can_verify, leases) if x.may_have_processes]:
            snapshot = take_snapshot(active)
            for lease in (lease for lease in active if lease.front_hash):
                for process in verify.find_wrapper_candidates(lease, snapshot):
                    process.open_files = system.processes.read_open_files(process.pid)
    except OSError as error:
        snapshot, snapshot_error = None, error.strerror or str(error)
    return VerificationContext(
        host=state.host,
        instance_id=state.instance_id,
        wrapper_root=state.wrapper_root,
        caller_pid=os.getpid(),
        snapshot=snapshot,
        snapshot_error=snapshot_error,
        probe=lambda *arguments: EvidenceCollector().collect_evidence(*arguments),
    )


def verify_leases(
    state: State, leases: list[Lease], context: VerificationContext
) -> list[VerifiedLease]:
    """A lease that ended while the snapshot was taken is returned in its new state."""
    verified = []
    for lease in leases:
        if context.snapshot and not lease.report.finished_at_ms:
            lease = _infer_finished_teardown(lease, context.snapshot)
        verdict = verify_lease(lease, context)
        if not lease.has_ended and verdict.finding in _FINDINGS_TO_CONFIRM:
            fresh = reload_lease(state, lease) or lease
            if fresh.has_ended or fresh.report.finished_at_ms or fresh.is_locked != lease.is_locked:
                lease, verdict = fresh, verify_lease(fresh, context)
        verified.append((lease, verdict))
    return verified


def is_finished_keeper(process: Process | None) -> bool:
    """Whether its tag shows that it remains only for the processes that it has spared."""
    return bool(process and tag.get_role(process.tag) == tag.KEEPER_FINISHED)


def _infer_finished_teardown(lease: Lease, snapshot: ProcessSnapshot) -> Lease:
    """On a full disk, the keeper could not append its last event to the lease file."""
    if not is_finished_keeper(snapshot.find_live_process(lease.report.keeper)):
        return lease
    now_ticks, now_ms = system.get_ticks(), get_epoch_ms()
    event = TeardownFinished({}, True, only_spared_ticks=now_ticks, finished_at_ms=now_ms)
    return lease.apply_entries(event.encode()).infer_closed_state()


def get_close_request(lease: Lease) -> TeardownRequested:
    """Return what `close` has asked of `lease`. Its file may not have that yet."""
    report = lease.report
    return TeardownRequested(
        None, report.unspare_requested or None, report.is_session_closed or None
    )


def reload_lease(state: State, lease: Lease) -> Lease | None:
    """Return its stored state, with its `get_close_request` applied."""
    stored = state.store.get_lease(lease.lease_id)
    return stored and stored.apply_entries(get_close_request(lease).encode())


def take_snapshot(leases: list[Lease]) -> ProcessSnapshot:
    """If a live subreaper holds each tree, read only those trees and the caller's lineage."""
    reports = [lease.report for lease in leases]
    min_start_ticks = min(min(lease.since, lease.report.root.start_ticks) for lease in leases)
    if all(report.has_subreaper for report in reports):
        snapshot = system.processes.take_snapshot(
            min_start_ticks,
            root_pids=[report.keeper.pid for report in reports],
            extra_pids=[*(report.root.pid for report in reports), *_list_own_lineage()],
        )
        if all(snapshot.find_live_process(report.keeper) for report in reports):
            return snapshot
    return system.processes.take_snapshot(min_start_ticks)


def _list_own_lineage() -> list[int]:
    pids = [os.getpid()]
    while (p := system.processes.read_process(pids[-1])) and p.parent_pid not in (0, *pids):
        pids.append(p.parent_pid)
    return pids
