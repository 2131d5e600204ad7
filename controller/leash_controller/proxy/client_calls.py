"""Delivers the client's requests and notifications to the adapter, and relays the responses."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from leash_process import LeashError, system
from leash_process.model.identity import NULL_IDENTITY, Identity

from ..acp.agent import PROTOCOL_VERSION, is_session_not_found
from ..acp.fields import get_object, get_string
from ..acp.transport import LineTransport
from ..concurrency import TaskSet, spawn_task, wait_for_first, wait_with_timeout
from .adapter import Adapter
from .lifecycle import Lifecycle
from .messages import (
    CLOSING_METHODS,
    CREATING_METHODS,
    LOADING_METHODS,
    OPENING_METHODS,
    Message,
    RequestId,
    build_error,
    build_message,
    parse_request_id,
)
from .session import Session
from .supervisor import Supervisor

_CANCELLING_METHODS = ("session/cancel", "$/cancel_request")
_TIMEOUT_AFTER_EOF_SECONDS = 3
_MAX_QUEUED_BYTES = 16 * 1024 * 1024
_CALL_OVERHEAD_BYTES = 4096


@dataclass(eq=False)
class _Call:
    message: Message
    session: Session
    """The one that it names. If it names none, a closed one of its own."""
    opened_session: Session | None = None
    """The one that it creates or loads, if that was not open."""
    adapter: Adapter | None = None
    """Set when it is delivered."""
    delivery_boundary: Identity = NULL_IDENTITY
    cleanup: ExitStack = field(default_factory=ExitStack)


class ClientCalls:
    """A call is delivered at once, unless it must wait for a resume or for an earlier call."""

    def __init__(self, client: LineTransport, supervisor: Supervisor, lifecycle: Lifecycle) -> None:
        self._client, self._supervisor, self._lifecycle = client, supervisor, lifecycle
        self._requests: dict[RequestId | None, _Call] = {}
        self._queued_bytes = 0
        self._input_ended = asyncio.Event()
        self._tasks: TaskSet = set()

    @property
    def is_full(self) -> bool:
        """One call never blocks the client: a resume may need its next response."""
        return self._queued_bytes > _MAX_QUEUED_BYTES and len(self._tasks) > 1

    def accept_call(self, message: Message) -> None:
        lifecycle, request_id = self._lifecycle, message.request_id
        if message.method == "initialize":
            version = message.params.get("protocolVersion")
            if isinstance(version, int) and version > PROTOCOL_VERSION:
                message = message.replace_param("protocolVersion", PROTOCOL_VERSION)
        if target := self._find_cancelled_request(message):
            session = lifecycle.create_session() if target.adapter else target.session
        elif message.session_id:
            session = lifecycle.get_by_client_id(message.session_id)
        else:
            session = lifecycle.create_session()
        call = _Call(message, session)
        lifecycle.pending_call_count += 1
        call.cleanup.callback(lifecycle.record_call_end)
        if request_id is not None:
            self._requests[request_id] = call
            call.cleanup.callback(self._requests.pop, request_id, None)
        if message.session_id:
            reason = f"the client waits for {message.method[:80]}"
            call.cleanup.enter_context(session.activity.track_request(reason))
            session.activity.report_change()
        self._queued_bytes += len(message.line) + _CALL_OVERHEAD_BYTES
        spawn_task(self._deliver_in_order(call), self._tasks, is_eager=True)

    async def wait_for_capacity(self) -> None:
        while self.is_full:
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)

    async def wait_until_delivered(self) -> None:
        """After the last call. From now on, each waits only briefly for a response."""
        self._input_ended.set()
        while self._queued_bytes:
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)

    def _find_cancelled_request(self, message: Message) -> _Call | None:
        if message.method != "$/cancel_request":
            return None
        return self._requests.get(parse_request_id(message.params.get("requestId")))

    async def _deliver_in_order(self, call: _Call) -> None:
        message, session = call.message, call.session
        try:
            async with session.lock:
                if message.method in (*LOADING_METHODS, *CLOSING_METHODS):
                    if (previous := session.lifecycle_response) and not previous.is_set():
                        await wait_for_first(previous.wait(), self._input_ended.wait())
                        await wait_with_timeout(previous.wait(), _TIMEOUT_AFTER_EOF_SECONDS)
                    session.lifecycle_response = asyncio.Event()
                    call.cleanup.callback(session.lifecycle_response.set)
                await self._deliver_call(call)
        except (LeashError, OSError) as error:
            self._finish_call(call, build_error(message.request_id, error))
        finally:
            self._queued_bytes -= len(message.line) + _CALL_OVERHEAD_BYTES

    async def _deliver_call(self, call: _Call) -> None:
        message, session, method = call.message, call.session, call.message.method
        is_needless = method in _CANCELLING_METHODS or not method  # without a running agent
        if (session.is_suspended and method == "session/close") or (
            is_needless and (session.is_suspended or not self._supervisor.may_be_serving)
        ):
            call.delivery_boundary = system.get_newest_identity()
            self._finish_call(call, build_message(id=message.request_id, result={}))
            return
        adapter = await self._supervisor.ensure_adapter()
        if session.is_suspended and session.can_resume and method not in CLOSING_METHODS:
            await self._lifecycle.resume_session(session, adapter)
        call.adapter = adapter
        if method in CREATING_METHODS:
            call.opened_session = self._lifecycle.create_session()
        elif method in LOADING_METHODS and not session.is_awake:
            call.opened_session = session
        if call.opened_session and message.request_id is not None:
            self._lifecycle.open_session(call.opened_session, adapter)
        if call.opened_session or method in CLOSING_METHODS:
            call.delivery_boundary = system.get_newest_identity()
        if message.session_id:
            message = message.replace_param("sessionId", session.agent_session_id)
        if message.request_id is None:
            adapter.forward_notification(message)
            call.cleanup.close()
        else:
            session.record_request(message)
            adapter.forward_request(message, partial(self._handle_response, call, message))

    def _handle_response(self, call: _Call, request: Message, response: Message) -> None:
        assert call.adapter
        supervisor, lifecycle, session = self._supervisor, self._lifecycle, call.session
        result = None if response.error else get_object(response.fields, "result")
        session.record_response(request, result)
        if result is None:
            if call.opened_session:
                lifecycle.close_session(call.opened_session, call.delivery_boundary)
        else:
            supervisor.record_success(call.adapter, request, result)
            opened = session if request.method in LOADING_METHODS else call.opened_session
            if (new_id := get_string(result, "sessionId")) and opened is not session:
                opened = self._register_new_session(call, new_id)
            if opened and opened.adapter is call.adapter and request.method in OPENING_METHODS:
                opened.record_opening(request, result, supervisor.initialize_result)
                opened.activity.report_change()
        self._finish_call(call, response)

    def _register_new_session(self, call: _Call, session_id: str) -> Session | None:
        """One that an extension method creates cannot be resumed, and so stays awake."""
        assert call.adapter
        if not (session := call.opened_session):
            if session_id == call.session.agent_session_id or self._lifecycle.is_known(session_id):
                return None
            self._lifecycle.open_session(session := self._lifecycle.create_session(), call.adapter)
        session.session_id = session.agent_session_id = session_id
        self._lifecycle.register_ids(session)
        return session

    def _finish_call(self, call: _Call, response: Message) -> None:
        """A close that fails counts too, if the agent no longer has the session."""
        message, session, error = call.message, call.session, response.error
        if message.method in CLOSING_METHODS and session.is_open:
            is_gone = message.method == "session/close" and not session.is_awake
            if not error or is_gone or is_session_not_found(error, session.agent_session_id):
                self._lifecycle.close_session(session, call.delivery_boundary)
        if message.request_id is not None:
            self._client.send_line(response.line)
        call.cleanup.close()
