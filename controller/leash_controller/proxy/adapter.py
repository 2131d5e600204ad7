"""One launch of the shared adapter, and the JSON-RPC connection to it."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from leash_process import TICKS_PER_SECOND, system
from leash_process.model.identity import Identity

from ..acp.fields import get_object
from ..acp.transport import ErrorCode, LineTransport
from ..concurrency import spawn_task, wait_for_all, wait_for_first, wait_with_timeout
from ..errors import ControllerError, ErrorKind
from ..results import Json
from ..sessions.leases import LeasedTree
from .messages import (
    CLOSING_METHODS,
    OPENING_METHODS,
    Message,
    RequestId,
    build_error,
    build_message,
    receive_messages,
)

type ResponseHandler = Callable[[Message], None]
type MessageHandler = Callable[[Adapter, Message], None]

_EXIT_TIMEOUT_SECONDS = 3
_DRAIN_TIMEOUT_SECONDS = 5  # a spared process may keep writing to the adapter's stdout
_RESPONSE_TIMEOUT_SECONDS = 120  # `npx` may have to download the adapter
_ID_PREFIX = f"acp-leash-{os.urandom(4).hex()}-"  # unique, also if proxies are nested
_id_numbers = count()


def generate_request_id() -> str:
    return f"{_ID_PREFIX}{next(_id_numbers)}"


class Adapter:
    """`on_message` gets what answers no request. `client` applies backpressure to the adapter."""

    def __init__(self, tree: LeasedTree, client: LineTransport, on_message: MessageHandler) -> None:
        assert tree.process.stdin and tree.process.stdout
        self.tree, self._stdin = tree, tree.process.stdin
        self.transport = LineTransport(tree.process.stdout.fileno(), self._stdin.fileno())
        self.transport.reads_after_write_error = True
        self.login: Json | None = None
        """The client's last `authenticate`, to be repeated if this adapter asks for it."""
        self.is_stopping = False
        """The proxy no longer needs it, and ignores its messages."""
        self._client, self._on_message = client, on_message
        self._response_handlers: dict[RequestId, ResponseHandler] = {}
        self._login_task: asyncio.Task[Any] | None = None
        self._close_boundaries: deque[Identity] = deque(maxlen=1000)
        self._work_ticks = 0  # of the last request that may start processes
        self._event_count = 0  # of tool calls and cancels; after one, no prompt is repeated
        self._receive_task = spawn_task(self._receive_messages())
        self.exit_task = spawn_task(self._wait_for_exit())

    @property
    def is_serving(self) -> bool:
        return not (self.is_stopping or self.tree.terminating.is_set())

    def forward_request(self, request: Message, on_response: ResponseHandler) -> None:
        """`on_response` is called once, before the adapter's next message is handled."""

        async def retry_after_login(refusal: Message, login_task: asyncio.Task[Any]) -> None:
            await wait_for_all([login_task])
            self.login = None
            may_have_run = request.method == "session/prompt" and self._event_count != event_count
            if login_task.exception() or may_have_run:
                on_response(refusal)
            else:
                self._send_request(request, on_response)

        def handle_response(response: Message) -> None:
            is_refusal = response.error and response.error.code == ErrorCode.AUTH_REQUIRED
            if is_refusal and self.login and not self._login_task:
                self._login_task = spawn_task(self.send_request("authenticate", self.login))
            if is_refusal and self._login_task:
                spawn_task(retry_after_login(response, self._login_task))
            else:
                on_response(response)

        can_retry, event_count = self.login and request.method != "authenticate", self._event_count
        self._send_request(request, handle_response if can_retry else on_response)

    def forward_notification(self, message: Message) -> None:
        self._event_count += message.method == "session/cancel"
        self.transport.send_line(message.line)

    async def send_request(self, method: str, params: Any) -> Any:
        """Send a request of the proxy's own. Raises AgentError, or ControllerError."""
        responses: asyncio.Queue[Message] = asyncio.Queue()
        request = build_message(id=generate_request_id(), method=method, params=params)
        self.forward_request(request, responses.put_nowait)
        try:
            response = await asyncio.wait_for(responses.get(), _RESPONSE_TIMEOUT_SECONDS)
        except TimeoutError:
            message = f"the agent did not answer {method} within {_RESPONSE_TIMEOUT_SECONDS} s"
            raise ControllerError(ErrorKind.HANDSHAKE_TIMEOUT, message) from None
        if error := response.error:
            raise self.tree.build_exit_error() if self.tree.terminating.is_set() else error
        return response.fields.get("result")

    def begin_closing(self) -> None:
        """The hooks of a session that has just closed may still be running.

        But what another session has started since then is no hook, unless that has closed too.
        """
        linger_ticks = self.tree.lease.policy.linger_seconds * TICKS_PER_SECOND
        min_ticks = max(
            system.get_ticks() - linger_ticks, 0 if self.is_stopping else self._work_ticks
        )
        recent = (each for each in self._close_boundaries if each.start_ticks >= min_ticks)
        self.tree.begin_closing(next(recent, None))

    async def close_stdin(self) -> None:
        self.begin_closing()
        await self.transport.flush()
        self.transport.close_writing()
        self._stdin.close()

    async def stop(self) -> None:
        """Let it exit at EOF, and otherwise tear it down."""
        await wait_with_timeout(self.close_stdin(), _EXIT_TIMEOUT_SECONDS)
        if not await wait_with_timeout(self.tree.terminating.wait(), _EXIT_TIMEOUT_SECONDS):
            await self.tree.terminate()

    def _send_request(self, request: Message, on_response: ResponseHandler) -> None:
        assert request.request_id is not None
        if request.method in CLOSING_METHODS:
            self._close_boundaries.append(system.get_newest_identity())
        elif request.method in (*OPENING_METHODS, "session/prompt"):
            self._work_ticks = system.get_ticks()
        if self.exit_task.done():
            on_response(build_error(request.request_id, self.tree.build_exit_error()))
        else:
            self._response_handlers[request.request_id] = on_response
            self.transport.send_line(request.line)

    async def _receive_messages(self) -> None:
        async for message in receive_messages(self.transport):
            if message.is_response and message.request_id in self._response_handlers:
                self._response_handlers.pop(message.request_id)(message)
            elif not self.is_stopping:
                self._event_count += "toolCallId" in get_object(message.params, "update")
                self._on_message(self, message)
            if self._client.is_congested and not self.tree.terminated.is_set():
                await wait_for_first(self._client.flush(), self.tree.terminated.wait())

    async def _wait_for_exit(self) -> None:
        """Deliver its remaining output, and then an error for each pending request."""
        await self.tree.terminated.wait()
        await self.tree.terminate()  # in case its wrapper was killed
        self.transport.close_writing()
        self.transport.close_reading()
        await wait_with_timeout(self._receive_task, _DRAIN_TIMEOUT_SECONDS)
        self.tree.release()
        while self._response_handlers:
            request_id = next(iter(self._response_handlers))
            error = build_error(request_id, self.tree.build_exit_error())
            self._response_handlers.pop(request_id)(error)
