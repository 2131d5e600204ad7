"""Closes a session key, optionally with its descendants, and discards its stored state."""

import asyncio
import logging
import time
from dataclasses import replace
from enum import IntEnum

from ..acp.outbox import Outbox
from ..concurrency import spawn_task, wait_for_all, wait_for_first
from ..config import Handlers, Settings
from ..errors import ControllerError
from ..results import Closed
from ..storage.repository import SessionRepository
from .leases import find_acpx_record
from .pool import SessionPool
from .services import Services
from .session import Session

_log = logging.getLogger(__name__)
_CASCADE_STEP_SECONDS = 0.005  # between shutdowns: all at once would stall other sessions' turns


class Discard(IntEnum):
    """What a close deletes."""

    NOTHING = 0
    STORED_STATE = 1
    ALL = 2  # also the agent's copy


def start_close(
    pool: SessionPool, key: str, reason: str, discard: Discard, cascade: bool
) -> asyncio.Task[Closed]:
    """The session rejects calls at once."""

    async def close_and_purge() -> Closed:
        try:
            return await closing
        finally:
            if discard:  # once for a whole cascade, since it may rewrite the file
                await pool.services.writer.submit_job(SessionRepository.purge_discarded_data)

    closing = (_start_cascade if cascade else _start_key_close)(pool, key, reason, discard)
    return spawn_task(close_and_purge(), pool.services.tasks)


def _start_key_close(
    pool: SessionPool,
    key: str,
    reason: str,
    discard: Discard,
    shutdown_allowed: asyncio.Event | None = None,
) -> asyncio.Task[Closed]:
    """Its shutdown waits for `shutdown_allowed`, if given."""

    def remove_task(task: asyncio.Task[Closed]) -> None:
        if pool.close_tasks.get(key) is task:
            del pool.close_tasks[key]

    session, earlier_close = pool.sessions.get(key), pool.close_tasks.get(key)
    if session:
        session.close(reason, discard is Discard.ALL, shutdown_allowed)
    closing = _finish_close(pool.services, key, session, earlier_close, discard, shutdown_allowed)
    task = pool.close_tasks[key] = spawn_task(closing, pool.services.tasks)
    task.add_done_callback(remove_task)
    return task


def _start_cascade(
    pool: SessionPool, key: str, reason: str, discard: Discard
) -> asyncio.Task[Closed]:
    """Close the descendants of `key`, deepest level first, and then `key`.

    Each level waits for the one below for only a share of `close_timeout`, so that the depth adds
    at most one `close_timeout`.
    """

    async def close_levels() -> Closed:
        try:
            unstored = [session.config.row for session in pool.sessions.values() if not session.row]
            levels = await services.reader.submit_job(
                SessionRepository.list_descendants, key, unstored
            )
            child_reason = f"its owner {key} closed"
            allowed = {child: asyncio.Event() for level in reversed(levels) for child in level}
            tasks = {
                child: _start_key_close(pool, child, child_reason, discard, shutdown_allowed)
                for child, shutdown_allowed in allowed.items()
            }
            level_seconds = services.timeouts.close_seconds / (len(levels) + 1)
            for level in reversed(levels):
                deadline = time.monotonic() + level_seconds
                for child in level:
                    allowed[child].set()
                    step_seconds = min(_CASCADE_STEP_SECONDS, deadline - time.monotonic())
                    await wait_for_all([tasks[child]], step_seconds)
                await wait_for_all(map(tasks.__getitem__, level), deadline - time.monotonic())
        finally:
            root_shutdown_allowed.set()
        await wait_for_all([*tasks.values(), root_task])
        return replace(root_task.result(), children=[task.result() for task in tasks.values()])

    services, root_shutdown_allowed = pool.services, asyncio.Event()
    root_task = _start_key_close(pool, key, reason, discard, root_shutdown_allowed)
    return spawn_task(close_levels(), services.tasks)


async def _finish_close(
    services: Services,
    key: str,
    session: Session | None,
    earlier_close: asyncio.Task[Closed] | None,
    discard: Discard,
    shutdown_allowed: asyncio.Event | None,
) -> Closed:
    if shutdown_allowed:
        await shutdown_allowed.wait()
    await wait_for_all(filter(None, (earlier_close, session.final_task if session else None)))
    outcome = session.final_task.result() if session else None
    if discard or not outcome:  # another process may have run the key, or may still be running it
        acpx_record = await services.find_current_acpx_record(key)
        reaped = await services.leases.reap_session(key, acpx_record)
        outcome = outcome or reaped or await services.leases.get_last_outcome(key)
    closed = Closed(key)
    if outcome:
        pids = outcome.ended_pids, outcome.spared_pids, outcome.left_pids
        closed = Closed(key, outcome.lease_id or None, outcome.state, outcome.reason, *pids)
    if not discard:
        return closed
    if discard is Discard.ALL and session and session.can_delete_agent_copy and session.token:
        await _delete_agent_copy(services, session)
    has_acpx_record = bool(find_acpx_record(services.acpx_directory, key))
    await services.writer.submit_job(SessionRepository.discard_session, key, has_acpx_record)
    return replace(closed, agent_copy_deleted=bool(session and session.is_agent_copy_deleted))


async def _delete_agent_copy(services: Services, closed: Session) -> None:
    """Start a temporary adapter, with no handlers, only to send it `session/delete`."""
    key, closed.can_delete_agent_copy = closed.key, False
    pool = SessionPool(replace(services, handlers=Handlers()), None)
    async with services.deletion_slots:
        if services.closing.is_set():
            return
        session = Session(pool, Outbox(key), closed.config, Settings(), [], closed.token)
        try:
            await wait_for_first(session.wait_for_start(), services.closing.wait())
        except ControllerError as error:
            _log.warning("%s: cannot start the agent to send session/delete: %s", key, error)
        session.close("the session is discarded", discard=True)
        await session.final_task
    closed.is_agent_copy_deleted = session.is_agent_copy_deleted
