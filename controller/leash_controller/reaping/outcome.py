"""The result of `close` or `reap` for one lease."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from leash_launcher.lease import Lease, LeaseState, to_camel_case
from leash_process.model.disposition import SPARED_KINDS, Disposition
from leash_process.model.disposition import DispositionKind as Kind
from leash_process.model.identity import Identity
from leash_process.model.process import get_identities
from leash_process.model.report import Report
from leash_process.teardown.driver import Teardown

EXIT_REFUSED = 1
NO_TEARDOWN_OBSERVED = "no teardown was observed"


class Action(StrEnum):
    ENDED = "ended"  # the tree was torn down, or would be in a dry run
    NONE = "none"  # no process was running
    SKIPPED = "skipped"  # the lease is running, starting or foreign
    REFUSED = "refused"  # the verdict permits no signal
    INCOMPLETE = "incomplete"  # some process is left, so the lease stays `closing`


@dataclass
class Outcome:
    lease_id: str
    session_key: str
    action: Action
    state: LeaseState
    reason: str
    ended_pids: list[int] = field(default_factory=list)
    spared_pids: list[int] = field(default_factory=list)
    left_pids: list[int] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        return {to_camel_case(name): value for name, value in vars(self).items()}

    def add_ended_pids(self, pids: Iterable[int]) -> None:
        """Those that are spared or left are excluded."""
        ended = {*self.ended_pids, *pids}
        self.ended_pids = sorted(ended.difference(self.left_pids, self.spared_pids))

    def apply_report(self, report: Report) -> Self:
        """Update the three PID lists from the report's dispositions."""
        self.left_pids = sort_pids(report.select_identities(Kind.STUCK, Kind.DOUBTED))
        self.spared_pids = sort_pids(report.select_identities(*SPARED_KINDS))
        self.add_ended_pids(sort_pids(report.select_identities(Kind.ENDED, Kind.KILLED)))
        return self

    def apply_teardown(self, teardown: Teardown) -> Self:
        """Replace the planned action with the result. Call it after `finish_teardown`."""
        tree = teardown.tree
        protected = dict.fromkeys(get_identities(tree.protected), Disposition(Kind.STUCK))
        self.apply_report(Report(dispositions=teardown.report.dispositions | protected))
        self.action, self.state = Action.ENDED, LeaseState.CLOSED
        if tree.targets or protected:
            self.action, self.state = Action.INCOMPLETE, LeaseState.CLOSING
            stuck_reason = tree.targets and "some processes survived SIGKILL"
            self.reason = stuck_reason or "this command's ancestors are left"
        return self


def summarize_lease(lease: Lease) -> Outcome:
    """Return the outcome that the lease's own report records."""
    reason = lease.cause or NO_TEARDOWN_OBSERVED
    outcome = Outcome(lease.lease_id, lease.session_key, Action.NONE, lease.state, reason)
    return outcome.apply_report(lease.report)


def remove_earlier_pids(outcomes: Iterable[Outcome], leases: Iterable[Lease]) -> None:
    """Omit what a finished teardown had ended by the time that `leases` were read."""
    reports = {lease.lease_id: lease.report for lease in leases}
    for outcome in outcomes:
        if (report := reports[outcome.lease_id]).finished_at_ms:
            earlier_pids = sort_pids(report.select_identities(Kind.ENDED, Kind.KILLED))
            outcome.ended_pids = sorted(set(outcome.ended_pids).difference(earlier_pids))


def sort_pids(identities: Iterable[Identity]) -> list[int]:
    return sorted(identity.pid for identity in identities)
