"""A teardown reaches the whole tree, SIGTERM first, however the owner or the wrapper dies."""

import ctypes
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from leash_launcher import State, launch
from leash_process.model.disposition import DispositionKind
from support import PYTHON
from support.escape_matrix import start_owner
from support.processes import get_parent_pid, list_pids, read_status_field, wait_until

PR_SET_CHILD_SUBREAPER = 36


def test_child_gets_sigterm_that_adapter_does_not_forward(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term", "exit-on-term")
    tree.front.send_signal(signal.SIGTERM)
    assert tree.wait_for_keeper_exit()
    assert [member.signals for member in tree.members] == [["SIGTERM"], ["SIGTERM"]]


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_each_descendant_gets_sigterm_once(leash):
    kinds = "ignore-term/group", "setsid/ignore-term", "daemon", "daemon-no-env", "thread"
    tree = leash.start_tree("ignore-term", *kinds, options=["--grace", "1"])
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    assert [member.signals for member in tree.members] == [["SIGTERM"]] * 8


def test_grace_period_lasts_until_tree_is_empty(leash_per_backend):
    tree = leash_per_backend.start_tree("ignore-term", "daemon", options=["--grace", "3600"])
    tree.front.send_signal(signal.SIGTERM)
    for member in tree.members:
        assert member.read_message() == "SIGTERM"
        member.send_command("ping")
        assert member.read_message() == "pong"
    for member in tree.members:
        member.send_command("exit 7")
    assert tree.wait_for_keeper_exit()
    assert leash_per_backend.get_lease(tree.lease_id).exit_status == 7


def test_stopped_descendant_is_continued_to_handle_sigterm(leash_per_backend):
    kinds = "exit-on-term", "setsid/exit-on-term"
    tree = leash_per_backend.start_tree(*kinds, options=["--grace", "3600"])
    for member in tree.members:
        member.stop()
    tree.owner.kill()
    assert [member.read_message() for member in tree.members] == ["SIGTERM"] * 3


def test_adapter_gets_sigterm_when_owner_group_gets_sigkill(leash_per_backend):
    tree = leash_per_backend.start_tree("ignore-term", "daemon", options=["--grace", "1"])
    os.killpg(tree.owner.pid, signal.SIGKILL)
    assert tree.wait_for_keeper_exit()
    assert tree.adapter.signals == ["SIGTERM"]


def test_signals_to_front_during_grace_period_do_not_repeat_sigterm(leash_per_backend):
    tree = leash_per_backend.start_tree("ignore-term", "daemon", options=["--grace", "1"])
    tree.front.send_signal(signal.SIGTERM)
    assert tree.adapter.read_message() == "SIGTERM"
    tree.front.send_signal(signal.SIGTERM)
    tree.front.kill()
    assert tree.wait_for_keeper_exit()
    assert tree.adapter.signals == []
    assert leash_per_backend.get_lease(tree.lease_id).state == "closed"


def test_stopped_front_exits_when_owner_dies(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term")
    tree.front.stop()
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


@pytest.mark.parametrize("killed", ["owner", "keeper"])
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_teardown_completes_below_another_subreaper(leash_per_backend, killed):
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        tree = leash_per_backend.start_tree("ignore-term", "daemon")
        assert get_parent_pid(tree.keeper.pid) == os.getpid()
        getattr(tree, killed).kill()
        assert tree.wait_for_keeper_exit()
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def test_stdout_closed_before_start_triggers_teardown(leash_per_backend, process_monitor):
    """This is how the wrapper detects an owner that died before it could be watched."""
    read_fd, write_fd = os.pipe()
    command = [
        *("sh", "-c", f'read x < /dev/fd/{read_fd}; exec "$@"', "sh"),
        *leash_per_backend.build_prefix(),
        *process_monitor.build_tree_command("ignore-term"),
    ]
    front = subprocess.Popen(
        command, env=leash_per_backend.env, stdout=subprocess.PIPE, pass_fds=[read_fd]
    )
    front.stdout.close()
    os.write(write_fd, b"\n")
    os.close(write_fd)
    os.close(read_fd)
    assert process_monitor.open_process(front.pid).wait_for_exit()
    assert front.wait() > 128
    assert [lease.cause for lease in leash_per_backend.list_leases()] == ["nobody reads stdout"]


SPAWN_FROM_THREAD = """
import subprocess, sys, threading
children = []
thread = threading.Thread(target=lambda: children.append(subprocess.Popen(sys.argv[1:])))
thread.start()
thread.join()
print(flush=True)
sys.stdin.read()
"""


def test_exit_of_owners_spawning_thread_triggers_no_teardown(leash, process_monitor):
    wrapped = [*leash.build_prefix(), *process_monitor.build_tree_command("exit-on-term")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, "-c", SPAWN_FROM_THREAD, *wrapped], **pipes) as owner:
        owner.stdout.readline()
        adapter = process_monitor.accept_process()
        assert adapter.is_unsignalled()
        owner.stdin.close()
        assert adapter.wait_for_termination()


def test_eof_on_stdin_triggers_no_teardown(leash_per_backend):
    script = "cat; sleep 0.4; echo done"
    result = leash_per_backend("run", "--", "sh", "-c", script, input="request\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "request\ndone\n", "")


def test_adapters_killpg_reaches_neither_owner_nor_other_tree(leash_per_backend):
    other_tree = leash_per_backend.start_tree("exit-on-term")
    tree = leash_per_backend.start_tree("exit-on-term", "daemon")
    tree.adapter.send_command("killpg")
    assert tree.wait_for_keeper_exit()
    assert other_tree.is_unsignalled()
    assert tree.owner.poll() is None


@pytest.mark.parametrize("teardown_by", ["keeper", "front", "reaper"])
@pytest.mark.parametrize(
    "job_prefix",
    ["", pytest.param("setsid", marks=pytest.mark.linux_only("runs setsid", runs_on_model=True))],
    ids=["same session", "setsid"],
)
def test_terminated_shell_does_not_run_its_next_command(
    leash, process_monitor, tmp_path, teardown_by, job_prefix
):
    marker = tmp_path / "marker"
    job = f"{job_prefix} sh -c 'sh -c \"echo >&2; exec sleep 100\"; : > {marker}' &\n"
    command = [*leash.build_prefix("--grace", "5"), "sh", "-c", job * 100 + "exec sleep 100"]
    owner, front = start_owner(process_monitor, command, stderr=subprocess.PIPE)
    assert owner.stderr.read(100) == b"\n" * 100
    tree = leash.wait_until_running(owner, front, [])
    if teardown_by == "reaper":
        tree.kill_owner_and_wrapper()
        leash.run_json("reap")
    else:
        (tree.front if teardown_by == "keeper" else tree.keeper).kill()
        assert front.wait_for_exit()
    owner.stdin.close()
    owner.stderr.read()  # every job has inherited it, so EOF means that all have exited
    assert not marker.exists()


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_keeper_reaps_adopted_zombies(leash):
    tree = leash.start_tree("exit-on-term", "daemon")
    daemon = tree.members[1]
    assert get_parent_pid(daemon.pid) == tree.keeper.pid
    daemon.kill()
    assert wait_until(lambda: daemon.pid not in list_pids())


@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_idle_wrapper_has_no_wakeups(leash):
    tree = leash.start_tree("exit-on-term")
    pids = tree.front.pid, tree.keeper.pid

    def count_context_switches():
        return [read_status_field(pid, "voluntary_ctxt_switches") for pid in pids]

    wait_until(lambda: all("poll" in Path(f"/proc/{pid}/wchan").read_text() for pid in pids))
    initial_counts = count_context_switches()
    assert not tree.adapter.wait_for_termination(timeout_seconds=0.3)
    assert count_context_switches() == initial_counts


@pytest.mark.private
@pytest.mark.slow
def test_100_launches_leak_no_process_zombie_or_descriptor(leash):
    def list_resources():
        return list_pids(), os.listdir("/proc/self/fd")

    command = ["sh", "-c", "sh -c 'setsid sleep 100 & echo; wait' & wait"]
    with State(leash.state_directory) as state:
        initial_resources = list_resources()
        for _ in range(100):
            with launch(state, command) as started:
                assert started.process.stdout.readline() == b"\n"
            assert started.lease.state == "closed"
            assert len(started.lease.report.select_identities(DispositionKind.ENDED)) == 3
        assert wait_until(lambda: list_resources() == initial_resources)


@pytest.mark.parametrize("killed", ["owner", "keeper"])
def test_teardown_completes_after_state_directory_is_deleted(leash_per_backend, killed):
    tree = leash_per_backend.start_tree("ignore-term", "daemon")
    tree.front.send_signal(signal.SIGUSR1)
    assert tree.adapter.read_message() == "SIGUSR1"  # so the front has finished its start-up
    shutil.rmtree(leash_per_backend.state_directory)
    getattr(tree, killed).kill()
    assert tree.wait_for_keeper_exit()


def test_sigterm_to_front_continues_stopped_keeper(leash_per_backend):
    tree = leash_per_backend.start_tree("ignore-term")
    tree.keeper.stop()
    tree.front.send_signal(signal.SIGTERM)
    assert tree.wait_for_keeper_exit()


def test_exit_status_is_kept_when_keeper_dies_during_teardown(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term", "daemon", options=["--grace", "1"])
    tree.adapter.send_command("exit 7")
    assert tree.members[1].read_message() == "SIGTERM"
    tree.keeper.kill()
    assert tree.wait_for_keeper_exit()
    assert leash_per_backend.get_lease(tree.lease_id).exit_status == 7


def test_adapter_without_ids_that_kills_keeper_at_start_is_terminated(leash):
    # This returns only at EOF on stderr, which the adapter has inherited.
    result = leash("run", "--", "env", "-i", "sh", "-c", "kill -9 $PPID; exec sleep 100")
    assert result.returncode == 125
    assert "keeper died" in result.stderr


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_nested_wrapper_has_own_lease_and_ends_with_outer(leash_per_backend, process_monitor):
    leash = leash_per_backend
    tree = leash.start_tree("ignore-term", "daemon", command_prefix=leash.build_prefix())
    wait_until(lambda: leash.list_leases()[-1].report.has_started)
    outer, inner = leash.list_leases()
    inner_keeper = process_monitor.open_process(inner.keeper_pid)
    assert inner.lease_id != outer.lease_id
    assert inner.lease_id.encode() in Path(f"/proc/{tree.adapter.pid}/environ").read_bytes()
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    assert inner_keeper.wait_for_exit()
    leash.run_json("reap")
    assert leash.run_json("ps") == []


def test_adapter_exit_without_descendants_closes_lease_with_status_and_cause(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term")
    tree.adapter.send_command("exit 7")
    assert tree.wait_for_keeper_exit()
    [row] = leash_per_backend.run_json("ps", "--all")
    assert (row["state"], row["exitStatus"], row["cause"]) == ("closed", 7, "adapter exited")
    assert row["endedAt"] >= row["startedAt"]
    [entry] = leash_per_backend.run_json("log")
    assert entry["fates"] == []


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_spared_process_that_exits_before_adapter_is_logged_as_exited(leash):
    """The tree is empty when the adapter exits, but the lease still has a disposition to update."""
    tree = leash.start_tree("exit-on-term", "daemon")
    daemon = tree.members[1]
    leash("spare", str(daemon.pid), check=True)
    daemon.send_command("exit 0")
    wait_until(lambda: daemon.pid not in list_pids())
    tree.adapter.send_command("exit 7")
    assert tree.wait_for_keeper_exit()
    [entry] = leash.run_json("log")
    assert [(row["pid"], row["fate"]) for row in entry["fates"]] == [(daemon.pid, "exited")]
    lease = leash.get_lease(tree.lease_id)
    assert (lease.state, lease.exit_status, lease.cause) == ("closed", 7, "adapter exited")
    assert leash.run_json("ps") == []
