"""The tree of the calling wrapper process: the keeper, or the front after the keeper's death."""

from . import system
from .model.criteria import TreeCriteria
from .model.process import ProcessSnapshot
from .model.report import Report
from .request import LaunchRequest


def build_own_criteria(request: LaunchRequest, report: Report) -> TreeCriteria:
    is_keeper = report.keeper.pid == system.getpid()
    return TreeCriteria(
        ids=(request.lease_id, request.instance_id),
        min_start_ticks=(report.keeper if is_keeper else report.root).start_ticks,
        policy=request.policy,
        report=report,
        wrapper_identities={report.root, report.keeper},
        searches_all_processes=not (is_keeper and report.has_subreaper),
    )


def take_own_snapshot(criteria: TreeCriteria) -> ProcessSnapshot:
    root_pids = [] if criteria.searches_all_processes else [system.getpid()]
    return system.processes.take_snapshot(criteria.min_start_ticks, root_pids)
