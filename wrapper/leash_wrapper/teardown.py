"""The wrapper's teardown of its own tree: by the keeper, or by the front if the keeper has died."""

__lazy_modules__ = [
    "collections.abc",
    "leash_process.model.events",
    "leash_process.system.contract",
    "leash_process.teardown.messages",
]

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from leash_process import get_epoch_ms, system
from leash_process.model import tag
from leash_process.model.disposition import EXPIRING_KINDS
from leash_process.model.disposition import DispositionKind as Kind
from leash_process.model.events import RetainerExited, TeardownFinished
from leash_process.model.keeper_event import KeeperEvent
from leash_process.model.process import ProcessSnapshot
from leash_process.model.report import Report
from leash_process.own_tree import build_own_criteria, take_own_snapshot
from leash_process.reporter import Reporter, print_warnings
from leash_process.request import LaunchRequest
from leash_process.system.contract import KeeperProcess
from leash_process.teardown.driver import (
    SnapshotSource,
    Teardown,
    get_poll_seconds,
    run_teardowns,
    settle_teardowns,
)
from leash_process.teardown.messages import summarize_dispositions
from leash_process.teardown.signal_order import terminate_parents_first
from leash_process.teardown.suspension import is_retainer_alive, is_retaining, is_session_open

_MAX_RECORDED_HANDLERS = 100  # the report must fit in a pipe
_AGENT_EXIT_TIMEOUT_SECONDS = 0.5
_AGENT_EXIT_POLL_SECONDS = 0.05
_FIELDS_OF_OTHER_WRITERS = (
    *("unspare_requested", "is_session_closed"),
    *("session_record", "session_open_marker", "session_retainer"),
)


class WrapperTeardown:
    def __init__(self, request: LaunchRequest, reporter: Reporter) -> None:
        self._reporter, report = reporter, reporter.get_report()
        # If this keeper has just reaped the adapter, no unrelated process has had the time to get
        # its PID, start a session, fork and exit.
        self._is_keeper = report.keeper.pid == system.getpid()
        just_reaped = self._is_keeper and report.exit_status is not None
        criteria = replace(build_own_criteria(request, report), owns_session_id=just_reaped)
        self._teardown = Teardown(criteria, [system.getpid(), report.root.pid], print_warnings)

    def terminate_tree(self, sleep: Callable[[float], object] = time.sleep) -> None:
        """Return when only spared processes are left. `sleep` may return early."""
        teardown = self._teardown
        self._scan_processes()
        teardown.criteria = replace(teardown.criteria, owns_session_id=False)
        deadline = time.monotonic() + _AGENT_EXIT_TIMEOUT_SECONDS
        while self._is_agent_exiting() and time.monotonic() < deadline:
            sleep(_AGENT_EXIT_POLL_SECONDS)
            self._scan_processes()
        run_teardowns([teardown], self._send_sigterms, self._take_snapshot, sleep)
        if not self._is_keeper:
            settle_teardowns([teardown], self._send_sigterms, self._take_snapshot)
        sleep(0)  # the keeper reaps the adapter in here, and reports its status
        event = self._finish_teardown()
        dispositions = teardown.report.dispositions
        print_warnings(*summarize_dispositions(dispositions, teardown.criteria.agent_identities))
        teardown.report = replace(teardown.report, finished_at_ms=get_epoch_ms())
        self._reporter.send_event(replace(event, finished_at_ms=teardown.report.finished_at_ms))

    def monitor_spared_processes(self, keeper: KeeperProcess) -> None:
        """Terminate each when its sparing expires. Return when none is left."""
        teardown = self._teardown
        if not teardown.report.has_spared_processes:
            return  # with the pipes open, so that EOF on them means that the keeper has exited
        if teardown.report.tag:  # for the reaper, in case the lease file could not grow
            system.set_tag(0, teardown.report.tag | tag.KEEPER_FINISHED)
        self._reporter.close_pipes()
        poll_seconds = get_poll_seconds(teardown.criteria.policy)
        while teardown.report.has_spared_processes:
            can_expire = teardown.report.select_identities(*EXPIRING_KINDS)
            # The SIGTERM of `close --spared` may have been consumed during a grace period.
            is_unspared = self._read_lease_file().unspare_requested
            polls = can_expire or teardown.criteria.searches_all_processes
            keeper.wait_for_spared(0 if is_unspared else poll_seconds if polls else None)
            while self._is_only_retaining() and not keeper.is_tree_empty():
                keeper.wait_for_spared(poll_seconds)
            self._scan_processes()
            if teardown.tree.targets or not teardown.tree.spared:
                sleep = keeper.wait_for_events
                run_teardowns([teardown], self._send_sigterms, self._take_snapshot, sleep)
            event = self._finish_teardown()
            has_changed = event.is_retaining != self._reporter.get_report().is_retaining
            if has_changed or event.dispositions or not event.has_spared_processes:
                self._reporter.send_event(event)

    def _finish_teardown(self) -> TeardownFinished:
        event = self._teardown.finish_teardown()
        return replace(event, is_retaining=is_retaining(self._teardown.criteria))

    def _is_only_retaining(self) -> bool:
        """If so, no scan is needed: nothing expires while the session is open."""
        self._merge_lease_file()
        criteria = self._teardown.criteria
        kinds = {disposition.kind for disposition in criteria.report.dispositions.values()}
        needs_scan = criteria.searches_all_processes or criteria.report.unspare_requested
        is_retained = kinds.intersection(EXPIRING_KINDS) == {Kind.RETAINED}
        return is_retained and not needs_scan and is_session_open(criteria)

    def _send_sigterms(self, teardowns: Sequence[Teardown], take_snapshot: SnapshotSource) -> None:
        """If this process dies while it waits for the handlers, they must not get a second one."""
        terminate_parents_first(teardowns, take_snapshot)
        if handlers := [p for p in self._teardown.tree.targets if p.handles_sigterm]:
            event = self._teardown.build_target_event(handlers[:_MAX_RECORDED_HANDLERS])
            self._reporter.send_event(event)

    def _is_agent_exiting(self) -> bool:
        """After EOF on stdin, part of the agent may be about to start its hooks.

        That is one whose adapter has exited cleanly, or a runnable one that SIGTERM would kill.
        """
        report, tree = self._teardown.report, self._teardown.tree
        is_requested = report.cause == KeeperEvent.TERMINATION_REQUESTED
        return bool(report.close_boundary.start_ticks) and any(
            (report.exit_status == 0 and p.stdin and p.stdin.target != report.stdin)
            or (
                not (is_requested or p.handles_sigterm)
                and system.processes.read_counters(p.pid).is_runnable
            )
            for p in tree.targets
            if p.pid in tree.agent_pids
        )

    def _scan_processes(self) -> None:
        self._merge_lease_file()
        self._teardown.scan_processes(self._take_snapshot())

    def _merge_lease_file(self) -> None:
        """Merge what launchers, `spare PID`, `close` and the controller have written to it."""
        stored, teardown = self._read_lease_file(), self._teardown
        teardown.merge_dispositions(stored)
        fields = {name: getattr(stored, name) for name in _FIELDS_OF_OTHER_WRITERS}
        if stored.close_boundary.start_ticks:
            fields["close_boundary"] = stored.close_boundary
        is_own_adapter_last = not teardown.report.retainer_seen_ticks  # in the first scan
        if stored.session_record and (is_own_adapter_last or is_retainer_alive(stored)):
            fields["retainer_seen_ticks"] = system.get_ticks()
        elif teardown.report.retainer_seen_ticks > self._reporter.get_report().retainer_seen_ticks:
            self._reporter.send_event(RetainerExited(teardown.report.retainer_seen_ticks))
        teardown.report = replace(teardown.report, **fields)

    def _read_lease_file(self) -> Report:
        return Report().apply_entries(self._reporter.read_lease_file())

    def _take_snapshot(self) -> ProcessSnapshot:
        return take_own_snapshot(self._teardown.criteria)
