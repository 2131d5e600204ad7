"""Events that occur concurrently with a teardown, or while the keeper monitors spared processes."""

import os
import shlex
import signal
import socket
import subprocess

import pytest

from leash_launcher import State, launch
from leash_process.model.events import TeardownRequested
from support import PYTHON
from support.processes import read_status_field, wait_until

EXEC_WITH_LONG_PATH_SCRIPT = """
import os, sys
os.chdir(sys.argv[1])
for _ in range(20):
    os.mkdir("d" * 250)
    os.chdir("d" * 250)
os.set_inheritable(os.open("file", os.O_CREAT), True)
os.execv(sys.argv[2], sys.argv[2:])
"""
FORKING_SERVER_SCRIPT = """
import socket, subprocess, sys
server = socket.socket(socket.AF_UNIX)
server.bind(sys.argv[1])
server.listen()
client = server.accept()[0]
while client.send(b".") and client.recv(1):
    subprocess.run(sys.argv[2:])
"""


def build_detached_command(argv):
    return f"setsid -f {shlex.join(map(str, argv))} </dev/null >/dev/null 2>&1"


def build_shell_prefix(script):
    """Return an argv prefix that runs `script`, and then executes the remaining arguments."""
    return ["sh", "-c", f'{script}; exec "$@"', "sh"]


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_process_started_after_recorded_close_start_is_spared_as_hook(process_monitor):
    hook_command = build_detached_command(process_monitor.build_tree_command("hook:exit-on-term"))
    command = ["sh", "-c", f"read _; {hook_command}; exec cat"]
    with State() as state, launch(state, command) as started:
        started.record_close_start()
        os.write(started.process.stdin.fileno(), b"\n")
        hook = process_monitor.accept_process()
    assert started.lease.state == "closed" and hook.is_unsignalled()


def test_teardown_completes_when_open_file_path_exceeds_path_max(leash, tmp_path):
    prefix = [PYTHON, "-c", EXEC_WITH_LONG_PATH_SCRIPT, str(tmp_path)]
    tree = leash.start_tree("ignore-term", command_prefix=prefix)
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


@pytest.mark.needs("tmux")
def test_tmux_stopped_by_reap_is_not_spared_as_unresponsive(leash, process_monitor):
    tmux = ["tmux", "-S", f"{process_monitor.address}.1", "-f", "/dev/null"]
    process_monitor.callback(subprocess.run, [*tmux, "kill-server"], capture_output=True)
    job_command = shlex.join(process_monitor.build_tree_command("job:ignore-term"))
    prefix = build_shell_prefix(shlex.join([*tmux, "new-session", "-d", job_command]))
    tree = leash.start_tree("ignore-term", command_prefix=prefix)
    tree.members.append(process_monitor.accept_process())
    tree.kill_owner_and_wrapper()
    assert leash.run_json("reap")[0]["sparedPids"] == [] and tree.wait_for_keeper_exit()


@pytest.fixture
def tree_in_grace_period(leash, process_monitor, tmp_path):
    """A `RunningTree`, and a FIFO. A line on the FIFO makes a spared process detach a job."""
    os.mkfifo(fifo_path := tmp_path / "fifo")
    job_command = build_detached_command(process_monitor.build_tree_command("job:exit-on-term"))
    script_path = tmp_path / "spawner"
    script_path.write_text(f"exec <{fifo_path}; read _; {job_command}; read _")
    options = ["--grace", "3600", "--spare", "spawner"]
    prefix = build_shell_prefix(build_detached_command(["sh", script_path]))
    tree = leash.start_tree("ignore-term", options=options, command_prefix=prefix)
    process_monitor.callback(leash, "close", "--spared", tree.lease_id)
    process_monitor.callback(tree.adapter.kill)
    fifo = process_monitor.enter_context(fifo_path.open("wb", 0))  # blocks until `spawner` runs
    tree.front.send_signal(signal.SIGTERM)
    assert tree.adapter.read_message() == "SIGTERM"
    return tree, fifo


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_job_detached_by_spared_process_during_grace_period_is_spared(
    tree_in_grace_period, process_monitor
):
    tree, fifo = tree_in_grace_period
    fifo.write(b"\n")
    job = process_monitor.accept_process()
    tree.adapter.send_command("exit 0")
    assert tree.front.wait_for_exit() and job.is_unsignalled()


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_close_spared_during_grace_period_terminates_spared_processes(tree_in_grace_period):
    tree, _ = tree_in_grace_period
    event = TeardownRequested(cause=None, unspare_requested=True)
    with State() as state:
        state.files.append_event(tree.lease_id, event)
    tree.keeper.send_signal(signal.SIGTERM)
    wait_until(lambda: int(read_status_field(tree.keeper.pid, "ShdPnd"), 16) == 0)  # delivered
    tree.adapter.send_command("exit 0")
    assert tree.wait_for_keeper_exit()


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_new_workers_of_spared_server_are_not_appended_to_lease_file(leash, process_monitor):
    address = f"{process_monitor.address}.server"
    worker_command = process_monitor.build_tree_command("worker:exit-on-term")
    server_command = [PYTHON, "-c", FORKING_SERVER_SCRIPT, address, *worker_command]
    prefix = build_shell_prefix(build_detached_command(server_command))
    tree = leash.start_tree("exit-on-term", command_prefix=prefix)
    process_monitor.callback(leash, "close", "--spared", tree.lease_id)
    lease_path = leash.state_directory / "leases" / tree.lease_id
    with socket.socket(socket.AF_UNIX) as client:
        wait_until(lambda: client.connect_ex(address) == 0)
        client.recv(1)
        tree.owner.kill()
        assert tree.wait_for_teardown()
        initial_content = lease_path.read_text()
        client.send(b".")
        worker = process_monitor.accept_process()
        assert not worker.wait_for_termination(2.5)  # longer than the keeper's 2 s scan interval
        worker.send_command("exit 0")
        assert client.recv(1) and lease_path.read_text() == initial_content
