"""Runs a session's turns one at a time in FIFO order, with timeouts and error recovery."""

import asyncio
import logging

from ..acp.agent import is_session_not_found
from ..acp.transport import ErrorCode, encode_message
from ..concurrency import spawn_task, wait_for_all
from ..errors import AgentError, ControllerError, ErrorKind
from ..results import CancelOutcome, Json, Turn
from ..storage.repository import DiscardedError
from .agent_session import AgentSession
from .queue import PendingTurn
from .session import Session
from .transcript import Transcript
from .watchdog import TurnWatchdog

MAX_QUEUED_TURNS = 1000
_MAX_START_ATTEMPTS = 3
_log = logging.getLogger(__name__)


async def run_turn(session: Session, prompt: list[Json], meta: Json | None) -> Turn:
    """If the caller is cancelled, so is the turn; the next turn waits until the agent stops."""

    def dequeue_turn(task: asyncio.Task[Turn]) -> None:
        del queue.turns[task]
        session.get_latest().update_holds()

    queue = session.turn_queue
    if len(queue.turns) >= MAX_QUEUED_TURNS:
        message = f"{session.key} already has {MAX_QUEUED_TURNS} queued turns"
        raise ControllerError(ErrorKind.QUEUE_FULL, message)
    encode_message([prompt, meta])  # a prompt that cannot be sent must not be stored
    turn = PendingTurn(prompt, meta)
    task = spawn_task(_run_serialized(session, turn), session.services.tasks)
    queue.turns[task] = turn
    queue.turn_added.set()
    task.add_done_callback(dequeue_turn)
    session.update_holds()
    try:
        await wait_for_all([task])
    except asyncio.CancelledError:
        if not turn.has_started:
            turn.cancelled.set()
            task.cancel()
        elif agent_session := session.get_latest().agent_session:
            agent_session.cancel_turn(turn)
        raise
    await session.outbox.wait_until_drained()  # a turn's updates precede its result
    return task.result()


async def cancel_turn(
    session: Session, acp_session_id: str | None, meta: Json | None
) -> CancelOutcome:
    """Cancel the running turn; if there is none, the next queued turn and any background work.

    If `acp_session_id` is not the session's own, cancel only that subagent.
    """
    encode_message(meta)
    agent_session = session.agent_session
    timeout_seconds = session.services.timeouts.cancel_seconds
    if acp_session_id and acp_session_id != (session.row and session.row.acp_session_id):
        if not (agent_session and session.is_open):
            return CancelOutcome.IDLE
        return await agent_session.cancel_subagent(acp_session_id, timeout_seconds, meta)
    running_turn = agent_session and agent_session.running_turn
    turns = session.turn_queue.turns.values()
    queued = (turn for turn in turns if not (turn.finished.is_set() or turn.cancelled.is_set()))
    if next_turn := None if running_turn else next(queued, None):
        next_turn.cancelled.set()
    outcome = CancelOutcome.IDLE
    if agent_session and (running_turn or session.is_open):
        outcome = await agent_session.cancel_work(timeout_seconds, meta)
    if next_turn and outcome is CancelOutcome.IDLE:
        outcome = CancelOutcome.CANCELLED
    _log.info("%s: cancel: %s", session.key, outcome)
    return outcome


async def _run_serialized(session: Session, turn: PendingTurn) -> Turn:
    async with session.turn_queue.lock:
        try:
            session = await _wait_for_adapter(session, turn)
        except ControllerError:
            _store_unsent_prompt(session.get_latest(), turn, "error")
            raise
        if turn.cancelled.is_set():
            _store_unsent_prompt(session, turn, "cancelled")
            return Turn("cancelled", "")
        turn.has_started, agent_session = True, session.agent_session
        assert agent_session
        try:
            with TurnWatchdog(session, agent_session, turn):
                return await agent_session.run_turn(turn)
        except DiscardedError as error:
            session.close(str(error))
            raise
        except AgentError as error:
            await _recover_session(session, agent_session, error)
            raise
        except ControllerError as error:
            if error.kind is not ErrorKind.AGENT_EXITED or not session.is_stopped_by_controller:
                raise
            message = f"{session.key} was closed during the turn: {session.shutdown_reason}"
            raise ControllerError(ErrorKind.NOT_RUNNING, message) from None


async def _wait_for_adapter(session: Session, turn: PendingTurn) -> Session:
    """Return the session once it is running or `turn` is cancelled. Resume it if necessary."""
    for _ in range(_MAX_START_ATTEMPTS):
        session = session.get_latest()
        if session.is_suspended:
            if turn.cancelled.is_set():
                return session
            session = session.resume()
        async with session.settings_lock:
            await session.wait_for_start()
        if session.is_running or turn.cancelled.is_set():
            return session
        session.handle_adapter_exit()
        if not session.is_suspended:
            message = f"{session.key} was closed before the turn began: {session.shutdown_reason}"
            raise ControllerError(ErrorKind.NOT_RUNNING, message)
    message = f"the agent exited {_MAX_START_ATTEMPTS} times before the turn could begin"
    raise ControllerError(ErrorKind.AGENT_EXITED, message)


def _store_unsent_prompt(session: Session, turn: PendingTurn, stop_reason: str) -> None:
    if token := session.history_token:
        Transcript(session.services, token).add_unsent_prompt(turn.prompt, stop_reason)


async def _recover_session(
    session: Session, agent_session: AgentSession, error: AgentError
) -> None:
    """Recover from an adapter that has outlived its backend process, and so fails every turn.

    The error may have another cause, so the adapter is kept if replacing it would lose work.
    """
    agent, is_running = agent_session.agent, session.is_running
    if is_running and error.code == ErrorCode.INTERNAL_ERROR:
        if agent.supports_feature("session/resume"):
            await agent_session.try_reopen()
    elif is_running and error.code == ErrorCode.RESOURCE_NOT_FOUND:
        if is_session_not_found(error, agent.session_id):  # no update would report their end
            session.activity.running_subagent_ids.clear()
        has_work = await session.activity.has_background_work()
        if agent.can_resume:
            keeps_adapter = has_work and await agent_session.try_reopen()
        else:
            keeps_adapter = has_work or bool(session.turn_queue.find_waiting_turn())
        if not keeps_adapter:
            session.suspend("the adapter lost the session")
