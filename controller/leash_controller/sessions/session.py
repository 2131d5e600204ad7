"""The state machine of a session on one adapter, from its launch to the end of its lease."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from enum import StrEnum, auto
from functools import partial
from subprocess import PIPE
from typing import Any, Protocol

from leash_process.model.process import Process

from ..acp.activity import ActivityMonitor
from ..acp.outbox import Outbox
from ..concurrency import spawn_task, wait_for_all, wait_for_first
from ..config import SessionConfig, Settings
from ..errors import ControllerError, ErrorKind
from ..reaping.outcome import Outcome
from ..results import Handle, Hold, Json, SessionRow, SessionSettings, TurnStatus
from ..storage.ownership import find_differing_fields
from ..storage.repository import Conversation, DiscardedError, SessionRepository, WriteToken
from ..visibility import Row
from .agent_session import AgentSession
from .leases import read_acp_session_id
from .queue import TurnQueue
from .services import Services

_log = logging.getLogger(__name__)
_SLOW_REQUEST_SECONDS = 0.25  # a quicker request to the agent causes no `busy` event


class Phase(StrEnum):
    STARTING = auto()
    IDLE = auto()
    BUSY = auto()  # it has a hold, such as a turn
    SUSPENDING = auto()
    SUSPENDED = auto()  # it has no adapter; the next call replaces it with a new Session
    CLOSING = auto()
    CLOSED = auto()


TRANSITIONS = {
    Phase.STARTING: (Phase.IDLE, Phase.SUSPENDING, Phase.CLOSING),
    Phase.IDLE: (Phase.BUSY, Phase.SUSPENDING, Phase.CLOSING),
    Phase.BUSY: (Phase.IDLE, Phase.SUSPENDING, Phase.CLOSING),
    Phase.SUSPENDING: (Phase.SUSPENDED, Phase.CLOSING),
    Phase.SUSPENDED: (Phase.CLOSING,),
    Phase.CLOSING: (Phase.CLOSED,),
    Phase.CLOSED: (),
}


class SessionHost(Protocol):
    """The part of SessionPool that a session uses."""

    services: Services

    async def admit_session(self, session: Session) -> None: ...
    def remove_session(self, session: Session) -> None: ...
    def get_or_resume_session(self, key: str) -> Session: ...


class ConfigConflictError(ControllerError):
    def __init__(self, key: str, option: str) -> None:
        message = f"{key} is running with a different {option}; close it first"
        super().__init__(ErrorKind.CONFLICT, message)


class Session:
    """Launches its adapter once the `prerequisites` are done.

    A session that is being resumed passes its `token`. `predecessor` is the suspended session that
    this one replaces: if the start fails, this one is suspended with that one's configuration.
    `adopted_id` is an ACP session that the caller asks to resume.
    """

    def __init__(
        self,
        host: SessionHost,
        outbox: Outbox,
        config: SessionConfig,
        settings: Settings,
        prerequisites: list[asyncio.Task[Any]],
        token: WriteToken | None = None,
        predecessor: Session | None = None,
        adopted_id: str | None = None,
    ) -> None:
        self.services, self.outbox, self.token = host.services, outbox, token
        self.config, self.key = config, config.row.key
        self.phase = Phase.STARTING
        self.last_used_time = time.monotonic()
        self.can_delete_agent_copy: bool = bool(predecessor and predecessor.can_delete_agent_copy)
        """The agent supports `session/delete`, and the session has not been discarded."""
        self.is_agent_copy_deleted = False
        self.agent_session: AgentSession | None = None
        self.activity = ActivityMonitor(self._find_tool_processes, self.update_holds)
        self.turn_queue: TurnQueue = predecessor.turn_queue if predecessor else TurnQueue()
        self.settings_lock = asyncio.Lock()
        """Held while settings change, so that turns requested later use the new settings."""
        self.shutdown_reason = ""
        """Why the session is suspended or closed."""
        self.is_stopped_by_controller = False
        self._host, self._predecessor = host, predecessor
        self._successor: Session | None = None
        if predecessor:
            predecessor._successor = self
        self._holds: list[Hold] = []
        self._stop_requested = asyncio.Event()
        self._should_discard = False
        self._shutdown_allowed: asyncio.Event | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self.start_task = spawn_task(self._start_adapter(settings, prerequisites, adopted_id))
        self.lifecycle_task = spawn_task(self._run_lifecycle(prerequisites), host.services.tasks)
        """Done when the process tree has been torn down."""
        self.final_task: asyncio.Task[Outcome | None] = self.lifecycle_task
        """Done when the phase is SUSPENDED or CLOSED."""

    @property
    def row(self) -> SessionRow | None:
        return self.token.row if self.token else None

    @property
    def history_token(self) -> WriteToken | None:
        """Until it has started, that of the session that it replaces."""
        return self.token or (self._predecessor.token if self._predecessor else None)

    @property
    def is_open(self) -> bool:
        return self.phase in (Phase.IDLE, Phase.BUSY)

    @property
    def is_suspended(self) -> bool:
        return self.phase in (Phase.SUSPENDING, Phase.SUSPENDED)

    @property
    def is_running(self) -> bool:
        is_terminating = self.agent_session and self.agent_session.tree.terminating.is_set()
        return self.phase is Phase.STARTING or (self.is_open and not is_terminating)

    @property
    def can_suspend(self) -> bool:
        is_ephemeral = self.agent_session and self.agent_session.agent.is_ephemeral
        return self.phase is Phase.IDLE and not (is_ephemeral or self.activity.list_holds())

    @property
    def turn_status(self) -> TurnStatus | None:
        if not self.is_running:
            return TurnStatus.ASLEEP if self.is_suspended else None
        if self.turn_queue.turns:
            return TurnStatus.RUNNING
        return TurnStatus.BUSY if self.phase is Phase.BUSY else TurnStatus.IDLE

    def get_latest(self) -> Session:
        """Return this session, or the one that has resumed it."""
        session = self
        while session._successor:
            session = session._successor
        return session

    def resume(self) -> Session:
        return self._host.get_or_resume_session(self.key)

    async def list_holds(self) -> list[Hold]:
        if self.is_open and not self.turn_queue.turns:
            await self.activity.refresh()
        return self.activity.list_holds() if self.is_running else []

    def flush_transcript(self) -> None:
        if self.agent_session and self.agent_session.transcript:
            self.agent_session.transcript.flush()

    async def wait_for_start(self) -> None:
        """If the start failed, raise its error once its processes have been torn down."""
        await wait_for_all([self.start_task])
        if self.start_task.exception():
            await wait_for_all([self.lifecycle_task])
        self.start_task.result()

    async def get_agent_session(self) -> AgentSession:
        await self.wait_for_start()
        if self.agent_session is None:
            message = f"{self.key} was suspended before the call began"
            raise ControllerError(ErrorKind.NOT_RUNNING, message)
        return self.agent_session

    async def get_handle(self) -> Handle:
        agent_session = await self.get_agent_session()
        lease, agent = agent_session.tree.lease, agent_session.agent
        return Handle(
            self.key,
            lease.lease_id,
            agent.session_id,
            lease.root_pid,
            lease.process_group_id,
            agent_session.is_resumed,
            agent_info=agent.info or None,
            agent_capabilities=agent.capabilities,
            auth_methods=agent.auth_methods,
            modes=agent.modes,
            config_options=agent.config_options,
        )

    async def register_row(self, row: Row) -> SessionRow:
        """Merge `row` into the stored row. The session must have started."""
        assert self.token
        if differing_fields := find_differing_fields(row, self.token.row):
            if "agent_id" in differing_fields:
                raise ConfigConflictError(self.key, "agent_id")
            stored = await self.services.writer.submit_job(SessionRepository.register_row, row)
            if stored.created_at == self.token.row.created_at:
                self.token.row = stored
        return self.token.row

    async def apply_settings(
        self, requested: Settings, row: Row | None = None, adopted_id: str | None = None
    ) -> SessionSettings:
        """An ensure passes `row`: it is registered first, and unchanged settings are not resent."""
        with self._track_request("a change of its settings"):
            async with self.settings_lock:
                agent_session = await self.get_agent_session()
                agent = agent_session.agent
                if adopted_id not in (None, agent.session_id):
                    raise ConfigConflictError(self.key, "resume_session_id")
                if row:
                    await self.register_row(row)
                if not row or agent.settings | requested != agent.settings:
                    await agent_session.apply_settings(requested)
                return SessionSettings(agent.modes, agent.config_options)

    async def forward_request(self, method: str, params: Json) -> Any:
        with self._track_request(method):
            return await (await self.get_agent_session()).agent.forward_request(method, params)

    async def suspend_if_idle(self, reason: str) -> None:
        last_used_time = self.last_used_time
        if self.can_suspend:
            await self.activity.refresh()
        if self.can_suspend and self.last_used_time == last_used_time:
            self.suspend(reason)

    def suspend(self, reason: str) -> None:
        """Closes instead if the agent cannot resume its conversation."""
        if self.is_open and self.agent_session and self.agent_session.agent.can_resume:
            self.turn_queue.keeps_slot = bool(self.turn_queue.find_waiting_turn())
            self._request_stop(Phase.SUSPENDING, reason)
        elif self.is_open:
            self.close(f"{reason}; the agent cannot resume a session")

    def close(
        self, reason: str, discard: bool = False, shutdown_allowed: asyncio.Event | None = None
    ) -> None:
        """Reject further calls at once. The shutdown waits for `shutdown_allowed`, if given."""
        self._should_discard |= discard
        if Phase.CLOSING in TRANSITIONS[self.phase]:
            self._shutdown_allowed = shutdown_allowed
            self._request_stop(Phase.CLOSING, reason)
            self.final_task = spawn_task(self._finish_closing(), self.services.tasks)

    def handle_adapter_exit(self) -> None:
        """Close, unless a turn is waiting. Does nothing if the controller stopped the adapter."""
        if self.is_open and self.agent_session and not self.is_running:
            has_crashed = not self.agent_session.tree.is_termination_requested
            if has_crashed and self.turn_queue.find_waiting_turn():
                self.suspend("the adapter exited")
            else:
                self.close("the adapter exited")
            self.is_stopped_by_controller = False

    def update_holds(self) -> None:
        """Switch between IDLE and BUSY, and announce each new hold."""
        self.activity.has_turn = bool(self.turn_queue.turns)
        if not (self.is_open and self.agent_session and self.agent_session.transcript):
            return
        previous, self._holds = self._holds, self.activity.list_holds()
        if self._holds != previous:
            self.agent_session.tree.record_holds(self._holds)
        if (phase := Phase.BUSY if self._holds else Phase.IDLE) is not self.phase:
            self._set_phase(phase)
        if set(self._holds) - set(previous):
            self._emit_event("busy", holds=[*map(asdict, self._holds)])
        elif previous and not self._holds:
            self.agent_session.transcript.end_background_message()
            self._emit_event("idle")

    def _request_stop(self, phase: Phase, reason: str) -> None:
        _log.info("%s: %s: %s", self.key, phase, reason)
        self.shutdown_reason, self.is_stopped_by_controller = reason, True
        self._set_phase(phase)
        self._stop_requested.set()

    def _set_phase(self, phase: Phase) -> None:
        if phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"invalid session transition from {self.phase} to {phase}")
        self.phase = phase
        self._restart_idle_timer()

    def _emit_event(self, event: str, **details: object) -> None:
        if on_event := self.services.handlers.on_event:
            self.outbox.enqueue_callback(partial(on_event, self.key, {"event": event, **details}))

    def _report_limit_hit(self, hit: Mapping[str, object]) -> None:
        _log.warning("%s: %s", self.key, hit["message"])
        self._emit_event("limit", **hit)

    def _restart_idle_timer(self) -> None:
        self.last_used_time = time.monotonic()
        if self._idle_timer:
            self._idle_timer.cancel()
        timeout_seconds = self.services.timeouts.idle_seconds
        if self.phase is Phase.IDLE and timeout_seconds is not None:
            self._idle_timer = asyncio.get_running_loop().call_later(
                timeout_seconds, lambda: spawn_task(self.suspend_if_idle("idle timeout"))
            )

    @contextmanager
    def _track_request(self, name: str) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        with self.activity.track_request(f"the agent has not yet answered {name[:80]}"):
            announcement = loop.call_later(_SLOW_REQUEST_SECONDS, self.update_holds)
            try:
                yield
            finally:
                announcement.cancel()
                self._restart_idle_timer()

    async def _find_tool_processes(self, has_open_call: bool) -> list[Process]:
        if not (self.is_open and self.agent_session):
            return []
        return await self.agent_session.find_tool_processes(has_open_call)

    async def _start_adapter(
        self, settings: Settings, prerequisites: list[asyncio.Task[Any]], adopted_id: str | None
    ) -> None:
        services, config = self.services, self.config
        preparation = self._prepare_launch(prerequisites, adopted_id)
        stored, previous = await self._run_unless_stopped(preparation)
        options = config.get_limits() | {"exclusive": True, "stderr": PIPE}
        tree = await services.leases.launch_tree(
            config.command, self.key, config.cwd, config.build_environment(), **options
        )
        agent_session = self.agent_session = AgentSession(
            services, config, self.outbox, tree, self.activity, self._report_limit_hit
        )
        agent, lease_id = agent_session.agent, tree.lease.lease_id
        opened = await self._run_unless_stopped(agent_session.open(previous, settings))
        write = services.writer.submit_job(
            SessionRepository.acquire_token, config.row, lease_id, stored, opened
        )
        self.token = await self._run_unless_stopped(write)
        agent_session.start_transcript(self.token)
        self._predecessor = None
        self.can_delete_agent_copy = agent.supports_feature("session/delete")
        action = "resumed" if agent_session.is_resumed else "started"
        _log.info("%s: %s under lease %s", self.key, action, lease_id)
        self._set_phase(Phase.IDLE)
        self._emit_event(
            "started",
            leaseId=lease_id,
            acpSessionId=agent.session_id,
            resumed=agent_session.is_resumed,
        )
        self.update_holds()

    async def _prepare_launch(
        self, prerequisites: list[asyncio.Task[Any]], adopted_id: str | None
    ) -> tuple[Conversation, Conversation]:
        """Reap the key's orphans. Return the stored conversation, and the one to resume."""
        await wait_for_all(prerequisites)
        submit_job, row = self.services.writer.submit_job, self.config.row
        stored = previous = await submit_job(SessionRepository.load_conversation, row, self.token)
        if adopted_id:
            adoption = submit_job(SessionRepository.adopt_conversation, row, stored, adopted_id)
            previous = await adoption
        await self._host.admit_session(self)
        acpx_record = await self.services.find_current_acpx_record(self.key)
        await self.services.leases.reap_session(self.key, acpx_record)
        if acpx_record and not adopted_id:
            previous = Conversation(read_acp_session_id(acpx_record), has_turns=True)
        return stored, previous

    async def _run_unless_stopped[T](self, step: Awaitable[T]) -> T:
        future = asyncio.ensure_future(step)
        await wait_for_first(future, self._stop_requested.wait())
        if self._stop_requested.is_set():
            message = f"{self.key} was closed while it was starting"
            raise ControllerError(ErrorKind.NOT_RUNNING, message)
        return future.result()

    async def _run_lifecycle(self, prerequisites: list[asyncio.Task[Any]]) -> Outcome | None:
        await wait_for_all([self.start_task])
        agent_session, start_error = self.agent_session, self.start_task.exception()
        if start_error:
            self._handle_start_error(start_error)
        elif agent_session:
            await wait_for_first(self._stop_requested.wait(), agent_session.tree.terminating.wait())
            self.handle_adapter_exit()
            if self.phase is Phase.SUSPENDING and self.is_stopped_by_controller:
                agent_session.tree.set_retention(True)
            if self._shutdown_allowed:
                await self._shutdown_allowed.wait()
            delete = self._should_discard and not agent_session.tree.terminating.is_set()
            self.can_delete_agent_copy &= not delete
            self.is_agent_copy_deleted = await agent_session.shut_down_agent(delete)
        outcome = await agent_session.tear_down() if agent_session else None
        if agent_session and agent_session.tree.is_retaining:
            lease_id = agent_session.tree.lease.lease_id
            self.services.retaining_lease_ids.setdefault(self.key, []).append(lease_id)
        await wait_for_all(prerequisites)  # a successor that awaits this task also awaits these
        if self.phase is Phase.SUSPENDING:
            self.agent_session = None  # frees the last turn's text
            self._set_phase(Phase.SUSPENDED)
            if not start_error:
                self._emit_event("asleep", reason=self.shutdown_reason)
        return outcome

    def _handle_start_error(self, error: BaseException) -> None:
        reason, predecessor = f"start failed: {error}", self._predecessor
        if predecessor and self.phase is Phase.STARTING and not isinstance(error, DiscardedError):
            self.config, self.token, self._predecessor = predecessor.config, predecessor.token, None
            self._request_stop(Phase.SUSPENDING, reason)
        else:
            self.close(reason)

    async def _finish_closing(self) -> Outcome | None:
        """Also terminates what each suspension of the key retained, and adds it to the outcome."""
        await wait_for_all([self.lifecycle_task])
        if self._shutdown_allowed:
            await self._shutdown_allowed.wait()
        lease_ids = self.services.retaining_lease_ids.pop(self.key, [])
        later_outcomes = await self.services.leases.close_suspended(lease_ids)
        self._set_phase(Phase.CLOSED)
        if self.token or self._predecessor:  # otherwise no `started` event was emitted
            exit_status = self.agent_session.tree.exit_status if self.agent_session else None
            self._emit_event("closed", reason=self.shutdown_reason, exitStatus=exit_status)
        self._host.remove_session(self)
        return _merge_outcomes(self.lifecycle_task.result(), later_outcomes)


def _merge_outcomes(last: Outcome | None, retaining: list[Outcome]) -> Outcome | None:
    """Return the outcome of a session's last lease, with the PIDs of its `retaining` leases."""
    by_lease_id = {each.lease_id: each for each in (last, *retaining) if each}
    if not (outcomes := by_lease_id.values()):
        return None
    return replace(
        last or retaining[-1],
        ended_pids=sorted({pid for each in (last, *retaining) if each for pid in each.ended_pids}),
        spared_pids=sorted(pid for each in outcomes for pid in each.spared_pids),
        left_pids=sorted(pid for each in outcomes for pid in each.left_pids),
    )
