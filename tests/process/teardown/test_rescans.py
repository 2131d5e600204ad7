"""What a teardown concludes from a later scan, and what it keeps between scans."""

import errno
import os
import shlex
import signal

import pytest

from leash_controller.reaping.inspection import inspect_leases
from leash_launcher import State
from leash_process import system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.events import TeardownRequested
from leash_process.model.policy import Policy
from leash_process.model.process import ProcessSnapshot
from leash_process.model.report import Report
from leash_process.teardown.driver import Teardown
from support import LEASH
from support.escape_matrix import start_owner
from support.leash import has_error_line
from support.processes import get_parent_pid

pytestmark = pytest.mark.linux_only("needs /proc")
SOCKET_PATH = "/home/user/agent.sock"


def build_teardown(process, kind):
    """Return the teardown of a tree whose only member, `process`, has a disposition of `kind`."""
    criteria = TreeCriteria(
        ids=("lease", "instance"),
        min_start_ticks=0,
        policy=Policy(),
        report=Report(dispositions={process.identity: Disposition(kind)}),
        wrapper_identities=set(),
        searches_all_processes=False,
    )
    return Teardown(criteria, caller_pids=[], notify=print)


@pytest.mark.parametrize(
    ("error_name", "is_spared"),
    [("ENOENT", False), ("ENOTDIR", False), ("EACCES", True), ("EIO", True), ("ESTALE", True)],
)
def test_ssh_agent_is_unreachable_only_if_socket_is_missing(
    leash, monkeypatch, error_name, is_spared
):
    def fail_stat(path):
        if path == SOCKET_PATH:
            raise OSError(getattr(errno, error_name), error_name, path)
        return os.stat(path)

    process = system.processes.read_process(leash.start_unrelated_process().pid)
    process.name, process.argv = "ssh-agent", ["ssh-agent", "-a", SOCKET_PATH]
    teardown = build_teardown(process, DispositionKind.PROVEN)
    with monkeypatch.context() as patches:
        patches.setattr(system.syscalls, "stat", fail_stat)
        teardown.scan_processes(ProcessSnapshot([process]))
    expected = ([process], []) if is_spared else ([], [process])
    assert (teardown.tree.spared, teardown.tree.targets) == expected


def test_spared_group_is_forgotten_when_its_last_member_is_reaped(leash):
    server = leash.start_unrelated_process(preexec_fn=os.setpgrp)
    process = system.processes.read_process(server.pid)
    teardown = build_teardown(process, DispositionKind.SPARED)
    for processes in ([process], []):
        teardown.scan_processes(ProcessSnapshot(processes))
        assert teardown._spared_groups == {server.pid}
    server.kill()
    os.waitpid(server.pid, 0)
    teardown.scan_processes(ProcessSnapshot([]))
    assert teardown._spared_groups == set()


def test_only_hook_can_be_spared_by_pid_during_grace_period(leash, process_monitor):
    """The adapter is a shell, whose SIGTERM handler waits for the hook."""
    hook_command = shlex.join(map(str, process_monitor.build_tree_command("hook:exit-on-term")))
    target_command = shlex.join(map(str, process_monitor.build_tree_command("target:ignore-term")))
    script = f"trap {shlex.quote(hook_command)} TERM; {target_command} & wait"
    command = [LEASH, "run", "--linger", "60", "--", "sh", "-c", script]
    owner, front = start_owner(process_monitor, command, env=leash.env)
    tree = leash.wait_until_running(owner, front, [target := process_monitor.accept_process()])
    front.send_signal(signal.SIGTERM)
    hook = process_monitor.accept_process()
    assert has_error_line(leash("spare", str(target.pid)), 1, "already being ended")
    assert leash("spare", str(hook.pid)).returncode == 0
    target.kill()
    process_monitor.open_process(get_parent_pid(hook.pid)).kill()
    assert front.wait_for_exit() and hook.is_unsignalled()
    spared = leash.get_lease(tree.lease_id).report.select_identities(DispositionKind.SPARED)
    assert spared == {system.get_identity(hook.pid)}


def test_close_request_applies_to_lease_that_ended_during_snapshot(leash):
    with State(leash.state_directory) as state:
        tree = leash.start_tree()
        request = TeardownRequested(None, unspare_requested=True, is_session_closed=True)
        stale = leash.get_lease(tree.lease_id).apply_entries(request.encode())
        tree.owner.kill()
        assert tree.wait_for_keeper_exit()
        [(lease, _)] = inspect_leases(state, [stale])
    assert lease.has_ended and lease.report.unspare_requested and lease.report.is_session_closed
