"""Stored conversations: resumption, crash recovery, assembly of messages, and discarding."""

import asyncio
import json
import random
import shutil
from itertools import chain

import pytest

from leash_controller import Access, Controller, Row, Turn
from leash_controller.sessions import transcript
from support import build_agent_command
from support.gateway import Gateway
from support.processes import wait_until
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    build_steps_prompt,
    build_tool_step,
    get_history_texts,
    raises_controller_error,
    start_blocking_turn,
)

MOCK_AGENT = build_agent_command()


@pytest.fixture
async def controller(updates):
    async with Controller(on_update=updates) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        yield controller


async def get_messages(controller):
    return await controller.sessions_history(SESSION_KEY, Access(SESSION_KEY))


async def ensure_with_load_error(controller, code, message="simulated failure"):
    """Ensure the session on an agent that fails `session/load` with this JSON-RPC error."""
    env = {"LOAD_ERROR": json.dumps({"code": code, "message": message})}
    return await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, env=env)


async def test_transient_load_error_preserves_the_stored_session(controller):
    handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
    await controller.run_turn(SESSION_KEY, "hi")
    await controller.close_session(SESSION_KEY)
    with raises_controller_error("agent_error", "simulated failure"):
        await ensure_with_load_error(controller, -32603)
    new_handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
    assert (new_handle.resumed, new_handle.acp_session_id) == (True, handle.acp_session_id)


@pytest.mark.parametrize(
    "error",
    [[-32002], [-32601], [-32602, "Session 12 not found"]],
    ids=["resource-not-found", "method-not-found", "invalid-params"],
)
async def test_new_session_is_created_if_there_is_nothing_to_resume(controller, error):
    await controller.run_turn(SESSION_KEY, "hi")
    await controller.close_session(SESSION_KEY)
    assert not (await ensure_with_load_error(controller, *error)).resumed
    await controller.close_session(SESSION_KEY)
    # The new ACP session has had no turn, so any load error causes it to be replaced.
    assert not (await ensure_with_load_error(controller, -32603)).resumed
    assert await get_history_texts(controller) == ["hi", "hi"]


def test_partial_turn_is_stored_as_interrupted_after_sigkill(leash, get_received_params):
    def read_history(gateway):
        query = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
        messages = gateway.call("sessions.history", **query)["messages"]
        return [(x["text"], x["stopReason"], x["toolCalls"]) for x in messages]

    tool_step = build_tool_step("t", "in_progress", title="Build", kind="execute")
    prompt = build_steps_prompt(["say", "partial"], tool_step)
    expected_calls = [{"title": "Build", "kind": "execute", "status": "in_progress"}]
    with Gateway(leash.state_directory) as writer, Gateway(leash.state_directory) as reader:
        writer.ensure_session(SESSION_KEY, MOCK_AGENT)
        writer.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
        wait_until(lambda: get_received_params("session/prompt"))
        assert read_history(reader)[0] == (prompt, None, [])
        wait_until(lambda: read_history(reader)[1] == ("partial", None, expected_calls))
        writer.process.kill()
        wait_until(lambda: read_history(reader)[1] == ("partial", "interrupted", expected_calls))


async def test_history_includes_the_running_turn(controller, updates):
    turn = await start_blocking_turn(controller, updates)
    _, reply = await get_messages(controller)
    assert (reply.text, reply.stop_reason) == ("holding", None)
    await controller.cancel_turn(SESSION_KEY)
    await turn
    _, reply = await get_messages(controller)
    assert (reply.text, reply.stop_reason) == ("holding", "cancelled")


async def test_late_chunk_is_assigned_to_its_turn_by_message_id(controller):
    first_turn_steps = ["say", "one", "m1"], ["answer"], ["await", "session/prompt"]
    second_turn_steps = ["say", " more", "m1"], ["say", "two", "m2"], ["answer"]
    prompt = build_steps_prompt(*first_turn_steps, *second_turn_steps)
    await controller.run_turn(SESSION_KEY, prompt)
    assert (await controller.run_turn(SESSION_KEY, "next")).text == "two"
    assert (await get_history_texts(controller))[1::2] == ["one more", "two"]


async def test_late_chunks_of_several_turns_each_join_their_own(controller, monkeypatch):
    monkeypatch.setattr(transcript, "_LATE_TEXT_WINDOW_SECONDS", 3600)
    turns = [[["say", name, name], ["answer"], ["await", "session/prompt"]] for name in "abc"]
    late_steps = [["say", " late", name] for name in "abc"]
    await controller.run_turn(
        SESSION_KEY, build_steps_prompt(*chain(*turns), *late_steps, ["answer"])
    )
    for text in "bcd":
        await controller.run_turn(SESSION_KEY, text)
    assert (await get_history_texts(controller))[1::2] == ["a late", "b late", "c late", ""]


async def test_turn_waits_for_late_chunks_only_after_the_agent_has_sent_one(controller):
    prompt = build_steps_prompt(
        ["say", "early"], ["answer"], ["await", "_go"], ["say", "late"], ["answer"]
    )
    assert (await controller.run_turn(SESSION_KEY, prompt)).text == "early"
    await controller.agent_request(SESSION_KEY, "_go")
    assert (await controller.run_turn(SESSION_KEY, "late")).text == "earlylate"
    assert (await controller.run_turn(SESSION_KEY, "next")).text == "next"
    assert (await get_history_texts(controller))[1::2] == ["earlylate", "earlylate", "next"]


async def test_updates_replayed_after_the_load_response_are_dropped(controller, updates):
    await controller.run_turn(SESSION_KEY, "one")
    await controller.close_session(SESSION_KEY)
    await controller.ensure_session(SESSION_KEY, "a", build_agent_command("late-replay"))
    assert (await controller.run_turn(SESSION_KEY, "two")).text == "two"
    assert await updates.read_until("two") == ["one", "two"]
    assert await get_history_texts(controller) == ["one", "one", "two", "two"]


@pytest.mark.parametrize(
    ("steps", "expected_text"),
    [
        ([["say", "a"], build_tool_step("t", "completed"), ["say", "b"]], "a\n\nb"),
        ([["say", "a", "1"], ["say", "b", "1"], ["say", "c", "2"]], "ab\n\nc"),
        ([["say", "a\n", "1"], ["say", "b\n\n", "2"], ["say", "\nc", "3"]], "a\n\nb\n\n\nc"),
        (
            [
                build_tool_step("t", "pending"),
                ["say", "a"],
                build_tool_step("t", "failed", "tool_call_update"),
                ["say", "b"],
            ],
            "ab",
        ),
    ],
    ids=["tool-call", "new-message-id", "existing-newlines", "tool-call-update"],
)
async def test_new_tool_call_or_message_id_starts_a_paragraph(controller, steps, expected_text):
    turn = await controller.run_turn(SESSION_KEY, build_steps_prompt(*steps, ["answer"]))
    assert turn.text == expected_text


async def test_usage_and_meta_are_returned_and_tool_calls_are_stored(controller):
    prompt = build_steps_prompt(
        build_tool_step("t", "pending", title="Read x", kind="read"),
        build_tool_step("t", "failed", "tool_call_update"),
        ["answer", {"stopReason": "custom", "usage": {"totalTokens": 3}, "_meta": {"a_b": None}}],
    )
    turn = await controller.run_turn(SESSION_KEY, prompt)
    assert turn == Turn("custom", "", {"totalTokens": 3}, {"a_b": None})
    _, reply = await get_messages(controller)
    assert reply.tool_calls == [{"title": "Read x", "kind": "read", "status": "failed"}]


@pytest.mark.parametrize(
    "line",
    [
        '{ "jsonrpc": "2.0", "id": ID, "result": {"stopReason": "end_turn"} }',
        '{"jsonrpc": "2.0", "id": "ID", "result": {"stopReason": "end_turn"}}',
        '{"jsonrpc": "2.0", "id": ID.0, "result": {}}',
        '{"jsonrpc": "2.0", "id": ID, "result": null, "error": null}',
        '{"jsonrpc": "2.0", "id": ID}',
        '{"id": ID, "result": {"stopReason": null}}',
        '\x1b]0;title\x07{"jsonrpc": "2.0", "id": ID, "result": {}}\x1b[0m\r',
    ],
)
async def test_nonconforming_response_ends_the_turn(controller, line):
    turn = await controller.run_turn(SESSION_KEY, build_steps_prompt(["write", line]))
    assert turn == Turn("end_turn", "")


async def test_nonconforming_error_response_raises_agent_error(controller):
    line = '{"id": ID, "result": null, "error": "quota"}'
    with raises_controller_error("agent_error", "^quota$"):
        await controller.run_turn(SESSION_KEY, build_steps_prompt(["write", line]))


@pytest.mark.parametrize("inner_prompt", ["ask", "stream 5000"])
async def test_update_handler_can_run_a_turn_in_its_own_session(inner_prompt):
    inner_turn = asyncio.Future()

    async def run_inner_turn(session_key, update):
        if update["content"]["text"] == "outer":
            inner_turn.set_result(await controller.run_turn(session_key, inner_prompt))

    async with Controller(on_update=run_inner_turn) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert (await controller.run_turn(SESSION_KEY, "outer")).text == "outer"
        assert (await inner_turn).text.endswith(("no", " 4999 "))


@pytest.mark.parametrize("padding_bytes", [0, 20_000_000])
async def test_discard_erases_the_text_from_the_database_files(controller, leash, padding_bytes):
    def list_database_files():
        return leash.state_directory.glob("sessions.db*")

    def get_database_bytes():
        return sum(path.stat().st_size for path in list_database_files())

    rng = random.Random(0)
    await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
    await controller.run_turn(OTHER_SESSION_KEY, f"big {padding_bytes}")
    for _ in range(100):
        await controller.run_turn(SESSION_KEY, "confidential " * rng.randrange(1, 500))
        await controller.run_turn(OTHER_SESSION_KEY, "public " * rng.randrange(1, 100))
    initial_bytes = get_database_bytes()
    await controller.close_session(SESSION_KEY, discard_persistent_state=True)
    assert get_database_bytes() < initial_bytes
    assert len(await get_history_texts(controller, OTHER_SESSION_KEY)) >= 200
    assert not any(b"confidential" in path.read_bytes() for path in list_database_files())
    await controller.close_session(OTHER_SESSION_KEY, discard_persistent_state=True)
    assert get_database_bytes() < 200_000


@pytest.mark.parametrize("is_suspended", [False, True])
async def test_only_discard_sends_session_delete(get_received_params, events, is_suspended):
    command = build_agent_command("delete", "close")
    async with Controller(idle_timeout=0 if is_suspended else None, on_event=events) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", command)
        await events.read_until("asleep" if is_suspended else "started")
        await controller.close_session(SESSION_KEY, discard_persistent_state=True)
        assert get_received_params("session/delete") == [{"sessionId": handle.acp_session_id}]
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command("delete"))
    assert len(get_received_params("session/delete")) == 1
    assert events.get_session_keys("started") == [SESSION_KEY] * 2
    assert events.get_session_keys("closed") == [SESSION_KEY] * 2


@pytest.mark.parametrize("is_suspended", [False, True])
async def test_discard_can_keep_the_agents_copy(get_received_params, events, is_suspended):
    command = build_agent_command("delete", "close")
    async with Controller(idle_timeout=0 if is_suspended else None, on_event=events) as controller:
        await controller.ensure_session(SESSION_KEY, "a", command)
        await events.read_until("asleep" if is_suspended else "started")
        options = {"discard_persistent_state": True, "keep_agent_copy": True}
        assert (await controller.close_session(SESSION_KEY, **options)).agent_copy_deleted is False
        assert not (await controller.ensure_session(SESSION_KEY, "a", command)).resumed
    assert get_received_params("session/delete") == []


@pytest.mark.parametrize("is_recreated_externally", [False, True])
@pytest.mark.posix_only("Windows cannot delete an open database")
async def test_writes_persist_after_the_state_directory_is_deleted(leash, is_recreated_externally):
    owner_key = OTHER_SESSION_KEY
    async with Controller() as controller:
        handle = await controller.ensure_session(
            SESSION_KEY, "a", MOCK_AGENT, spawned_by=owner_key, mode="plan"
        )
        await controller.run_turn(SESSION_KEY, "before")
        shutil.rmtree(leash.state_directory)
        if is_recreated_externally:
            assert leash.run_json("ps") == []
        await controller.run_turn(SESSION_KEY, "after")
        await controller.register_session(Row(owner_key))
        await controller.ensure_session("agent:a:new", "a", MOCK_AGENT, spawned_by=owner_key)
    async with Controller() as controller:
        assert len((await controller.sessions_list(Access(owner_key))).sessions) == 3
        assert await get_history_texts(controller) == ["after", "after"]
        resumed_handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert resumed_handle.acp_session_id == handle.acp_session_id
        assert resumed_handle.modes["currentModeId"] == "plan"
