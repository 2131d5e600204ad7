"""`acp-leash serve`: the controller as a JSON-RPC 2.0 server on stdin and stdout."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from leash_process import escape_unprintable, system

from ..acp.json_rpc import InvalidMessageError, JsonRpcTransport
from ..acp.sdk import Connection, RequestError
from ..acp.transport import ErrorCode
from ..concurrency import wait_for_first, wait_with_timeout
from ..controller import Controller
from ..errors import ControllerError, ErrorKind
from ..results import Json, Update
from .methods import MethodDispatcher, to_rpc_error

_log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_SECONDS = 2
_PEER_CHECK_INTERVAL_SECONDS = 0.5
_MAX_UNSENT_BYTES = 1024 * 1024
_MAX_READ_AHEAD_COUNT = 1000  # messages read while the output is over _MAX_UNSENT_BYTES
_STARTING_METHODS = ("ensureSession", "runTurn", "sessions.send")  # refused after a signal
_LARGE_RESULT_METHODS = ("sessions.history", "sessions.list")  # serialized, to bound memory


def run_server(log_level: str, controller_options: dict[str, Any]) -> None:
    """Serve until EOF on stdin or a termination signal."""
    gc.freeze()  # no collection needs to scan the imported modules
    gc.set_threshold(2000, 1, 1)  # a closed session is old and cyclic; by default, hundreds remain
    gc.enable()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_StderrHandler()])
    logging.getLogger("leash_controller").setLevel(log_level)
    asyncio.run(_serve_gateway(controller_options))


async def _serve_gateway(controller_options: dict[str, Any]) -> None:
    drain_seconds = controller_options.pop("drain_timeout", None)
    drain_requested, stop_requested = asyncio.Event(), asyncio.Event()

    def handle_signal() -> None:
        """With `--drain-timeout`, only a second signal interrupts the running turns."""
        if drain_seconds is None or drain_requested.is_set():
            stop_requested.set()
        drain_requested.set()

    with system.streams.serve_stdio(handle_signal):
        gateway = _GatewayConnection(controller_options, drain_requested)
        async with gateway.controller:
            _log.info("ready")
            await wait_for_first(gateway.serve_until_eof(), drain_requested.wait())
            timeout_seconds = _DRAIN_TIMEOUT_SECONDS if drain_seconds is None else drain_seconds
            await wait_with_timeout(
                wait_for_first(gateway.drain_calls(), stop_requested.wait()), timeout_seconds
            )
            _log.info("closing every session")
        await gateway.disconnect()


class _GatewayConnection:
    """Implements the SDK's Transport protocol (`send`, `receive`, `close`) for its Connection."""

    def __init__(self, controller_options: dict[str, Any], drain_requested: asyncio.Event) -> None:
        self._drain_requested = drain_requested
        self.controller = Controller(
            on_update=self._send_update,
            on_event=partial(self._send_notification, "sessionEvent"),
            on_permission=partial(self._send_request, "requestPermission"),
            on_client_request=partial(_forward_client_call, self._send_request),
            on_client_notification=partial(_forward_client_call, self._send_notification),
            **controller_options,
        )
        self._dispatcher = MethodDispatcher(self.controller)
        self._transport = JsonRpcTransport(0, 1)
        self._rpc = Connection(self._handle_call, self, listening=False)
        self._read_ahead_count = 0
        self._large_result_lock = asyncio.Lock()
        self._active_call_count = 0
        """Requests without a response yet, and notifications that are still being handled."""
        self._calls_finished = asyncio.Event()
        self._calls_finished.set()

    async def serve_until_eof(self) -> None:
        await self._rpc.main_loop()

    async def drain_calls(self) -> None:
        """Wait for the active calls, as long as the Gateway can receive their results."""
        while self._active_call_count and self._transport.is_peer_reading():
            await wait_with_timeout(self._calls_finished.wait(), _PEER_CHECK_INTERVAL_SECONDS)

    async def disconnect(self) -> None:
        """Try to deliver the remaining responses. The controller must already be closed."""
        await wait_with_timeout(self._calls_finished.wait(), _DRAIN_TIMEOUT_SECONDS)
        await wait_with_timeout(self._transport.flush(), _DRAIN_TIMEOUT_SECONDS)
        await self._rpc.close()

    async def receive(self) -> Json | None:
        """Reads ahead while the output is blocked, since a cancel or EOF may be next."""
        while True:
            is_blocked = self._transport.unsent_bytes > _MAX_UNSENT_BYTES
            self._read_ahead_count = self._read_ahead_count + 1 if is_blocked else 0
            if self._read_ahead_count > _MAX_READ_AHEAD_COUNT:
                await self._transport.flush()
            try:
                message = await self._transport.receive_message()
            except InvalidMessageError as error:
                self._send_error(error.request_id, error)
            except ControllerError as error:
                data = {"kind": error.kind}
                self._send_error(None, RequestError(ErrorCode.INVALID_REQUEST, str(error), data))
            else:
                if message and _is_dispatched_call(message):
                    self._adjust_call_count(+1)
                return message

    async def send(self, message: Json) -> None:
        if "method" in message:
            return self._transport.send_message(message)
        try:
            self._transport.send_message(message)
        except (ControllerError, ConnectionError) as error:
            self._send_error(message["id"], to_rpc_error(error))
        return self._adjust_call_count(-1)

    async def close(self) -> None:
        self._transport.close_writing()

    def _adjust_call_count(self, delta: int) -> None:
        self._active_call_count += delta
        (self._calls_finished.clear if self._active_call_count else self._calls_finished.set)()

    async def _handle_call(self, method: str, params: Any, is_notification: bool) -> Any:
        try:
            if self._drain_requested.is_set() and method in _STARTING_METHODS:
                raise to_rpc_error(ControllerError(ErrorKind.NOT_RUNNING, "serve is shutting down"))
            if method not in _LARGE_RESULT_METHODS:
                return await self._dispatcher.call_method(method, params)
            async with self._large_result_lock:
                await self._transport.flush_if_congested()
                return await self._dispatcher.call_method(method, params)
        except RequestError as error:
            if not is_notification:
                raise
            _log.warning("notification %s failed: %s", method[:80], error)
        finally:
            if is_notification:
                self._adjust_call_count(-1)

    def _send_error(self, request_id: object, error: RequestError) -> None:
        with suppress(ConnectionError, ControllerError):
            self._transport.send_error(request_id, error)

    def _send_update(self, key: str, update: Update) -> Awaitable[None] | None:
        params: Json = {"acpSessionId": update.acp_session_id, "update": update}
        if update.meta:
            params["meta"] = update.meta
        return self._send_notification("sessionUpdate", key, params)

    def _send_notification(self, method: str, key: str, params: Json) -> Awaitable[None] | None:
        """Return an awaitable if the output is congested, to apply backpressure to the agent."""
        self._transport.send_notification(method, {"sessionKey": key, **params})
        return self._transport.flush() if self._transport.is_congested else None

    async def _send_request(self, method: str, key: str, params: Json) -> Any:
        return await self._rpc.send_request(method, params | {"sessionKey": key})


def _forward_client_call(
    send: Callable[[str, str, Json], Any], key: str, method: str, params: Any
) -> Any:
    return send("clientRequest", key, {"method": method, "params": params})


def _is_dispatched_call(message: Json) -> bool:
    """The SDK handles the `$/cancel_request` notification itself, and dispatches other calls."""
    return "method" in message and ("id" in message or message["method"] != "$/cancel_request")


class _StderrHandler(logging.Handler):
    """Drops a record if stderr is full, since a blocking write would stall every session."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            line = escape_unprintable(self.format(record)).encode()[:4000]
            system.write_with_timeout(2, line + b"\n", 0)
