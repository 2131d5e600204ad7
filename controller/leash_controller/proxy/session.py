"""One session of the client's: what it is doing, and how to suspend and resume it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from leash_process import get_epoch_ms, system
from leash_process.model.identity import NULL_IDENTITY
from leash_process.model.process import Process
from leash_process.reporter import print_warnings

from ..acp.activity import ActivityMonitor, is_content_update
from ..acp.agent import Agent, is_session_not_found
from ..acp.fields import get_object, get_objects, get_string, get_text
from ..acp.transport import ErrorCode
from ..config import Settings
from ..errors import AgentError, ControllerError, ErrorKind
from ..reaping.tool_processes import ToolCriteria
from ..results import Json
from .adapter import Adapter
from .messages import LOADING_METHODS, Message

type ToolFinder = Callable[[Session, ToolCriteria], Awaitable[list[Process]]]


class Session:
    """It is open from the client's opening request to its close, and then awake or suspended."""

    def __init__(
        self, session_id: str, find_tools: ToolFinder, on_change: Callable[[Session], None]
    ) -> None:
        self.session_id = session_id
        self.agent_session_id = session_id
        """It differs once a session with no turn had to be created again."""
        self.title = ""
        self.is_open = False
        self.is_muted = False
        """Its notifications are the result of the proxy's own requests, or late."""
        self.adapter: Adapter | None = None
        self.wake_count = 0
        self.opening_window = NULL_IDENTITY, NULL_IDENTITY
        """The boundaries of its last opening or resume."""
        self.idle_since_ms: int | None = None
        self.idle_timer: asyncio.TimerHandle | None = None
        self.lock = asyncio.Lock()
        """Orders the client's messages, and the proxy's suspension and resume among them."""
        self.lifecycle_response: asyncio.Event | None = None
        """Set when the client's last load, resume or close has been answered."""
        self.parent: Session | None = None
        """If the client has opened a subagent's session."""
        self._find_tools, self._report_change = find_tools, partial(on_change, self)
        self.activity = ActivityMonitor(self._find_tool_processes, self._report_change)
        self._opening = Message({})
        self._agent: Agent | None = None
        self._model: Json | None = None  # the params of the last `session/set_model`
        self._pending_settings: Settings | None = None  # until a resume has restored them
        self._prompts: set[Message] = set()  # that are unanswered
        self._is_loading = False
        self._has_conversation = False  # the agent has certainly saved it
        self._tool_boundary, self._has_had_prompt = NULL_IDENTITY, False

    @property
    def is_awake(self) -> bool:
        return bool(self.adapter and self.adapter.is_serving)

    @property
    def is_suspended(self) -> bool:
        return self.is_open and not self.is_awake

    @property
    def can_resume(self) -> bool:
        return self._agent is not None

    @property
    def can_suspend(self) -> bool:
        return bool(self._agent and self._has_conversation and not self._agent.is_ephemeral)

    @property
    def cwd(self) -> str:
        return get_string(self._opening.params, "cwd")

    def attach_adapter(self, adapter: Adapter) -> None:
        self.adapter, self.is_open, self.is_muted = adapter, True, False
        self.wake_count += 1
        self._has_had_prompt, now = False, system.get_newest_identity()
        self.opening_window = now, now

    def detach_adapter(self) -> None:
        self.adapter = None
        self.activity.close()
        self.activity.report_change()

    def record_close(self) -> None:
        self.is_open = self.is_muted = self._has_conversation = False
        self._agent = self._model = self._pending_settings = None
        self._prompts.clear()
        self.detach_adapter()
        # An unanswered request, or an unreleased terminal, must not hold it if it is reopened.
        self.activity = ActivityMonitor(self._find_tool_processes, self._report_change)

    def record_opening(self, request: Message, result: Json, initialize_result: Json) -> None:
        """The agent has answered the client's request that creates or loads this session."""
        assert self.adapter
        params = {
            k: v for k, v in request.params.items() if k not in ("sessionId", "configOptions")
        }
        previous, agent = self._agent, Agent(self.adapter.send_request, params, initialize_result)
        agent.session_id, self._agent, self._opening = self.agent_session_id, agent, request
        agent.track_session(result)
        self._has_conversation |= request.method in LOADING_METHODS
        if not previous:
            self._record_opened()
        elif not (agent.modes or agent.config_options):  # a second load may not report them
            agent.modes, agent.config_options = previous.modes, previous.config_options
            agent.settings = previous.settings

    def record_request(self, request: Message) -> None:
        self._is_loading |= request.method in LOADING_METHODS
        if request.method == "session/prompt":
            if not self._has_had_prompt:  # MCP servers may have started since the session opened
                self._has_had_prompt, self._tool_boundary = True, system.get_newest_identity()
            self._prompts.add(request)
            self.activity.has_turn = True
            self.activity.record_turn_start()
            self.activity.report_change()

    def record_response(self, request: Message, result: Json | None) -> None:
        """`result` is None for an error."""
        self._is_loading &= request.method not in LOADING_METHODS
        if request in self._prompts:
            self._prompts.remove(request)
            self.activity.has_turn = bool(self._prompts)
            self.activity.record_turn_end()
            # An agent may handle a slash command, or an early cancel, without saving the session.
            texts = map(get_text, get_objects(request.params, "prompt"))
            is_command = next(texts, "").startswith("/")
            if result is not None and result.get("stopReason") != "cancelled" and not is_command:
                self._has_conversation = True
        elif result is not None and self._agent and request.method.startswith("session/set_"):
            self._track_settings(self._agent, result)
            if request.method == "session/set_mode":
                self._agent.track_mode(get_string(request.params, "modeId"))
            elif request.method == "session/set_model":
                self._model = {k: v for k, v in request.params.items() if k != "sessionId"}

    def record_update(self, update: Json, is_own: bool) -> None:
        """An update of one of its subagents is not `is_own`."""
        kind = get_string(update, "sessionUpdate")
        if kind in ("usage_update", "tool_call") and self.activity.has_turn:  # its model answered
            self._has_conversation = True
        if is_content_update(kind):
            self.activity.record_update_time()
            if self.is_open and not (self.is_muted or self._is_loading):  # then it is a replay
                self.activity.record_update(kind, update, self.activity.has_turn)
        elif is_own and kind == "session_info_update" and "title" in update:
            self.title = get_string(update, "title")[:200]
            self.activity.report_change()
        elif is_own and self._agent:
            self._track_settings(self._agent, update)

    def record_idle_state(self) -> None:
        is_idle = not self.activity.list_holds()
        self.idle_since_ms = (self.idle_since_ms or get_epoch_ms()) if is_idle else None

    async def suspend(self) -> None:
        """If the agent refuses to close the session, it stays awake."""
        self.is_muted = True
        try:
            await self._close_in_agent()
        except AgentError:
            self.is_muted = False
        else:
            self.detach_adapter()

    async def resume(self, register_id: Callable[[Session], None]) -> None:
        """Restore it, with its settings, on the adapter that was just attached; or suspend it."""
        agent = self._agent
        assert agent and self.adapter
        agent.sender, self.is_muted = self.adapter.send_request, True
        settings = self._pending_settings = self._pending_settings or agent.get_current_settings()
        try:
            await self._reopen_in_agent(agent)
            register_id(self)
            await self._restore_settings(agent, settings)
            if agent.is_replaying:
                await self.activity.wait_for_replay()
        except ControllerError:
            with suppress(AgentError):
                await self._close_in_agent()
            self.detach_adapter()
            raise
        self._pending_settings, self.is_muted = None, False
        self._record_opened()

    async def _restore_settings(self, agent: Agent, settings: Settings) -> None:
        """The model is first and the mode last: a change of model may reset the others."""
        config = settings.config
        if self._model:  # the option has been stale since then
            await agent.send_session_request("session/set_model", **self._model)
            config = {k: v for k, v in config.items() if k not in _list_model_options(agent)}
        await agent.apply_settings(Settings(config=config), skips_current=not self._model)
        if settings.mode and (self._model or settings.mode != agent.current_mode):
            await agent.apply_settings(Settings(settings.mode))

    def _track_settings(self, agent: Agent, fields: Json) -> None:
        agent.track_settings(fields)
        if "configOptions" in fields and _list_model_options(agent) and not self.is_muted:
            self._model = None

    def _record_opened(self) -> None:
        self._tool_boundary = system.get_newest_identity()
        self.opening_window = self.opening_window[0], self._tool_boundary

    async def _reopen_in_agent(self, agent: Agent) -> None:
        """An empty session that the agent has not saved is created again."""
        try:
            await agent.resume_session(self.agent_session_id, Settings())
        except ControllerError as error:
            is_refusal = isinstance(error, AgentError) and error.code != ErrorCode.AUTH_REQUIRED
            if self._has_conversation or not (is_refusal or error.kind is ErrorKind.NOT_FOUND):
                raise
            result = await agent.sender(self._opening.method, self._opening.params)
            agent.track_session(get_object(result))
            agent.session_id = get_string(get_object(result), "sessionId")
            self.agent_session_id = agent.session_id
            print_warnings(f"session {self.session_id} was not saved; it is now {agent.session_id}")

    async def _close_in_agent(self) -> None:
        """Raises only a refusal: after a timeout or an exit, the session counts as closed."""
        assert self._agent
        try:
            await self._agent.send_session_request("session/close")
        except ControllerError as error:
            session_id = self.agent_session_id
            if isinstance(error, AgentError) and not is_session_not_found(error, session_id):
                raise

    async def _find_tool_processes(self, has_open_call: bool) -> list[Process]:
        if not (self._agent and self.is_awake):
            return []
        criteria = ToolCriteria(
            boundary=self._tool_boundary,
            has_own_session=self._agent.vendor.isolates_tools,
            includes_nohup=has_open_call,
        )
        return await self._find_tools(self, criteria)


def _list_model_options(agent: Agent) -> list[str]:
    return [get_string(x, "id") for x in agent.config_options if x.get("category") == "model"]
