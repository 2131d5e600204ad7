"""`close_session` shuts the agent down, then terminates its tree, in any state of the wrapper."""

import asyncio
import logging
import os
import subprocess

import pytest

from leash_controller import Access, Controller
from support import build_agent_command
from support.sessions import (
    SESSION_KEY,
    get_history_texts,
    raises_controller_error,
    start_blocking_turn,
    wait_for_exit,
)

MOCK_AGENT = build_agent_command()


async def start_session_with_daemon(controller, process_monitor, *agent_flags):
    """Return the session's handle, and a daemon of its agent that ignores SIGTERM."""
    handle = await controller.ensure_session(SESSION_KEY, "a", build_agent_command(*agent_flags))
    daemon_command = process_monitor.build_tree_command("ignore-term")
    await controller.run_turn(SESSION_KEY, " ".join(["spawn", *daemon_command]))
    return handle, process_monitor.accept_process()


async def test_close_sends_cancel_then_session_close_then_eof_then_signals(
    updates, get_received_methods, process_monitor, caplog
):
    caplog.set_level(logging.INFO)
    async with Controller(on_update=updates, grace=0.1) as controller:
        handle, daemon = await start_session_with_daemon(controller, process_monitor, "close")
        turn = await start_blocking_turn(controller, updates)
        result, concurrent_result = await asyncio.gather(
            *(controller.close_session(SESSION_KEY, reason="done") for _ in range(2))
        )
        assert get_received_methods()[-3:] == ["session/cancel", "session/close", "EOF"]
        assert (await turn).stop_reason == "cancelled"
        assert daemon.wait_for_termination(0)
        assert (result.lease_id, result.state) == (handle.lease_id, "closed")
        assert result.ended_pids == [daemon.pid]
        assert result == concurrent_result == await controller.close_session(SESSION_KEY)
        assert await controller.verify_owned_tree(handle.lease_id) is None
        assert (await controller.close_session("unknown")).state is None
    assert "closing: done" in caplog.text


@pytest.mark.parametrize(
    "fault", ["none", "stop keeper", "stop front", "kill keeper", "kill front", "kill both"]
)
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
@pytest.mark.posix_only("sends or handles signals")
async def test_agent_that_ignores_sigterm_is_killed_after_a_wrapper_fault(
    leash, process_monitor, fault
):
    async with Controller(grace=0.1, close_timeout=0.1) as controller:
        initial_fd_count = len(os.listdir("/proc/self/fd"))
        handle, daemon = await start_session_with_daemon(controller, process_monitor, "ignore-term")
        tree = await controller.verify_owned_tree(handle.lease_id)
        processes = {x["role"]: process_monitor.open_process(x["pid"]) for x in tree["processes"]}
        match fault.split():
            case ["kill", "both"]:
                processes["front"].stop()
                processes["keeper"].kill()
                processes["front"].kill()
            case ["kill", role]:
                processes[role].kill()
            case ["stop", role]:
                processes[role].stop()
        if fault.startswith("kill"):  # The controller detects this without a call to close.
            assert await wait_for_exit(daemon)
        assert (await controller.close_session(SESSION_KEY)).state == "closed"
        assert all(process.wait_for_exit() for process in processes.values())
        process_monitor.close()
        assert len(os.listdir("/proc/self/fd")) <= initial_fd_count
    assert leash.run_json("ps") == []


async def test_close_completes_after_its_caller_is_cancelled(process_monitor):
    async with Controller(grace=0.1, close_timeout=0.1) as controller:
        _, daemon = await start_session_with_daemon(controller, process_monitor, "ignore-term")
        close_task = asyncio.create_task(
            controller.close_session(SESSION_KEY, discard_persistent_state=True)
        )
        asyncio.get_running_loop().call_soon(close_task.cancel)
        assert await wait_for_exit(daemon)
        assert close_task.cancelled()
        assert not (await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)).resumed


async def test_close_interrupts_a_handshake(process_monitor):
    command = process_monitor.build_tree_command("exit-on-term")  # never responds
    async with Controller() as controller:
        ensure_task = asyncio.create_task(controller.ensure_session(SESSION_KEY, "a", command))
        adapter = await asyncio.to_thread(process_monitor.accept_process)
        assert (await controller.close_session(SESSION_KEY)).state == "closed"
        assert adapter.wait_for_termination(0)
        with raises_controller_error("not_running"):
            await ensure_task


async def test_close_keeps_the_stored_session_and_discard_deletes_it():
    async with Controller() as controller:
        first_handle = await controller.ensure_session(
            SESSION_KEY, "a", MOCK_AGENT, parent_session_key="agent:b:main"
        )
        await controller.run_turn(SESSION_KEY, "secret")
        await controller.close_session(SESSION_KEY)
        status = await controller.sessions_status(SESSION_KEY, Access("agent:b:main"))
        assert (status.lease.state, status.turn) == ("closed", None)
        assert await get_history_texts(controller) == ["secret"] * 2
        await controller.close_session(SESSION_KEY, discard_persistent_state=True)
    async with Controller() as controller:
        second_handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        assert second_handle.acp_session_id != first_handle.acp_session_id
        assert await get_history_texts(controller) == []


async def test_concurrent_calls_take_effect_in_call_order():
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        _, handle, turn = await asyncio.gather(
            controller.close_session(SESSION_KEY, discard_persistent_state=True),
            controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT),
            controller.run_turn(SESSION_KEY, "hi"),
        )
        assert not handle.resumed
        assert await get_history_texts(controller) == ["hi", turn.text]


@pytest.mark.posix_only("sends or handles signals")
async def test_controller_reaps_orphans_at_startup(leash):
    tree = leash.start_tree("ignore-term", "daemon")
    tree.kill_owner_and_wrapper()
    async with Controller():
        assert tree.wait_for_keeper_exit(0)


@pytest.mark.private
@pytest.mark.posix_only("mounts a tmpfs")
async def test_full_disk_fails_turns_but_not_close(leash, process_monitor, get_received_params):
    directory = leash.state_directory
    directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "x", directory], check=True)

    def fill_disk(session_key, request):
        subprocess.run(f"cat /dev/zero > {directory}/filler", shell=True, capture_output=True)
        return {"outcome": {"outcome": "selected", "optionId": "yes"}}

    async with Controller(grace=0.1, close_timeout=0.1, on_permission=fill_disk) as controller:
        _, daemon = await start_session_with_daemon(controller, process_monitor, "ignore-term")
        with raises_controller_error("store_failed", "free space") as caught:
            await controller.run_turn(SESSION_KEY, "ask")
        assert caught.value.details["text"] == "yes"
        with raises_controller_error("store_failed", "free space"):
            await controller.run_turn(SESSION_KEY, "never sent, since it cannot be stored")
        assert len(get_received_params("session/prompt")) == 2
        assert (await controller.close_session(SESSION_KEY)).state == "closed"
        assert daemon.wait_for_termination(0)
