"""Session phases: suspension of idle sessions, and resumption."""

import asyncio

import pytest

from leash_controller import Access, Controller
from leash_controller.sessions.session import TRANSITIONS, Phase
from support import build_agent_command
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    get_history_texts,
    raises_controller_error,
)

MOCK_AGENT = build_agent_command()


async def get_turn_status(controller):
    return (await controller.sessions_status(SESSION_KEY, Access(SESSION_KEY))).turn


def find_reachable_phases(initial_phase):
    reachable = {initial_phase}
    while successors := {x for phase in reachable for x in TRANSITIONS[phase]} - reachable:
        reachable |= successors
    return reachable


def test_every_phase_is_reachable_and_can_reach_closed():
    assert find_reachable_phases(Phase.STARTING) == set(Phase)
    assert all(Phase.CLOSED in find_reachable_phases(phase) for phase in Phase)


async def test_events_report_start_suspension_resumption_and_close(events):
    async with Controller(on_event=events, idle_timeout=0.2) as controller:
        handle, _ = await asyncio.gather(
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            controller.run_turn(SESSION_KEY, "one"),
        )
        assert await events.read_until("asleep") == ["started", "busy", "idle", "asleep"]
        assert await get_turn_status(controller) == "asleep"
        assert await controller.cancel_turn(SESSION_KEY) == "idle"
        assert await controller.verify_owned_tree(handle.lease_id) is None
        await asyncio.gather(
            *(controller.sessions_send(SESSION_KEY, Access(SESSION_KEY), text) for text in "abc")
        )
        assert (await get_history_texts(controller))[::2] == ["one", "a", "b", "c"]
        await controller.close_session(SESSION_KEY, reason="done")
        assert await events.read_until("closed") == ["started", "busy", "idle", "closed"]
        with raises_controller_error("not_running"):
            await controller.run_turn(SESSION_KEY, "hi")
    assert [x["resumed"] for x in events.received if x["event"] == "started"] == [False, True]
    expected_event = {"event": "closed", "reason": "done", "exitStatus": 0, "key": SESSION_KEY}
    assert events.received[-1] == expected_event


async def test_death_of_an_idle_adapter_emits_closed(events, process_monitor):
    async with Controller(on_event=events) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        process_monitor.open_process(handle.process_group_id).kill()
        assert await events.read_until("closed") == ["started", "closed"]
        assert events.received[-1]["reason"] == "the adapter exited"


async def test_idle_session_is_closed_if_the_agent_cannot_resume(events):
    async with Controller(on_event=events, idle_timeout=0) as controller:
        await controller.ensure_session(SESSION_KEY, "a", build_agent_command("noload"))
        assert await events.read_until("closed") == ["started", "closed"]
        with raises_controller_error("not_running"):
            await controller.run_turn(SESSION_KEY, "hi")


async def test_failed_resumption_leaves_the_session_suspended(events):
    async with Controller(on_event=events, idle_timeout=0) as first, Controller() as second:
        await first.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        await events.read_until("asleep")
        await second.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        with raises_controller_error("key_in_use"):
            await first.run_turn(SESSION_KEY, "hi")
        await second.close_session(SESSION_KEY)
        with raises_controller_error("conflict"):
            await first.ensure_session(SESSION_KEY, "a", ["false"], spawned_by=OTHER_SESSION_KEY)
        assert (await first.run_turn(SESSION_KEY, "hi")).text == "hi"


@pytest.mark.slow
@pytest.mark.posix_only("takes minutes under Wine")
async def test_50_suspended_sessions_have_no_processes(leash, events):
    keys = [f"agent:a:acp:{index}" for index in range(50)]
    async with Controller(on_event=events, idle_timeout=0.1) as controller:
        await asyncio.gather(*(controller.ensure_session(key, "a", MOCK_AGENT) for key in keys))
        for _ in keys:
            await events.read_until("asleep")
        assert leash.run_json("ps") == []
        assert {lease.state for lease in leash.list_leases()} == {"closed"}
        assert (await controller.run_turn(keys[7], "hi")).text == "hi"
    assert sorted(events.get_session_keys("closed")) == sorted(keys)
