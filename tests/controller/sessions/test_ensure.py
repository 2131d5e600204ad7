"""`ensure_session` runs one adapter per key, with one lease per launch, and leaks nothing."""

import asyncio

import pytest

from leash_controller import Access, Controller, Row
from support import build_agent_command
from support.sessions import (
    OTHER_SESSION_KEY,
    SESSION_KEY,
    get_history_texts,
    raises_controller_error,
    start_blocking_turn,
    wait_for_exit,
)

MOCK_AGENT = build_agent_command()
ENSURE_ARGUMENTS = {"session_key": SESSION_KEY, "agent_id": "a", "command": MOCK_AGENT}
OWNER_KEY, OTHER_OWNER_KEY = "agent:a:main", "agent:b:main"


async def test_concurrent_ensures_start_one_adapter(leash):
    async with Controller() as controller:
        handles = await asyncio.gather(
            *(controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT) for _ in range(20))
        )
        [handle] = set(handles)
        assert not handle.resumed
        for _ in range(2):
            turn = await controller.run_turn(SESSION_KEY, "pid")
            assert turn.text == str(handle.process_group_id)
    [lease] = leash.list_leases()
    assert (lease.lease_id, lease.state) == (handle.lease_id, "closed")


async def test_adapter_receives_cwd_and_env(tmp_path):
    async with Controller() as controller:
        await controller.ensure_session(**ENSURE_ARGUMENTS, cwd=tmp_path, env={"X": "a b"})
        assert (await controller.run_turn(SESSION_KEY, "env X")).text == f"a b in {tmp_path}"


@pytest.mark.parametrize(
    "change",
    [{"command": build_agent_command("other")}, {"agent_id": "b"}, {"spawned_by": OTHER_OWNER_KEY}],
    ids=["command", "agent_id", "spawned_by"],
)
async def test_different_command_agent_or_owner_conflicts_with_a_running_session(change):
    arguments = ENSURE_ARGUMENTS | {"spawned_by": OWNER_KEY}
    async with Controller() as controller:
        handle = await controller.ensure_session(**arguments)
        same_handle = await controller.ensure_session(
            **ENSURE_ARGUMENTS, owner_session_key=OWNER_KEY
        )
        assert same_handle == handle
        with raises_controller_error("conflict"):
            await controller.ensure_session(**arguments | change)
        with raises_controller_error("conflict"):
            await controller.register_session(Row(SESSION_KEY, spawned_by=OTHER_OWNER_KEY))
        await controller.close_session(SESSION_KEY, discard_persistent_state="spawned_by" in change)
        assert (await controller.ensure_session(**arguments | change)).lease_id != handle.lease_id


async def test_two_controllers_cannot_both_run_a_key():
    async with Controller() as first, Controller() as second:
        results = await asyncio.gather(
            first.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            second.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            return_exceptions=True,
        )
        assert [x.kind for x in results if isinstance(x, Exception)] == ["key_in_use"]
        accepted, rejected = (
            (second, first) if isinstance(results[0], Exception) else (first, second)
        )
        with raises_controller_error("key_in_use"):
            await rejected.close_session(SESSION_KEY, discard_persistent_state=True)
        await accepted.close_session(SESSION_KEY)
        assert (await rejected.ensure_session(SESSION_KEY, "a", MOCK_AGENT)).resumed


@pytest.mark.parametrize(
    ("agent_flag", "expected_method"),
    [
        ("", "session/load"),
        ("resume", "session/resume"),
        ("noload", "session/new"),
        ("load-not-found", "session/new"),
    ],
)
async def test_restart_resumes_the_session_if_the_agent_supports_it(
    get_received_methods, updates, agent_flag, expected_method
):
    command = build_agent_command(agent_flag)
    async with Controller() as controller:
        old = await controller.ensure_session(SESSION_KEY, "a", command, spawned_by=OTHER_OWNER_KEY)
        await controller.run_turn(SESSION_KEY, "one")
    async with Controller(on_update=updates) as controller:
        new = await controller.ensure_session(SESSION_KEY, "a", command)
        assert get_received_methods()[-1] == expected_method
        assert new.lease_id != old.lease_id
        assert new.resumed == (expected_method != "session/new")
        assert new.resumed == (new.acp_session_id == old.acp_session_id)
        await controller.run_turn(SESSION_KEY, "two")
        assert await updates.read_until("two") == ["two"]
        assert await get_history_texts(controller) == ["one", "one", "two", "two"]
        row = (await controller.sessions_status(SESSION_KEY, Access(OTHER_OWNER_KEY))).row
        assert row.owner_session_key == OTHER_OWNER_KEY
        assert (row.lease_id, row.backend) == (new.lease_id, "acpx")


async def test_crash_fails_the_turn_and_the_next_ensure_restarts_the_adapter(leash):
    async with Controller(max_sessions=1) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        with raises_controller_error("agent_exited", "status 3.*simulated crash") as caught:
            await controller.run_turn(SESSION_KEY, "crash")
        assert caught.value.details == {"exitStatus": 3, "stderr": "simulated crash"}
        await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        assert (await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)).resumed
    outcomes = [(lease.state, lease.report.exit_status) for lease in leash.list_leases()]
    assert outcomes == [("closed", 3), ("closed", 0), ("closed", 0)]


@pytest.mark.parametrize(
    ("command", "kind", "pattern"),
    [
        pytest.param(
            ["sleep", "100"],
            "handshake_timeout",
            "is it an ACP agent",
            marks=pytest.mark.posix_only("runs sleep"),
        ),
        (["no-such-adapter"], "spawn_failed", "not found"),
        pytest.param(
            ["sh", "-c", "echo bad flag >&2; exit 2"],
            "agent_exited",
            "status 2.*bad flag",
            marks=pytest.mark.posix_only("runs a POSIX shell"),
        ),
        (build_agent_command("future"), "protocol_error", "version 99"),
        (build_agent_command("auth"), "agent_error", "^Log in$"),
    ],
)
async def test_failed_start_closes_its_lease_and_stores_no_row(leash, command, kind, pattern):
    timeout_seconds = 0.2 if kind == "handshake_timeout" else 60
    async with Controller(handshake_timeout=timeout_seconds) as controller:
        with raises_controller_error(kind, pattern):
            await controller.ensure_session(SESSION_KEY, "a", command)
        assert [lease.state for lease in leash.list_leases()] == ["closed"]
        assert (await controller.sessions_list(Access(SESSION_KEY))).sessions == []


async def test_authentication_error_preserves_the_stored_session():
    async with Controller() as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        await controller.close_session(SESSION_KEY)
        with raises_controller_error("agent_error") as caught:
            await controller.ensure_session(SESSION_KEY, "a", build_agent_command("auth"))
        assert (caught.value.code, caught.value.data) == (-32000, {"how": "so"})
        resumed_handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert resumed_handle.acp_session_id == handle.acp_session_id


async def test_max_sessions_suspends_an_idle_session_but_not_a_busy_one(updates, process_monitor):
    async with Controller(max_sessions=1, on_update=updates) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        front = process_monitor.open_process(handle.root_pid)
        turn = await start_blocking_turn(controller, updates)
        with raises_controller_error("session_limit"):
            await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        await controller.cancel_turn(SESSION_KEY)
        await turn
        await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        assert front.wait_for_exit(0)


async def test_idle_timeout_does_not_interrupt_a_turn(updates, process_monitor):
    async with Controller(idle_timeout=0.3, on_update=updates) as controller:
        ensure_task = asyncio.create_task(controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT))
        turn = await start_blocking_turn(controller, updates)
        busy_front = process_monitor.open_process((await ensure_task).root_pid)
        idle_handle = await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        assert await wait_for_exit(process_monitor.open_process(idle_handle.root_pid))
        assert not turn.done()
        assert await controller.cancel_turn(SESSION_KEY) == "cancelled"
        assert await wait_for_exit(busy_front)
        assert (await controller.run_turn(SESSION_KEY, "hi")).text == "hi"


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"command": "sh -c x"}, id="string-command"),
        pytest.param({"command": []}, id="empty-command"),
        pytest.param({"command": ["a\0"]}, id="nul-in-command"),
        pytest.param({"session_key": ""}, id="empty-key"),
        pytest.param({"cwd": "/no/where"}, id="missing-cwd"),
    ],
)
async def test_invalid_arguments_create_no_lease(leash, change):
    async with Controller() as controller:
        with raises_controller_error("invalid_params"):
            await controller.ensure_session(**ENSURE_ARGUMENTS | change)
    assert leash.list_leases() == []


async def test_omitted_ownership_fields_keep_their_stored_values():
    ownership = {"owner_session_key": OWNER_KEY, "spawned_by": OTHER_OWNER_KEY}
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **ownership)
        await controller.close_session(SESSION_KEY)
        row = await controller.register_session(Row(SESSION_KEY, spawned_by=OTHER_OWNER_KEY))
        assert row.owner_session_key == OWNER_KEY
        handles = await asyncio.gather(
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **ownership),
        )
        assert len(set(handles)) == 1


@pytest.mark.posix_only("sends or handles signals")
async def test_dead_adapter_is_not_reused_during_the_grace_period(process_monitor):
    child_command = process_monitor.build_tree_command("ignore-term")
    async with Controller(grace=3600) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        await controller.run_turn(SESSION_KEY, " ".join(["spawn", *child_command]))
        child = process_monitor.accept_process()
        process_monitor.open_process(handle.process_group_id).kill()
        assert await asyncio.to_thread(child.read_message) == "SIGTERM"
        child.send_command("exit 0")
        new_handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert new_handle.lease_id != handle.lease_id
