"""`acp-leash kill`: the teardown of some processes of a lease, with their descendants."""

import os
from collections.abc import Callable

from leash_launcher import Lease, State
from leash_process import LeashError, system
from leash_process.model.criteria import SubsetSelector
from leash_process.model.identity import Identity
from leash_process.model.process import Process, ProcessMap, ProcessSnapshot, get_identities
from leash_process.model.report import Report

from .lookup import find_processes
from .outcome import EXIT_REFUSED, Action, Outcome
from .subset import narrow_criteria, tear_down_subset
from .verify import Verdict


def kill_processes(
    state: State, number: int, is_port: bool, notify: Callable[..., None]
) -> list[Outcome]:
    """Nothing is signalled if any match is refused. `notify` takes lines of text."""
    snapshot, matches = find_processes(state, number, is_port)
    for lease, verdict, process in matches:
        if refusal := _find_refusal(lease, verdict, process, snapshot):
            raise LeashError(f"PID {process.pid} {refusal}", EXIT_REFUSED)
    innermost_ids = {process.identity: lease.lease_id for lease, _, process in matches}
    keepers = {lease.report.keeper for lease in state.store.list_current_leases()}
    outcomes = []
    for lease_id, (lease, verdict, _) in {match[0].lease_id: match for match in matches}.items():
        roots = {identity for identity, each in innermost_ids.items() if each == lease_id}
        if roots and verdict.proven_criteria:
            selector = _build_subtree_selector(roots, keepers)
            criteria = narrow_criteria(verdict.proven_criteria, selector, includes_spared=True)
            report = Report(dispositions=tear_down_subset(state, lease, criteria, notify))
            outcome = Outcome(lease_id, lease.session_key, Action.ENDED, lease.state, "requested")
            if outcome.apply_report(report).left_pids:
                outcome.action, outcome.reason = Action.INCOMPLETE, "some survived SIGKILL"
            outcomes.append(outcome)
    return outcomes


def _find_refusal(
    lease: Lease, verdict: Verdict, process: Process, snapshot: ProcessSnapshot
) -> str | None:
    advice = f"of lease {lease.lease_id[:8]}; to end that, run acp-leash close {lease.lease_id[:8]}"
    if process in verdict.wrapper_processes:
        return f"is the wrapper {advice}"
    if _is_adapter(lease.report, process, snapshot):
        return f"is the adapter {advice}"
    if process.pid in snapshot.get_lineage(os.getpid()):
        return "is an ancestor of this command"
    return None if verdict.proven_criteria else f"is of an unproven lease: {verdict.reason}"


def _is_adapter(report: Report, process: Process, snapshot: ProcessSnapshot) -> bool:
    """Behind a launcher such as `npx`, the real one is a descendant that has the lease's stdin."""
    stdin = (system.processes.read_open_files(process.pid) or {}).get(0)
    shares_stdin = stdin and stdin.target == report.stdin
    candidates = snapshot.get_lineage(process.pid).values() if shares_stdin else [process]
    return report.adapter in get_identities(candidates)


def _build_subtree_selector(roots: set[Identity], keepers: set[Identity]) -> SubsetSelector:
    """It remembers each process, so that one whose parent has exited stays in the subset.

    A nested lease's keeper tears down its own tree when its front gets SIGTERM.
    """
    selected = set(roots)

    def select_subtrees(snapshot: ProcessSnapshot, members: ProcessMap) -> ProcessMap:
        subset = {}
        for pid, process in members.items():  # parents first
            is_descendant = process.parent_pid in subset and process.identity not in keepers
            if is_descendant or process.identity in selected:
                selected.add(process.identity)
                subset[pid] = process
        return subset

    return select_subtrees
