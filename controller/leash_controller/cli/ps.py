"""`acp-leash ps`: the leases with their resource use, once or periodically."""

__lazy_modules__ = ["leash_controller.acp.vendors"]

import json
import shutil
import sys
import time
from argparse import Namespace

from leash_launcher import State
from leash_launcher.store.leases import RETENTION_MS
from leash_process import get_epoch_ms

from ..acp.vendors import VENDORS
from ..reaping.inspection import build_context, verify_leases
from ..reaping.listing import (
    ProxySessions,
    find_sessions,
    serialize_lease,
    serialize_sessions,
    serialize_unmanaged,
)
from ..reaping.proxy_status import read_statuses
from ..reaping.unmanaged import find_unmanaged
from ..reaping.usage import ResourceUsage, sum_cpu_seconds
from ..reaping.verify import PROVEN_FINDINGS, VerifiedLease
from .commands import open_state
from .display import format_leases, format_unmanaged

_REFRESH_INTERVAL_SECONDS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_UNMANAGED_HINT = "`acp-leash ps --unmanaged` lists agents that have no lease, and their leftovers."


def run_ps(options: Namespace) -> int:
    cpu_samples: dict[str, tuple[float, float]] = {}
    while True:
        with open_state(options) as state:  # a degraded store must not stay open between refreshes
            if options.unmanaged:
                lines = _describe_unmanaged(state, options)
            else:
                lines = _describe_leases(state, options, cpu_samples)
        lines = _format_frame(lines) if options.watch and not options.json else lines
        print("\n".join(lines), flush=True)
        if not options.watch:
            return 0
        time.sleep(_REFRESH_INTERVAL_SECONDS)


def _describe_unmanaged(state: State, options: Namespace) -> list[str]:
    programs = [*VENDORS, *(program for each in VENDORS.values() for program in each.programs)]
    variables = [each.session_variable for each in VENDORS.values() if each.session_variable]
    trees = find_unmanaged(state, programs, variables)
    usage = ResourceUsage([], (process for tree in trees for process in tree.processes))
    if options.json:
        return [json.dumps([serialize_unmanaged(tree, usage) for tree in trees])]
    return [*format_unmanaged(trees, usage)] if trees else ["No unmanaged agents or leftovers."]


def _describe_leases(
    state: State, options: Namespace, cpu_samples: dict[str, tuple[float, float]]
) -> list[str]:
    """`cpu_samples` has, by lease id, the time and CPU seconds of the last call. It is updated."""
    verified, sessions = _list_leases(state, include_ended=options.all)
    usage, now = ResourceUsage(verified), time.monotonic()
    if options.json:
        rows = [
            serialize_lease(x, v, usage) | {"sessions": serialize_sessions(sessions[x.lease_id])}
            for x, v in verified
        ]
        return [json.dumps(rows)]
    previous = cpu_samples.copy()
    cpu_samples.clear()
    cpu_samples |= {x.lease_id: (now, sum_cpu_seconds(v.owned_processes)) for x, v in verified}
    cores_used = {
        lease_id: max(0, cpu_samples[lease_id][1] - seconds) / (now - sample_time)
        for lease_id, (sample_time, seconds) in previous.items()
        if lease_id in cpu_samples
    }
    lines = format_leases(verified, usage, cores_used, sessions, options.all)
    return [*lines] if verified else ["No open leases.", _UNMANAGED_HINT]


def _list_leases(
    state: State, include_ended: bool
) -> tuple[list[VerifiedLease], dict[str, ProxySessions]]:
    """Return them with their sessions by lease id. A proxy's latest lease may have ended."""
    cutoff_ms = get_epoch_ms() - RETENTION_MS  # for foreign leases, whose end is never observed
    leases = state.store.list_all_leases() if include_ended else state.store.list_current_leases()
    leases = [lease for lease in leases if lease.started_at > cutoff_ms or state.can_verify(lease)]
    statuses = read_statuses(state)
    missing_ids = {status.lease_id for status in statuses} - {lease.lease_id for lease in leases}
    leases += filter(None, map(state.store.get_lease, sorted(missing_ids)))
    context = build_context(state, leases)
    verified = verify_leases(state, leases, context)
    sessions = {x.lease_id: find_sessions(x, v, context.snapshot, statuses) for x, v in verified}
    return [
        (lease, verdict)
        for lease, verdict in verified
        if include_ended
        or not lease.has_ended
        or verdict.finding in PROVEN_FINDINGS
        or sessions[lease.lease_id].sessions
    ], sessions


def _format_frame(lines: list[str]) -> list[str]:
    """On a terminal, replace the previous frame, and truncate to its height but keep the total."""
    if not sys.stdout.isatty():
        return [*lines, ""]
    height = max(3, shutil.get_terminal_size().lines - 1)
    if len(lines) > height:
        lines = [*lines[: height - 2], f"… {len(lines) - height + 1} more lines", lines[-1]]
    return [_CLEAR_SCREEN + lines[0], *lines[1:]]
