"""What a teardown tells the user."""

__lazy_modules__ = ["collections.abc"]

import time
from collections.abc import Container, Iterable

from ..model.disposition import SPARED_KINDS, Disposition
from ..model.disposition import DispositionKind as Kind
from ..model.identity import Identity
from ..model.policy import Policy
from ..model.process import Process
from ..model.programs import describe_program
from .grace import get_max_grace_seconds

_VERBS = dict.fromkeys(SPARED_KINDS, "spared") | {
    Kind.STUCK: "could not kill",
    Kind.DOUBTED: "left",
    Kind.KILLED: "killed",
    Kind.ENDED: "ended",
}
_MAX_SUMMARY_LINES = 20
_MAX_LISTED_ITEMS = 5


def summarize_dispositions(
    dispositions: dict[Identity, Disposition], agent: Container[Identity]
) -> list[str]:
    """Return a line for each program, except the part of `agent` that exited after SIGTERM."""
    groups: dict[tuple[str, str, str], list[Identity]] = {}
    for identity, disposition in sorted(dispositions.items()):
        kind = disposition.kind
        is_implied = kind in SPARED_KINDS and disposition.is_inherited
        if kind in _VERBS and not is_implied and not (kind is Kind.ENDED and identity in agent):
            program = disposition.program or disposition.process_name
            groups.setdefault((_VERBS[kind], program, disposition.reason), []).append(identity)
    lines = []
    for (verb, program, reason), identities in groups.items():
        pids = _join_items(str(identity.pid) for identity in identities)
        ports = sorted({port for identity in identities for port in dispositions[identity].ports})
        listening = f", {_join_items(f':{port}' for port in ports)}" if ports else ""
        lines.append(f"{verb} {program} (PID {pids}{listening}){': ' if reason else ''}{reason}")
    lines.sort(key=lambda line: line.startswith(_VERBS[Kind.ENDED]))
    if (omitted_count := len(lines) - _MAX_SUMMARY_LINES) > 0:
        lines[_MAX_SUMMARY_LINES:] = [f"and {omitted_count} more programs; see acp-leash log"]
    return lines


def describe_grace_wait(processes: list[Process], policy: Policy, elapsed_seconds: float) -> str:
    """`elapsed_seconds` is the time since SIGTERM."""
    latest = _format_deadline(get_max_grace_seconds(policy) - elapsed_seconds)
    subject = f"waiting for {_name_processes(processes)} to exit"
    if policy.explicit_grace_seconds is not None:
        return f"{subject}, until {latest}"
    deadline = _format_deadline(policy.linger_seconds - elapsed_seconds)
    return f"{subject}, until {deadline}; a SIGTERM handler that is busy has until {latest}"


def describe_expiry_wait(processes: list[Process], timeout_seconds: float) -> str:
    subject = f"waiting for {_name_processes(processes)} to finish or be used"
    return f"{subject}, until {_format_deadline(timeout_seconds)}"


def _name_processes(processes: list[Process]) -> str:
    return _join_items(f"{describe_program(process)} (PID {process.pid})" for process in processes)


def _join_items(items: Iterable[str]) -> str:
    listed = list(items)
    omitted_count = len(listed) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(listed[:_MAX_LISTED_ITEMS]) + suffix


def _format_deadline(remaining_seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(time.time() + remaining_seconds))
