"""A lease: the record of one launch, and its state transitions."""

__lazy_modules__ = ["collections.abc", "typing"]

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from leash_process.model.disposition import DispositionKind
from leash_process.model.entries import format_entries, parse_integer, split_entries, unescape
from leash_process.model.identity import Host
from leash_process.model.policy import DEFAULT_GRACE_SECONDS, Policy
from leash_process.model.report import Report

_DEFAULT_SPARE = ["tmux", "screen", "zellij", "ssh"]
_JSON_FIELDS = (
    *("lease_id", "gateway_instance_id", "session_key", "wrapper_root", "wrapper_path"),
    *("root_pid", "process_group_id", "command_hash", "started_at", "state", "program"),
    *("owner_pid", "keeper_pid", "grace", "spare", "ended_at", "exit_status", "cause"),
)


class LeaseState(StrEnum):
    OPEN = "open"
    CLOSING = "closing"
    CLOSED = "closed"
    LOST = "lost"

    @property
    def is_final(self) -> bool:
        return self in (LeaseState.CLOSED, LeaseState.LOST)


_FIELD_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("lease_id", "gateway_instance_id", "session_key", "program"), str),
    **dict.fromkeys(("wrapper_root", "wrapper_path", "command_hash", "front_hash"), str),
    **dict.fromkeys(("started_at", "since", "owner_pid", "depth", "ended_at"), parse_integer),
    "host": Host.parse,
    "policy": Policy.parse,
    "state": LeaseState,
}
"""By stored key, which is also the name of the field."""


@dataclass(frozen=True, kw_only=True)
class Lease:
    """docs/leases.md describes the public fields."""

    lease_id: str = ""
    gateway_instance_id: str = ""
    session_key: str = ""
    wrapper_root: str = ""
    wrapper_path: str = ""
    command_hash: str = ""
    front_hash: str = ""
    """The hash of the front's own arguments, if the front itself created the lease."""
    program: str = ""
    started_at: int = 0
    """In epoch milliseconds, as is `ended_at`."""
    since: int = 0
    """The same time in ticks, on the clock of process start times."""
    host: Host = Host("", "", "")  # noqa: RUF009
    owner_pid: int = 0
    policy: Policy = field(default_factory=Policy)
    depth: int = 0
    """The number of running leases that this one is nested in."""
    state: LeaseState = LeaseState.OPEN
    ended_at: int | None = None
    report: Report = field(default_factory=Report)
    is_locked: bool = False
    """Its launcher or its wrapper was alive when the lease was read. This is not stored."""

    def apply_entries(self, text: str) -> Lease:
        """Return the lease after the entries in `text`. Unknown and invalid ones are skipped."""
        values: dict[str, Any] = vars(self) | {"report": self.report.apply_entries(text)}
        for key, escaped_value in split_entries(text):
            try:
                value = _FIELD_PARSERS[key](unescape(escaped_value))
            except KeyError, ValueError:
                continue
            if key != "state" or not (values["state"].is_final or value is LeaseState.OPEN):
                values[key] = value
        return Lease(**values)

    def encode(self) -> str:
        return self.report.encode() + format_entries({k: getattr(self, k) for k in _FIELD_PARSERS})

    def infer_closed_state(self) -> Lease:
        """Return it as closed if its wrapper finished the teardown, and is gone or only sparing."""
        report = self.report
        is_tearing_down = self.is_locked and not report.only_spared_ticks
        is_incomplete = not report.finished_at_ms or report.select_identities(DispositionKind.STUCK)
        if self.has_ended or is_tearing_down or is_incomplete:
            return self
        return replace(self, state=LeaseState.CLOSED, ended_at=report.finished_at_ms)

    @property
    def has_ended(self) -> bool:
        return self.state.is_final

    @property
    def is_active(self) -> bool:
        """Its launcher or wrapper is alive, and it has not ended."""
        return self.is_locked and not self.has_ended

    @property
    def may_have_processes(self) -> bool:
        return not self.has_ended or self.report.has_spared_processes

    @property
    def is_archivable(self) -> bool:
        return not self.may_have_processes and not self.is_locked

    @property
    def ids(self) -> tuple[str, str]:
        return self.lease_id, self.gateway_instance_id

    @property
    def root_pid(self) -> int:
        """0 while the launch is pending."""
        return self.report.root.pid

    @property
    def process_group_id(self) -> int | None:
        return None if self.report.at_terminal else self.report.adapter.pid or None

    @property
    def keeper_pid(self) -> int | None:
        return self.report.keeper.pid or None

    @property
    def grace(self) -> float:
        return self.policy.grace_seconds

    @property
    def spare(self) -> list[str]:
        defaults = _DEFAULT_SPARE if self.policy.spares_automatically else []
        return [*defaults, *self.policy.spared_programs]

    @property
    def exit_status(self) -> int | None:
        return self.report.exit_status

    @property
    def cause(self) -> str | None:
        return self.report.cause or None

    def as_json(self) -> dict[str, object]:
        return {to_camel_case(name): getattr(self, name) for name in _JSON_FIELDS}


def restore_policy(grace: float, spare: list[str]) -> Policy:
    """The inverse of `Lease.grace` and `Lease.spare`, which are all that format 1 stored."""
    count = len(_DEFAULT_SPARE)
    names = spare[count:] if spare[:count] == _DEFAULT_SPARE else ["none", *spare]
    return Policy(None if grace == DEFAULT_GRACE_SECONDS else grace, names)


def to_camel_case(name: str) -> str:
    """Pydantic's `to_camel` would give `a2APolicy`."""
    first_word, *other_words = name.split("_")
    return first_word + "".join(map(str.capitalize, other_words))
