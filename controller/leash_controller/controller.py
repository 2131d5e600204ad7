"""The public Controller class: validates arguments and delegates to `sessions` and `storage`."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from leash_launcher import State
from leash_process.model.policy import Policy

from . import validation
from .concurrency import spawn_task, wait_for_all
from .config import Handlers, Listener, PermissionHandler, RequestHandler, Settings, Timeouts
from .errors import ControllerError, ErrorKind
from .reaping.outcome import Outcome
from .results import (
    CancelOutcome,
    Closed,
    Handle,
    Json,
    Message,
    Page,
    SessionRow,
    SessionSettings,
    Status,
    Turn,
    Update,
)
from .sessions import turns
from .sessions.closing import Discard, start_close
from .sessions.leases import LeaseManager
from .sessions.pool import SessionPool
from .sessions.services import Services
from .storage.repository import SessionRepository
from .storage.worker import RepositoryWorker
from .validation import Command, Count, Directory, Key, Path, Seconds, validate_arguments
from .visibility import Access, Row, can_see_session_row, parse_agent_id


class Controller:
    """An async context manager that reaps orphans on entry, and closes its sessions on exit.

    Timeouts and `grace` are in seconds. Methods raise ControllerError. docs/python.md describes
    each option and error kind.
    """

    @validate_arguments
    def __init__(
        self,
        state_dir: Path | None = None,
        *,
        on_update: Listener[Update] | None = None,
        on_event: Listener[Json] | None = None,
        on_permission: PermissionHandler | None = None,
        on_client_request: RequestHandler | None = None,
        on_client_notification: RequestHandler | None = None,
        acpx_sessions: Directory | None = None,
        max_sessions: Count | None = None,
        idle_timeout: Seconds | None = None,
        turn_timeout: Seconds | None = None,
        inactivity_timeout: Seconds | None = None,
        drain_timeout: Seconds = 0,
        handshake_timeout: Seconds = 60,
        cancel_timeout: Seconds = 5,
        close_timeout: Seconds = 3,
        grace: float | None = None,
        spare: Sequence[str] = (),
    ) -> None:
        Policy(grace, spare)  # validates both
        self._state_dir, self._acpx_directory = state_dir, acpx_sessions
        self._grace_seconds, self._spare, self._max_sessions = grace, spare, max_sessions
        on_notification = on_client_notification or on_client_request
        self._handlers = Handlers(
            on_update, on_event, on_permission, on_client_request, on_notification
        )
        self._timeouts = Timeouts(
            *(handshake_timeout, cancel_timeout, close_timeout),
            *(turn_timeout, inactivity_timeout, idle_timeout),
        )
        self._drain_seconds = drain_timeout
        self._open_pool: SessionPool | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            state = stack.enter_context(State(self._state_dir))
            stack.push_async_callback((writer := RepositoryWorker(SessionRepository(state))).close)
            stack.push_async_callback((reader := RepositoryWorker(SessionRepository(state))).close)
            leases = LeaseManager(state, self._grace_seconds, self._spare)
            stack.push_async_callback(leases.wait_for_jobs)
            await leases.reap_orphans()
            services = Services(
                self._handlers, self._timeouts, leases, writer, reader, self._acpx_directory
            )
            self._open_pool = SessionPool(services, self._max_sessions)
            stack.push_async_callback(self._open_pool.close, self._drain_seconds)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._open_pool = None
        cleanup_task = spawn_task(self._exit_stack.aclose())
        try:
            await asyncio.shield(cleanup_task)
        finally:
            await asyncio.shield(cleanup_task)  # finish the cleanup even if cancelled

    @validate_arguments
    async def ensure_session(
        self,
        session_key: Key,
        agent_id: Key,
        command: Command,
        *,
        cwd: Directory | None = None,
        env: Mapping[validation.VariableName, str | None] | None = None,
        inherit_env: Sequence[validation.VariableName] | None = None,
        mcp_servers: Sequence[Json] | None = None,
        additional_directories: Sequence[Directory] | None = None,
        auth_method: str | None = None,
        system_prompt: str | Json | None = None,
        resume_session_id: Key | None = None,
        meta: Json | None = None,
        terminal: bool | None = None,
        client_capabilities: Json | None = None,
        max_memory: validation.MaxMemory | None = None,
        max_processes: validation.MaxProcesses | None = None,
        max_cpus: validation.MaxCpus | None = None,
        mode: Key | None = None,
        config: Mapping[Key, str | bool | None] | None = None,
        spawned_by: str | None = None,
        parent_session_key: str | None = None,
        owner_session_key: str | None = None,
    ) -> Handle:
        """Return the handle of the key's adapter, launching one under a new lease if none runs."""
        row = Row(session_key, agent_id, owner_session_key, spawned_by, parent_session_key)
        validation.validate_row(row)
        directories = additional_directories
        if isinstance(system_prompt, str):
            system_prompt = {"mode": "append", "content": [{"type": "text", "text": system_prompt}]}
        options = {
            "command": list(command),
            "cwd": cwd,
            "env": None if env is None else dict(env),
            "inherit_env": None if inherit_env is None else frozenset(inherit_env),
            "mcp_servers": None if mcp_servers is None else list(mcp_servers),
            "additional_directories": None if directories is None else list(directories),
            "auth_method": auth_method,
            "system_prompt": system_prompt,
            "meta": meta,
            "terminal": terminal,
            "client_capabilities": client_capabilities,
            "max_memory": max_memory,
            "max_processes": max_processes,
            "max_cpus": max_cpus,
        }
        options = {name: value for name, value in options.items() if value is not None}
        settings = Settings(mode, config or {})
        return await self._pool.ensure_session(row, options, settings, resume_session_id)

    @validate_arguments
    async def run_turn(
        self,
        session_key: Key,
        text: str | None = None,
        *,
        prompt: Sequence[Json] | None = None,
        meta: Json | None = None,
    ) -> Turn:
        """Send `text`, or ACP content blocks as `prompt`. A session's turns run in FIFO order."""
        if (text is None) == (prompt is None):
            message = "exactly one of text and prompt is required"
            raise ControllerError(ErrorKind.INVALID_PARAMS, message)
        blocks = [{"type": "text", "text": text}] if prompt is None else [*prompt]
        return await turns.run_turn(self._pool.get_or_resume_session(session_key), blocks, meta)

    @validate_arguments
    async def cancel_turn(
        self, session_key: Key, *, acp_session_id: Key | None = None, meta: Json | None = None
    ) -> CancelOutcome:
        """Send `session/cancel`, by default for the session itself, which stays open."""
        if session := self._pool.sessions.get(session_key):
            return await turns.cancel_turn(session, acp_session_id, meta)
        return CancelOutcome.IDLE

    @validate_arguments
    async def set_mode(self, session_key: Key, mode_id: Key) -> SessionSettings:
        return await self._pool.get_or_resume_session(session_key).apply_settings(Settings(mode_id))

    @validate_arguments
    async def set_config_option(
        self, session_key: Key, config_id: Key, value: str | bool
    ) -> SessionSettings:
        settings = Settings(config={config_id: value})
        return await self._pool.get_or_resume_session(session_key).apply_settings(settings)

    @validate_arguments
    async def agent_request(self, session_key: Key, method: Key, params: Json | None = None) -> Any:
        """Send any request that is not reserved for the controller; return the agent's result."""
        session = self._pool.get_or_resume_session(session_key)
        return await session.forward_request(method, params or {})

    @validate_arguments
    async def close_session(
        self,
        session_key: Key,
        *,
        discard_persistent_state: bool = False,
        keep_agent_copy: bool = False,
        cascade: bool = False,
        reason: str | None = None,
    ) -> Closed:
        """Shut down the agent, then tear down its tree. Continues if the caller is cancelled."""
        reason = reason or "close requested"
        discard = Discard.NOTHING
        if discard_persistent_state:
            discard = Discard.STORED_STATE if keep_agent_copy else Discard.ALL
        return await asyncio.shield(start_close(self._pool, session_key, reason, discard, cascade))

    async def reap_startup_orphans(self) -> list[Outcome]:
        return await self._pool.services.leases.reap_orphans()

    @validate_arguments
    async def verify_owned_tree(self, lease_id: Key) -> Json | None:
        """Return the lease and its `processes` as `ps --json` does; None if none is verified."""
        return await self._pool.services.leases.verify_tree(lease_id)

    @validate_arguments
    async def register_session(self, row: Row) -> SessionRow:
        """Record the ownership of a session that the Gateway runs itself."""
        if not parse_agent_id(validation.validate_row(row).key):
            message = f"row.key {row.key!r} does not have the form agent:<id>:<rest>"
            raise ControllerError(ErrorKind.INVALID_PARAMS, message)
        pool = self._pool
        await wait_for_all(filter(None, [pool.close_tasks.get(row.key)]))
        if (session := await pool.get_session(row.key)) and session.is_running and session.row:
            return await session.register_row(row)
        return await pool.services.writer.submit_job(SessionRepository.register_row, row)

    @validate_arguments
    async def sessions_list(
        self, access: Access, *, limit: Count = 100, cursor: Key | None = None
    ) -> Page:
        validation.validate_row(Row(access.requester_session_key))
        return await self._pool.services.reader.submit_job(
            SessionRepository.list_visible_rows, access, limit, cursor or ""
        )

    @validate_arguments
    async def sessions_history(
        self,
        session_key: Key,
        access: Access,
        *,
        limit: Count = 1000,
        before: validation.SequenceNumber | None = None,
    ) -> list[Message]:
        """Return the last `limit` messages whose `seq` is less than `before`, oldest first."""
        services = self._pool.services
        if session := await self._pool.get_session(session_key):
            session.flush_transcript()
        entries = await services.writer.submit_job(
            SessionRepository.read_history, session_key, access, limit, before
        )
        # An unfinished reply is stored as `interrupted`, which is wrong while its adapter runs.
        lease_ids = {entry.lease_id for entry in entries if entry.lease_id}
        running = {lease_id for lease_id in lease_ids if await services.leases.is_running(lease_id)}
        return [
            replace(entry.message, stop_reason=None) if entry.lease_id in running else entry.message
            for entry in entries
        ]

    @validate_arguments
    async def sessions_send(self, session_key: Key, access: Access, text: str) -> Turn:
        """Run a turn, if `access` may see the session."""
        pool = self._pool
        session = await pool.get_session(session_key)
        # An open session's row is checked in memory, since a query could reorder concurrent sends.
        if not (session and session.row and can_see_session_row(session.row, access).allowed):
            row = await pool.services.reader.submit_job(
                SessionRepository.get_visible_row, session_key, access
            )
            session = pool.sessions.get(session_key)
            if session and not (session.row and session.row.created_at == row.created_at):
                message = f"the owner of {session_key} changed during the call"
                raise ControllerError(ErrorKind.NOT_RUNNING, message)
        return await self.run_turn(session_key, text)

    @validate_arguments
    async def sessions_status(self, session_key: Key, access: Access) -> Status:
        services, session = self._pool.services, await self._pool.get_session(session_key)
        row = await services.reader.submit_job(
            SessionRepository.get_visible_row, session_key, access
        )
        lease = await services.leases.get_lease(row.lease_id) if row.lease_id else None
        holds = await session.list_holds() if session else []
        return Status(row, lease, session.turn_status if session else None, holds)

    @property
    def _pool(self) -> SessionPool:
        if self._open_pool is None:
            raise ControllerError(ErrorKind.NOT_RUNNING, "the controller is not open")
        return self._open_pool
