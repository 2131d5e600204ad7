"""The JSON-RPC connection to one running adapter."""

import asyncio
import logging
from functools import partial
from typing import Any

from ..acp.client import Client
from ..acp.json_rpc import InvalidMessageError, JsonRpcTransport
from ..acp.pipe_tail import PipeTail
from ..acp.sdk import Connection, RequestError
from ..acp.transport import ErrorCode
from ..concurrency import spawn_task, wait_with_timeout
from ..errors import AgentError, ControllerError
from ..results import Json
from .leases import LeasedTree

_log = logging.getLogger(__name__)
_STDERR_TAIL_BYTES = 4096
_DRAIN_TIMEOUT_SECONDS = 5


class AdapterConnection:
    """Implements the SDK's Transport protocol (`send`, `receive`, `close`) for its Connection.

    Notifications go to `client` from `receive`, not from the SDK's per-message tasks. That
    preserves their order, and lets `client` apply backpressure to the agent.
    """

    def __init__(self, tree: LeasedTree, client: Client) -> None:
        process, session_key = tree.process, tree.lease.session_key
        assert process.stdin and process.stdout and process.stderr
        self._session_key, self._tree, self._client = session_key, tree, client
        self._stdin = process.stdin
        self._receive_error: ControllerError | None = None
        log_stderr = partial(_log.debug, "%s: stderr: %r", session_key)
        self._stderr = PipeTail(process.stderr.fileno(), _STDERR_TAIL_BYTES, log_stderr)
        fds = process.stdout.fileno(), process.stdin.fileno()
        self._transport = JsonRpcTransport(*fds, lenient=True)
        self._rpc = Connection(lambda name, params, _: client.handle_request(name, params), self)
        self._receive_task = asyncio.create_task(self._rpc.main_loop())
        self._receive_task.add_done_callback(lambda _: tree.terminating.set())
        # A spared process may hold the adapter's stdout open, so EOF may never arrive.
        terminated = spawn_task(tree.terminated.wait())
        terminated.add_done_callback(lambda _: self._transport.close_reading())

    async def send_request(self, method: str, params: Any) -> Any:
        """Raises AgentError for an error response, and ControllerError if disconnected."""
        try:
            return await self._rpc.send_request(method, params)
        except RequestError as error:
            raise AgentError(error.code, str(error), error.data) from None
        except ConnectionError:
            if self._receive_error:
                raise self._receive_error from None
            await self._tree.terminated.wait()
            raise self._tree.build_exit_error(self.read_stderr()) from None

    def send_cancel(self, session_id: str, meta: Json | None) -> None:
        params = {"sessionId": session_id} | ({"_meta": meta} if meta else {})
        self._transport.send_notification("session/cancel", params)

    async def close_stdin(self, flush_timeout_seconds: float) -> None:
        await wait_with_timeout(self._transport.flush(), flush_timeout_seconds)
        self._transport.close_writing()
        self._stdin.close()

    async def disconnect(self) -> None:
        """Deliver the adapter's remaining output, then stop using its descriptors."""
        self._transport.close_writing()
        self._transport.close_reading()
        # Bounded, because a spared process may keep writing to stdout.
        await asyncio.wait([self._receive_task], timeout=_DRAIN_TIMEOUT_SECONDS)
        await self._rpc.close()
        self._stderr.close()

    def read_stderr(self) -> str:
        return self._stderr.read_text().strip()

    async def send(self, message: Json) -> None:
        try:
            self._transport.send_message(message)
        except ControllerError as error:
            if "method" in message:
                raise
            # The response cannot be encoded, but the agent is still waiting for one.
            failure = RequestError(ErrorCode.INTERNAL_ERROR, str(error))
            self._transport.send_error(message["id"], failure)

    async def receive(self) -> Json | None:
        while True:
            try:
                message = await self._transport.receive_message()
            except InvalidMessageError as error:
                _log.debug("%s: skipped a line of stdout: %s", self._session_key, error)
                continue
            except ControllerError as error:  # fatal: the line may have been an awaited response
                self._receive_error = error
                return None
            if message is None or message.get("method") in (None, "$/cancel_request"):
                return message
            if "id" in message:
                await self._transport.flush_if_congested()  # it may not be reading our responses
                return message
            await self._client.handle_notification(
                message["method"], message.get("params"), self._transport.last_received_bytes
            )

    async def close(self) -> None:
        self._transport.close_reading()
