"""Typed events, which are appended to a lease file or sent on a report pipe.

Each field of an event sets the `Report` field of the same name; a dict is merged, and None
changes nothing.
"""

from dataclasses import dataclass

from .disposition import Disposition
from .identity import Identity
from .report import LimitHits, encode_fields

_MAX_EVENT_LENGTH = 48_000  # an event must fit in a pipe that has no active reader


class Event:
    def encode(self) -> str:
        return encode_fields(vars(self), _MAX_EVENT_LENGTH)


@dataclass(frozen=True)
class LimitReached(Event):
    limit_hits: LimitHits


@dataclass(frozen=True)
class DescendantsRecorded(Event):
    descendants: dict[int, int]
    """A start time of 0 removes the PID."""


@dataclass(frozen=True)
class CloseStarted(Event):
    close_boundary: Identity


@dataclass(frozen=True)
class HoldsChanged(Event):
    session_holds: str


@dataclass(frozen=True)
class SessionSuspended(Event):
    session_retainer: Identity


@dataclass(frozen=True)
class RetainerExited(Event):
    retainer_seen_ticks: int


@dataclass(frozen=True)
class TeardownRequested(Event):
    """By `close` or `reap`. `cause` is None if the lease already has one."""

    cause: str | None
    unspare_requested: bool | None
    is_session_closed: bool | None = None


@dataclass(frozen=True)
class DispositionsAssigned(Event):
    dispositions: dict[Identity, Disposition]


@dataclass(frozen=True)
class TeardownFinished(Event):
    """Nothing is left to signal. It is sent again whenever the spared processes change."""

    dispositions: dict[Identity, Disposition]
    has_spared_processes: bool
    teardown_start_ticks: int | None = None
    only_spared_ticks: int | None = None
    has_spared_permanently: bool | None = None
    is_retaining: bool | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    finished_at_ms: int | None = None
