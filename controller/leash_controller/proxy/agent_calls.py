"""Delivers the agent's requests and notifications to the client, and relays the responses."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from ..acp.fields import get_object, get_string
from ..acp.transport import LineTransport
from .adapter import Adapter, generate_request_id
from .lifecycle import Lifecycle
from .messages import Message, RequestId, build_message, parse_request_id
from .session import Session


@dataclass
class _Request:
    message: Message
    session: Session
    adapter: Adapter | None
    """None once it has exited. The entry stays, so that no later request has the same id."""
    hold: ExitStack = field(default_factory=ExitStack)


class AgentCalls:
    def __init__(self, client: LineTransport, lifecycle: Lifecycle) -> None:
        self._client, self._lifecycle = client, lifecycle
        self._requests: dict[RequestId | None, _Request] = {}  # by the id that the client sees
        self._terminals: dict[tuple[str, str], Session] = {}  # by session id and terminal id

    def accept_call(self, adapter: Adapter, message: Message) -> None:
        session = self._lifecycle.get_by_agent_id(message.session_id)
        if is_own := message.session_id == session.agent_session_id != "":
            message = message.replace_param("sessionId", session.session_id)
        if message.method == "session/update":
            update = get_object(message.params, "update")
            session.record_update(update, is_own)
            if session.is_open and (subagent_id := get_string(update, "sessionId")):
                self._lifecycle.register_subagent(session, subagent_id)
        elif message.method == "$/cancel_request":
            message = self._translate_cancel(adapter, message)
        if message.method and message.request_id is not None:
            self._forward_request(_Request(message, session, adapter))
        elif not session.is_muted:
            self._client.send_line(message.line)

    def accept_response(self, response: Message) -> bool:
        """Return False if it answers no known request."""
        if not (request := self._requests.pop(response.request_id, None)):
            return False
        session, message = request.session, request.message
        assert message.request_id is not None
        terminal_id = get_string(get_object(response.fields, "result"), "terminalId")
        is_new_terminal = message.method == "terminal/create" and terminal_id
        if not request.adapter:
            if is_new_terminal:
                self._release_terminal(message.session_id, terminal_id)
            return True
        if is_new_terminal:
            self._terminals[message.session_id, terminal_id] = session
            session.activity.terminal_ids.add(terminal_id)
        if session.is_open and not session.activity.has_turn:  # it continues with the response
            session.activity.record_background_work()
        request.adapter.transport.send_line(response.replace_id(message.request_id).line)
        request.hold.close()
        return True

    def record_adapter_exit(self, adapter: Adapter) -> None:
        """Withdraw its requests, and release its terminals: the client would keep them running."""
        for request_id, request in self._requests.items():
            if request.adapter is adapter:
                request.adapter = None
                request.hold.close()
                self._client.send_notification("$/cancel_request", {"requestId": request_id})
        for session_id, terminal_id in [] if adapter.is_stopping else [*self._terminals]:
            self._forget_terminal(session_id, terminal_id)
            self._release_terminal(session_id, terminal_id)

    def _forward_request(self, request: _Request) -> None:
        """A new adapter may reuse the id of a request that the client has not answered yet."""
        message, activity = request.message, request.session.activity
        if message.request_id in self._requests:
            message = message.replace_id(generate_request_id())
        self._requests[message.request_id] = request
        reason = f"the agent waits for the response to {message.method[:80]}"
        request.hold.enter_context(activity.track_request(reason))
        if message.method == "terminal/release":
            self._forget_terminal(message.session_id, get_string(message.params, "terminalId"))
        activity.report_change()
        self._client.send_line(message.line)

    def _translate_cancel(self, adapter: Adapter, message: Message) -> Message:
        target = adapter, parse_request_id(message.params.get("requestId"))
        for request_id, request in self._requests.items():
            if (request.adapter, request.message.request_id) == target:
                return message.replace_param("requestId", request_id)
        return message

    def _forget_terminal(self, session_id: str, terminal_id: str) -> None:
        if session := self._terminals.pop((session_id, terminal_id), None):
            session.activity.terminal_ids.discard(terminal_id)
            session.activity.report_change()

    def _release_terminal(self, session_id: str, terminal_id: str) -> None:
        params = {"sessionId": session_id, "terminalId": terminal_id}
        message = build_message(id=generate_request_id(), method="terminal/release", params=params)
        self._requests[message.request_id] = _Request(
            message, self._lifecycle.create_session(), None
        )
        self._client.send_line(message.line)
