"""The teardown of a part of a lease's tree, while the rest lives on."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from leash_launcher import Lease, State
from leash_process.model.criteria import SubsetSelector, TreeCriteria
from leash_process.model.disposition import EXPIRING_KINDS, SIGNALLED_KINDS, Disposition
from leash_process.model.disposition import DispositionKind as Kind
from leash_process.model.events import DispositionsAssigned
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.model.process import (
    ProcessMap,
    ProcessSnapshot,
    get_earliest_boundary,
    get_identities,
)
from leash_process.reporter import print_warnings
from leash_process.teardown.driver import Teardown, get_poll_seconds, run_teardowns
from leash_process.teardown.messages import summarize_dispositions
from leash_process.teardown.signal_order import terminate_children_first

from .inspection import take_snapshot

type Dispositions = dict[Identity, Disposition]


def narrow_criteria(
    criteria: TreeCriteria,
    select_subset: SubsetSelector,
    close_boundary: Identity = NULL_IDENTITY,
    includes_spared: bool = False,
) -> TreeCriteria:
    """Return the criteria of a new teardown, whatever the lease's own teardown has reached.

    A process that is newer than `close_boundary` may be a hook.
    """
    report = criteria.report
    expiring = report.select_identities(*EXPIRING_KINDS, Kind.PROVEN)
    dispositions = {k: d for k, d in report.dispositions.items() if k not in expiring}
    for identity in report.select_identities(Kind.STUCK):  # so that it gets SIGKILL again
        dispositions[identity] = replace(dispositions[identity], kind=Kind.ENDED)
    report = replace(
        report,
        dispositions=dispositions,
        descendants=report.descendants | dict(expiring),  # they stay proven
        close_boundary=get_earliest_boundary(close_boundary, report.close_boundary),
        teardown_start_ticks=0,
        only_spared_ticks=0,
        finished_at_ms=0,
        is_session_closed=True,
        unspare_requested=includes_spared,
    )
    return replace(criteria, report=report, select_subset=select_subset, caller_start_ticks=None)


def tear_down_subset(
    state: State,
    lease: Lease,
    criteria: TreeCriteria,
    notify: Callable[..., None] = print_warnings,
    sleep: Callable[[float], object] = time.sleep,
) -> Dispositions:
    """Return when the subset has only permanently spared processes. `notify` takes lines of text.

    `criteria` are from `narrow_criteria`. If `sleep` raises, the lease's keeper can take over.
    """

    def select_stable_subset(snapshot: ProcessSnapshot, members: ProcessMap) -> ProcessMap:
        """During a grace period no signalled process leaves the subset, and no old one joins it.

        The first would get SIGTERM without SIGKILL, and the second SIGKILL without SIGTERM.
        """
        assert criteria.select_subset
        chosen = get_identities(criteria.select_subset(snapshot, members).values())
        if teardown.criteria.in_grace_period:
            signalled = teardown.report.select_identities(*SIGNALLED_KINDS)
            chosen = (chosen | signalled) - excluded
        else:
            excluded.clear()
            excluded.update(get_identities(members.values()) - chosen)
        return {pid: process for pid, process in members.items() if process.identity in chosen}

    excluded: set[Identity] = set()
    teardown = Teardown(
        replace(criteria, select_subset=select_stable_subset), [os.getpid()], notify
    )
    scan = partial(take_snapshot, [lease])
    # The lease file keeps these as STUCK, or the lease would count as closed while they live.
    recorded = {(each, Kind.KILLED) for each in lease.report.select_identities(Kind.STUCK)}
    outcome: Dispositions = {}

    def record_signals() -> None:
        """For `log`, and so that the keeper sends no second SIGTERM."""
        current = teardown.report.dispositions.items()
        signalled = ((k, d) for k, d in current if d.kind in (Kind.ENDED, Kind.KILLED))
        if changed := {k: d for k, d in signalled if (k, d.kind) not in recorded}:
            recorded.update((key, each.kind) for key, each in changed.items())
            state.files.append_event(lease.lease_id, DispositionsAssigned(changed))

    send_sigterms = partial(terminate_children_first, record_targets=record_signals)
    while True:
        stored = (state.files.read_lease(lease.lease_id) or lease).report
        known = *criteria.report.dispositions.items(), *stored.dispositions.items()
        recorded.update((key, each.kind) for key, each in known)
        teardown.merge_dispositions(stored)
        teardown.scan_processes(scan())
        outside = stored.dispositions.keys() - get_identities(teardown.tree.members)
        stuck = teardown.report.select_identities(Kind.STUCK)
        # A second scan finds what the grace period has excluded.
        if must_rescan := bool(get_identities(teardown.tree.targets) - stuck):
            run_teardowns([teardown], send_sigterms, scan, sleep)
            record_signals()
        finished = teardown.finish_teardown().dispositions
        changes = {key: each for key, each in finished.items() if key not in outside}
        outcome |= changes
        notify(*summarize_dispositions(changes, ()))
        spared_kinds = {each.kind for each in teardown.tree.spared_dispositions.values()}
        if not must_rescan and spared_kinds.isdisjoint(EXPIRING_KINDS):
            return outcome
        sleep(0 if must_rescan else get_poll_seconds(criteria.policy))
