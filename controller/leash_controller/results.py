"""The controller's return types."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from leash_launcher import Lease

from .visibility import Row

type Json = dict[str, Any]


class Update(dict[str, Any]):
    """The `update` of a `session/update`, with the notification's other fields as attributes."""

    __slots__ = ("acp_session_id", "meta")
    acp_session_id: str
    """The session's own, or a subagent's."""
    meta: Json | None


class HoldKind(StrEnum):
    TURN = auto()
    REQUEST = auto()
    PROCESS = auto()
    TERMINAL = auto()
    SUBAGENT = auto()
    SCHEDULE = auto()
    UPDATE = auto()


@dataclass(frozen=True)
class Hold:
    """Something that keeps a session awake, since a suspension would lose it."""

    kind: HoldKind
    reason: str


class TurnStatus(StrEnum):
    RUNNING = auto()
    BUSY = auto()  # it has a hold between turns
    IDLE = auto()
    ASLEEP = auto()


class CancelOutcome(StrEnum):
    CANCELLED = auto()
    IDLE = auto()  # there was nothing to cancel
    UNCONFIRMED = auto()  # the agent did not stop within `cancel_timeout`


@dataclass(frozen=True)
class Handle:
    session_key: str
    lease_id: str
    acp_session_id: str
    root_pid: int
    process_group_id: int | None
    resumed: bool
    # As reported by the agent. Excluded from comparison, so all handles of one adapter are equal.
    agent_info: Json | None = field(default=None, compare=False)
    agent_capabilities: Json = field(default_factory=dict, compare=False)
    auth_methods: list[Json] = field(default_factory=list, compare=False)
    modes: Json | None = field(default=None, compare=False)
    config_options: list[Json] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class SessionSettings:
    modes: Json | None
    config_options: list[Json]


@dataclass(frozen=True)
class Turn:
    stop_reason: str
    text: str
    usage: Json | None = None
    meta: Json | None = None


@dataclass(frozen=True)
class Closed:
    """`state` is the lease's, or None if the session never had one."""

    session_key: str
    lease_id: str | None = None
    state: str | None = None
    reason: str = "nothing was running"
    ended_pids: list[int] = field(default_factory=list)
    spared_pids: list[int] = field(default_factory=list)
    left_pids: list[int] = field(default_factory=list)
    children: list[Closed] = field(default_factory=list)
    """The descendants that a cascade closed, deepest first."""
    agent_copy_deleted: bool | None = None
    """For a discard: whether the agent has confirmed `session/delete`."""


@dataclass(frozen=True)
class SessionRow(Row):
    backend: str | None = None
    """`acpx` where the controller runs the agent; None for the Gateway's own sessions."""
    gateway_instance_id: str = ""
    created_at: int = 0
    """Milliseconds since the epoch."""
    lease_id: str | None = None
    acp_session_id: str | None = None

    @property
    def session_key(self) -> str:
        return self.key


@dataclass(frozen=True)
class Page:
    sessions: list[SessionRow]
    next_cursor: str | None


@dataclass(frozen=True)
class Message:
    role: Literal["user", "agent"]
    text: str
    at: int
    """Milliseconds since the epoch."""
    stop_reason: str | None = None
    prompt: list[Json] | None = None
    """The prompt's content blocks, if any of them is not text."""
    seq: int = 0
    tool_calls: list[Json] = field(default_factory=list)


@dataclass(frozen=True)
class Status:
    row: SessionRow
    lease: Lease | None
    turn: TurnStatus | None
    """None if the session is not open in this controller."""
    holds: list[Hold] = field(default_factory=list)
