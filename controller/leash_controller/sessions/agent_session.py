"""The ACP session on one running adapter: handshake, turns, cancellation and shutdown."""

import logging
import time
from collections.abc import Awaitable

from leash_process import system
from leash_process.model.identity import NULL_IDENTITY
from leash_process.model.process import Process

from ..acp.activity import ActivityMonitor, is_content_update
from ..acp.agent import Agent
from ..acp.client import Client
from ..acp.fields import get_object, get_string
from ..acp.outbox import Outbox
from ..acp.transport import MAX_MESSAGE_BYTES, ErrorCode, MessageTooLargeError
from ..concurrency import spawn_task, wait_for_all, wait_with_timeout
from ..config import SessionConfig, Settings
from ..errors import AgentError, ControllerError, ErrorKind
from ..reaping.outcome import Outcome
from ..reaping.tool_processes import ToolCriteria
from ..results import CancelOutcome, Json, Turn, Update
from ..storage.repository import Conversation, SessionRepository, WriteToken
from .connection import AdapterConnection
from .leases import LeasedTree, LimitListener
from .queue import PendingTurn
from .services import Services
from .terminals import TerminalManager
from .transcript import Transcript

_log = logging.getLogger(__name__)
_LATE_TEXT_TIMEOUT_SECONDS = 1
_NOTHING_TO_RESUME = (ErrorKind.NOT_FOUND, ErrorKind.UNSUPPORTED)


class AgentSession:
    """Call `open`, `start_transcript`, then `run_turn` serially. Always finish with `tear_down`."""

    def __init__(
        self,
        services: Services,
        config: SessionConfig,
        outbox: Outbox,
        tree: LeasedTree,
        activity: ActivityMonitor,
        on_limit_hit: LimitListener,
    ) -> None:
        self.tree, self._services, self._key = tree, services, config.row.key
        self._activity = activity
        tree.set_limit_listener(on_limit_hit)
        self._terminals = TerminalManager(services.leases, config, on_limit_hit)
        callbacks = self._handle_update, self._terminals.handle_request
        self.client = Client(config, services.handlers, outbox, activity, *callbacks)
        self._connection = AdapterConnection(tree, self.client)
        self.agent = Agent(self._connection.send_request, config.build_session_params())
        self._config = config
        self.is_resumed = False
        self.transcript: Transcript | None = None
        self.running_turn: PendingTurn | None = None
        self._is_closing = self._has_sent_prompt = False
        self._tool_boundary = NULL_IDENTITY

    async def open(self, previous: Conversation, requested: Settings) -> Conversation:
        """Resume `previous` or create a session, apply the settings, and return the result."""
        agent = self.agent
        # Until its first prompt, all content from a resumed agent is a replay of its history.
        self.client.drops_content_updates = bool(previous.acp_session_id)
        await self._run_handshake_step(
            self._resume_or_create(previous, previous.settings | requested),
            "open an ACP session",
            hint="; is it an ACP agent?",
        )
        self.client.drops_content_updates = self.is_resumed
        await self._finish_opening(requested, previous.settings)
        self._tool_boundary = system.get_newest_identity()
        has_turns = self.is_resumed and previous.has_turns
        return Conversation(agent.session_id, has_turns, agent.settings, previous.is_required)

    def start_transcript(self, token: WriteToken) -> None:
        self._token, self.transcript = token, Transcript(self._services, token)

    async def find_tool_processes(self, has_open_call: bool) -> list[Process]:
        criteria = ToolCriteria(
            boundary=self._tool_boundary,
            has_own_session=self.agent.vendor.isolates_tools,
            includes_nohup=has_open_call,  # Codex kills such a command when it exits
        )
        return await self._services.leases.find_tool_processes(self.tree.lease, criteria)

    async def apply_settings(self, requested: Settings) -> None:
        try:
            await self._run_handshake_step(self.agent.apply_settings(requested))
        finally:  # some settings may have been applied before a failure
            await self._save_settings()

    async def try_reopen(self) -> bool:
        """Resume the session on the same adapter. For a healthy session that is a no-op."""
        agent, settings = self.agent, self.agent.settings
        method = "session/resume" if agent.supports_feature("session/resume") else "session/load"
        self.client.drops_content_updates = method == "session/load"
        try:
            resumption = agent.resume_session(agent.session_id, settings, [method])
            await self._run_handshake_step(resumption, "resume the session")
            await self._finish_opening(settings)
            return True
        except ControllerError as error:
            _log.warning("%s: cannot resume on the same adapter: %s", self._key, error)
            return False
        finally:
            self.client.drops_content_updates = False

    async def run_turn(self, turn: PendingTurn) -> Turn:
        """Store the prompt, send it, and store the reply even if the turn fails."""
        assert self.transcript
        self.agent.validate_prompt(turn.prompt)
        reply = await self.transcript.begin_turn(turn.prompt)
        result: Json = {}
        failure = None
        try:
            if not turn.cancelled.is_set():
                result = await self._send_prompt(turn, self.transcript.expects_late_text)
        except ControllerError as error:
            # An adapter that ignores a cancel is suspended, which does stop the turn.
            is_stopped = self.tree.is_suspension_requested and error.kind is ErrorKind.AGENT_EXITED
            if not (is_stopped and turn.cancelled.is_set()):
                result, failure = {"stopReason": "error"}, error
        if reply.text_bytes > MAX_MESSAGE_BYTES:
            failure = failure or MessageTooLargeError("the turn's text")
        default_stop_reason = "cancelled" if turn.cancelled.is_set() else "end_turn"
        stop_reason = get_string(result, "stopReason") or default_stop_reason
        text, write = self.transcript.end_turn(reply, stop_reason)
        try:
            await write
        except ControllerError as error:
            error.details |= {"stopReason": stop_reason, "text": text}
            failure = failure or error
        if reply.tool_calls:  # so that no `idle` event precedes the hold of a tool's process
            await self._activity.refresh()
        if failure:
            raise failure
        usage, meta = get_object(result, "usage"), get_object(result, "_meta")
        return Turn(stop_reason, text, usage or None, meta or None)

    def cancel_turn(self, turn: PendingTurn) -> None:
        """Does not wait for the agent to stop."""
        turn.cancelled.set()
        if self.running_turn is turn:
            self._send_cancel(None)

    async def cancel_work(self, timeout_seconds: float, meta: Json | None = None) -> CancelOutcome:
        """Cancel the running turn, or else background work, which may not be observable yet."""
        turn, was_active = self.running_turn, self._is_active_between_turns()
        if turn:
            turn.cancelled.set()
        self._send_cancel(meta)
        outcome = CancelOutcome.IDLE
        if turn or was_active:
            stopped = turn.finished.wait() if turn else self._activity.wait_until_stopped()
            outcome = await _confirm_cancel(stopped, timeout_seconds)
        if not (turn or self.running_turn or self._is_closing):
            self.client.end_cancellation()
            if was_active and outcome is CancelOutcome.CANCELLED:
                self._activity.reset_background_work()
                await self._activity.refresh()
        return outcome

    async def cancel_subagent(
        self, session_id: str, timeout_seconds: float, meta: Json | None
    ) -> CancelOutcome:
        self.client.cancel_requests(session_id)
        self._connection.send_cancel(session_id, meta)
        if session_id not in self._activity.running_subagent_ids:
            return CancelOutcome.IDLE
        return await _confirm_cancel(self._activity.wait_for_subagent(session_id), timeout_seconds)

    async def shut_down_agent(self, delete: bool) -> bool:
        """Cancel, send `session/close`, close stdin, and wait for exit, within `close_timeout`.

        `delete` adds `session/delete`. Returns whether the agent has confirmed that.
        """
        timeout_seconds = self._services.timeouts.close_seconds
        deadline, confirmed_method = time.monotonic() + timeout_seconds, ""
        self._is_closing = True
        self.tree.begin_closing()
        if self.running_turn or self._is_active_between_turns():
            await self.cancel_work(timeout_seconds / 3)
        self._activity.reset_background_work()
        self.client.begin_cancellation()
        for method in ("session/close", "session/delete") if delete else ("session/close",):
            if self.agent.supports_feature(method) and not self.tree.terminating.is_set():
                try:
                    request = self.agent.send_session_request(method)
                    if await wait_with_timeout(request, timeout_seconds / 3):
                        confirmed_method = method
                except ControllerError as error:
                    _log.warning("%s: %s failed: %s", self._key, method, error)
        await self._connection.close_stdin(deadline - time.monotonic())
        await wait_with_timeout(self.tree.terminated.wait(), deadline - time.monotonic())
        return confirmed_method == "session/delete"

    async def tear_down(self) -> Outcome:
        """Terminate the tree and the terminals, and queue a write of the remaining output."""
        self._is_closing = True
        terminals_closed = spawn_task(self._terminals.close())
        await self.tree.terminate()
        self.client.disable_backpressure()
        await self._connection.disconnect()
        outcome = self.tree.release()
        await wait_for_all([terminals_closed])
        if self.running_turn:
            await self.running_turn.finished.wait()
        self._activity.close()
        if self.transcript:
            self.transcript.end_background_message()
            self.transcript.flush()
        return outcome

    async def _resume_or_create(self, previous: Conversation, settings: Settings) -> None:
        """An error that may be transient is raised, unless the conversation is empty."""
        await self.agent.initialize_connection(self._config)
        try:
            if previous.acp_session_id:
                await self.agent.resume_session(previous.acp_session_id, settings)
                self.is_resumed = True
                return
        except AgentError as error:
            if previous.has_turns or error.code == ErrorCode.AUTH_REQUIRED:
                raise
        except ControllerError as error:
            if previous.is_required or error.kind not in _NOTHING_TO_RESUME:
                raise
        await self.agent.create_session(settings)

    async def _finish_opening(self, requested: Settings, stored: Settings | None = None) -> None:
        agent = self.agent
        await self._run_handshake_step(agent.apply_settings(requested, stored, skips_current=True))
        await self._run_handshake_step(agent.apply_default_mode())
        if agent.is_replaying:
            await self._activity.wait_for_replay()

    async def _send_prompt(self, turn: PendingTurn, expects_late_text: bool) -> Json:
        """Send `session/prompt`. Only this method decides when a turn is over."""
        if self._is_closing:
            raise ControllerError(ErrorKind.AGENT_EXITED, "the agent exited before the prompt")
        if not self._has_sent_prompt:  # MCP servers may have started since the session opened
            self._has_sent_prompt, self._tool_boundary = True, system.get_newest_identity()
        self.running_turn = turn
        turn.sent.set()
        self._activity.record_turn_start()
        self.client.drops_content_updates = False
        self.client.end_cancellation()
        try:
            params = {"prompt": turn.prompt} | ({"_meta": turn.meta} if turn.meta else {})
            result = await self.agent.send_session_request("session/prompt", **params)
            if expects_late_text:
                late_text = self._activity.wait_for_quiescence()
                await wait_with_timeout(late_text, _LATE_TEXT_TIMEOUT_SECONDS)
            return result
        finally:
            self.running_turn = None
            turn.finished.set()
            if not self._is_closing:
                self.client.end_cancellation()
                self._activity.record_turn_end()

    async def _run_handshake_step(
        self, step: Awaitable[None], action: str = "apply the settings", hint: str = ""
    ) -> None:
        """Await `step`. `action` and `hint` go into the `handshake_timeout` error's message."""
        timeout_seconds = self._services.timeouts.handshake_seconds
        if not await wait_with_timeout(step, timeout_seconds):
            message = f"{self.tree.lease.program} did not {action} within {timeout_seconds:g} s"
            stderr = self._connection.read_stderr()
            raise ControllerError(ErrorKind.HANDSHAKE_TIMEOUT, message + hint, stderr=stderr)

    def _handle_update(self, kind: str, update: Update) -> None:
        """Updates of another session, such as a subagent's, are activity but not history."""
        update.acp_session_id = update.acp_session_id or self.agent.session_id
        is_own_session = update.acp_session_id == self.agent.session_id
        if kind in ("current_mode_update", "config_option_update") and is_own_session:
            previous_settings = self.agent.settings
            self.agent.track_settings(update)
            if self.transcript and self.agent.settings != previous_settings:
                spawn_task(self._save_settings())
        elif self.transcript and is_content_update(kind):
            is_in_turn = self.running_turn is not None
            if is_own_session:
                is_in_turn = self.transcript.add_update(kind, update)
            self._activity.record_update(kind, update, is_in_turn or self._is_closing)

    def _send_cancel(self, meta: Json | None) -> None:
        self.client.begin_cancellation()
        self._connection.send_cancel(self.agent.session_id, meta)

    def _is_active_between_turns(self) -> bool:
        return self._activity.is_agent_active or self.client.has_pending_requests

    async def _save_settings(self) -> None:
        writer = self._services.writer
        await writer.submit_job(SessionRepository.save_settings, self._token, self.agent.settings)


async def _confirm_cancel(stopped: Awaitable[object], timeout_seconds: float) -> CancelOutcome:
    is_confirmed = await wait_with_timeout(stopped, timeout_seconds)
    return CancelOutcome.CANCELLED if is_confirmed else CancelOutcome.UNCONFIRMED
