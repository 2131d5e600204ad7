"""Helpers for tests of the controller's Python API."""

import asyncio
import json
from contextlib import contextmanager

import pytest

from leash_controller import Access, ControllerError

SESSION_KEY, OTHER_SESSION_KEY = "agent:a:acp:1", "agent:a:acp:2"


@contextmanager
def raises_controller_error(kind, pattern=None):
    """Assert a `ControllerError` of `kind` whose message matches `pattern`."""
    with pytest.raises(ControllerError, match=pattern) as exception_info:
        yield exception_info
    assert exception_info.value.kind == kind


def build_steps_prompt(*steps):
    """Return a prompt that makes `mock_agent.py` execute `steps`; see its `run_steps`."""
    return f"do {json.dumps(steps)}"


def build_tool_step(name, status, update="tool_call", **fields):
    return ["report", {"sessionUpdate": update, "toolCallId": name, "status": status, **fields}]


async def start_blocking_turn(controller, updates, session_key=SESSION_KEY):
    """Start a turn that runs until it is cancelled, and return its task."""
    turn = asyncio.create_task(controller.run_turn(session_key, "hold"))
    await updates.read_until("holding")
    return turn


async def get_history_texts(controller, session_key=SESSION_KEY):
    return [
        message.text
        for message in await controller.sessions_history(session_key, Access(session_key))
    ]


async def wait_for_exit(process):
    return await asyncio.to_thread(process.wait_for_exit)
