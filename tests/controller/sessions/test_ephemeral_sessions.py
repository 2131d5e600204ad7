"""A session that the agent was told not to save cannot be resumed, and so is never suspended."""

import asyncio

import pytest

from leash_controller import Controller
from support import build_agent_command
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY, raises_controller_error

MOCK_AGENT = build_agent_command()
EPHEMERAL_METAS = {
    "@agentclientprotocol/claude-agent-acp": {"claudeCode": {"options": {"persistSession": False}}},
    "@agentclientprotocol/codex-acp": {"codex": {"ephemeral": True}},
}


@pytest.fixture(params=EPHEMERAL_METAS, ids=["claude", "codex"])
def ephemeral_meta(request, monkeypatch):
    monkeypatch.setenv("AGENT_NAME", request.param)
    return EPHEMERAL_METAS[request.param]


async def test_ephemeral_session_is_not_evicted(ephemeral_meta):
    async with Controller(max_sessions=2) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, meta=ephemeral_meta)
        saved = await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        await controller.ensure_session("agent:a:acp:3", "a", MOCK_AGENT)
        assert await controller.verify_owned_tree(saved.lease_id) is None
        assert await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT) == handle


async def test_turn_behind_a_crash_does_not_run_in_a_new_conversation(ephemeral_meta):
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, meta=ephemeral_meta)
        crashing = asyncio.create_task(controller.run_turn(SESSION_KEY, "crash"))
        queued = asyncio.create_task(controller.run_turn(SESSION_KEY, "hi"))
        with raises_controller_error("agent_exited"):
            await crashing
        with raises_controller_error("not_running", "cannot resume"):
            await queued
