"""A toy ACP agent for the demo and the tests. The last words of a prompt are its command."""

import asyncio
import os
import re
import sys
import uuid
from argparse import Namespace
from subprocess import DEVNULL, check_output
from typing import Any, cast

import acp
from acp import schema

from leash_process import system

_HELP_TEXT = """\
stream N: send N chunks. hold: wait until cancelled. ask: ask permission. crash: exit with 3.
daemons: leave three processes behind. tmux SOCKET: start a tmux server. pid: print the agent's PID.
Anything else is echoed."""
_COMMAND_PATTERN = re.compile(
    r"\b(?:(stream) (\d+)|(tmux) (\S+)|(hold|ask|crash|daemons|pid|help))\s*$"
)


class ToyAgent:
    def __init__(self) -> None:
        self._cancel_events: dict[str, asyncio.Event] = {}  # by session id

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> acp.InitializeResponse:
        methods = schema.SessionCapabilities(
            close=schema.SessionCloseCapabilities(), resume=schema.SessionResumeCapabilities()
        )
        capabilities = schema.AgentCapabilities(load_session=True, session_capabilities=methods)
        return acp.InitializeResponse(protocol_version=1, agent_capabilities=capabilities)

    async def new_session(self, **_: Any) -> acp.NewSessionResponse:
        return acp.NewSessionResponse(session_id=str(uuid.uuid4()))

    async def load_session(self, **_: Any) -> acp.LoadSessionResponse:
        return acp.LoadSessionResponse()

    async def resume_session(self, **_: Any) -> schema.ResumeSessionResponse:
        return schema.ResumeSessionResponse()

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        await self.cancel(session_id)
        return schema.CloseSessionResponse()

    async def cancel(self, session_id: str, **_: Any) -> None:
        if cancelled := self._cancel_events.pop(session_id, None):
            cancelled.set()

    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> acp.PromptResponse:
        cancelled = self._cancel_events.setdefault(session_id, asyncio.Event())
        text = " ".join(getattr(block, "text", "") for block in prompt)
        command = _COMMAND_PATTERN.search(text)

        async def send_chunk(value: object) -> None:
            content = schema.TextContentBlock(type="text", text=str(value))
            chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
            await self._client.session_update(session_id, chunk)

        match [word for word in command.groups() if word] if command else []:
            case ["stream", count]:
                for index in range(int(count)):
                    await send_chunk(f"{index} ")
            case ["hold"]:
                await send_chunk("holding")
                await cancelled.wait()
            case ["ask"]:
                await send_chunk(await self._request_permission(session_id))
            case ["crash"]:
                print("crashing, as asked", file=sys.stderr, flush=True)
                os._exit(3)
            case ["daemons"]:
                commands = system.samples.build_daemon_commands()
                pids = (asyncio.to_thread(_run_in_new_session, each) for each in commands)
                await send_chunk(" ".join(await asyncio.gather(*pids)))
            case ["tmux", socket_path]:
                tmux_command = ["tmux", "-S", socket_path, "new-session", "-dP", "-F", "#{pid}"]
                await send_chunk(_run_in_new_session(tmux_command))
            case ["pid"]:
                await send_chunk(os.getpid())
            case ["help"]:
                await send_chunk(_HELP_TEXT)
            case _:
                await send_chunk(text)
        return acp.PromptResponse(stop_reason="cancelled" if cancelled.is_set() else "end_turn")

    async def _request_permission(self, session_id: str) -> str:
        response = await self._client.request_permission(
            session_id=session_id,
            tool_call=schema.ToolCallUpdate(tool_call_id="toy", title="Example tool call"),
            options=[
                schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once"),
                schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
            ],
        )
        return str(getattr(response.outcome, "option_id", "cancelled"))


def _run_in_new_session(command: list[str]) -> str:
    """Return the command's stdout."""
    return check_output(
        command, stdin=DEVNULL, stderr=DEVNULL, text=True, start_new_session=True
    ).strip()


def run_agent(options: Namespace) -> int:
    asyncio.run(acp.run_agent(cast(acp.Agent, ToyAgent())))
    return 0
