"""Enforces a running turn's timeouts, and replaces an adapter that ignores its cancellation."""

import asyncio

from ..concurrency import spawn_task, wait_for_first, wait_with_timeout
from ..errors import ControllerError, ErrorKind
from .agent_session import AgentSession
from .queue import PendingTurn
from .session import Session


class TurnWatchdog:
    """A context manager around the turn. If a timeout has expired, its error is raised on exit."""

    def __init__(self, session: Session, agent_session: AgentSession, turn: PendingTurn) -> None:
        self._session, self._agent_session, self._turn = session, agent_session, turn
        self._timeouts = session.services.timeouts
        self._timed_out = asyncio.Event()
        self._timeout_error: ControllerError | None = None

    def __enter__(self) -> None:
        limits = {
            ErrorKind.TURN_TIMEOUT: self._timeouts.turn_seconds,
            ErrorKind.INACTIVITY_TIMEOUT: self._timeouts.inactivity_seconds,
        }
        timers = (self._enforce_timeout(kind, x) for kind, x in limits.items() if x is not None)
        self._tasks = [*map(spawn_task, timers), spawn_task(self._replace_hung_adapter())]

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for task in self._tasks:
            task.cancel()
        if self._timeout_error and isinstance(error, ControllerError | None):
            raise self._timeout_error from None

    async def _enforce_timeout(self, kind: ErrorKind, limit_seconds: float) -> None:
        client = self._agent_session.client
        await self._turn.sent.wait()
        start_seconds = client.clock.read_seconds()

        def get_deadline() -> float:
            is_inactivity = kind is ErrorKind.INACTIVITY_TIMEOUT
            last_message_seconds = client.last_message_seconds if is_inactivity else 0
            return max(start_seconds, last_message_seconds) + limit_seconds

        await client.clock.sleep_until(get_deadline)
        if not (self._turn.finished.is_set() or self._timeout_error):
            message = f"the turn exceeded {kind} ({limit_seconds:g} s)"
            self._timeout_error = ControllerError(kind, message)
            self._timed_out.set()
            self._agent_session.cancel_turn(self._turn)

    async def _replace_hung_adapter(self) -> None:
        """A cancel alone never ends a process: the turn must time out, or delay another."""
        await self._turn.cancelled.wait()
        await wait_with_timeout(self._turn.finished.wait(), self._timeouts.cancel_seconds)
        turn_queued = self._session.turn_queue.wait_for_waiting_turn()
        await wait_for_first(self._timed_out.wait(), turn_queued)
        if self._agent_session.running_turn is self._turn:
            self._session.suspend("the agent ignored session/cancel")
