"""`reap` and `close` terminate every process proven to belong to a lease, and record the result."""

import os
import shlex
import signal
import subprocess

import pytest

from leash_controller.reaping import reaper
from leash_launcher import State
from leash_process import system
from leash_process.model.policy import Policy
from leash_process.model.process import ProcessSnapshot
from leash_process.model.report import Report
from leash_process.request import LaunchRequest
from support import LEASH, TIMEOUT_SECONDS
from support.escape_matrix import start_owner
from support.processes import list_pids, wait_until


def run_and_get_state(leash, *arguments):
    """Run `reap` or `close`, and return the state of the only lease that it reports."""
    [outcome] = leash.run_json(*arguments)
    return outcome["state"]


def test_reap_terminates_tree_after_owner_and_wrapper_are_killed(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree(
        "ignore-term", "ignore-term/group", "daemon", "no-env", "orphan-no-env", "daemon-no-env"
    )
    tree.kill_owner_and_wrapper()
    leash.clear_descendants(tree.lease_id)
    proven = [m for m in tree.members if m.name != "daemon-no-env" or leash.backend == "linux"]
    [planned] = leash.run_json("reap", "--dry-run")
    assert tree.is_unsignalled() and leash.get_lease(tree.lease_id).state == "open"
    [outcome] = leash.run_json("reap")
    assert all(m.wait_for_termination(0) and m.signals == ["SIGTERM"] for m in proven)
    assert outcome["endedPids"] == planned["endedPids"] == sorted(m.pid for m in proven)
    assert outcome["state"] == leash.get_lease(tree.lease_id).state == "closed"


def test_reap_terminates_group_members_after_adapter_is_killed(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term", "ignore-term", "no-env")
    tree.kill_owner_and_wrapper()
    tree.adapter.kill()
    assert run_and_get_state(leash_per_backend, "reap") == "closed"
    assert tree.wait_for_keeper_exit(0)


@pytest.mark.linux_only("calls the Linux backend")
def test_lease_is_not_marked_lost_after_one_empty_scan(leash, monkeypatch):
    tree = leash.start_tree("ignore-term")
    tree.kill_owner_and_wrapper()
    empty_snapshots, take_snapshot = [ProcessSnapshot([])] * 2, system.processes.take_snapshot

    def take_empty_snapshots_first(*arguments, **options):
        return empty_snapshots.pop() if empty_snapshots else take_snapshot(*arguments, **options)

    monkeypatch.setattr(system.processes, "take_snapshot", take_empty_snapshots_first)
    with State(leash.state_directory) as state:
        [outcome] = reaper.reap_leases(state)
    assert (outcome.action, outcome.state) == ("ended", "closed") and not empty_snapshots
    assert tree.wait_for_keeper_exit(0)


@pytest.mark.parametrize("leash_per_backend", ["portable"], indirect=True)
def test_unproven_survivor_is_reported_and_not_signalled(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("exit-on-term", "no-env")
    survivor = tree.members[1]
    tree.kill_owner_and_wrapper()
    tree.adapter.kill()
    leash.clear_descendants(tree.lease_id)
    wait_until(lambda: tree.adapter.pid not in list_pids())  # even its zombie would be evidence
    # psutil cannot distinguish an empty environment from a hidden one, so the lease stays open.
    [outcome] = leash.run_json("reap", status=1)
    assert outcome["leftPids"] == [survivor.pid] and survivor.is_unsignalled()


def test_adapter_that_overwrites_its_environment_is_terminated(leash_per_backend, process_monitor):
    tree = leash_per_backend.start_tree("ignore-term")
    tree.adapter.send_command("retitle")
    retitled_adapter = process_monitor.accept_process()
    tree.kill_owner_and_wrapper()
    leash_per_backend.run_json("reap")
    assert retitled_adapter.wait_for_termination(0)


def test_stale_lease_without_processes_is_marked_lost(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("exit-on-term")
    tree.kill_owner_and_wrapper()
    tree.adapter.kill()
    assert run_and_get_state(leash, "reap") == leash.get_lease(tree.lease_id).state == "lost"


def test_running_session_is_skipped_by_reap_and_terminated_by_close(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("ignore-term", "daemon", options=["--session", "my key"])
    tree.front.stop()
    assert leash.run_json("reap")[0]["action"] == "skipped" and tree.is_unsignalled()
    assert run_and_get_state(leash, "close", "my key") == "closed"
    assert tree.wait_for_keeper_exit(0)
    assert [member.signals for member in tree.members] == [["SIGTERM"]] * 2
    assert run_and_get_state(leash, "close", tree.lease_id[:6]) == "closed"


def test_reap_does_not_wait_for_grace_period_of_stopped_wrapper(leash_per_backend):
    tree = leash_per_backend.start_tree(
        "exit-on-term", "exit-on-term/exit-on-term", options=["--grace", "3600"]
    )
    tree.keeper.stop()
    tree.front.stop()
    tree.owner.kill()
    tree.owner.wait()
    assert run_and_get_state(leash_per_backend, "reap") == "closed"
    assert tree.wait_for_keeper_exit(0)


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_close_terminates_all_descendants_of_stopped_keeper(leash):
    tree = leash.start_tree("ignore-term", "daemon-no-env", "fork-on-term")
    tree.keeper.stop()
    assert run_and_get_state(leash, "close", tree.lease_id) == "closed"
    assert tree.wait_for_keeper_exit(0)


def test_close_completes_teardown_if_wrapper_is_killed_during_it(leash_per_backend):
    tree = leash_per_backend.start_tree("ignore-term", "fork-on-term", options=["--grace", "1"])
    with subprocess.Popen([LEASH, "close", tree.lease_id], env=leash_per_backend.env) as close:
        assert tree.adapter.read_message() == "SIGTERM"
        tree.kill_owner_and_wrapper()
    assert close.returncode == 0 and tree.wait_for_keeper_exit(0)


def test_concurrent_reapers_close_every_lease(leash_per_backend):
    leash = leash_per_backend
    trees = [leash.start_tree("ignore-term", "daemon") for _ in range(3)]
    for tree in trees:
        tree.kill_owner_and_wrapper()
    reapers = [subprocess.Popen([LEASH, "reap"], env=leash.env) for _ in range(2)]
    assert [process.wait(TIMEOUT_SECONDS) for process in reapers] == [0, 0]
    assert all(tree.wait_for_keeper_exit(0) for tree in trees)
    assert [lease.state for lease in leash.list_leases()] == ["closed"] * 3


def test_second_reaper_uses_proof_stored_by_killed_reaper(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("exit-on-term", "no-env", options=["--grace", "3600"])
    tree.kill_owner_and_wrapper()
    child = tree.members[1]
    with subprocess.Popen([LEASH, "reap"], env=leash.env) as first_reaper:
        assert child.read_message() == "SIGTERM" and tree.adapter.wait_for_termination()
        first_reaper.kill()
    assert leash.get_lease(tree.lease_id).state == "closing"
    leash.edit_lease(tree.lease_id, policy=Policy(grace=0.1))
    assert run_and_get_state(leash, "reap") == "closed" and child.wait_for_termination(0)


def test_pending_lease_is_marked_lost_only_after_launcher_unlocks_it(leash_per_backend):
    leash = leash_per_backend
    request = LaunchRequest(["agent"])
    request.owner_pid, request.wrapper_path = os.getpid(), "wrapper"
    with State() as state:
        state.create_lease(request)
    assert leash.run_json("ps")[0]["rootPid"] == 0
    assert leash.run_json("reap")[0]["action"] == "skipped"
    [outcome] = leash.run_json("close", request.lease_id, status=1)
    assert "launcher is starting it" in outcome["reason"]
    os.close(request.report_fds[0])
    assert run_and_get_state(leash, "reap") == "lost"


@pytest.mark.parametrize("front_state", ["dead", "stopped"])
def test_orphaned_tree_with_empty_report_is_terminated(leash_per_backend, front_state):
    leash = leash_per_backend
    tree = leash.start_tree("ignore-term", "daemon")
    if front_state == "dead":
        tree.kill_owner_and_wrapper()
    else:
        tree.front.stop()
        tree.keeper.kill()
        tree.owner.kill()
        tree.owner.wait()
    leash.edit_lease(tree.lease_id, report=Report())
    assert run_and_get_state(leash, "reap") == "closed" and tree.wait_for_keeper_exit(0)


def test_running_tree_with_empty_report_is_terminated_only_by_close(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("ignore-term", "daemon")
    leash.edit_lease(tree.lease_id, report=Report())
    assert leash.run_json("reap")[0]["action"] == "skipped" and tree.is_unsignalled()
    assert run_and_get_state(leash, "close", tree.lease_id) == "closed"
    assert tree.wait_for_keeper_exit()


def test_reap_applies_stored_spare_option(leash, process_monitor):
    server_command = shlex.join(process_monitor.build_tree_command("server:ignore-term"))
    script = f"{server_command} & exec sleep 100"
    command = [*leash.build_prefix("--spare", "process_tree.py"), "sh", "-c", script]
    owner, front = start_owner(process_monitor, command)
    server = process_monitor.accept_process()
    leash.wait_until_running(owner, front, [server]).kill_owner_and_wrapper()
    [outcome] = leash.run_json("reap")
    assert outcome["sparedPids"] == [server.pid] and len(outcome["endedPids"]) == 1
    assert server.is_unsignalled()


def test_close_preserves_adapter_exit_status(leash_per_backend):
    leash = leash_per_backend
    command = [*leash.build_prefix("--session=k"), "sleep", "100"]
    with subprocess.Popen(command, env=leash.env) as front:
        wait_until(lambda: leash("verify", "k").returncode == 0)
        leash.run_json("close", "k")
    [row] = leash.run_json("ps", "--all")
    assert front.returncode == row["exitStatus"] == 128 + signal.SIGTERM
