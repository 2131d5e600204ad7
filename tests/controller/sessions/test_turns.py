"""A session runs one turn at a time and streams it in order. A cancel affects only that turn."""

import asyncio

import pytest

from leash_controller import Access, Controller, Row, Turn
from leash_controller.acp.transport import MAX_MESSAGE_BYTES
from support import build_agent_command
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    build_steps_prompt,
    get_history_texts,
    raises_controller_error,
    start_blocking_turn,
    wait_for_exit,
)

MOCK_AGENT = build_agent_command()
SELF_ACCESS = Access(SESSION_KEY)


@pytest.fixture
async def controller(updates):
    async with Controller(on_update=updates, cancel_timeout=20) as controller:
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command("banner", "image"))
        yield controller


async def test_updates_are_delivered_in_order(controller, updates):
    turn = await controller.run_turn(SESSION_KEY, "stream 5000")
    expected_chunks = [f"{index} " for index in range(5000)]
    assert turn == Turn("end_turn", "".join(expected_chunks))
    assert await updates.read_until("4999 ") == expected_chunks


async def test_turns_queue_per_session_without_blocking_other_sessions(controller, updates):
    blocking_turn = await start_blocking_turn(controller, updates)
    queued_turns = [
        asyncio.create_task(controller.run_turn(SESSION_KEY, text)) for text in ("b", "never", "c")
    ]
    await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
    assert (await controller.run_turn(OTHER_SESSION_KEY, "hi")).text == "hi"
    assert (await controller.sessions_status(SESSION_KEY, SELF_ACCESS)).turn == "running"
    queued_turns[1].cancel()
    assert await controller.cancel_turn(SESSION_KEY) == "cancelled"
    assert (await blocking_turn).stop_reason == "cancelled"
    await queued_turns[2]
    assert await get_history_texts(controller) == ["hold", "holding", "b", "b", "c", "c"]
    assert await controller.cancel_turn(SESSION_KEY) == "idle"


async def test_update_after_the_response_is_delivered_and_stored(controller, updates):
    prompt = build_steps_prompt(
        ["say", "early"], ["answer"], ["await", "_go"], ["say", "late"], ["answer"]
    )
    await controller.run_turn(SESSION_KEY, prompt)
    await controller.agent_request(SESSION_KEY, "_go")
    assert await updates.read_until("late") == ["early", "late"]
    assert await get_history_texts(controller) == [prompt, "earlylate"]


async def test_content_blocks_are_stored_and_split_surrogate_pairs_are_joined(controller):
    blocks = [
        {"type": "text", "text": "split"},
        {"type": "image", "mimeType": "image/png", "data": "AA"},
    ]
    assert (await controller.run_turn(SESSION_KEY, prompt=blocks)).text == "😀"
    request, reply = await controller.sessions_history(SESSION_KEY, SELF_ACCESS)
    assert (request.prompt, reply.text, reply.stop_reason) == (blocks, "😀", "end_turn")
    earlier_messages = await controller.sessions_history(SESSION_KEY, SELF_ACCESS, before=reply.seq)
    assert earlier_messages == [request]
    assert await controller.sessions_history(SESSION_KEY, SELF_ACCESS, limit=1) == [reply]


async def test_agent_error_is_propagated_and_the_session_remains_usable(controller):
    with raises_controller_error("agent_error", "^No$") as caught:
        await controller.run_turn(SESSION_KEY, "fail")
    assert (caught.value.code, caught.value.data) == (-32003, {"a": 1})
    assert (await controller.run_turn(SESSION_KEY, "hi")).text == "hi"


async def test_large_stderr_output_is_drained_and_only_its_tail_is_kept(controller):
    await controller.run_turn(SESSION_KEY, "flood")
    with raises_controller_error("agent_exited", "simulated crash") as caught:
        await controller.run_turn(SESSION_KEY, "crash")
    assert len(caught.value.details["stderr"]) <= 4096


@pytest.mark.slow
async def test_message_size_limit_applies_in_both_directions(controller):
    with raises_controller_error("message_too_large"):
        await controller.run_turn(SESSION_KEY, "x" * MAX_MESSAGE_BYTES)
    allowed_bytes = MAX_MESSAGE_BYTES - 1000
    turn = await controller.run_turn(SESSION_KEY, f"big {allowed_bytes}")
    assert len(turn.text) == allowed_bytes
    with raises_controller_error("message_too_large"):
        await controller.run_turn(SESSION_KEY, f"big {MAX_MESSAGE_BYTES}")
    assert (await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)).resumed


async def test_cancelling_the_calling_task_cancels_the_turn(controller, updates):
    (await start_blocking_turn(controller, updates)).cancel()
    assert (await controller.run_turn(SESSION_KEY, "next")).text == "next"


async def test_send_to_a_registered_row_without_an_adapter_fails(controller):
    await controller.register_session(Row("agent:a:main"))
    with raises_controller_error("not_running", "no adapter"):
        await controller.sessions_send("agent:a:main", Access("agent:a:main"), "hi")


async def test_ignored_cancel_is_unconfirmed_and_sends_no_signal(updates, process_monitor):
    command = build_agent_command("ignore-cancel")
    child_command = process_monitor.build_tree_command("exit-on-term")
    async with Controller(on_update=updates, cancel_timeout=0.1, close_timeout=0.1) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", command)
        await controller.run_turn(SESSION_KEY, " ".join(["spawn", *child_command]))
        child = process_monitor.accept_process()
        turn = await start_blocking_turn(controller, updates)
        assert await controller.cancel_turn(SESSION_KEY) == "unconfirmed"
        assert child.is_unsignalled()
        assert await controller.ensure_session(SESSION_KEY, "a", command) == handle
    with raises_controller_error("not_running", "closed during the turn"):
        await turn


def make_permission_handler(option_id):
    return lambda session_key, request: {"outcome": {"outcome": "selected", "optionId": option_id}}


@pytest.mark.parametrize(
    ("handler", "expected_option_id"),
    [
        pytest.param(make_permission_handler("yes"), "yes", id="valid-option"),
        pytest.param(None, "no", id="no-handler"),
        pytest.param(make_permission_handler("unknown"), "no", id="unknown-option"),
        pytest.param(lambda *_: 1 / 0, "no", id="handler-raises"),
    ],
)
async def test_permission_is_denied_unless_the_handler_allows_it(handler, expected_option_id):
    async with Controller(on_permission=handler) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert (await controller.run_turn(SESSION_KEY, "ask")).text == expected_option_id


async def test_cancel_resolves_a_pending_permission_request():
    permission_requested = asyncio.Event()

    async def block_forever(session_key, request):
        permission_requested.set()
        await asyncio.Event().wait()

    async with Controller(on_permission=block_forever) as controller:
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command("ignore-cancel"))
        turn = asyncio.create_task(controller.run_turn(SESSION_KEY, "ask"))
        await permission_requested.wait()
        assert await controller.cancel_turn(SESSION_KEY) == "cancelled"
        assert (await turn).text == "cancelled"


async def test_response_is_parsed_despite_malformed_output(controller):
    assert await controller.run_turn(SESSION_KEY, "malformed") == Turn("end_turn", "")


async def test_cancel_applies_to_a_turn_that_has_not_started():
    async with Controller() as controller:
        _, turn, outcome = await asyncio.gather(
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            controller.run_turn(SESSION_KEY, "hold"),
            controller.cancel_turn(SESSION_KEY),
        )
        assert turn.stop_reason == outcome == "cancelled"


async def test_concurrent_sends_run_in_call_order(controller):
    texts = [str(index) for index in range(30)]
    await asyncio.gather(*(controller.sessions_send(SESSION_KEY, SELF_ACCESS, x) for x in texts))
    assert (await get_history_texts(controller))[::2] == texts


async def test_update_handler_can_cancel_and_close_its_session():
    outcomes = []

    async def cancel_and_close(session_key, update):
        outcomes.append(await controller.cancel_turn(session_key))
        outcomes.append((await controller.close_session(session_key)).state)

    async with Controller(on_update=cancel_and_close, cancel_timeout=20) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert (await controller.run_turn(SESSION_KEY, "hold")).stop_reason == "cancelled"
    assert outcomes == ["cancelled", "closed"]


@pytest.mark.posix_only("needs Linux pipe sizes")
async def test_blocked_handler_receives_every_update_after_the_agent_exits(process_monitor):
    unblocked, received_updates = asyncio.Event(), []

    async def record_when_unblocked(session_key, update):
        await unblocked.wait()
        received_updates.append(update)

    async with Controller(on_update=record_when_unblocked) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        front = process_monitor.open_process(handle.root_pid)
        turn = asyncio.create_task(controller.run_turn(SESSION_KEY, "stream-and-exit"))
        assert await wait_for_exit(front)
        assert (await controller.close_session(SESSION_KEY)).state == "closed"
        assert (await get_history_texts(controller))[1].endswith(" 1799 ")
        assert not turn.done()
        unblocked.set()
        assert (await turn).stop_reason == "end_turn"
        assert len(received_updates) == 1800
