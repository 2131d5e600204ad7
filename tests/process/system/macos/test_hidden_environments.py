"""macOS hides the environment of its shells and of `sleep`. No guarantee may depend on it."""

import os
import shlex
import socket
import subprocess
from dataclasses import replace

import psutil
import pytest

from leash_process import system
from leash_process.model.disposition import DispositionKind
from leash_process.model.identity import Host
from support import LEASH, MACOS, PYTHON, build_program_command
from support.escape_matrix import start_owner
from support.leash import Leash
from support.processes import wait_until

KILL_TARGETS = ("owner", "keeper", "all")
DETACH_SCRIPT = "import subprocess, sys; subprocess.call(sys.argv[1:], start_new_session=True)"
pytestmark = pytest.mark.skipif(not MACOS, reason="scripts/on-macos-model runs this")


@pytest.fixture
def leash(tmp_path, process_monitor):
    return Leash(tmp_path / "state", process_monitor, "portable")


def build_detached_command(script):
    """Return a shell line that runs `script` in a new session, as an agent's shell tool does."""
    return shlex.join([PYTHON, "-ISc", DETACH_SCRIPT, "sh", "-c", script])


def start_with_job(leash, script):
    """Start a tree whose adapter first runs `script`, which prints the PID of a job.

    Returns the `RunningTree`, and a handle to the job.
    """
    monitor = leash.process_monitor
    command = [*leash.build_prefix(), "sh", "-c", f'{{ {script}; }} >&2; exec "$@"', "sh"]
    command += monitor.build_tree_command("exit-on-term")
    owner, front = start_owner(monitor, command, env=leash.env, stderr=subprocess.PIPE)
    job = monitor.open_process(int(owner.stderr.readline()))
    return leash.wait_until_running(owner, front, monitor.accept_tree("exit-on-term")), job


def trigger_teardown(leash, tree, kill_target):
    if kill_target == "all":
        tree.kill_owner_and_wrapper()
        tree.adapter.kill()
        leash.run_json("reap")
    else:
        getattr(tree, kill_target).kill()
    assert tree.wait_for_teardown()


def select_pids(leash, tree, kind):
    """Return the PIDs that have a disposition of `kind` in the lease of `tree`."""
    report = leash.get_lease(tree.lease_id).report
    return [identity.pid for identity in report.select_identities(kind)]


def test_environment_of_a_restricted_binary_is_unreadable(process_monitor):
    with subprocess.Popen(["sleep", "100"]) as sleep:
        process_monitor.open_process(sleep.pid)
        process = wait_until(
            lambda: (p := system.processes.read_process(sleep.pid, 0)).name == "sleep" and p
        )
        sleep.kill()
    assert process.environment is None


@pytest.mark.parametrize("kill_target", KILL_TARGETS)
@pytest.mark.parametrize("job_command", ["sleep 100", "env -i sleep 100"])
def test_detached_job_is_terminated(leash, job_command, kill_target):
    script = f"trap '' TERM; {job_command} & echo $!; sleep 0.6"
    tree, job = start_with_job(leash, build_detached_command(script))
    trigger_teardown(leash, tree, kill_target)
    assert job.wait_for_exit()


@pytest.mark.parametrize("kill_target", KILL_TARGETS)
def test_immediate_orphan_in_a_tracked_session_is_terminated(leash, kill_target):
    script = "sleep 0.6; (env -i sleep 100 & echo $!); sleep 0.9"
    tree, job = start_with_job(leash, build_detached_command(script))
    trigger_teardown(leash, tree, kill_target)
    assert job.wait_for_exit()


def test_child_of_a_daemon_with_readable_ids_is_terminated(leash):
    daemon = "import os, subprocess as s, time\nif not os.fork():\n os.setsid()\n"
    daemon += " print(s.Popen(['sleep', '100'], env={}).pid, flush=True); time.sleep(1.2)"
    tree, job = start_with_job(leash, shlex.join([PYTHON, "-ISc", daemon]) + "; sleep 1.3")
    trigger_teardown(leash, tree, "all")
    assert job.wait_for_exit()


def test_recorded_descendant_that_exited_is_not_reported_as_terminated(leash):
    tree, job = start_with_job(leash, "sleep 100 & echo $!")
    expected_pids = {tree.adapter.pid, job.pid}
    wait_until(lambda: leash.get_lease(tree.lease_id).report.descendants.keys() == expected_pids)
    job.kill()
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    assert job.pid not in select_pids(leash, tree, DispositionKind.ENDED)


def test_unrelated_process_with_a_recorded_pid_is_not_signalled(leash):
    tree, unrelated = leash.start_tree("exit-on-term"), leash.start_unrelated_process()
    tree.kill_owner_and_wrapper()
    descendants = {unrelated.pid: system.get_identity(unrelated.pid).start_ticks - 1}
    report = replace(leash.get_lease(tree.lease_id).report, descendants=descendants)
    leash.edit_lease(tree.lease_id, report=report)
    leash.run_json("reap")
    assert tree.wait_for_keeper_exit() and unrelated.is_unsignalled()


@pytest.mark.parametrize("kill_target", KILL_TARGETS)
def test_job_started_through_the_spare_command_is_spared(leash, tmp_path, kill_target):
    leash.env["TMPDIR"] = str(tmp_path)
    script = f"{LEASH} spare -- sh -c 'env -i sleep 100 >/dev/null & echo $!; sleep 0.6'"
    tree, job = start_with_job(leash, script)
    trigger_teardown(leash, tree, kill_target)
    assert not job.wait_for_exit(0)
    assert select_pids(leash, tree, DispositionKind.SPARED) == [job.pid]


@pytest.mark.parametrize(
    ("path", "flag", "is_spared"),
    [
        ("Editor.app/Contents/MacOS/Editor", "", True),
        ("Browser.app/Contents/MacOS/Browser", "--headless", False),
        ("Browser.app/Contents/Frameworks/Helper.app/Contents/MacOS/Helper", "", False),
        ("Python.framework/Resources/Python.app/Contents/MacOS/Python", "", False),
    ],
)
def test_only_the_main_program_of_an_interactive_app_is_spared(leash, path, flag, is_spared):
    code = "import os, sys; os.execv('/bin/sh', [sys.argv[1], '-c', 'sleep 100; :', sys.argv[2]])"
    app_command = shlex.join([PYTHON, "-ISc", code, f"/Applications/{path}", flag])
    tree, job = start_with_job(leash, f"{app_command} >/dev/null & echo $!")
    [child] = wait_until(psutil.Process(job.pid).children)
    leash.process_monitor.open_process(child.pid)
    trigger_teardown(leash, tree, "owner")
    assert job.wait_for_exit(0) != is_spared


@pytest.mark.needs("tmux")
def test_job_from_a_spared_tmux_is_spared_despite_a_hidden_environment(leash, process_monitor):
    tmux = ["tmux", "-S", f"{os.path.dirname(process_monitor.address)}/default", "-f", "/dev/null"]
    process_monitor.callback(subprocess.run, [*tmux, "kill-server"], capture_output=True)
    os.mkfifo(fifo_path := f"{process_monitor.address}.fifo")
    window = build_detached_command(f"sleep 100 & sleep 0.6; echo $! > {fifo_path}") + "; cat"
    script = f"{shlex.join([*tmux, 'new-session', '-d', window])}; cat {fifo_path}"
    tree, job = start_with_job(leash, script)
    wait_until(lambda: psutil.Process(job.pid).ppid() == psutil.Process(tree.keeper.pid).ppid())
    trigger_teardown(leash, tree, "owner")
    assert not job.wait_for_exit(0)


@pytest.mark.parametrize("stdin_type", ["pipe", "socket"])
def test_hook_started_after_stdin_closes_runs_to_completion(leash, tmp_path, stdin_type):
    notes_path = tmp_path / "notes"
    hook = f"{shlex.join(build_program_command('saver', 'hook', notes_path))} >/dev/null 2>&1"
    is_pipe = stdin_type == "pipe"
    read_fd, write_fd = os.pipe() if is_pipe else (end.detach() for end in socket.socketpair())
    command = [*leash.build_prefix(), "sh", "-c", f"echo; cat; {hook} & sleep 0.1"]
    with subprocess.Popen(command, env=leash.env, stdin=read_fd, stdout=subprocess.PIPE) as front:
        os.close(read_fd)
        front.stdout.readline()
        # The keeper inspects the owner's end of a pipe after the fork, and before this report.
        wait_until(lambda: leash.list_leases()[0].report.has_started)
        os.close(write_fd)
    assert leash.list_leases()[0].report.select_identities(DispositionKind.FINISHING)
    assert wait_until(lambda: notes_path.exists() and notes_path.read_text())


def test_half_closed_stdout_triggers_no_teardown(leash):
    owner_end, adapter_end = socket.socketpair()
    with owner_end, adapter_end:
        owner_end.shutdown(socket.SHUT_WR)
        command = [*leash.build_prefix(), "sh", "-c", "sleep 0.5; echo done"]
        assert subprocess.call(command, env=leash.env, stdout=adapter_end) == 0
        assert owner_end.recv(10) == b"done\n"


def test_idle_keeper_has_no_wake_ups(leash):
    tree = leash.start_tree("exit-on-term", "daemon")
    keeper = psutil.Process(tree.keeper.pid)

    def is_idle_for_one_second():
        switch_count = keeper.num_ctx_switches().voluntary
        is_running = not tree.adapter.wait_for_termination(1)
        return is_running and keeper.num_ctx_switches().voluntary == switch_count

    assert any(is_idle_for_one_second() for _ in range(10))


@pytest.mark.parametrize(
    ("stored_machine_id", "expected_state"),
    [("{name}", "lost"), ("{uuid} other-name", "lost"), ("other-uuid {name}", "open")],
)
def test_lease_from_an_earlier_boot_is_lost_only_on_the_same_machine(
    leash, stored_machine_id, expected_state
):
    tree = leash.start_tree("exit-on-term")
    tree.kill_owner_and_wrapper()
    uuid, name = system.get_host().machine_id.split(" ")
    host = Host(stored_machine_id.format(uuid=uuid, name=name), "earlier-boot", "")
    leash.edit_lease(tree.lease_id, host=host)
    assert leash.run_json("reap")[0]["state"] == expected_state and tree.is_unsignalled()
