"""Formatting leases, trees and verdicts as lines of text."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from leash_launcher.lease import Lease, LeaseState
from leash_process import escape_unprintable, get_epoch_ms
from leash_process.model.keeper_event import KeeperEvent
from leash_process.model.limits import Resource, format_size
from leash_process.model.process import Process, ProcessState
from leash_process.model.programs import describe_program

from ..reaping.listing import (
    DispositionJson,
    ProxySessions,
    Role,
    RoleRow,
    list_roles,
    serialize_dispositions,
    serialize_hits,
    serialize_holds,
)
from ..reaping.outcome import NO_TEARDOWN_OBSERVED, Action, Outcome
from ..reaping.unmanaged import UnmanagedTree
from ..reaping.usage import ResourceUsage, sum_cpu_seconds
from ..reaping.verify import Check, VerifiedLease

_MAX_LISTED_SESSIONS = 20  # besides those that have a hold or a process of their own
_MAX_LISTED_OWNERS = 3
_GREEN, _YELLOW, _RED, _DIM = "32", "33", "31", "2"
_COLOR_CODES = {
    **dict.fromkeys(("running", "yes", "ended"), _GREEN),
    **dict.fromkeys(
        ("starting", "closing", "orphaned", "spared", "doubted", "held", "killed", "limit"), _YELLOW
    ),
    **dict.fromkeys(("no", "unproven", "refused", "incomplete"), _RED),
    **dict.fromkeys(("closed", "lost", "gone", "foreign", "skipped", "n/a"), _DIM),
}
_CAUSE_DESCRIPTIONS: dict[str, str] = {
    KeeperEvent.FRONT_DIED: "stopped from outside, as when an editor kills its agent"
}


type _GroupKey = tuple[str, tuple[str, ...], int | None]
"""Siblings share a line if they have the same program, annotations and optional PID."""


def format_leases(
    verified: Sequence[VerifiedLease],
    usage: ResourceUsage,
    cores_used: Mapping[str, float],
    sessions: Mapping[str, ProxySessions] | None = None,
    lists_all_sessions: bool = False,
) -> Iterator[str]:
    """`cores_used` has each lease's CPU load since the previous refresh, by lease id."""
    rows = [("LEASE", "STATE", "AGE", "MEMORY", "CPU", "OWNER", "PROGRAM", "SESSION")]
    for lease, verdict in verified:
        state = verdict.finding if lease.state is LeaseState.OPEN else lease.state
        age = _format_age((get_epoch_ms() - lease.started_at) // 1000)
        memory = _format_memory(usage, verdict.owned_processes)
        cpu = _format_cpu_time(verdict.owned_processes)
        cpu += f" {cores_used[lease.lease_id]:.0%}" if lease.lease_id in cores_used else ""
        names = usage.get_owner_program(lease, verdict) or "-", lease.program, lease.session_key
        rows.append((lease.lease_id[:8], state, age, memory, cpu, *names))
    heading, *lines = _format_table(rows, colored_column=1)
    yield heading
    for (lease, verdict), line in zip(verified, lines, strict=True):
        yield line
        if (limits := lease.policy.limits) and not lease.has_ended:
            resources = (resource for resource in Resource if getattr(limits, resource))
            options = (f"--max-{each} {limits.format_limit(each)}" for each in resources)
            enforcer = escape_unprintable(lease.report.limit_enforcer or "nothing yet")
            charged = format_size(usage.sum_charged_bytes(verdict.tree.members))
            suffix = f"; {charged} counted" if limits.memory else ""
            yield f"  {' '.join(options)}, held by {enforcer}{suffix}"
        yield from (f"  awake: {escape_unprintable(x['reason'])}" for x in serialize_holds(lease))
        proxy = (sessions or {}).get(lease.lease_id, ProxySessions())
        yield from _format_sessions(list_roles(lease, verdict), usage, proxy, lists_all_sessions)
    members = {process for _, verdict in verified for process in verdict.tree.members}
    note = f" ({format_size(usage.sum_charged_bytes(members))} as --max-memory counts)"
    yield _format_total(len(verified), "lease", usage, note)


def format_unmanaged(trees: Sequence[UnmanagedTree], usage: ResourceUsage) -> Iterator[str]:
    rows = [("KIND", "AGE", "MEMORY", "DIRECTORY", "EVIDENCE")]
    for tree in trees:
        age, memory = _format_age(tree.age_seconds), _format_memory(usage, tree.processes)
        rows.append((tree.origin.kind, age, memory, tree.directory, tree.origin.evidence))
    heading, *lines = _format_table(rows, colored_column=0)
    yield heading
    for tree, line in zip(trees, lines, strict=True):
        yield line
        yield from format_tree([(p, Role.DESCENDANT, "") for p in tree.processes], usage)
    yield _format_total(len(trees), "tree", usage)


def _format_total(count: int, noun: str, usage: ResourceUsage, memory_note: str = "") -> str:
    processes = list(usage.processes.values())
    return (
        f"Total: {count} {noun}{'s' * (count != 1)}, "
        f"{len(processes)} process{'es' * (len(processes) != 1)}, "
        f"{_format_memory(usage, processes)}{memory_note}, CPU {_format_cpu_time(processes)}"
    )


def _format_sessions(
    rows: list[RoleRow], usage: ResourceUsage, proxy: ProxySessions, lists_all: bool
) -> Iterator[str]:
    """The processes of no session, those of each session, then those that several may own."""
    groups: dict[frozenset[str], list[RoleRow]] = {}
    for row in rows:
        groups.setdefault(proxy.owners.get(row[0].pid, frozenset()), []).append(row)
    yield from format_tree(groups.pop(frozenset(), []), usage)
    now_ms, omitted_counts = get_epoch_ms(), Counter[str]()
    by_recency = sorted(proxy.sessions, key=lambda s: -(s.idle_since_ms or now_ms))
    for index, session in enumerate(by_recency):
        own_rows = groups.pop(frozenset([session.session_id]), [])
        if not (lists_all or index < _MAX_LISTED_SESSIONS or own_rows or session.holds):
            omitted_counts[session.state] += 1
            continue
        age = _format_age((now_ms - session.idle_since_ms) // 1000) if session.idle_since_ms else ""
        title = session.title and f'"{session.title}"'
        words = session.session_id, session.state, age, session.cwd, title
        yield f"  session {escape_unprintable(' '.join(filter(None, words)))}"
        yield from (f"    awake: {escape_unprintable(hold['reason'])}" for hold in session.holds)
        yield from format_tree(own_rows, usage, indent="    ")
    if omitted_counts:
        counts = ", ".join(f"{count} {state}" for state, count in omitted_counts.items())
        yield f"  more sessions: {escape_unprintable(counts)}; --all lists them"
    for owner_ids, shared_rows in groups.items():
        names = f": {', '.join(sorted(owner_ids))}" if len(owner_ids) <= _MAX_LISTED_OWNERS else ""
        yield f"  any of {len(owner_ids)} sessions{escape_unprintable(names)}"
        yield from format_tree(shared_rows, usage, indent="    ")


def format_tree(
    rows: list[RoleRow], usage: ResourceUsage, show_evidence: bool = False, indent: str = "  "
) -> Iterator[str]:
    """Similar siblings share a line, and their children count as siblings.

    With `show_evidence`, each process has its own line, with the reason that it is listed.
    """
    listed_pids = {process.pid for process, _, _ in rows}
    children: dict[int | None, list[tuple[Process, _GroupKey]]] = {}
    for process, role, reason in rows:
        program = "acp-leash" if role in (Role.FRONT, Role.KEEPER) else describe_program(process)
        annotations = [] if role is Role.DESCENDANT else [f"[{_colorize_word(role)}]"]
        if process.state is ProcessState.STOPPED:
            annotations.append("(stopped)")
        if show_evidence or role is Role.SPARED:
            annotations.append(f"- {escape_unprintable(reason)}")
        key = program, tuple(annotations), process.pid if show_evidence else None
        parent_pid = process.parent_pid if process.parent_pid in listed_pids else None
        children.setdefault(parent_pid, []).append((process, key))

    stack: list[tuple[_GroupKey, list[Process], str, bool]] = []  # recursion could overflow

    def push_children(parent_pids: Iterable[int | None], indent: str) -> None:
        groups: dict[_GroupKey, list[Process]] = {}
        for process, key in (child for pid in parent_pids for child in children.get(pid, ())):
            groups.setdefault(key, []).append(process)
        stack.extend((key, groups[key], indent, i == 0) for i, key in enumerate(reversed(groups)))

    push_children([None], indent)
    while stack:
        (program, suffixes, _), group, indent, is_last = stack.pop()
        largest = max(group, key=lambda process: usage.sum_memory_bytes([process]))
        words = [str(largest.pid), escape_unprintable(program)]
        words += [f"x{len(group)}"] if len(group) > 1 else []
        words += [_format_memory(usage, group)]
        words += [_format_cpu_time(group)] if sum_cpu_seconds(group) >= 0.1 else []
        words += [f":{port}" for port in usage.list_ports(group)]
        yield f"{indent}{'└─' if is_last else '├─'} {' '.join([*words, *suffixes])}"
        push_children((process.pid for process in group), indent + ("   " if is_last else "│  "))


def format_log_entry(lease: Lease) -> Iterator[str]:
    timestamp = _format_local_time("%Y-%m-%d %H:%M:%S", lease.ended_at or lease.started_at)
    status = "" if lease.exit_status is None else f", status {lease.exit_status}"
    cause = lease.cause or (NO_TEARDOWN_OBSERVED if lease.has_ended else "it has not ended")
    cause = _CAUSE_DESCRIPTIONS.get(cause, cause)
    summary = escape_unprintable(f"{lease.program} {lease.session_key}: {cause}{status}")
    yield f"{timestamp} {lease.lease_id[:8]} {_colorize_word(lease.state)} {summary}"
    for hit in serialize_hits(lease):
        timestamp = _format_local_time("%H:%M:%S", hit["at"])
        yield f"  {_colorize_word('limit')} {timestamp} {escape_unprintable(hit['message'])}"
    groups: dict[tuple[str, str, str | None, str], list[DispositionJson]] = {}
    for row in serialize_dispositions(lease):
        key = row["fate"], row["program"], row["directory"], row["reason"]
        groups.setdefault(key, []).append(row)
    for (kind, program, directory, reason), rows in groups.items():
        subject = f"PID {rows[0]['pid']}" if len(rows) == 1 else f"{len(rows)} processes"
        ports = sorted({port for row in rows for port in row["ports"]})
        detail = f"{program} ({subject}{''.join(f', :{port}' for port in ports)})"
        detail += f" in {directory}" if directory else ""
        detail += f": {reason}" if reason else ""
        yield f"  {_colorize_word(kind)} {escape_unprintable(detail)}"


def format_checks(checks: Sequence[Check]) -> list[str]:
    words = {True: "yes", False: "no", None: "n/a"}
    return _format_table([(words[c.passed], c.name, c.detail) for c in checks], colored_column=0)


def format_outcome(outcome: Outcome, dry_run: bool = False) -> str:
    """An outcome without an action may list the PIDs that an earlier teardown ended."""
    ended_pids = [] if outcome.action is Action.NONE else outcome.ended_pids
    pids_by_verb = {
        "would end" if dry_run else "ended": ended_pids,
        "spared": outcome.spared_pids,
        "left": outcome.left_pids,
    }
    details = "".join(
        f"; {verb} {', '.join(map(str, pids))}" for verb, pids in pids_by_verb.items() if pids
    )
    result = outcome.state if outcome.action in (Action.NONE, Action.ENDED) else outcome.action
    name = outcome.lease_id[:8] or escape_unprintable(outcome.session_key)
    reason = _CAUSE_DESCRIPTIONS.get(outcome.reason, outcome.reason)
    return f"{name} {_colorize_word(result)}: {escape_unprintable(reason)}{details}"


def _format_table(rows: Sequence[Sequence[str]], colored_column: int) -> list[str]:
    rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            (_colorize_word(cell) if index == colored_column else cell)
            + " " * (widths[index] - len(cell))
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _colorize_word(word: str) -> str:
    if word in _COLOR_CODES and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{_COLOR_CODES[word]}m{word}\x1b[0m"
    return word


def _format_memory(usage: ResourceUsage, processes: list[Process]) -> str:
    size_bytes = usage.sum_memory_bytes(processes)
    return format_size(size_bytes) if size_bytes else "-"


def _format_cpu_time(processes: list[Process]) -> str:
    minutes, seconds = divmod(sum_cpu_seconds(processes), 60)
    if minutes:
        return f"{minutes:.0f}m{int(seconds):02}s"
    return f"{seconds:.1f}s" if processes else "-"


def _format_local_time(pattern: str, epoch_ms: int) -> str:
    return time.strftime(pattern, time.localtime(epoch_ms / 1000))


def _format_age(seconds: int) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds}{unit}"
    return f"{max(seconds, 0)}s"
