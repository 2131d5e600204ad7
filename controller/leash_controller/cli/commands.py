"""The subcommands that act on named leases. Each `run_` function returns the exit status."""

__lazy_modules__ = ["leash_controller.reaping.legacy", "leash_launcher.generated.runtime"]

import json
import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict

from leash_launcher import Lease, State
from leash_launcher.generated.runtime import refresh_runtime
from leash_launcher.state_directory import validate_session_key
from leash_process import LeashError, escape_unprintable
from leash_process.model.disposition import SIGNALLED_KINDS

from ..reaping.inspection import inspect_leases
from ..reaping.kill import kill_processes
from ..reaping.legacy import close_record_file
from ..reaping.listing import list_roles, serialize_lease, serialize_log_entry
from ..reaping.outcome import EXIT_REFUSED, Action, Outcome
from ..reaping.reaper import close_leases, reap_leases
from ..reaping.spare import spare_process
from ..reaping.usage import ResourceUsage
from ..reaping.verify import PROVEN_FINDINGS
from .display import format_checks, format_log_entry, format_outcome, format_tree

_EXIT_NO_SUCH_LEASE = 3
_LOG_LEASE_COUNT = 20


def open_state(options: Namespace) -> State:
    """Sessions can be listed and closed even on a full or read-only file system."""
    return State(options.state_dir, allow_degraded=True)


def run_log(options: Namespace) -> int:
    with open_state(options) as state:
        leases = _find_leases(state, options.lease) if options.lease else _list_log_leases(state)
    if options.json:
        print(json.dumps([serialize_log_entry(lease) for lease in leases]))
    else:
        lines = [line for lease in leases for line in format_log_entry(lease)]
        _print_lines(lines or ["No teardowns."])
    return 0


def run_spare(options: Namespace) -> int:
    with open_state(options) as state:
        lease_ids = spare_process(state, options.pid)
    _print_lines(f"{lease_id[:8]} spares {options.pid}" for lease_id in lease_ids)
    return 0


def run_kill(options: Namespace) -> int:
    def print_progress(*lines: str) -> None:
        _print_lines(() if options.json else map(escape_unprintable, lines))

    number, is_port = options.target
    with open_state(options) as state:
        outcomes = kill_processes(state, number, is_port, print_progress)
    if options.json:
        print(json.dumps([outcome.as_json() for outcome in outcomes]))
    return EXIT_REFUSED if any(outcome.left_pids for outcome in outcomes) else 0


def run_verify(options: Namespace) -> int:
    with open_state(options) as state:
        [(lease, verdict)] = inspect_leases(state, _find_leases(state, options.lease)[-1:])
    usage = ResourceUsage([(lease, verdict)])
    if options.json:
        evidence = [asdict(check) for check in verdict.checks]
        print(json.dumps(serialize_lease(lease, verdict, usage) | {"evidence": evidence}))
    else:
        heading = f"Lease {lease.lease_id} ({lease.state}), session {lease.session_key}"
        print(escape_unprintable(heading))
        _print_lines(format_checks(verdict.checks))
        _print_lines(format_tree(list_roles(lease, verdict), usage, show_evidence=True))
        print(escape_unprintable(f"Verdict: {verdict.finding}; {verdict.reason}."))
    return 0 if verdict.finding in PROVEN_FINDINGS else EXIT_REFUSED


def run_close(options: Namespace) -> int:
    with open_state(options) as state:
        if options.record is None:
            leases = _find_leases(state, options.lease, True, options.spared)
            outcomes = close_leases(state, [lease.lease_id for lease in leases], options.spared)
        else:
            outcomes = [close_record_file(state, options.record)]
    return _report_outcomes(outcomes, options.json)


def run_reap(options: Namespace) -> int:
    with open_state(options) as state:
        kept = _find_leases(state, options.keep) if options.keep else []
        kept_ids = [lease.lease_id for lease in kept]
        outcomes = reap_leases(state, dry_run=options.dry_run, keep=kept_ids)
        if not options.dry_run and os.path.exists(state.wrapper_root):
            with suppress(LeashError):  # this upgrades the executables that `wrap` generated
                refresh_runtime(state)
    return _report_outcomes(outcomes, options.json, options.dry_run)


def _list_log_leases(state: State) -> list[Lease]:
    """The leases that ended last, then the open ones that have a limit hit or a signal."""
    current = (lease for lease in state.store.list_current_leases() if not lease.has_ended)
    eventful = [
        x for x in current if x.report.limit_hits or x.report.select_identities(*SIGNALLED_KINDS)
    ]
    return state.store.list_recently_ended(_LOG_LEASE_COUNT) + eventful


def _find_leases(
    state: State, name: str, is_closing: bool = False, include_sparing: bool = False
) -> list[Lease]:
    """Resolve `name` to a session key's open leases, else a lease id, that key's latest lease, or
    a unique id prefix. A lease also counts as open if `is_closing` and it retains processes, or
    if `include_sparing` and it spares any."""
    if leases := [
        lease
        for lease in state.store.list_current_leases(validate_session_key(name))
        if not lease.has_ended
        or (is_closing and lease.report.is_retaining)
        or (include_sparing and lease.report.has_spared_processes)
    ]:
        return leases
    if lease := state.files.read_lease(name) or state.store.get_latest_lease(name):
        return [lease]
    leases = state.store.list_by_prefix(name)
    if len(leases) != 1:
        problem = "several leases begin with" if leases else "no lease or session key matches"
        raise LeashError(f"{problem} {name!r}; see acp-leash ps --all", _EXIT_NO_SUCH_LEASE)
    return leases


def _report_outcomes(outcomes: list[Outcome], as_json: bool, dry_run: bool = False) -> int:
    """Print `outcomes`, and return the exit status for them."""
    if as_json:
        print(json.dumps([outcome.as_json() for outcome in outcomes]))
    else:
        _print_lines([format_outcome(each, dry_run) for each in outcomes] or ["No open leases."])
    has_failed = any(each.action in (Action.REFUSED, Action.INCOMPLETE) for each in outcomes)
    return EXIT_REFUSED if has_failed else 0


def _print_lines(lines: Iterable[str]) -> None:
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
