"""ACP's `terminal/*` methods: commands run for an agent, each under its own lease."""

import asyncio
import os
import subprocess
import uuid
from typing import Any

from leash_process import LeashError, system

from ..acp.fields import get_objects, get_string
from ..acp.pipe_tail import PipeTail
from ..acp.sdk import RequestError
from ..acp.transport import ErrorCode
from ..concurrency import spawn_task, wait_for_all, wait_for_first
from ..config import SessionConfig
from ..results import Json
from .leases import LeaseManager, LimitListener

MAX_OUTPUT_BYTES = 1024 * 1024
MAX_TERMINALS = 64

_KILLED_STATUS = {"exitCode": None, "signal": "SIGTERM"}


class TerminalManager:
    def __init__(
        self, leases: LeaseManager, config: SessionConfig, on_limit_hit: LimitListener
    ) -> None:
        self._leases, self._config, self._on_limit_hit = leases, config, on_limit_hit
        self._terminals: dict[str, _Terminal] = {}
        self._is_closed = False

    async def handle_request(self, method: str, params: Json) -> Json:
        if method == "terminal/create":
            return {"terminalId": await self._create_terminal(params)}
        terminal_id = get_string(params, "terminalId")
        if not (terminal := self._terminals.get(terminal_id)):
            message = f"no terminal has terminalId {terminal_id[:80]!r}"
            raise RequestError(ErrorCode.RESOURCE_NOT_FOUND, message)
        match method:
            case "terminal/output":
                return terminal.read_output()
            case "terminal/wait_for_exit":
                return await asyncio.shield(terminal.exit_status)
            case "terminal/kill":
                await wait_for_all([terminal.terminate()])
            case "terminal/release":
                await wait_for_all([self._release_terminal(terminal_id)])
            case _:
                raise RequestError.method_not_found(method)
        return {}

    async def close(self) -> None:
        self._is_closed = True
        await wait_for_all([terminal.terminate() for terminal in self._terminals.values()])
        self._terminals.clear()

    async def _create_terminal(self, params: Json) -> str:
        if self._is_closed:
            raise RequestError(ErrorCode.INTERNAL_ERROR, "the session is closing")
        if len(self._terminals) >= MAX_TERMINALS:
            message = f"a session can have at most {MAX_TERMINALS} terminals"
            raise RequestError(ErrorCode.INTERNAL_ERROR, message)
        terminal_id = uuid.uuid4().hex
        terminal = self._terminals[terminal_id] = _Terminal(self._leases, self._config, params)
        try:
            (await asyncio.shield(terminal.launch_task)).set_limit_listener(self._on_limit_hit)
        except BaseException as error:  # including the agent's cancellation of this request
            self._release_terminal(terminal_id)
            if isinstance(error, LeashError | OSError):
                raise RequestError(ErrorCode.INTERNAL_ERROR, str(error)) from None
            raise
        return terminal_id

    def _release_terminal(self, terminal_id: str) -> asyncio.Task[None]:
        task = self._terminals[terminal_id].terminate()
        task.add_done_callback(lambda _: self._terminals.pop(terminal_id, None))
        return task


class _Terminal:
    """Launches the command in `params`, which are those of `terminal/create`.

    A lease ends when its command exits, but a terminal lasts until it is released. So the command
    runs under a holder process, which reports the exit status over a link and then waits.
    """

    def __init__(self, leases: LeaseManager, config: SessionConfig, params: Json) -> None:
        self.exit_status: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._stop_requested = asyncio.Event()
        key = f"terminal:{config.row.key[:1000]}"
        cwd = os.path.join(config.cwd, get_string(params, "cwd"))
        env = config.build_environment() | {
            get_string(entry, "name"): get_string(entry, "value")
            for entry in get_objects(params, "env")
        }
        max_bytes = params.get("outputByteLimit")
        if not (isinstance(max_bytes, int) and 0 <= max_bytes <= MAX_OUTPUT_BYTES):
            max_bytes = MAX_OUTPUT_BYTES
        holder = system.streams.build_holder_command(_parse_command(params, cwd))
        link_fd, holder_fd = system.streams.create_holder_channel()
        options: dict[str, Any] = {"stdin": holder_fd, "stderr": subprocess.STDOUT}
        options |= config.get_limits()
        self.launch_task = spawn_task(leases.launch_tree(holder, key, cwd, env, **options))
        self.launch_task.add_done_callback(lambda _: os.close(holder_fd))
        self.lifecycle_task = spawn_task(self._run_lifecycle(link_fd, max_bytes))

    def read_output(self) -> Json:
        status = {"exitStatus": self.exit_status.result()} if self.exit_status.done() else {}
        return {"output": self._output.read_text(), "truncated": self._output.is_truncated} | status

    def terminate(self) -> asyncio.Task[None]:
        """Start the teardown, and return the task that finishes when it does."""
        self._stop_requested.set()
        return self.lifecycle_task

    async def _run_lifecycle(self, link_fd: int, max_output_bytes: int) -> None:
        try:
            tree = await self.launch_task
            assert tree.process.stdout
            self._output = PipeTail(tree.process.stdout.fileno(), max_output_bytes)
            self._link_reader = system.streams.open_reader(link_fd)
            self._link_reader.start_watching(self._read_exit_status)
            await wait_for_first(self._stop_requested.wait(), tree.terminating.wait())
            self._link_reader.stop_watching()
            await tree.terminate()
            self._output.close()
            tree.release()
            if not self.exit_status.done():
                self.exit_status.set_result(_KILLED_STATUS)
        finally:
            os.close(link_fd)

    def _read_exit_status(self) -> None:
        self._link_reader.stop_watching()
        if (status := self._link_reader.read(16).strip()).isdigit():
            self.exit_status.set_result({"exitCode": int(status), "signal": None})


def _parse_command(params: Json, cwd: str) -> list[str] | str:
    """Return an argv, or a shell command line: many agents send one as `command`, with no args."""
    command, args = get_string(params, "command"), params.get("args") or []
    if not (command and isinstance(args, list) and all(isinstance(arg, str) for arg in args)):
        message = "terminal/create needs a command, and args that are strings"
        raise RequestError(ErrorCode.INVALID_PARAMS, message)
    if args or os.path.isfile(os.path.join(cwd, command)):
        return [command, *args]
    return command
