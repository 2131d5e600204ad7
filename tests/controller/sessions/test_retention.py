"""Suspension is not close: a session's detached processes last until it closes."""

import asyncio
import os
import shlex
from contextlib import asynccontextmanager

import pytest

from leash_controller import Controller, ControllerError
from support import build_agent_command
from support.gateway import Gateway
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY, raises_controller_error

pytestmark = [
    pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True),
    pytest.mark.posix_only("sends or handles signals"),
]
MOCK_AGENT = build_agent_command()


def build_spawn_prompt(process_monitor):
    """With `-f`, `setsid` orphans the process."""
    return " ".join(["spawn", "-f", *process_monitor.build_tree_command("exit-on-term")])


async def start_daemon(controller, process_monitor, session_key=SESSION_KEY):
    """Return a detached process of the session, and the id of its lease."""
    handle = await controller.ensure_session(session_key, "a", MOCK_AGENT)
    await controller.run_turn(session_key, build_spawn_prompt(process_monitor))
    return process_monitor.accept_process(), handle.lease_id


async def suspend_session(controller):
    """Make the controller, whose `max_sessions` is 1, suspend the session that is awake."""
    while True:
        try:
            return await controller.ensure_session(OTHER_SESSION_KEY, "a", MOCK_AGENT)
        except ControllerError as error:  # `setsid -f` is attached to the agent until it exits
            assert error.kind == "session_limit"
            await asyncio.sleep(0.05)


@asynccontextmanager
async def open_suspended_session(process_monitor):
    """Yield a controller, and the daemon and the lease id of its suspended session."""
    async with Controller(max_sessions=1) as controller:
        daemon, lease_id = await start_daemon(controller, process_monitor)
        await suspend_session(controller)
        assert daemon.is_unsignalled()
        yield controller, daemon, lease_id


@pytest.mark.parametrize("is_awake", [False, True], ids=["asleep", "awake"])
async def test_daemons_of_several_leases_last_until_close_session(leash, process_monitor, is_awake):
    async with open_suspended_session(process_monitor) as (controller, first, first_lease_id):
        second, second_lease_id = await start_daemon(controller, process_monitor)
        await suspend_session(controller)
        await controller.close_session(OTHER_SESSION_KEY)
        await controller.reap_startup_orphans()
        daemons = [first, second]
        if is_awake:
            daemons.append((await start_daemon(controller, process_monitor))[0])
        assert first_lease_id != second_lease_id
        assert all(daemon.is_unsignalled() for daemon in daemons)

        result = await controller.close_session(SESSION_KEY)
        for daemon in daemons:
            assert daemon.wait_for_termination(0) and daemon.signals == ["SIGTERM"]
            assert daemon.pid in result.ended_pids
        assert (result.state, result.spared_pids, result.left_pids) == ("closed", [], [])
        assert leash.run_json("ps") == []


async def test_controller_shutdown_terminates_a_retained_daemon(leash, process_monitor):
    async with open_suspended_session(process_monitor) as (_, daemon, _):
        pass
    assert daemon.wait_for_termination(0) and leash.run_json("ps") == []


async def test_failed_resumption_keeps_a_retained_daemon(process_monitor):
    async with open_suspended_session(process_monitor) as (controller, daemon, _):
        with raises_controller_error("spawn_failed"):
            await controller.ensure_session(SESSION_KEY, "a", ["no-such-adapter"])
        assert daemon.is_unsignalled()
        assert daemon.pid in (await controller.close_session(SESSION_KEY)).ended_pids


@pytest.mark.parametrize("fault", ["none", "kill keeper", "stop keeper"])
@pytest.mark.parametrize("closer", ["close_session", "acp-leash close"])
async def test_close_terminates_a_retained_daemon(leash, process_monitor, closer, fault):
    async with open_suspended_session(process_monitor) as (controller, daemon, lease_id):
        keeper = process_monitor.open_process(leash.get_lease(lease_id).keeper_pid)
        {"none": lambda: None, "kill keeper": keeper.kill, "stop keeper": keeper.stop}[fault]()
        await controller.reap_startup_orphans()
        assert daemon.is_unsignalled()
        if closer == "close_session":
            ended_pids = (await controller.close_session(SESSION_KEY)).ended_pids
        else:
            ended_pids = leash.run_json("close", lease_id)[0]["endedPids"]
        assert daemon.pid in ended_pids
        assert daemon.wait_for_termination(0) and keeper.wait_for_exit(0)


async def test_close_session_reports_a_late_hook_as_spared(process_monitor, tmp_path):
    """The lease file does not list a process that starts just after the teardown."""
    os.mkfifo(fifo_path := tmp_path / "fifo")
    hook_command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    (script := tmp_path / "restart").write_text(f"read _ <{fifo_path}; {hook_command} &")
    async with Controller(max_sessions=1) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        await controller.run_turn(SESSION_KEY, f"spawn -f sh {script}")
        with fifo_path.open("w"):
            await suspend_session(controller)
        hook = process_monitor.accept_process()
        result = await controller.close_session(SESSION_KEY)
        assert hook.is_unsignalled()
        assert hook.pid in result.spared_pids and hook.pid not in result.ended_pids


@pytest.mark.parametrize("is_keeper_alive", [True, False])
def test_sigkill_of_serve_ends_the_retention_of_an_idle_timeout(
    leash, process_monitor, is_keeper_alive
):
    with Gateway(leash.state_directory, "--idle-timeout", "0.5") as gateway:
        gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
        gateway.run_turn(SESSION_KEY, build_spawn_prompt(process_monitor))
        daemon = process_monitor.accept_process()
        gateway.read_event("idle")
        gateway.read_event("asleep")
        assert daemon.is_unsignalled()
        [lease] = leash.run_json("ps")
        keeper = process_monitor.open_process(lease["keeperPid"])
        if not is_keeper_alive:
            keeper.kill()
    if not is_keeper_alive:
        leash.run_json("reap")
    assert daemon.wait_for_termination() and keeper.wait_for_exit()
