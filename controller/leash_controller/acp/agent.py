"""The agent's side of ACP, as its client calls it: open, configure, prompt and close a session."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from leash_launcher import __version__

from ..config import SessionConfig, Settings
from ..errors import AgentError, ControllerError, ErrorKind
from ..results import Json
from .fields import get_object, get_objects, get_string, has_capability
from .transport import ErrorCode
from .vendors import VENDORS, Vendor

type RequestSender = Callable[[str, Any], Awaitable[Any]]
"""Takes a method and its params. Raises AgentError, or ControllerError if disconnected."""

_log = logging.getLogger(__name__)
PROTOCOL_VERSION = 1  # not the SDK's constant: that will become 2, which has different methods
_SESSION_NOT_FOUND = (  # not "failed to load session: model x not found"
    r"(?i)\b(session|thread)( with)?( id)?( \S*(\d|{id})\S*)? (was )?(not found|does not exist)"
    r"|\b(no such|unknown) session( with)?( ?id)?\W*(\S*\d|{id}|$)"
    r"|\bno (rollout|conversation) found"
)
_MAX_ERROR_LENGTH = 1000  # that is searched, since the pattern backtracks
_NAMED_RESOURCE = re.compile(r"(?i)(?<!resource) not found|not found\W+\w|does not exist")
_CAPABILITY_PATHS = {  # for each optional method or feature, its path in `agentCapabilities`
    **{
        f"session/{name}": ("sessionCapabilities", name)
        for name in ("resume", "close", "delete", "list", "fork", "status", "options", "archive")
    },
    "session/load": ("loadSession",),
    "session/unarchive": ("sessionCapabilities", "archive"),
    "session/set_title": ("sessionCapabilities", "title"),
    "logout": ("auth", "logout"),
    "auth/status": ("auth", "status"),
    "quota/status": ("quota",),
    **dict.fromkeys(("providers/list", "providers/set", "providers/disable"), ("providers",)),
    "additionalDirectories": ("sessionCapabilities", "additionalDirectories"),
    "systemPrompt": ("sessionCapabilities", "systemPrompt"),
    "image content": ("promptCapabilities", "image"),
    "audio content": ("promptCapabilities", "audio"),
    "resource content": ("promptCapabilities", "embeddedContext"),
    "http MCP servers": ("mcpCapabilities", "http"),
    "sse MCP servers": ("mcpCapabilities", "sse"),
    "acp MCP servers": ("mcpCapabilities", "acp"),
}
_RESUME_METHODS = ("session/resume", "session/load")
_RESERVED_METHODS = {  # they change session state that the controller tracks
    *("initialize", "session/new", "session/load", "session/resume", "session/prompt"),
    *("session/cancel", "session/close", "session/set_mode", "session/set_config_option"),
}


class Agent:
    """Sends the requests of one ACP session, and tracks the state that the agent reports.

    `session_params` are those of `session/new`. A resume repeats them.
    """

    def __init__(
        self, sender: RequestSender, session_params: Json, initialize_result: Json | None = None
    ) -> None:
        self.session_id = ""
        self.is_replaying = False
        """Opened with `session/load`, so it replays its history, possibly after responding."""
        self.initialize_result = initialize_result or {}
        self.modes: Json | None = None
        self.config_options: list[Json] = []
        self.settings = Settings()
        self.sender, self._session_params = sender, session_params

    @property
    def info(self) -> Json:
        return get_object(self.initialize_result, "agentInfo")

    @property
    def vendor(self) -> Vendor:
        return VENDORS.get(get_string(self.info, "name"), Vendor())

    @property
    def current_mode(self) -> str:
        return get_string(self.modes or {}, "currentModeId")

    @property
    def capabilities(self) -> Json:
        return get_object(self.initialize_result, "agentCapabilities")

    @property
    def auth_methods(self) -> list[Json]:
        return get_objects(self.initialize_result, "authMethods")

    @property
    def can_resume(self) -> bool:
        """Whether a new adapter could continue this conversation."""
        has_method = any(map(self.supports_feature, _RESUME_METHODS))
        return has_method and not self.is_ephemeral

    @property
    def is_ephemeral(self) -> bool:
        """The agent was told not to save this session."""
        if not self.vendor.ephemeral_meta:
            return False
        (*path, name), value = self.vendor.ephemeral_meta
        return get_object(self._session_params, "_meta", *path).get(name) is value

    def supports_feature(self, feature: str) -> bool:
        return has_capability(self.capabilities, *_CAPABILITY_PATHS[feature])

    def get_current_settings(self) -> Settings:
        """Return every setting, chosen or not. The mode comes last, and only once."""
        mode = self.current_mode or self.settings.mode
        options = [x for x in self.config_options if not (mode and self._is_mode_option(x))]
        options.sort(key=lambda option: option.get("category") == "mode")
        values = ((get_string(option, "id"), option.get("currentValue")) for option in options)
        return Settings(mode, {k: v for k, v in values if k and isinstance(v, str | bool)})

    async def initialize_connection(self, config: SessionConfig) -> None:
        """Negotiate, check that the agent supports the session's configuration, and log in."""
        terminal = {"terminal": True} if config.terminal else {}
        params = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientCapabilities": config.client_capabilities | terminal,
            "clientInfo": {"name": "acp-leash", "version": __version__},
        }
        self.initialize_result = get_object(await self._send_request("initialize", params))
        version = self.initialize_result.get("protocolVersion")
        if version not in (PROTOCOL_VERSION, str(PROTOCOL_VERSION)):
            message = f"the agent uses ACP version {version!r}; expected {PROTOCOL_VERSION}"
            raise ControllerError(ErrorKind.PROTOCOL_ERROR, message)
        self._require_features(f"{server.get('type')} MCP servers" for server in config.mcp_servers)
        self._require_features(["additionalDirectories"] if config.additional_directories else [])
        self._require_features(["systemPrompt"] if config.system_prompt else [])
        if config.auth_method:
            await self.forward_request("authenticate", {"methodId": config.auth_method})

    async def create_session(self, settings: Settings) -> None:
        result = await self._request_session("session/new", settings)
        self.session_id = get_string(result, "sessionId")
        if not (self.session_id and self.session_id.isprintable()):
            message = "the agent's session/new result has no valid sessionId"
            raise ControllerError(ErrorKind.PROTOCOL_ERROR, message)

    async def resume_session(
        self, session_id: str, settings: Settings, methods: Iterable[str] = _RESUME_METHODS
    ) -> None:
        """Raises `unsupported`; `not_found` if the agent has no such session; or its own error."""
        failures = []
        for method in filter(self.supports_feature, methods):
            try:
                await self._request_session(method, settings, sessionId=session_id)
                self.session_id = session_id
                if self.vendor.resumes_lost_sessions and self.current_mode:
                    await self.send_session_request("session/set_mode", modeId=self.current_mode)
                return
            except AgentError as error:
                _log.warning("session %s: %s failed: %s", session_id, method, error)
                if error.code == ErrorCode.AUTH_REQUIRED:
                    raise
                failures += [] if error.code == ErrorCode.METHOD_NOT_FOUND else [error]
        if not failures:
            raise ControllerError(ErrorKind.UNSUPPORTED, "the agent cannot resume a session")
        if (is_known := await self._query_session_exists(session_id)) is None:
            failures = [error for error in failures if not is_session_not_found(error, session_id)]
        if is_known is False or not failures:
            raise ControllerError(ErrorKind.NOT_FOUND, f"the agent has no session {session_id}")
        raise failures[-1]

    async def apply_settings(
        self, requested: Settings, stored: Settings | None = None, skips_current: bool = False
    ) -> None:
        """Apply `stored | requested`. The mode is last: the available modes depend on the model.

        `skips_current` omits the request for an option that the agent reports with that value.
        """
        settings = (stored or Settings()) | requested
        removed = {name: None for name, value in requested.config.items() if value is None}
        self.settings |= Settings(config=removed)
        for name, value in [*settings.config.items(), (None, settings.mode)]:
            current = [(x.get("id"), x.get("currentValue")) for x in self.config_options]
            try:
                if name and skips_current and (name, value) in current:
                    self.settings |= Settings(config={name: value})
                elif value is not None:
                    await (self._set_option(name, value) if name else self._set_mode(str(value)))
            except AgentError as error:
                # A stored setting is dropped if the agent no longer implements its method.
                is_requested = name in requested.config if name else requested.mode
                if is_requested or error.code != ErrorCode.METHOD_NOT_FOUND:
                    raise

    async def apply_default_mode(self) -> None:
        """Leave a mode that writes without asking, unless the caller has chosen a mode.

        This is not recorded in `settings`, so it never overrides a stricter user setting later.
        """
        is_chosen = self.settings.mode or any(
            option.get("category") == "mode" and get_string(option, "id") in self.settings.config
            for option in self.config_options
        )
        if self.current_mode in self.vendor.permissive_modes and not is_chosen:
            await self.send_session_request("session/set_mode", modeId=self.vendor.asking_mode)
            self.track_settings({"currentModeId": self.vendor.asking_mode})

    def track_settings(self, update: Json) -> None:
        """Record a mode or option change that the agent reports, such as leaving plan mode."""
        mode = get_string(update, "currentModeId")
        if "configOptions" in update:
            self.config_options = get_objects(update, "configOptions")
            for option in self.config_options:
                name, value = get_string(option, "id"), option.get("currentValue")
                if name in self.settings.config and isinstance(value, str | bool):
                    self.settings |= Settings(config={name: value})
                if self._is_mode_option(option):
                    mode = get_string(option, "currentValue")
        if mode:
            self.modes = self.modes and self.modes | {"currentModeId": mode}
            self.settings = replace(self.settings, mode=self.settings.mode and mode)

    def track_session(self, result: Json) -> None:
        """Record the result of a request that opens the session."""
        self.modes = get_object(result, "modes") or None
        self.config_options = get_objects(result, "configOptions")

    def track_mode(self, mode: str) -> None:
        """Record a `session/set_mode` that has succeeded."""
        self.settings |= Settings(mode)
        self.track_settings({"currentModeId": mode})

    def validate_prompt(self, prompt: list[Json]) -> None:
        self._require_features(f"{block.get('type')} content" for block in prompt)

    async def send_session_request(self, method: str, **params: Any) -> Json:
        """Send a request with this session's `sessionId`."""
        params = {"sessionId": self.session_id, **params}
        return get_object(await self._send_request(method, params))

    async def forward_request(self, method: str, params: Json) -> Any:
        """Send the caller's request. Raises `invalid_params` if reserved, or `unsupported`."""
        if method.startswith("session/") and method != "session/list":
            params = {"sessionId": self.session_id} | params
        deletes_session = method == "session/delete" and params["sessionId"] == self.session_id
        if method in _RESERVED_METHODS or deletes_session:
            message = f"method {method} is reserved for the controller"
            raise ControllerError(ErrorKind.INVALID_PARAMS, message)
        self._require_features([method])
        if method == "authenticate":
            self._validate_auth_method(params.get("methodId"))
        return await self._send_request(method, params)

    def _is_mode_option(self, option: Json) -> bool:
        mode_ids = [mode.get("id") for mode in get_objects(self.modes or {}, "availableModes")]
        return option.get("category") == "mode" and option.get("currentValue") in mode_ids

    def _validate_auth_method(self, method_id: object) -> None:
        """A method of type `terminal` is a command for the user to run, and not a request."""
        method_ids = [x.get("id") for x in self.auth_methods if x.get("type") != "terminal"]
        if method_id not in method_ids:
            message = f"the agent's authenticate takes one of {method_ids}, not {method_id!r}"
            raise ControllerError(ErrorKind.UNSUPPORTED, message, authMethods=self.auth_methods)

    async def _query_session_exists(self, session_id: str) -> bool | None:
        """Return None if the agent cannot tell."""
        try:
            if self.supports_feature("session/status"):
                await self._send_request("session/status", {"sessionId": session_id})
                return True
        except AgentError as error:
            return False if error.code == ErrorCode.RESOURCE_NOT_FOUND else None
        params = {"archived": "include"} if self.supports_feature("session/archive") else {}
        with suppress(AgentError):
            while self.supports_feature("session/list"):
                page = get_object(await self._send_request("session/list", params))
                if any(x.get("sessionId") == session_id for x in get_objects(page, "sessions")):
                    return True
                if not (cursor := get_string(page, "nextCursor")):
                    is_complete = isinstance(page.get("sessions"), list)
                    return False if is_complete and self.vendor.lists_all_sessions else None
                params["cursor"] = cursor
        return None

    async def _request_session(self, method: str, settings: Settings, **params: Any) -> Json:
        """`method` is `session/new`, `session/resume` or `session/load`."""
        params = {"mcpServers": []} | params | self._session_params
        if settings.config and self.supports_feature("session/options"):
            params["configOptions"] = [_encode_option(*item) for item in settings.config.items()]
        result = get_object(await self._send_request(method, params))
        self.is_replaying = method == "session/load"
        self.track_session(result)
        return result

    async def _set_mode(self, mode: str) -> None:
        await self.send_session_request("session/set_mode", modeId=mode)
        self.track_mode(mode)

    async def _set_option(self, name: str, value: str | bool) -> None:
        params = _encode_option(name, value)
        result = await self.send_session_request("session/set_config_option", **params)
        self.settings |= Settings(config={name: value})
        self.track_settings(result)

    async def _send_request(self, method: str, params: Json) -> Any:
        """Adds the agent's `authMethods` to the data of an authentication error."""
        try:
            return await self.sender(method, params)
        except AgentError as error:
            if error.code == ErrorCode.AUTH_REQUIRED and self.auth_methods:
                data = {} if error.data is None else get_object(error.data) or {"data": error.data}
                error.data = {"authMethods": self.auth_methods} | data
            raise

    def _require_features(self, features: Iterable[str]) -> None:
        for feature in features:
            if feature in _CAPABILITY_PATHS and not self.supports_feature(feature):
                message = f"the agent does not support {feature}"
                raise ControllerError(ErrorKind.UNSUPPORTED, message)


def _encode_option(name: str, value: str | bool | None) -> Json:
    value_type = {"type": "boolean"} if isinstance(value, bool) else {}
    return {"configId": name, "value": value, **value_type}


def is_session_not_found(error: AgentError, session_id: str) -> bool:
    """Not for another missing resource. Some agents name the cause only in the message."""
    pattern = _SESSION_NOT_FOUND.format(id=re.escape(session_id))
    if any(re.search(pattern, str(text)[:_MAX_ERROR_LENGTH]) for text in (error, error.data)):
        return True
    names_resource = error.data or _NAMED_RESOURCE.search(str(error))
    is_about_session = not names_resource or session_id in f"{error} {error.data}"
    return error.code == ErrorCode.RESOURCE_NOT_FOUND and is_about_session
