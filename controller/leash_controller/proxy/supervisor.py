"""Starts the shared adapter on demand, with the client's connection settings, and stops it."""

import asyncio
from collections.abc import Callable

from leash_launcher import Launch
from leash_process import EXIT_FAILED, LeashError
from leash_process.reporter import print_warnings

from ..acp.agent import PROTOCOL_VERSION, Agent
from ..acp.fields import get_object
from ..acp.transport import LineTransport
from ..concurrency import TaskSet, ThreadRunner, spawn_task, wait_for_all
from ..results import Json
from ..sessions.leases import LeasedTree, LeaseManager
from .adapter import Adapter, MessageHandler
from .messages import Message

_MAX_CONSECUTIVE_DEATHS = 3  # with no turn completed in between
_CONNECTION_SETTINGS = ("providers/set", "providers/disable")


class Supervisor:
    def __init__(
        self,
        first: Launch,
        launch: Callable[[], Launch],
        leases: LeaseManager,
        client: LineTransport,
        on_message: MessageHandler,
        on_exit: Callable[[Adapter], None],
    ) -> None:
        self.initialize_result: Json = {}
        self.can_restart = False
        """The agent can close and resume a session, and the proxy is not exiting."""
        self.exit_status: asyncio.Future[int] = asyncio.Future()
        """Set when the adapter has exited, and will not be started again."""
        self._launch, self._leases, self._client = launch, leases, client
        self._on_message, self._on_exit = on_message, on_exit
        self._start_lock = asyncio.Lock()
        self._settings: dict[str, Message] = {}  # the requests to repeat, in order
        self._login: Json | None = None
        self._death_count, self._is_exiting = 0, False
        self._launch_task: asyncio.Task[None] | None = None
        self._tasks: TaskSet = set()
        self.adapter = self._connect_adapter(first)
        """The latest, which may have exited."""

    @property
    def may_be_serving(self) -> bool:
        return self.adapter.is_serving or self._start_lock.locked()

    async def ensure_adapter(self) -> Adapter:
        """Return a serving adapter, at once if there is one. Callers return in order."""
        async with self._start_lock:
            if self.adapter.is_serving:
                return self.adapter
            if not self.adapter.is_stopping:  # its agent may still hold sessions
                await wait_for_all([self.adapter.exit_task])
            if not self.can_restart:
                raise self.adapter.tree.build_exit_error()
            return await self._start_adapter()

    def stop_adapter(self) -> None:
        if self.adapter.is_serving:
            self.adapter.is_stopping = True
            spawn_task(self.adapter.stop(), self._tasks)

    def record_success(self, adapter: Adapter, request: Message, result: Json) -> None:
        """Remember what a later adapter must be told, from a request of the client's."""
        method, agent = request.method, Agent(adapter.send_request, {}, self.initialize_result)
        if method == "initialize":
            self.initialize_result = agent.initialize_result = result
            self._settings = {method: request}
            is_supported = result.get("protocolVersion") == PROTOCOL_VERSION and agent.can_resume
            is_supported &= agent.supports_feature("session/close")
            self.can_restart = is_supported and not self._is_exiting
            adapter.tree.set_retention(self.can_restart)
        elif method in ("authenticate", "logout"):
            self._settings.pop("authenticate", None)
            self._login, adapter.login = request.params if method == "authenticate" else None, None
            if request.params.get("methodId") in agent.vendor.routing_auth_methods:
                self._settings[method] = request
        elif method in _CONNECTION_SETTINGS:
            key = f"{method} {request.params.get('providerId', request.params.get('id'))}"
            self._settings.pop(key, None)
            self._settings[key] = request
        elif method == "session/prompt":
            self._death_count, adapter.login = 0, None

    async def close_stdin(self) -> None:
        """Pass on the client's EOF. The proxy then exits with the adapter."""
        async with self._start_lock:
            self._disable_restart()
            if not self.adapter.is_stopping:
                await self.adapter.close_stdin()

    async def shut_down(self) -> None:
        """Tear down every adapter that still runs."""
        self._disable_restart()
        await wait_for_all(filter(None, [self._launch_task]))
        if not self.adapter.exit_task.done():
            self.adapter.begin_closing()
            await self.adapter.tree.terminate()
        await wait_for_all(self._tasks)

    def _connect_adapter(self, launch: Launch) -> Adapter:
        adapter = Adapter(LeasedTree(launch, self._leases), self._client, self._on_message)
        adapter.exit_task.add_done_callback(lambda _: self._handle_exit(adapter))
        self._tasks.add(adapter.exit_task)
        adapter.login = self._login
        adapter.tree.set_retention(self.can_restart)
        return adapter

    async def _launch_adapter(self) -> None:
        try:
            self.adapter = self._connect_adapter(await ThreadRunner(1).run_job(self._launch))
        except LeashError as error:
            self._record_death(error.status)
            raise

    async def _start_adapter(self) -> Adapter:
        self._launch_task = spawn_task(self._launch_adapter())
        await self._launch_task
        adapter = self.adapter
        try:
            for setting in [*self._settings.values()]:
                result = await adapter.send_request(setting.method, setting.fields.get("params"))
                if setting.method == "initialize":
                    self.initialize_result = get_object(result)
        except LeashError:
            if adapter.is_serving:
                self.stop_adapter()
                self._record_death(EXIT_FAILED)
            raise
        return adapter

    def _handle_exit(self, adapter: Adapter) -> None:
        self._tasks.discard(adapter.exit_task)
        self._on_exit(adapter)
        if not adapter.is_stopping:
            tree = adapter.tree
            self.can_restart &= not tree.is_termination_requested  # as by `acp-leash close`
            self._record_death(EXIT_FAILED if tree.exit_status is None else tree.exit_status)
            if self.can_restart:
                print_warnings(f"{tree.build_exit_error()}; it will restart when needed")

    def _record_death(self, exit_status: int) -> None:
        self._death_count += 1
        if self.can_restart and self._death_count >= _MAX_CONSECUTIVE_DEATHS:
            print_warnings(f"the agent has failed {self._death_count} times in a row")
            self.can_restart = False
        if not (self.can_restart or self.exit_status.done()):
            self.exit_status.set_result(exit_status)

    def _disable_restart(self) -> None:
        self.can_restart, self._is_exiting = False, True
        self.adapter.tree.set_retention(False)
        adapter = self.adapter  # its task leaves `_tasks` when its exit has been handled
        is_running = not adapter.is_stopping and adapter.exit_task in self._tasks
        if not (is_running or self.exit_status.done()):
            self.exit_status.set_result(0)
