"""Closing the tmux window that runs `acp-leash run` starts a teardown, unless it is under nohup."""

import shlex
import signal

import pytest

from support import LEASH, PYTHON
from support.processes import get_parent_pid, wait_until

pytestmark = [pytest.mark.needs("tmux"), pytest.mark.private]

SAVE_ON_SIGHUP_SCRIPT = """
import pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
pathlib.Path("ready").touch()
signal.sigwait([signal.SIGHUP])
time.sleep(2)
pathlib.Path("saved").touch()
"""


def open_window(machine, shell_command):
    """Another window keeps the server, which is the owner, running after this one is closed."""
    machine.run("tmux new-session -d cat")
    machine.run(f"tmux new-window -n agent {shlex.quote(shell_command)}")


def start_tree_in_window(machine, process_monitor, template="exec {}"):
    """Return an adapter that handles SIGHUP, and its daemon."""
    kinds = "exit-on-term", "daemon"
    command = [LEASH, "run", "--grace=0.1", "--linger=0", "--"]
    command += process_monitor.build_tree_command(*kinds)
    open_window(machine, template.format(shlex.join(command)))
    members = process_monitor.accept_tree(*kinds)
    wait_until(lambda: [lease for lease in machine.list_leases() if lease["processes"][1:]])
    return members


def get_cause(machine):
    [lease] = wait_until(lambda: machine.list_leases("log"))
    return lease["cause"]


@pytest.mark.parametrize(
    "template",
    ["exec {}", "exec {} 2>log", "trap true HUP; {}; true"],
    ids=["session leader", "stderr redirected", "leader does not forward SIGHUP"],
)
def test_closed_window_ends_agent_that_handles_sighup(machine, process_monitor, template):
    adapter, daemon = start_tree_in_window(machine, process_monitor, template)
    machine.run("tmux kill-window -t agent")
    assert adapter.wait_for_termination() and daemon.wait_for_termination()
    assert get_cause(machine) == "terminal hung up"


@pytest.mark.parametrize("template", ["exec {}", "{}; true"], ids=["owner stays", "owner exits"])
def test_sighup_handler_finishes_before_the_teardown(machine, template):
    command = [LEASH, "run", "--", PYTHON, "-ISc", SAVE_ON_SIGHUP_SCRIPT]
    open_window(machine, template.format(shlex.join(command)))
    wait_until((machine.home / "ready").exists)
    machine.run("tmux kill-window -t agent")
    assert get_cause(machine) == "terminal hung up"
    assert (machine.home / "saved").exists()


def assert_only_forwards_signals(machine, process_monitor, adapter, daemon):
    """The second signal is forwarded only if the keeper has seen no cause before the first."""
    [lease] = machine.list_leases()
    front = process_monitor.open_process(lease["rootPid"])
    for _ in range(2):
        front.send_signal(signal.SIGUSR1)
        while (message := adapter.read_message()) != "SIGUSR1":
            assert message == "SIGHUP"
    assert get_parent_pid(daemon.pid) == lease["keeperPid"]
    assert lease["verdict"] == "running"


def test_kill_hup_is_only_forwarded(machine, process_monitor):
    adapter, daemon = start_tree_in_window(machine, process_monitor)
    [lease] = machine.list_leases()
    process_monitor.open_process(lease["rootPid"]).send_signal(signal.SIGHUP)
    assert adapter.read_message() == "SIGHUP"
    assert_only_forwards_signals(machine, process_monitor, adapter, daemon)


@pytest.mark.parametrize(
    "template", ["exec nohup {} 3>&1", "trap '' HUP; exec {}", "exec {} </dev/null", "exec {} >log"]
)
def test_run_under_nohup_or_redirected_outlives_its_window(machine, process_monitor, template):
    """tmux closes a window by itself if no descriptor of its terminal is left, hence `3>&1`."""
    adapter, daemon = start_tree_in_window(machine, process_monitor, template)
    machine.run("tmux kill-window -t agent")
    assert adapter.read_message() == "SIGHUP"
    assert_only_forwards_signals(machine, process_monitor, adapter, daemon)
