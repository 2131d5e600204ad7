"""Decides when a session is suspended and resumed, and when the adapter stops."""

import asyncio
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from leash_process import system
from leash_process.model.identity import Identity

from ..concurrency import spawn_task
from .adapter import Adapter
from .session import Session
from .supervisor import Supervisor
from .sweeper import Sweeper

_HOOK_START_SECONDS = 3  # Claude answers `session/close` before it has started its hooks


class Lifecycle:
    """`is_output_delayed` tells whether the agent's messages may be waiting for a slow client."""

    def __init__(
        self,
        supervisor: Supervisor,
        sweeper: Sweeper,
        idle_seconds: float,
        is_output_delayed: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.open_sessions: dict[Session, None] = {}  # an ordered set
        self.pending_call_count = 0
        """Of the client's messages that are queued, and its requests that are unanswered."""
        self._supervisor, self._sweeper, self._idle_seconds = supervisor, sweeper, idle_seconds
        self._is_output_delayed, self._on_change = is_output_delayed, on_change
        self._sessions_by_id: WeakValueDictionary[str, Session] = WeakValueDictionary()
        self._recreated_sessions: set[Session] = set()  # keeps their two ids for a later load
        self._stop_timer: asyncio.TimerHandle | None = None
        self._earliest_stop_time = 0.0
        self._unattributed = self.create_session()  # its holds keep every session awake

    def create_session(self, session_id: str = "") -> Session:
        return Session(session_id, self._sweeper.find_session_tools, self._handle_change)

    def get_by_client_id(self, session_id: str) -> Session:
        """An unknown id gives a closed session, which exists for as long as it is referenced."""
        if not (session := self._sessions_by_id.get(session_id)):
            session = self._sessions_by_id[session_id] = self.create_session(session_id)
        return session

    def get_by_agent_id(self, session_id: str) -> Session:
        session = self._sweeper.sessions_by_agent_id.get(session_id)
        return session if session and session.is_open else self._unattributed

    def is_known(self, agent_session_id: str) -> bool:
        return agent_session_id in self._sweeper.sessions_by_agent_id

    def register_ids(self, session: Session) -> None:
        self._sessions_by_id[session.session_id] = session
        if session.agent_session_id != session.session_id:
            self._recreated_sessions.add(session)
        self._sweeper.sessions_by_agent_id[session.agent_session_id] = session

    def register_subagent(self, session: Session, subagent_id: str) -> None:
        self._sweeper.sessions_by_agent_id.setdefault(subagent_id, session)

    def open_session(self, session: Session, adapter: Adapter) -> None:
        """Call it before the request that lets the agent start the session's processes."""
        session.attach_adapter(adapter)
        self.open_sessions[session] = None
        self._sweeper.record_wake(session, adapter)
        if session.session_id:
            previous = self._sweeper.sessions_by_agent_id.get(session.agent_session_id, session)
            if previous.agent_session_id != session.agent_session_id:
                session.parent = previous
            self.register_ids(session)

    def close_session(self, session: Session, close_boundary: Identity) -> None:
        self.open_sessions.pop(session, None)
        session.record_close()
        if session.parent:
            self._sweeper.sessions_by_agent_id[session.agent_session_id] = session.parent
        self._sweeper.request_sweep(close_boundary)

    async def resume_session(self, session: Session, adapter: Adapter) -> None:
        """The caller holds the session's lock."""
        self.open_session(session, adapter)
        await session.resume(self.register_ids)

    def record_call_end(self) -> None:
        self.pending_call_count -= 1
        self._postpone_stop(self._idle_seconds)

    def record_adapter_exit(self, adapter: Adapter) -> None:
        for session in self.open_sessions:
            if session.adapter is adapter:
                session.detach_adapter()
        self._sweeper.record_exit(adapter)

    def _handle_change(self, session: Session) -> None:
        session.record_idle_state()
        is_eligible = session.is_awake and session.can_suspend
        if not (is_eligible and session.idle_since_ms and self._can_suspend()):
            if session.idle_timer:
                session.idle_timer.cancel()
            session.idle_timer = None
        elif not session.idle_timer:
            session.idle_timer = asyncio.get_running_loop().call_later(
                self._idle_seconds, lambda: spawn_task(self._suspend_if_idle(session))
            )
        if not session.is_awake:
            self._schedule_stop()
        self._on_change()

    def _can_suspend(self) -> bool:
        return bool(self._idle_seconds) and self._supervisor.can_restart

    def _has_unattributed_work(self) -> bool:
        return bool(self._unattributed.activity.list_holds()) or self._is_output_delayed()

    async def _suspend_if_idle(self, session: Session) -> None:
        """A call that arrives before the close is sent is a hold. A later one awaits the lock."""
        async with session.lock:
            expired_timer = session.idle_timer
            await session.activity.refresh()
            if not expired_timer or session.idle_timer is not expired_timer:
                return
            session.idle_timer = None
            if self._can_suspend() and not self._has_unattributed_work():
                boundary = system.get_newest_identity()
                await session.suspend()
                self._sweeper.request_sweep(boundary)
                self._postpone_stop(min(self._idle_seconds, _HOOK_START_SECONDS))
            self._handle_change(session)

    def _postpone_stop(self, delay_seconds: float) -> None:
        self._earliest_stop_time = max(self._earliest_stop_time, time.monotonic() + delay_seconds)
        self._schedule_stop()

    def _schedule_stop(self) -> None:
        """The adapter stops once no session is awake, and the client has been silent as long."""
        if not self._stop_timer and self._can_suspend():
            delay_seconds = self._earliest_stop_time - time.monotonic()
            self._stop_timer = asyncio.get_running_loop().call_later(
                delay_seconds, self._stop_if_idle
            )

    def _stop_if_idle(self) -> None:
        self._stop_timer = None
        if self.pending_call_count or any(session.is_awake for session in self.open_sessions):
            return
        if self._has_unattributed_work():
            self._postpone_stop(self._idle_seconds)
        elif time.monotonic() < self._earliest_stop_time:
            self._schedule_stop()
        elif self._can_suspend():
            self._supervisor.stop_adapter()
