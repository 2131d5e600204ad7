"""A turn that fails, hangs or times out costs neither the conversation nor the turns behind it."""

import asyncio
import json
from contextlib import suppress
from itertools import batched

import pytest

from leash_controller import Access, Controller, ControllerError, Turn
from support import build_agent_command
from support.processes import wait_until
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    build_steps_prompt,
    raises_controller_error,
    start_blocking_turn,
    wait_for_exit,
)

MOCK_AGENT = build_agent_command()
HUNG_AGENT = build_agent_command("ignore-cancel")
LOST_SESSION_PROMPT = build_steps_prompt(["fail", -32002])


async def run_turns(controller, *texts):
    """Queue all at once, and return each reply's text or each error's kind."""
    turns = (controller.run_turn(SESSION_KEY, text) for text in texts)
    results = await asyncio.gather(*turns, return_exceptions=True)
    return [result.text if isinstance(result, Turn) else result.kind for result in results]


async def get_stop_reasons(controller):
    messages = await controller.sessions_history(SESSION_KEY, Access(SESSION_KEY))
    return [(prompt.text, reply.stop_reason) for prompt, reply in batched(messages, 2, strict=True)]


async def test_adapter_is_replaced_after_a_session_not_found_error(process_monitor):
    async with Controller() as controller:
        old = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, mode="plan")
        old_front = process_monitor.open_process(old.root_pid)
        results = await run_turns(controller, LOST_SESSION_PROMPT, "settings", "two")
        assert results == ["agent_error", "plan small False", "two"]
        new = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert new.resumed and new.lease_id != old.lease_id
        assert await wait_for_exit(old_front)


@pytest.mark.parametrize("agent_flag", ["resume", "load", "noload"])
async def test_build_and_queued_turns_survive_a_session_not_found_error(
    process_monitor, updates, agent_flag
):
    command = build_agent_command(agent_flag)
    async with Controller(on_update=updates) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", command)
        build_command = process_monitor.build_tree_command("exit-on-term")
        await controller.run_turn(SESSION_KEY, " ".join(["spawn", *build_command]))
        build = process_monitor.accept_process()
        results = await run_turns(controller, LOST_SESSION_PROMPT, "one", "two")
        assert results == ["agent_error", "one", "two"]
        assert await updates.read_until("two") == ["one", "two"]  # and no replay
        assert build.is_unsignalled()
        assert await controller.ensure_session(SESSION_KEY, "a", command) == handle


async def test_session_resumes_on_the_same_adapter_after_an_internal_error(get_received_methods):
    command = build_agent_command("resume")
    async with Controller() as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", command, mode="plan")
        with raises_controller_error("agent_error"):
            await controller.run_turn(SESSION_KEY, build_steps_prompt(["fail", -32603]))
        assert get_received_methods()[-2:] == ["session/resume", "session/set_mode"]
        assert await controller.ensure_session(SESSION_KEY, "a", command) == handle


async def test_failed_resume_after_an_internal_error_replays_nothing(updates):
    async with Controller(on_update=updates) as controller:
        await controller.ensure_session(
            SESSION_KEY, "a", build_agent_command("resume", "resume-fails")
        )
        prompt = build_steps_prompt(["fail", -32603])
        assert await run_turns(controller, prompt, "next") == ["agent_error", "next"]
        assert await updates.read_until("next") == ["next"]


async def test_turns_behind_a_crash_run_on_the_resumed_session(events):
    async with Controller(on_event=events) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        results = await run_turns(controller, "crash", "one", "crash", "two")
        assert results == ["agent_exited", "one", "agent_exited", "two"]
        assert [x["resumed"] for x in events.received if "resumed" in x] == [False, True, True]


async def test_session_keeps_its_slot_while_its_adapter_is_replaced(updates):
    command = build_agent_command("ignore-cancel", "ignore-term")
    options = {"cancel_timeout": 0.1, "close_timeout": 0.5, "grace": 0.1, "max_sessions": 1}
    async with Controller(on_update=updates, **options) as controller:
        await controller.ensure_session(SESSION_KEY, "a", command)
        results = asyncio.create_task(run_turns(controller, "hold", "ask"))
        await updates.read_until("holding")
        assert await controller.cancel_turn(SESSION_KEY) == "unconfirmed"
        while not results.done():
            with suppress(ControllerError):
                await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
                await controller.run_turn(
                    OTHER_SESSION_KEY, build_steps_prompt(["pause", 2], ["answer"])
                )
        assert await results == ["holding", "no"]


async def test_failing_ensure_during_a_replacement_does_not_affect_a_queued_turn(updates):
    command = build_agent_command("ignore-cancel", "ignore-term")
    options = {"cancel_timeout": 0.1, "close_timeout": 0.5, "grace": 0.1}
    async with Controller(on_update=updates, **options) as controller:
        await controller.ensure_session(SESSION_KEY, "a", command)
        results = asyncio.create_task(run_turns(controller, "hold", "next"))
        await updates.read_until("holding")
        await controller.cancel_turn(SESSION_KEY)
        while not results.done():
            with raises_controller_error("conflict"):
                await controller.ensure_session(SESSION_KEY, "a", ["no-such-adapter"])
            await asyncio.sleep(0.01)
        assert await results == ["holding", "next"]


async def test_turn_behind_a_crash_fails_if_the_agent_cannot_resume():
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command("noload"))
        assert await run_turns(controller, "crash", "one") == ["agent_exited", "not_running"]
        assert await get_stop_reasons(controller) == [("crash", "error"), ("one", "error")]


async def test_acp_leash_close_is_not_undone_by_a_queued_turn(leash, updates):
    async with Controller(on_update=updates) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        results = asyncio.create_task(run_turns(controller, "hold", "one"))
        await updates.read_until("holding")
        await asyncio.to_thread(leash.run_json, "close", handle.lease_id)
        assert (await results)[1] == "not_running"


@pytest.mark.parametrize("is_queued", [True, False], ids=["queued", "follows"])
async def test_turn_behind_an_ignored_cancel_runs_on_the_resumed_session(updates, is_queued):
    async with Controller(on_update=updates, cancel_timeout=0.1, close_timeout=0.1) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", HUNG_AGENT)
        hung_turn = await start_blocking_turn(controller, updates)
        next_turn = controller.run_turn(SESSION_KEY, "next")
        next_turn = asyncio.create_task(next_turn) if is_queued else next_turn
        assert await controller.cancel_turn(SESSION_KEY) == "unconfirmed"
        assert (await next_turn).text == "next"
        assert await hung_turn == Turn("cancelled", "holding")
        assert await get_stop_reasons(controller) == [("hold", "cancelled"), ("next", "end_turn")]
        new_handle = await controller.ensure_session(SESSION_KEY, "a", HUNG_AGENT)
        assert new_handle.acp_session_id == handle.acp_session_id


@pytest.mark.parametrize("option", ["turn_timeout", "inactivity_timeout"])
@pytest.mark.parametrize("ignores_cancel", [False, True])
async def test_timeout_replaces_the_adapter_only_if_the_cancel_is_ignored(option, ignores_cancel):
    command = HUNG_AGENT if ignores_cancel else MOCK_AGENT
    timeouts = {option: 0.1, "cancel_timeout": 0.1 if ignores_cancel else 20}
    async with Controller(**timeouts, close_timeout=0.1) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", command)
        with raises_controller_error(option, option):
            await controller.run_turn(SESSION_KEY, "hold")
        status = await controller.sessions_status(SESSION_KEY, Access(SESSION_KEY))
        assert (status.turn == "asleep") == ignores_cancel
        next_handle = await controller.ensure_session(SESSION_KEY, "a", command)
        assert next_handle.acp_session_id == handle.acp_session_id


async def test_each_update_restarts_the_inactivity_timeout():
    steps = [["say", "."], ["pause", 0.1]] * 25
    async with Controller(inactivity_timeout=2) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert await run_turns(controller, build_steps_prompt(*steps, ["answer"])) == ["." * 25]


async def test_wait_for_a_permission_response_counts_towards_no_timeout():
    async def allow_after_timeouts(session_key, request):
        await asyncio.sleep(2.5)
        return {"outcome": {"outcome": "selected", "optionId": "yes"}}

    options = {"turn_timeout": 2, "inactivity_timeout": 2, "on_permission": allow_after_timeouts}
    async with Controller(**options) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert await run_turns(controller, "ask", "hold") == ["yes", "turn_timeout"]


async def test_prompts_that_end_in_the_queue_are_in_history(updates):
    async with Controller(on_update=updates) as controller:
        await asyncio.gather(
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            controller.run_turn(SESSION_KEY, "cancelled"),
            controller.cancel_turn(SESSION_KEY),
        )
        results = asyncio.create_task(run_turns(controller, "hold", "dropped"))
        await updates.read_until("holding")
        await controller.close_session(SESSION_KEY)
        assert await results == ["holding", "not_running"]
        expected = [("cancelled", "cancelled"), ("hold", "cancelled"), ("dropped", "error")]
        assert await get_stop_reasons(controller) == expected


@pytest.mark.parametrize(
    ("agent_flag", "is_saved", "error", "is_replaced"),
    [
        ("", None, {"code": -32603, "message": "no rollout found for thread id ID"}, True),
        ("", None, {"code": -32603, "message": "x", "data": "thread not found: ID"}, True),
        ("", None, {"code": -32603, "message": "Failed to load session: model x not found"}, False),
        ("", None, {"code": -32603, "message": "Failed to load session: o3 not found"}, False),
        ("", None, {"code": -32002, "message": "x", "data": {"uri": "file:///settings"}}, False),
        ("", None, {"code": -32002, "message": "x", "data": {"uri": "ID"}}, True),
        ("", None, {"code": -32002, "message": "Failed to load session: model x not found"}, False),
        ("", None, {"code": -32602, "message": "Unknown session config option: model"}, False),
        ("", None, {"code": -32602, "message": "Unknown session: ID"}, True),
        ("", None, {"code": -32602, "message": "No such session with id ID"}, True),
        ("", None, {"code": -32002, "message": "Resource not found: /model.json"}, False),
        ("", None, {"code": -32002, "message": "Resource not found", "data": {"path": "/"}}, False),
        ("status", True, {"code": -32002, "message": "Session ID not found"}, False),
        ("status", False, {"code": -32603, "message": "Internal error"}, True),
        ("list", True, {"code": -32002, "message": "Session ID not found"}, False),
        ("list", False, {"code": -32603, "message": "Internal error"}, True),
    ],
)
async def test_conversation_is_replaced_only_if_the_agent_has_lost_it(
    agent_flag, is_saved, error, is_replaced
):
    command = build_agent_command(agent_flag)
    async with Controller() as controller:
        session_id = (await controller.ensure_session(SESSION_KEY, "a", command)).acp_session_id
        await controller.run_turn(SESSION_KEY, "hi")
        await controller.close_session(SESSION_KEY)
        env = {"LOAD_ERROR": json.dumps(error).replace("ID", session_id)}
        env["SAVED_SESSIONS"] = f"first second {session_id if is_saved else ''}"
        if not is_replaced:
            with raises_controller_error("agent_error"):
                await controller.ensure_session(SESSION_KEY, "a", command, env=env)
            env = {}
        handle = await controller.ensure_session(SESSION_KEY, "a", command, env=env)
        assert (handle.acp_session_id != session_id) == is_replaced


async def test_only_one_of_two_concurrent_ensures_adopts_a_conversation():
    async with Controller() as controller:
        ensures = (
            controller.ensure_session(key, "a", MOCK_AGENT, resume_session_id="mine")
            for key in (SESSION_KEY, OTHER_SESSION_KEY)
        )
        results = await asyncio.gather(*ensures, return_exceptions=True)
        assert [x.kind for x in results if isinstance(x, Exception)] == ["conflict"]


async def test_shutdown_does_not_wait_for_the_adapter_of_a_discard(events, get_received_methods):
    command = build_agent_command("delete", "load-hangs")
    async with Controller(on_event=events, idle_timeout=0, handshake_timeout=3600) as controller:
        await controller.ensure_session(SESSION_KEY, "a", command)
        await events.read_until("asleep")
        discard = controller.close_session(SESSION_KEY, discard_persistent_state=True)
        discard = asyncio.create_task(discard)
        await asyncio.to_thread(wait_until, lambda: "session/load" in get_received_methods())
    assert (await discard).agent_copy_deleted is False


async def test_resume_session_id_adopts_that_conversation_or_fails():
    async def adopt_session(session_id, key=SESSION_KEY, command=MOCK_AGENT):
        return await controller.ensure_session(key, "a", command, resume_session_id=session_id)

    async with Controller() as controller:
        for agent_flag, kind in (("load-not-found", "not_found"), ("noload", "unsupported")):
            with raises_controller_error(kind):
                await adopt_session("mine", command=build_agent_command(agent_flag))
        handle = await adopt_session("mine")
        assert (handle.acp_session_id, handle.resumed) == ("mine", True)
        assert await adopt_session("mine") == handle
        with raises_controller_error("conflict", "resume_session_id"):
            await adopt_session("other")
        with raises_controller_error("conflict", f"belongs to {SESSION_KEY}"):
            await adopt_session("mine", OTHER_SESSION_KEY)
        await controller.close_session(SESSION_KEY)
        with raises_controller_error("conflict", "discard it first"):
            await adopt_session("other")
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert handle.acp_session_id == "mine"


@pytest.mark.parametrize(
    ("agent_flag", "state", "is_deleted"),
    [
        ("delete", "awake", True),
        ("delete", "asleep", True),
        ("delete", "closed", False),
        ("", "awake", False),
    ],
)
async def test_discard_reports_whether_the_agent_has_deleted_its_copy(
    events, get_received_params, agent_flag, state, is_deleted
):
    async with Controller(
        on_event=events, idle_timeout=0 if state == "asleep" else None
    ) as controller:
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command(agent_flag))
        if state == "asleep":
            await events.read_until("asleep")
        if state == "closed":
            assert (await controller.close_session(SESSION_KEY)).agent_copy_deleted is None
        closed = await controller.close_session(SESSION_KEY, discard_persistent_state=True)
        assert closed.agent_copy_deleted is is_deleted
        assert len(get_received_params("session/delete")) == is_deleted
