"""No process outside a lease is signalled. Each unrelated process proves it by answering a ping."""

import errno
import os
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest

from leash_controller.reaping import reaper
from leash_launcher import State
from leash_process import INSTANCE_VARIABLE, LEASE_VARIABLE, system
from leash_process.model.identity import Host, Identity
from leash_process.model.report import Report
from leash_process.system.linux import processes as linux_processes
from leash_process.system.portable import processes as portable_processes
from leash_process.system.posix import backend, signals
from support import LEASH
from support.leash import Leash
from support.processes import set_next_pid, wait_until


def kill_all_processes(tree):
    tree.kill_owner_and_wrapper()
    for member in tree.members:
        member.kill()


def start_tree_with_daemon(leash, kind, script):
    """`script` runs in a new session. Sparing is off, or it could survive as a job at work."""
    prefix = ["sh", "-c", f'setsid -f sh -c {shlex.quote(script)} >/dev/null; exec "$@"', "sh"]
    return leash.start_tree(kind, command_prefix=prefix, options=("--spare", "none"))


@pytest.mark.private
@pytest.mark.parametrize("command", ["reap", "close"])
def test_reused_pids_and_group_ids_are_not_signalled(leash_per_backend, command):
    leash = leash_per_backend
    tree = leash.start_tree("exit-on-term")
    kill_all_processes(tree)
    unrelated = []
    for original in (tree.front, tree.keeper, tree.adapter):
        set_next_pid(original.pid)
        unrelated.append(leash.start_unrelated_process(start_new_session=True))
        assert unrelated[-1].pid == original.pid
    [outcome] = leash.run_json(command, *([tree.lease_id] if command == "close" else []))
    assert (outcome["state"], outcome["endedPids"]) == ("lost", [])
    assert all(process.is_unsignalled() for process in unrelated)


@pytest.mark.private
def test_other_gateways_wrapper_with_reused_pid_is_not_signalled(
    leash_per_backend, process_monitor, tmp_path
):
    leash = leash_per_backend
    other_leash = Leash(tmp_path / "other", process_monitor, leash.backend)
    tree = leash.start_tree("exit-on-term")
    kill_all_processes(tree)
    command = [*other_leash.build_prefix(), *process_monitor.build_tree_command("exit-on-term")]
    set_next_pid(tree.front.pid)
    front = subprocess.Popen(command, env=other_leash.env)
    other_tree = other_leash.wait_until_running(
        None, process_monitor.open_process(front.pid), process_monitor.accept_tree("exit-on-term")
    )
    assert front.pid == tree.front.pid
    assert leash.run_json("close", tree.lease_id)[0]["state"] == "lost"
    assert other_tree.is_unsignalled() and other_leash.run_json("ps")[0]["verdict"] == "running"


@pytest.mark.private
@pytest.mark.parametrize("reuse_point", ["before open_pidfd", "after read_status"])
@pytest.mark.linux_only("calls the Linux backend")
def test_pid_reused_during_send_signal_is_not_signalled(leash, monkeypatch, reuse_point):
    target = subprocess.Popen(["sleep", "100"])
    identity, unrelated = system.get_identity(target.pid), []
    open_pidfd, read_status = backend.open_pidfd, backend.read_status

    def has_start_clock_advanced():
        with subprocess.Popen("true") as probe:
            return read_status(probe.pid)[0] > identity.start_ticks

    def reuse_target_pid():
        wait_until(has_start_clock_advanced)
        target.kill()
        target.wait()
        set_next_pid(target.pid)
        unrelated.append(leash.start_unrelated_process())

    def open_pidfd_after_reuse(pid):
        reuse_target_pid()
        return open_pidfd(pid)

    def read_status_before_reuse(pid):
        status = read_status(pid)
        reuse_target_pid()
        return status

    if reuse_point == "before open_pidfd":
        monkeypatch.setattr(backend, "open_pidfd", open_pidfd_after_reuse)
    else:
        monkeypatch.setattr(backend, "read_status", read_status_before_reuse)
    signals.send_signal(identity, signal.SIGTERM)
    assert unrelated[0].pid == target.pid and unrelated[0].is_unsignalled()


@pytest.mark.private
def test_init_own_pid_and_own_group_are_not_signalled(monkeypatch):
    calls = []
    monkeypatch.setattr(signals.posix, "kill", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(signals.posix, "killpg", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(backend, "open_pidfd", lambda pid: None)
    os.setpgid(0, 0)
    for pid in (1, os.getpid()):
        signals.send_signal(system.get_identity(pid), signal.SIGTERM)
    for group_id in (-1, 0, 1, os.getpgrp()):
        signals.send_group_signal(group_id, signal.SIGTERM)
    assert calls == []


@pytest.mark.private
@pytest.mark.parametrize("pid", [0, 1, -1])
@pytest.mark.linux_only("calls the Linux backend")
def test_lease_with_impossible_pid_is_refused(leash, pid):
    tree, unrelated = leash.start_tree("exit-on-term"), leash.start_unrelated_process()
    kill_all_processes(tree)
    identity = Identity(pid, system.get_identity(1).start_ticks)
    leash.edit_lease(tree.lease_id, report=Report(root=identity, keeper=identity, adapter=identity))
    [outcome] = leash.run_json("close", tree.lease_id, status=1)
    assert f"impossible PID {pid}" in outcome["reason"] and unrelated.is_unsignalled()


def test_reap_ignores_trees_of_other_state_directory(leash_per_backend, process_monitor, tmp_path):
    leash = leash_per_backend
    other_leash = Leash(tmp_path / "other", process_monitor, leash.backend)
    tree = leash.start_tree("ignore-term", "daemon")
    other_tree = other_leash.start_tree("ignore-term", "daemon")
    tree.kill_owner_and_wrapper()
    other_tree.kill_owner_and_wrapper()
    leash.run_json("reap")
    assert tree.wait_for_keeper_exit(0) and other_tree.is_unsignalled()
    assert leash("close", other_tree.lease_id).returncode == 3


def test_copied_state_directory_permits_no_signal(leash, process_monitor, tmp_path):
    tree, copy = leash.start_tree("exit-on-term"), Leash(tmp_path / "copy", process_monitor)
    tree.kill_owner_and_wrapper()
    shutil.copytree(leash.state_directory, copy.state_directory)
    assert [outcome["action"] for outcome in copy.run_json("reap")] == ["skipped"]
    [outcome] = copy.run_json("close", tree.lease_id, status=1)
    assert "this directory is a copy" in outcome["reason"]
    assert tree.is_unsignalled()
    copy.edit_lease(tree.lease_id, started_at=1)
    assert copy.run_json("ps") == []


@pytest.mark.parametrize(
    ("host_index", "expected_state"), [(1, "lost"), (2, "open")], ids=["boot", "namespace"]
)
def test_lease_of_other_host_permits_no_signal(leash, host_index, expected_state):
    tree = leash.start_tree("exit-on-term")
    tree.kill_owner_and_wrapper()
    host_fields = list(leash.get_lease(tree.lease_id).host)
    host_fields[host_index] = "other"
    leash.edit_lease(tree.lease_id, host=Host(*host_fields))
    assert leash.run_json("reap")[0]["state"] == expected_state and tree.is_unsignalled()


def test_unrelated_process_with_lease_ids_is_not_signalled(leash_per_backend):
    leash = leash_per_backend
    tree = leash.start_tree("ignore-term")
    lease_id, instance_id = leash.get_lease(tree.lease_id).ids
    unrelated = leash.start_unrelated_process(
        env={LEASE_VARIABLE: lease_id, INSTANCE_VARIABLE: instance_id}
    )
    tree.kill_owner_and_wrapper()
    [outcome] = leash.run_json("reap")
    assert tree.wait_for_keeper_exit(0) and unrelated.is_unsignalled()
    assert outcome["leftPids"] == [unrelated.pid]


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_reap_inside_tree_does_not_signal_its_ancestor_or_newer_orphans(
    leash_per_backend, process_monitor, tmp_path
):
    """The caller is a Gateway that an agent started, so it has the lease's ids."""
    leash = leash_per_backend
    os.mkfifo(fifo := tmp_path / "fifo")
    worker_command = shlex.join(process_monitor.build_tree_command("worker:exit-on-term"))
    gateway_command = shlex.join(process_monitor.build_tree_command("gateway:exit-on-term"))
    script = (
        f"exec 3< {fifo}; sh -c '{worker_command} &'; read x <&3; "
        f"{LEASH} reap; exec {gateway_command}"
    )
    tree = start_tree_with_daemon(leash, "ignore-term", script)
    tree.kill_owner_and_wrapper()
    with fifo.open("w") as writer:  # opened once, because reopening a FIFO can lose a write
        worker = process_monitor.accept_process()
        writer.write("\n")
    gateway = process_monitor.accept_process()
    assert tree.adapter.wait_for_termination(0)
    assert gateway.is_unsignalled() and worker.is_unsignalled()
    assert leash.get_lease(tree.lease_id).state == "closing"


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_background_reap_does_not_signal_caller_of_run(
    leash_per_backend, process_monitor, tmp_path
):
    leash = leash_per_backend
    os.mkfifo(fifo := tmp_path / "fifo")
    caller_command = shlex.join(process_monitor.build_tree_command("caller:exit-on-term"))
    script = f"read x < {fifo}; {LEASH} run true; exec {caller_command}"
    caller_tree = start_tree_with_daemon(leash, "exit-on-term", script)
    other_tree = leash.start_tree("exit-on-term")
    caller_tree.kill_owner_and_wrapper()
    other_tree.kill_owner_and_wrapper()
    fifo.write_text("\n")
    caller = process_monitor.accept_process()
    wait_until(lambda: leash.get_lease(other_tree.lease_id).has_ended)
    assert caller.is_unsignalled() and leash.get_lease(caller_tree.lease_id).state == "open"


def test_close_from_inside_the_session_is_refused(leash_per_backend):
    script = f"until {LEASH} verify k >/dev/null; do :; done; {LEASH} close k; echo $?"
    result = leash_per_backend("run", "--session", "k", "--", "sh", "-c", script)
    assert result.returncode == 0 and "inside the session" in result.stdout
    assert result.stdout.endswith("\n1\n")


@pytest.mark.linux_only("calls the Linux backend")
def test_identity_is_independent_of_wall_clock(monkeypatch):
    pid = os.getpid()
    identity = portable_processes.read_process(pid).identity
    boot_time, create_time = psutil.boot_time(), psutil.Process().create_time()
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: boot_time + 3600)
    assert psutil.Process().create_time() != create_time
    assert portable_processes.read_process(pid).identity == identity
    assert linux_processes.read_process(pid).identity == identity


@pytest.mark.linux_only("calls the Linux backend")
def test_lease_is_unchanged_if_processes_cannot_be_listed(leash, monkeypatch):
    def raise_emfile(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    tree = leash.start_tree("exit-on-term")
    tree.kill_owner_and_wrapper()
    with State() as state, monkeypatch.context() as patch:
        patch.setattr(linux_processes, "list_pids", raise_emfile)
        [outcome] = reaper.reap_leases(state)
    assert (outcome.action, outcome.state) == ("refused", "open") and "Too many" in outcome.reason
    assert tree.is_unsignalled()
