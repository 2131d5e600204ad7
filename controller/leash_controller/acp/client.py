"""The client's side of ACP: routes an agent's notifications and requests to the handlers."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..concurrency import call_handler, wait_for_first
from ..config import Handlers, SessionConfig
from ..results import Json, Update
from .activity import ActivityMonitor, is_content_update
from .clock import AgentClock
from .fields import get_object, get_objects, get_string, has_capability
from .outbox import Outbox
from .sdk import RequestError

_log = logging.getLogger(__name__)
_CLEANUP_METHOD_PREFIXES = ("fs/", "terminal/kill", "terminal/release")  # never cancelled
_MAX_BACKLOG_BYTES = 256 * 1024  # of undelivered updates, above which reading pauses
_MAX_CANCELLING_BACKLOG_BYTES = 16 * 1024 * 1024  # larger, so the cancel's response gets through
_PERMISSION_CANCELLED = {"outcome": {"outcome": "cancelled"}}
_CAPABILITY_PATHS = {  # for each optional method or method prefix, its path in `clientCapabilities`
    "fs/read_text_file": ("fs", "readTextFile"),
    "fs/write_text_file": ("fs", "writeTextFile"),
    "terminal": ("terminal",),
    "elicitation": ("elicitation",),
}


class Client:
    """`on_update(kind, update)` observes each update before `handlers.on_update`.

    `on_terminal_request(method, params)` serves `terminal/*` if `config.terminal` is set.
    """

    def __init__(
        self,
        config: SessionConfig,
        handlers: Handlers,
        outbox: Outbox,
        activity: ActivityMonitor,
        on_update: Callable[[str, Update], None],
        on_terminal_request: Callable[[str, Json], Awaitable[Json]],
    ) -> None:
        self.drops_content_updates = False
        """Set while a resumed agent may be replaying its history."""
        self.clock = AgentClock()
        self.last_message_seconds = 0.0
        """When the agent last sent a request or a notification, on `clock`."""
        self._session_key, self._config, self._handlers = config.row.key, config, handlers
        self._outbox, self._activity = outbox, activity
        self._on_update, self._on_terminal_request = on_update, on_terminal_request
        self._is_cancelling = False
        self._cancel_events: dict[asyncio.Event, str] = {}  # with each request's sessionId
        self._max_backlog_bytes: float = _MAX_BACKLOG_BYTES

    def begin_cancellation(self) -> None:
        """Cancel the agent's pending requests, and new ones until `end_cancellation`."""
        self._is_cancelling = True
        self.cancel_requests()
        self._raise_backlog_limit(_MAX_CANCELLING_BACKLOG_BYTES)

    def end_cancellation(self) -> None:
        if self._is_cancelling:
            self._is_cancelling, self._max_backlog_bytes = False, _MAX_BACKLOG_BYTES

    @property
    def has_pending_requests(self) -> bool:
        return bool(self._cancel_events)

    def cancel_requests(self, session_id: str | None = None) -> None:
        """Cancel the pending requests: all, or those of one ACP session."""
        for cancelled, request_session_id in self._cancel_events.items():
            if session_id in (None, request_session_id):
                cancelled.set()

    def disable_backpressure(self) -> None:
        """For an agent that has exited: its unread output is finite, however slow the handlers."""
        self._raise_backlog_limit(math.inf)

    async def handle_notification(self, method: str, params: Any, size_bytes: int) -> None:
        """Queue the notification for its handler, and wait while the backlog is over its limit."""
        key, handlers = self._session_key, self._handlers
        self.last_message_seconds = self.clock.read_seconds()
        if method != "session/update":
            if (handler := handlers.on_client_notification) and self._is_declared(method):
                self._outbox.enqueue_callback(partial(handler, key, method, params), size_bytes)
        elif update := Update(get_object(params, "update")):
            update.acp_session_id = get_string(params, "sessionId")
            update.meta = get_object(params, "_meta") or None
            kind = get_string(update, "sessionUpdate")
            if is_content_update(kind):
                self._activity.record_update_time()
                if self.drops_content_updates:
                    return
            self._on_update(kind, update)
            if handlers.on_update:
                self._outbox.enqueue_callback(partial(handlers.on_update, key, update), size_bytes)
        while self._outbox.backlog_bytes > self._max_backlog_bytes:
            self._outbox.progressed.clear()
            with self.clock.pause():
                await self._outbox.progressed.wait()

    async def handle_request(self, method: str, params: Any) -> Any:
        self.last_message_seconds = self.clock.read_seconds()
        with self._activity.track_request(f"the agent waits for the response to {method[:80]}"):
            if method == "terminal/release":  # whatever the response, it will not be sent again
                self._activity.terminal_ids.discard(get_string(get_object(params), "terminalId"))
            self._activity.report_change()
            if self._config.terminal and method.startswith("terminal/"):
                result = await self._on_terminal_request(method, get_object(params))
            else:
                with self.clock.pause():
                    result = await self._call_request_handler(method, params)
            if method == "terminal/create":
                self._activity.terminal_ids.add(get_string(get_object(result), "terminalId"))
            return result

    async def _call_request_handler(self, method: str, params: Any) -> Any:
        session_id = get_string(get_object(params), "sessionId")
        if method == "session/request_permission":
            decide = partial(self._decide_permission, get_object(params))
            task = await self._run_cancellable(decide, session_id)
            return task.result() if task else _PERMISSION_CANCELLED
        if not ((handler := self._handlers.on_client_request) and self._is_declared(method)):
            raise RequestError.method_not_found(method)
        forward_request = partial(call_handler, handler, self._session_key, method, params)
        if method.startswith(_CLEANUP_METHOD_PREFIXES):
            return await forward_request() or {}
        if task := await self._run_cancellable(forward_request, session_id):
            return task.result()
        raise RequestError.request_cancelled()

    async def _run_cancellable(
        self, handler: Callable[[], Awaitable[Any]], session_id: str
    ) -> asyncio.Task[Any] | None:
        """Run `handler` after the queued updates. Return its finished task; None if cancelled."""

        async def run_in_order() -> Any:
            await self._outbox.wait_until_drained()
            return await handler()

        if self._is_cancelling:
            return None
        self._cancel_events[cancelled := asyncio.Event()] = session_id
        try:
            await wait_for_first(task := asyncio.create_task(run_in_order()), cancelled.wait())
        finally:
            del self._cancel_events[cancelled]
        if cancelled.is_set():
            return None
        if not self._activity.has_turn:  # it continues, now that it has the response
            self._activity.record_background_work()
        return task

    async def _decide_permission(self, request: Json) -> Json:
        """Deny, unless `on_permission` cancels the request or selects one of its options."""
        key, options = self._session_key, get_objects(request, "options")
        if handler := self._handlers.on_permission:
            try:
                outcome = (await call_handler(handler, key, request))["outcome"]
                if outcome["outcome"] == "cancelled":
                    return _PERMISSION_CANCELLED
                options_by_id = {option["optionId"]: option for option in options}
                return _select_option(options_by_id[outcome["optionId"]])
            except Exception as error:
                _log.warning("%s: no valid response to a permission request: %r", key, error)
        _log.info("%s: permission denied", key)
        for kind in ("reject_once", "reject_always"):
            for option in options:
                if option.get("kind") == kind:
                    return _select_option(option)
        return _PERMISSION_CANCELLED

    def _is_declared(self, method: str) -> bool:
        path = _CAPABILITY_PATHS.get(method) or _CAPABILITY_PATHS.get(method.partition("/")[0])
        return not path or has_capability(self._config.client_capabilities, *path)

    def _raise_backlog_limit(self, max_bytes: float) -> None:
        self._max_backlog_bytes = max(self._max_backlog_bytes, max_bytes)
        self._outbox.progressed.set()


def _select_option(option: Json) -> Json:
    return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}
