"""Connects the parts of the proxy to stdin and stdout, and runs them until it must exit."""

import asyncio
from collections.abc import Callable

from leash_launcher import Launch, State
from leash_process import system

from ..acp.transport import LineTransport
from ..concurrency import spawn_task, wait_for_first, wait_with_timeout
from ..sessions.leases import LeaseManager
from .adapter import Adapter
from .agent_calls import AgentCalls
from .client_calls import ClientCalls
from .lifecycle import Lifecycle
from .messages import Message, receive_messages
from .status import maintain_status_file
from .supervisor import Supervisor
from .sweeper import Sweeper

_PEER_CHECK_INTERVAL_SECONDS = 0.2
_FLUSH_TIMEOUT_SECONDS = 0.5  # after a signal


async def serve_client(
    state: State, first: Launch, launch: Callable[[], Launch], idle_seconds: float, owner_pid: int
) -> int:
    """Return the adapter's exit status. `first` is running, and `launch` starts its successors."""
    stop_requested = asyncio.Event()
    with system.streams.serve_stdio(stop_requested.set):
        proxy = _Proxy(state, first, launch, idle_seconds)
        try:
            if owner_pid:  # another process may hold the pipes of an owner that dies
                system.streams.watch_owner(owner_pid, stop_requested.set)
            await wait_for_first(proxy.relay_until_exit(), stop_requested.wait())
        finally:
            exit_status = await proxy.shut_down()
        return exit_status


class _Proxy:
    def __init__(
        self, state: State, first: Launch, launch: Callable[[], Launch], idle_seconds: float
    ) -> None:
        client = self._client = LineTransport(0, 1)
        leases = self._leases = LeaseManager(state, None, ())
        supervisor = self._supervisor = Supervisor(
            first, launch, leases, client, self._handle_message, self._handle_exit
        )
        changed = asyncio.Event()
        sweeper = self._sweeper = Sweeper(leases, changed.set)
        lifecycle = self._lifecycle = Lifecycle(
            supervisor, sweeper, idle_seconds, lambda: client.is_congested, changed.set
        )
        self._client_calls = ClientCalls(client, supervisor, lifecycle)
        self._agent_calls = AgentCalls(client, lifecycle)
        self._status_task = spawn_task(
            maintain_status_file(state.path, changed, lifecycle, sweeper, supervisor)
        )
        spawn_task(leases.reap_orphans())

    async def relay_until_exit(self) -> None:
        await wait_for_first(self._receive_messages(), asyncio.shield(self._supervisor.exit_status))
        if self._supervisor.exit_status.done():
            await self._client_calls.wait_until_delivered()  # each gets an error
            await self._client.flush()

    async def shut_down(self) -> int:
        await self._supervisor.shut_down()
        await self._sweeper.close()
        self._status_task.cancel()
        await wait_with_timeout(self._client.flush(), _FLUSH_TIMEOUT_SECONDS)
        await self._leases.wait_for_jobs()
        return await self._supervisor.exit_status

    async def _receive_messages(self) -> None:
        """Return when the client neither writes nor reads."""
        supervisor = self._supervisor
        async for message in receive_messages(self._client):
            if not message.is_response:
                self._client_calls.accept_call(message)
            elif not self._agent_calls.accept_response(message):
                supervisor.adapter.transport.send_line(message.line)
            if self._client_calls.is_full or supervisor.adapter.transport.is_congested:
                await wait_for_first(self._wait_for_capacity(), self._wait_for_stdout_close())
                if not self._client.is_peer_reading():
                    return
        spawn_task(self._forward_eof())
        await self._wait_for_stdout_close()
        await asyncio.sleep(_PEER_CHECK_INTERVAL_SECONDS)  # for the adapter to exit by itself

    async def _wait_for_capacity(self) -> None:
        await self._client_calls.wait_for_capacity()
        await self._supervisor.adapter.transport.flush_if_congested()

    async def _wait_for_stdout_close(self) -> None:
        while self._client.is_peer_reading():
            await asyncio.sleep(_PEER_CHECK_INTERVAL_SECONDS)

    async def _forward_eof(self) -> None:
        await self._client_calls.wait_until_delivered()
        await self._supervisor.close_stdin()

    def _handle_message(self, adapter: Adapter, message: Message) -> None:
        self._agent_calls.accept_call(adapter, message)

    def _handle_exit(self, adapter: Adapter) -> None:
        if self._supervisor.can_restart:
            self._agent_calls.record_adapter_exit(adapter)
        self._lifecycle.record_adapter_exit(adapter)
