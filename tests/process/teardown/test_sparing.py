"""A shared server and its descendants outlive the session that started the server."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from leash_process import system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.known_servers import matches_program
from leash_process.model.policy import Policy
from leash_process.model.process import Process, ProcessSnapshot, ProcessState
from leash_process.model.report import Report
from leash_process.system.linux import processes as linux_processes
from leash_process.teardown.driver import Teardown
from support import PYTHON
from support.escape_matrix import start_owner


@pytest.fixture
def tmux_command(process_monitor):
    """The argv prefix for a tmux server whose socket has the default name."""
    socket_path = Path(process_monitor.address).with_name("default")
    command = ["tmux", "-S", str(socket_path), "-f", "/dev/null"]
    yield command
    subprocess.run([*command, "kill-server"], capture_output=True)


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("victim", ["owner", "keeper", "owner and wrapper"])
def test_default_tmux_is_spared_with_user_processes(
    leash_per_backend, process_monitor, tmux_command, victim
):
    leash = leash_per_backend
    prefix = ["sh", "-c", f'{shlex.join(tmux_command)} new-session -d cat; exec "$@"', "sh"]
    tree = leash.start_tree("ignore-term", "daemon", command_prefix=prefix)
    user_command = process_monitor.build_tree_command("user:ignore-term", "daemon", "orphan-no-env")
    subprocess.run([*tmux_command, "new-window", shlex.join(user_command)], check=True)
    user_processes = process_monitor.accept_tree("user", "daemon", "orphan-no-env")
    if victim == "owner and wrapper":
        tree.kill_owner_and_wrapper()
    else:
        getattr(tree, victim).kill()
    leash.run_json("reap")
    assert tree.wait_for_teardown()
    leash.run_json("reap")
    assert all(process.is_unsignalled() for process in user_processes)
    lease = leash.get_lease(tree.lease_id)
    assert lease.state == "closed" and lease.report.select_identities(DispositionKind.SPARED)


@pytest.mark.needs("tmux")
def test_spare_none_terminates_default_tmux(leash, tmux_command):
    assert leash("run", "--spare", "none", "--", *tmux_command, "new-session", "-d").returncode == 0
    assert subprocess.run([*tmux_command, "has-session"], capture_output=True).returncode == 1


@pytest.mark.needs("screen")
def test_unnamed_screen_is_spared(leash, process_monitor, tmp_path):
    window_command = shlex.join(process_monitor.build_tree_command("user:ignore-term"))
    command = [*leash.build_prefix(), "sh", "-c", f"screen -dm {window_command}; exec cat"]
    (socket_directory := tmp_path / "screens").mkdir(0o700)
    env = leash.env | {"SCREENDIR": str(socket_directory)}
    owner, front = start_owner(process_monitor, command, env=env)
    window_process = process_monitor.accept_process()
    owner.kill()
    assert front.wait_for_exit() and window_process.is_unsignalled()


def test_named_program_in_adapter_process_group_is_spared(
    leash_per_backend, process_monitor, tmp_path
):
    leash = leash_per_backend
    (server_path := tmp_path / "devserver").symlink_to(PYTHON)
    _, *server_arguments = process_monitor.build_tree_command("server:ignore-term")
    server_command = shlex.join([str(server_path), *server_arguments])
    adapter_command = shlex.join(process_monitor.build_tree_command("ignore-term"))
    script = f"{server_command} >&- 2>&- & exec {adapter_command}"
    command = [*leash.build_prefix("--spare", "devserver"), "sh", "-c", script]
    owner, front = start_owner(process_monitor, command, env=leash.env, stderr=subprocess.PIPE)
    adapter, server = process_monitor.accept_tree("adapter", "server")
    front.send_signal(signal.SIGTERM)
    assert adapter.wait_for_termination() and front.wait_for_exit() and server.is_unsignalled()
    expected_warning = f"spared devserver (PID {server.pid}): it was named by --spare"
    assert expected_warning in owner.stderr.read1().decode()


@pytest.mark.linux_only("calls the Linux backend")
def test_snapshot_includes_process_reparented_during_scan(leash, monkeypatch):
    """A spared process that the snapshot omitted would receive the signal sent to its group."""
    tree = leash.start_tree("ignore-term", "ignore-term")
    tree.keeper.stop()
    list_children = linux_processes.list_children

    def kill_adapter_and_list_children(pid):
        if pid == tree.adapter.pid:
            tree.adapter.kill()
        return list_children(pid)

    monkeypatch.setattr(linux_processes, "list_children", kill_adapter_and_list_children)
    snapshot = linux_processes.take_snapshot(0, root_pids=[tree.keeper.pid])
    assert snapshot.by_pid[tree.members[1].pid].parent_pid == tree.keeper.pid


@pytest.mark.linux_only("calls the Linux backend")
def test_group_is_not_signalled_when_later_scan_omits_spared_member(leash):
    adapter = leash.start_unrelated_process(preexec_fn=os.setpgrp)
    server = leash.start_unrelated_process(preexec_fn=lambda: os.setpgid(0, adapter.pid))
    adapter_entry, server_entry = map(linux_processes.read_process, (adapter.pid, server.pid))
    dispositions = {
        adapter_entry.identity: Disposition(DispositionKind.PROVEN),
        server_entry.identity: Disposition(DispositionKind.SPARED),
    }
    criteria = TreeCriteria(
        ids=("lease", "instance"),
        min_start_ticks=0,
        policy=Policy(grace=0),
        report=Report(keeper=system.get_identity(os.getpid()), dispositions=dispositions),
        wrapper_identities=set(),
        searches_all_processes=False,
    )
    teardown = Teardown(criteria, caller_pids=[], notify=print)
    teardown.scan_processes(ProcessSnapshot([adapter_entry, server_entry]))
    teardown.advance_teardown(ProcessSnapshot([adapter_entry]))
    assert adapter.wait_for_termination() and server.is_unsignalled()


def test_spare_option_does_not_apply_to_adapter(leash):
    tree = leash.start_tree("ignore-term", options=["--spare", "process_tree.py"])
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


@pytest.mark.parametrize(
    ("program", "process_name", "command_line", "expected"),
    [
        ("tmux", "tmux: server", "tmux new", True),
        ("tmux", "tmux: client", "tmux attach", False),
        ("screen", "screen", "SCREEN -dm", True),
        ("screen", "screen", "screen -r", False),
        ("zellij", "zellij", "/bin/zellij --server /run/z", True),
        ("zellij", "zellij", "zellij attach", False),
        ("ssh", "ssh", "'ssh: /home/a/.ssh/cm [mux]'", True),
        ("ssh", "ssh", "ssh -fNM host", True),
        ("ssh", "ssh", "ssh -oMACs=x host make", False),
        ("ssh", "ssh", "ssh -p 22 host git log -M", False),
        ("ssh", "ssh", "ssh host -o ControlMaster=yes -N", True),
        ("ssh", "ssh", "ssh -o 'ControlMaster yes' host", True),
        ("ssh", "ssh", "ssh -ocontrolmaster=auto host", True),
        ("ssh", "ssh", "ssh -o ControlMaster=no host", False),
        ("pm2", "PM2 v7.0.4: God", "'PM2 v7.0.4: God Daemon (/home/a/.pm2)'", True),
        ("vite", "node", "node --inspect /app/.bin/vite", True),
        ("vite", "tail", "tail -f vite", False),
    ],
)
def test_program_name_matches_servers_and_not_clients(
    program, process_name, command_line, expected
):
    process = Process(
        pid=10,
        parent_pid=1,
        group_id=9,
        session_id=9,
        start_ticks=0,
        state=ProcessState.RUNNING,
        name=process_name,
        argv=shlex.split(command_line),
    )
    assert matches_program(process, program) is expected


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_nested_session_of_spared_server_is_spared(leash_per_backend, process_monitor, tmp_path):
    leash = leash_per_backend
    inner_adapter_command = process_monitor.build_tree_command("inner:exit-on-term")
    inner_command = shlex.join([*leash.build_prefix(), *inner_adapter_command])
    (server_path := tmp_path / "devserver").write_text(f"{inner_command} >/dev/null 2>&1; exit")
    script = f"setsid -f sh {server_path}; exec cat"
    command = [*leash.build_prefix("--spare", "devserver"), "sh", "-c", script]
    owner, front = start_owner(process_monitor, command, env=leash.env)
    inner_adapter = process_monitor.accept_process()
    owner.kill()
    assert front.wait_for_exit() and inner_adapter.is_unsignalled()
