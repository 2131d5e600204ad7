"""Closing an agent that has an acpx record and no lease. Any mismatch is a refusal."""

import os
import re
import time
from dataclasses import replace
from pathlib import Path

from leash_launcher import State
from leash_launcher.lease import LeaseState
from leash_process import TICKS_PER_SECOND, system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.policy import Policy
from leash_process.model.process import ProcessSnapshot
from leash_process.model.report import Report
from leash_process.request import LAUNCHER_FLAG, LEASE_FLAG
from leash_process.title import is_title_of_command

from .outcome import Action, Outcome
from .reaper import close_leases, tear_down_trees
from .records import AcpxRecord, RecordError, read_record

# acpx records the time just after the spawn, so the agent is slightly older than its record.
_MIN_START_OFFSET_SECONDS, _MAX_START_OFFSET_SECONDS = -5.0, 0.1
_NPM_EXEC_COMMAND = re.compile(
    r"""(?:[^\0]*/)? (?:npx|npm\0exec)
    (?:\0(?: -[yq] | --(?:yes|no|no-install|quiet|silent|offline|prefer-offline|prefer-online)
           | (?:-p|--package)\0[^\0]+ | --[a-z-]+=[^\0]* ))*+
    (?:\0--)? \0(?P<operands>[^-].*)""",
    re.VERBOSE | re.DOTALL,
)
"""For a NUL-joined argv. An unknown option does not match, since it may take a value."""
_SCOPED_PACKAGE_SPEC = re.compile(r"@[\w.-]+/(?P<name>[\w.-]+)(?:@\S+)?")


def close_record_file(state: State, path: str | os.PathLike[str]) -> Outcome:
    try:
        return close_record(state, read_record(Path(path)))
    except RecordError as error:
        return Outcome("", Path(path).stem, Action.REFUSED, LeaseState.OPEN, str(error))


def close_record(state: State, record: AcpxRecord) -> Outcome:
    snapshot = system.processes.take_snapshot(0)
    root = snapshot.by_pid.get(record.pid or 0)
    if record.pid is None or (record.pid > 1 and (root is None or root.is_zombie)):
        reason = "the record's agent is not running"
        return Outcome("", record.path.stem, Action.NONE, LeaseState.LOST, reason)
    clock_origin_seconds = time.time() - system.get_ticks() / TICKS_PER_SECOND
    reason = find_refusal_reason(record, snapshot, clock_origin_seconds, os.getpid())
    outcome = Outcome("", record.path.stem, Action.REFUSED, LeaseState.OPEN, reason)
    if reason or root is None:
        return outcome
    root.open_files = system.processes.read_open_files(root.pid)
    if LAUNCHER_FLAG in root.argv or root.holds_lease_file:
        leases = state.store.list_current_leases()
        lease_ids = [lease.lease_id for lease in leases if lease.report.root == root.identity]
        outcome.reason = f"PID {root.pid} is a wrapper of another state directory"
        return next(iter(close_leases(state, lease_ids)), outcome)

    criteria = TreeCriteria(
        ids=("", ""),
        min_start_ticks=root.start_ticks,
        policy=Policy(),
        report=Report(adapter=root.identity),
        wrapper_identities=set(),
        searches_all_processes=False,
    )
    [teardown] = tear_down_trees(
        [criteria], snapshot, lambda: system.processes.take_snapshot(root.start_ticks)
    )
    teardown.finish_teardown()
    return replace(outcome, reason="the record agrees with the live agent").apply_teardown(teardown)


def find_refusal_reason(
    record: AcpxRecord, snapshot: ProcessSnapshot, clock_origin_seconds: float, caller_pid: int
) -> str:
    """Return why the record's PID must not be signalled, or "" if it may be. A pure function.

    `clock_origin_seconds` is the epoch time of tick 0.
    """
    root = snapshot.by_pid.get(record.pid or 0)
    if root is None or root.pid <= 1:
        return f"the record holds the impossible PID {record.pid}"
    if root.pid in snapshot.get_lineage(caller_pid):
        return f"PID {root.pid} is this command or one of its ancestors"
    if record.started_at_seconds is None:
        return "the record has no agent_started_at, and a PID alone proves nothing"
    offset = clock_origin_seconds + root.start_ticks / TICKS_PER_SECOND - record.started_at_seconds
    if not _MIN_START_OFFSET_SECONDS <= offset <= _MAX_START_OFFSET_SECONDS:
        return f"PID {root.pid} is not the record's agent: its start is off by {offset:+.1f} s"
    is_front = bool(root.argv) and is_title_of_command(root.argv[0], record.argv)
    argv = record.argv if is_front or _matches_npm_title(record.argv, root.argv) else root.argv
    if not _matches_command(record.argv, argv):
        return f"PID {root.pid} does not run the record's command"
    wrapper_root = f"{record.path.parent.parent.as_posix()}/acpx/"
    has_lease_flag = LEASE_FLAG in argv and LAUNCHER_FLAG not in argv
    is_generated = has_lease_flag or any(path.endswith("-acp-wrapper.mjs") for path in argv[:2])
    if is_generated and not any(Path(p).as_posix().startswith(wrapper_root) for p in argv[:2]):
        return f"PID {root.pid} is a generated wrapper from outside {wrapper_root}"
    return ""


def _matches_command(stored_argv: list[str], live_argv: list[str]) -> bool:
    """A script's live argv starts with its interpreter, and has the script's full path."""
    for index in range(3):
        program, *arguments = live_argv[index:] or [""]
        is_found_on_path = "/" not in stored_argv[0] and program.endswith(f"/{stored_argv[0]}")
        if arguments == stored_argv[1:] and (program == stored_argv[0] or is_found_on_path):
            return True
    return False


def _matches_npm_title(stored_argv: list[str], live_argv: list[str]) -> bool:
    """npm overwrites its argv with `npm exec OPERAND…`, without its options, and pads with NULs.

    acpx records `npx @scope/NAME@RANGE` for a built-in agent, but runs the package's NAME.
    """
    if not (command := _NPM_EXEC_COMMAND.fullmatch("\0".join(stored_argv))):
        return False
    operands, title = command["operands"].replace("\0", " "), " ".join(filter(None, live_argv))
    package = _SCOPED_PACKAGE_SPEC.fullmatch(operands)
    return title in (f"npm exec {operands}", package and f"npm exec {package['name']}")
