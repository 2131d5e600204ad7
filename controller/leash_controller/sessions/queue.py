"""The turns that a session has accepted and not yet finished."""

import asyncio
from dataclasses import dataclass, field

from ..results import Json, Turn


@dataclass
class PendingTurn:
    """A turn that is queued or running."""

    prompt: list[Json]
    meta: Json | None
    has_started: bool = False
    """It has left the queue, and runs on one particular adapter."""
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)
    sent: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its `session/prompt` request has completed or failed."""


@dataclass
class TurnQueue:
    """It outlives a suspension: the session that resumes another inherits its queue."""

    turns: dict[asyncio.Task[Turn], PendingTurn] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    turn_added: asyncio.Event = field(default_factory=asyncio.Event)
    keeps_slot: bool = False
    """Its adapter is being replaced, and counts towards `max_sessions` meanwhile."""

    def find_waiting_turn(self) -> PendingTurn | None:
        """Return the first turn that has neither started nor been cancelled."""
        turns = self.turns.values()
        return next((x for x in turns if not (x.has_started or x.cancelled.is_set())), None)

    async def wait_for_waiting_turn(self) -> None:
        while not self.find_waiting_turn():
            self.turn_added.clear()
            await self.turn_added.wait()
