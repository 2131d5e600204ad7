"""A controller's sessions, indexed by key.

Each call finds or creates its session before its first `await`, which preserves the call order.
"""

import asyncio
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from ..acp.outbox import Outbox
from ..concurrency import wait_for_all, wait_with_timeout
from ..config import SessionConfig, Settings
from ..errors import ControllerError, ErrorKind
from ..results import Closed, Handle
from ..storage.ownership import find_differing_fields
from ..storage.repository import WriteToken
from ..visibility import Row
from .services import Services
from .session import ConfigConflictError, Session

_OUTBOX_DRAIN_TIMEOUT_SECONDS = 1


class SessionPool:
    def __init__(self, services: Services, max_awake_count: int | None) -> None:
        self.services = services
        self.sessions: dict[str, Session] = {}
        self.close_tasks: dict[str, asyncio.Task[Closed]] = {}
        self._max_awake_count = max_awake_count
        self._admitted: set[Session] = set()
        self._outboxes: WeakValueDictionary[str, Outbox] = WeakValueDictionary()

    async def ensure_session(
        self, row: Row, options: dict[str, Any], settings: Settings, adopted_id: str | None
    ) -> Handle:
        """`options` are the SessionConfig fields that were given; the others keep their values."""
        session = self._find_session(row.key)
        if session and session.is_suspended and session.turn_queue.find_waiting_turn():
            session = session.resume()  # its turns keep the configuration that accepted them
        if session and session.is_running:
            for name, value in options.items():
                if getattr(session.config, name) != value:
                    raise ConfigConflictError(row.key, name)
            session.outbox.unblock_if_reentrant()
            await session.apply_settings(settings, row, adopted_id)
            return await session.get_handle()
        config = SessionConfig(row, **options)
        if session and session.is_suspended and _has_same_owner_and_command(session, config):
            config = replace(session.config, row=row, **options)
        return await self._start_session(config, settings, adopted_id=adopted_id).get_handle()

    def get_or_resume_session(self, key: str) -> Session:
        """Return the key's session, replacing a suspended one. Raises `not_running` if none."""
        session = self._find_session(key)
        if session and session.is_suspended:
            return self._start_session(session.config, Settings(), session.token)
        if not (session and session.is_running):
            message = f"this controller runs no adapter for {key}; ensure the session first"
            raise ControllerError(ErrorKind.NOT_RUNNING, message)
        session.outbox.unblock_if_reentrant()
        return session

    async def get_session(self, key: str) -> Session | None:
        """Waits for a start that is in progress to succeed or fail."""
        if session := self.sessions.get(key):
            await wait_for_all([session.start_task])
        return self.sessions.get(key)

    async def admit_session(self, session: Session) -> None:
        """Enforce `max_sessions` by suspending the least recently used idle sessions."""
        if (max_count := self._max_awake_count) is None:
            return
        session.turn_queue.keeps_slot = False
        while len(awake := self._list_slot_holders()) >= max_count:
            if not (idle := [other for other in awake if other.can_suspend]):
                message = f"all {max_count} sessions are busy; try again after a turn"
                raise ControllerError(ErrorKind.SESSION_LIMIT, message)
            oldest = min(idle, key=lambda other: other.last_used_time)
            await oldest.suspend_if_idle("session limit reached")
        self._admitted.add(session)
        session.lifecycle_task.add_done_callback(lambda _: self._admitted.remove(session))
        if len(self._admitted) > max_count:
            stopping = [other for other in self._admitted if not other.is_running]
            await wait_for_all(other.lifecycle_task for other in stopping)

    def remove_session(self, session: Session) -> None:
        if self.sessions.get(session.key) is session:
            del self.sessions[session.key]

    async def close(self, drain_seconds: float) -> None:
        """Let the accepted turns run for up to `drain_seconds`, and then close every session."""
        queues = [session.turn_queue for session in self.sessions.values() if drain_seconds]
        await wait_for_all([task for queue in queues for task in queue.turns], drain_seconds)
        self.services.closing.set()
        for session in self.sessions.values():
            session.close("the controller is closing")
        while self.services.tasks:
            await asyncio.wait(self.services.tasks)
        drains = (outbox.wait_until_drained() for outbox in self._outboxes.values())
        await wait_with_timeout(asyncio.gather(*drains), _OUTBOX_DRAIN_TIMEOUT_SECONDS)

    def _list_slot_holders(self) -> list[Session]:
        return [
            session
            for session in self.sessions.values()
            if (session in self._admitted and session.is_running)
            or (session.turn_queue.keeps_slot and session.turn_queue.turns)
        ]

    def _find_session(self, key: str) -> Session | None:
        """An exit is handled now: the session's own task may not have seen it yet."""
        if session := self.sessions.get(key):
            session.handle_adapter_exit()
        return session

    def _start_session(
        self,
        config: SessionConfig,
        settings: Settings,
        token: WriteToken | None = None,
        adopted_id: str | None = None,
    ) -> Session:
        key = config.row.key
        old = self.sessions.get(key)
        tasks = (old.final_task if old else None, self.close_tasks.get(key))
        prerequisites = [task for task in tasks if task]
        predecessor = old if old and old.is_suspended else None
        outbox = self._outboxes.setdefault(key, Outbox(key))  # shared, to order the key's events
        outbox.unblock_if_reentrant()
        self.sessions[key] = Session(
            self, outbox, config, settings, prerequisites, token, predecessor, adopted_id
        )
        return self.sessions[key]


def _has_same_owner_and_command(session: Session, config: SessionConfig) -> bool:
    has_same_owner = session.row is not None and not find_differing_fields(config.row, session.row)
    return has_same_owner and session.config.command == config.command
