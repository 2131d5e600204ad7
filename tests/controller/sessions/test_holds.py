"""A session stays awake while a suspension would lose something, and says what that is."""

import asyncio
import os
import time
from dataclasses import asdict

import pytest

from leash_controller import Access, Controller
from leash_controller.acp import activity
from support import build_agent_command
from support.processes import wait_until
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    build_steps_prompt,
    build_tool_step,
    raises_controller_error,
)

MOCK_AGENT = build_agent_command()
HOUR_MS = 3_600_000
needs_posix = pytest.mark.posix_only("runs a POSIX shell")
needs_linux = pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)


@pytest.fixture
def short_holds(monkeypatch):
    monkeypatch.setattr(activity, "UPDATE_HOLD_SECONDS", 0.1)
    monkeypatch.setattr(activity, "FOLLOW_UP_SECONDS", 0.3)


async def get_status(controller):
    return await controller.sessions_status(SESSION_KEY, Access(SESSION_KEY))


async def get_hold_kinds(controller):
    return [hold.kind for hold in (await get_status(controller)).holds]


async def start_session(controller, prompt, **options):
    """The turn is queued at once, so that no idle timeout precedes it."""
    ensure = controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **options)
    await asyncio.gather(ensure, controller.run_turn(SESSION_KEY, prompt))


async def run_between_turns(controller, *steps):
    """Complete a turn, and make the agent execute `steps` afterwards."""
    await start_session(
        controller, build_steps_prompt(["answer"], ["await", "_go"], ["answer"], *steps)
    )
    await controller.agent_request(SESSION_KEY, "_go")


async def assert_not_evicted(controller):
    """The controller's `max_sessions` is 1."""
    with raises_controller_error("session_limit"):
        await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)


async def read_until_busy(events, kind_or_reason):
    """Wait until some `busy` event has listed such a hold."""
    while not any(
        kind_or_reason in x.values() for e in events.received for x in e.get("holds", ())
    ):
        await events.read_until("busy")


def build_claude_step(tool_name, response=None, status=None):
    meta = {
        "claudeCode": {"toolName": tool_name} | ({"toolResponse": response} if response else {})
    }
    return build_tool_step(tool_name, status, "tool_call_update", _meta=meta)


@pytest.mark.usefixtures("short_holds")
async def test_waiting_tool_process_holds_the_session_until_it_exits(
    leash, events, process_monitor
):
    command = process_monitor.build_tree_command("exit-on-term")
    async with Controller(on_event=events, idle_timeout=0.1, max_sessions=1) as controller:
        await start_session(controller, " ".join(["spawn", *command]))
        tool = process_monitor.accept_process()
        [hold] = [x for x in (await get_status(controller)).holds if x.kind == "process"]
        assert hold.reason.endswith(") is attached to the agent")
        await read_until_busy(events, hold.reason)
        await asyncio.to_thread(
            wait_until, lambda: leash.run_json("ps")[0]["holds"] == [asdict(hold)]
        )
        assert f"  awake: {hold.reason}\n" in leash("ps").stdout
        await assert_not_evicted(controller)
        assert tool.is_unsignalled()
        tool.send_command("exit 0")
        assert (await events.read_until("asleep"))[-3:] == ["busy", "idle", "asleep"]
        assert events.received[-3]["holds"][0]["kind"] == "update"  # for the agent's follow-up


@needs_posix
@pytest.mark.parametrize("stdin", ["PIPE", "DEVNULL", "inherited", "inherited nohup"])
async def test_tool_process_holds_the_session_whatever_its_stdin(stdin):
    async with Controller() as controller:
        await start_session(controller, f"popen {stdin} sleep 1000")
        assert await get_hold_kinds(controller) == ["process"]


@needs_posix
async def test_mcp_server_does_not_hold_the_session_even_if_its_child_starts_late(tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    script = f"read _ <{fifo_path}; sh -c 'exec sleep 1000 >{fifo_path}'; exit"  # as npx does
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        await controller.agent_request(SESSION_KEY, "_popen", {"command": ["sh", "-c", script]})
        await asyncio.sleep(0.02)  # without PID order, start times have a resolution of 10 ms
        await controller.run_turn(SESSION_KEY, "hi")
        fifo_path.write_text("\n")
        with fifo_path.open():
            assert "process" not in await get_hold_kinds(controller)


async def test_unanswered_request_to_the_agent_is_announced(events):
    async with Controller(on_event=events) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        request = asyncio.create_task(controller.agent_request(SESSION_KEY, "_never"))
        await events.read_until("busy")
        assert [hold["kind"] for hold in events.received[-1]["holds"]] == ["request"]
        request.cancel()
        await events.read_until("idle")


async def test_follow_up_hold_survives_a_queued_turn(monkeypatch):
    monkeypatch.setattr(activity, "FOLLOW_UP_SECONDS", 3600)
    async with Controller() as controller:
        step = build_claude_step("Bash", {"backgroundTaskId": "b"})
        await start_session(controller, build_steps_prompt(step, ["answer"]))
        await controller.run_turn(SESSION_KEY, "next")
        assert await get_hold_kinds(controller) == ["update"]


@needs_posix
@needs_linux
@pytest.mark.usefixtures("short_holds")
@pytest.mark.parametrize("detach", ["-f", "nohup"])
async def test_detached_busy_loop_does_not_hold_the_session(leash, events, tmp_path, detach):
    (script_path := tmp_path / "busy-loop").write_text("while :; do :; done")
    async with Controller(on_event=events, idle_timeout=0.1) as controller:
        await start_session(controller, f"spawn {detach} sh {script_path}")
        await events.read_until("asleep")
        assert (await get_status(controller)).holds == []
        [lease] = leash.run_json("ps")
        [loop_pid] = [x["pid"] for x in lease["processes"] if x["role"] == "spared"]
        assert loop_pid in (await controller.close_session(SESSION_KEY)).ended_pids


@needs_posix
@needs_linux
async def test_nohup_process_holds_the_session_while_its_tool_call_is_open(tmp_path):
    """Codex ends the commands whose tool calls are open, whatever signals they ignore."""
    os.mkfifo(fifo_path := tmp_path / "fifo")
    async with Controller() as controller:
        await start_session(controller, f"spawn nohup cat {fifo_path}")
        with fifo_path.open("w"):  # `cat` has started
            assert "process" not in await get_hold_kinds(controller)
            prompt = build_steps_prompt(build_tool_step("exec", "in_progress"), ["answer"])
            await controller.run_turn(SESSION_KEY, prompt)
            assert "process" in await get_hold_kinds(controller)


@needs_posix
async def test_nohup_process_that_reads_a_pipe_from_the_agent_holds_the_session(tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    async with Controller() as controller:
        await start_session(controller, f"popen PIPE nohup cat {fifo_path}")
        with fifo_path.open("w"):  # `cat` has started
            assert "process" in await get_hold_kinds(controller)


async def test_tool_call_between_turns_holds_the_session_until_cancelled(
    events, updates, monkeypatch
):
    monkeypatch.setattr(activity, "FOLLOW_UP_SECONDS", 3600)
    async with Controller(on_event=events, on_update=updates, max_sessions=1) as controller:
        await run_between_turns(
            controller,
            build_tool_step("edit", "in_progress"),
            ["say", "editing"],
            ["await", "session/cancel"],
            build_tool_step("edit", "failed", "tool_call_update"),
        )
        await updates.read_until("editing")
        assert (await get_status(controller)).turn == "busy"
        await assert_not_evicted(controller)
        assert await controller.cancel_turn(SESSION_KEY) == "cancelled"
        assert (await get_status(controller)).turn == "idle"
        messages = await controller.sessions_history(SESSION_KEY, Access(SESSION_KEY))
        assert messages[-1].tool_calls == [{"title": "", "kind": "other", "status": "failed"}]


async def test_cancel_is_unconfirmed_if_a_tool_call_between_turns_continues(updates):
    async with Controller(on_update=updates, cancel_timeout=0.4) as controller:
        await run_between_turns(controller, build_tool_step("edit", "in_progress"))
        await updates.read_until("tool_call")
        assert await controller.cancel_turn(SESSION_KEY) == "unconfirmed"


@pytest.mark.usefixtures("short_holds")
async def test_hold_of_a_tool_call_that_never_ends_expires(events):
    async with Controller(on_event=events) as controller:
        await run_between_turns(controller, build_tool_step("edit", "in_progress"))
        await read_until_busy(events, "update")
        while (await get_status(controller)).holds:
            await events.read_until("idle")
        assert await controller.cancel_turn(SESSION_KEY) == "idle"


@pytest.mark.usefixtures("short_holds")
async def test_pending_permission_request_holds_the_session():
    requested, answered = asyncio.Event(), asyncio.Event()

    async def wait_for_user(session_key, request):
        requested.set()
        await answered.wait()
        return {"outcome": {"outcome": "cancelled"}}

    async with Controller(on_permission=wait_for_user, max_sessions=1) as controller:
        await run_between_turns(controller, ["call", "session/request_permission", {}])
        await requested.wait()
        assert await get_hold_kinds(controller) == ["request"]
        await assert_not_evicted(controller)
        answered.set()


@pytest.mark.usefixtures("short_holds")
async def test_terminal_holds_the_session_until_it_is_released(events, updates):
    """The Gateway serves this one."""

    def serve_terminal(session_key, method, params):
        return {"terminalId": "t1"} if method == "terminal/create" else {}

    options = {"on_client_request": serve_terminal, "on_event": events, "idle_timeout": 0.1}
    async with Controller(**options, on_update=updates) as controller:
        create = build_steps_prompt(["call", "terminal/create", {"command": "x"}], ["answer"])
        await start_session(controller, create, client_capabilities={"terminal": True})
        assert await get_hold_kinds(controller) == ["terminal"]
        release = ["call", "terminal/release", {"terminalId": "t1"}], ["answer"]
        prompt = build_steps_prompt(["say", "holding"], ["await", "session/cancel"], *release)
        turn = asyncio.create_task(controller.run_turn(SESSION_KEY, prompt))
        await updates.read_until("holding")
        await controller.cancel_turn(SESSION_KEY)
        assert (await turn).text == "holdingnull"  # not the error of a cancelled request
        assert (await events.read_until("asleep")).count("started") == 1


@pytest.mark.parametrize(
    ("steps", "is_held"),
    [
        ([("CronCreate", {"id": "a", "recurring": True, "maxAgeMs": HOUR_MS})], True),
        ([("CronCreate", {"id": "a", "recurring": True, "nextFireAt": 1, "maxAgeMs": 0})], True),
        ([("CronCreate", {"id": "a", "recurring": False, "nextFireAt": 2**50})], True),
        ([("CronCreate", {"id": "a", "recurring": False, "nextFireAt": 1})], False),
        ([("CronCreate", {"id": "a"}), ("CronDelete", {"id": "a"})], False),
        ([("CronCreate", {"id": "a"}), ("CronDelete", {"id": "b"})], True),
        ([("CronCreate", None, "completed")], True),
        ([("CronCreate", None, "failed")], False),
        ([("ScheduleWakeup", {"scheduledFor": 2**50})], True),
        (
            [("ScheduleWakeup", {"scheduledFor": 2**50}), ("ScheduleWakeup", {"stopped": True})],
            False,
        ),
    ],
)
async def test_scheduled_prompt_holds_the_session(steps, is_held):
    async with Controller() as controller:
        prompt = build_steps_prompt(*(build_claude_step(*step) for step in steps), ["answer"])
        await start_session(controller, prompt)
        assert ("schedule" in await get_hold_kinds(controller)) == is_held


@pytest.mark.usefixtures("short_holds")
async def test_session_is_suspended_after_its_scheduled_prompt_is_due(events):
    async with Controller(on_event=events, idle_timeout=0) as controller:
        due_ms = int(time.time() * 1000) + 1500
        step = build_claude_step("ScheduleWakeup", {"scheduledFor": due_ms})
        await start_session(controller, build_steps_prompt(step, ["answer"]))
        await events.read_until("asleep")
        assert time.time() * 1000 >= due_ms
