import time

from .. import system
from ..model.membership import select_tree
from ..model.process import Process
from ..model.report import Report
from ..own_tree import build_own_criteria, take_own_snapshot
from ..request import LaunchRequest
from .victims import VictimRank

_MAX_AGE_SECONDS = 20.0


class MemberCache:
    """The members of the keeper's running tree: a cheap estimate, and the proof on demand."""

    def __init__(self, request: LaunchRequest) -> None:
        self._request = request
        self._seen_pids: set[int] = set()
        self._member_pids: set[int] = set()
        self._expiry_time = 0.0

    def estimate_member_pids(self, report: Report) -> set[int]:
        """Reads each process only when it first appears. The result never permits a signal."""
        keeper, ids = report.keeper, (self._request.lease_id, self._request.instance_id)
        current_pids = set(system.meter.list_candidate_pids(keeper.pid))
        if time.monotonic() >= self._expiry_time:
            self.prove_members(report)
        else:
            self._member_pids &= current_pids
            new_pids = current_pids - self._seen_pids
            new = (system.processes.read_process(pid, keeper.start_ticks) for pid in new_pids)
            for p in sorted(filter(None, new), key=lambda p: (p.start_ticks, p.pid)):
                is_child = p.parent_pid == keeper.pid or p.parent_pid in self._member_pids
                if is_child or p.ids == ids or p.session_id == report.adapter.pid:
                    self._member_pids.add(p.pid)
        self._seen_pids = current_pids
        return self._member_pids

    def prove_members(self, report: Report) -> dict[Process, VictimRank]:
        """By the same evidence as a teardown. The spared are those that `ps` shows as such."""
        criteria = build_own_criteria(self._request, report)
        caller_pids = [system.getpid(), report.root.pid]
        tree = select_tree(criteria, take_own_snapshot(criteria), caller_pids)
        ranks = {
            p: VictimRank.ADAPTER if p.identity == report.adapter else VictimRank.UNSPARED
            for p in tree.targets
        } | dict.fromkeys(tree.spared, VictimRank.SPARED)
        self._member_pids = {process.pid for process in ranks}
        self._expiry_time = time.monotonic() + _MAX_AGE_SECONDS
        return ranks
