"""Spared processes survive the session, and the keeper runs until they have exited."""

import socket

import psutil
import pytest

from support import PYTHON
from support.windows_processes import wait_until


def close_session(leash, session):
    """Return the names of the spared members, and assert that all others exit."""
    [outcome] = leash.run_json("close", "k")
    spared = {name for name, p in session.members.items() if p.pid in outcome["sparedPids"]}
    for name, member in session.members.items():
        assert member.is_unsignalled() if name in spared else member.wait_for_exit()
    assert session.front.wait_for_exit()
    return spared


def test_only_a_visible_window_is_spared(leash, start_session):
    session = start_session("window", "hidden-window", "automated-window", "new-console")
    assert close_session(leash, session) == {"window"}
    assert any(b"spared python" in session.owner.stderr.readline() for _ in ("killed", "spared"))
    [row] = leash.run_json("ps")
    assert row["verdict"] == "sparing" and not session.keeper.wait_for_exit(0)
    session.members["window"].send_command("exit 0")
    assert session.keeper.wait_for_exit() and leash.run_json("ps") == []


def test_unspared_window_receives_wm_close_session(leash, start_session):
    session = start_session("window", options=["--spare", "none", "--grace", "600"])
    session.members["adapter"].send_command("exit 0")
    assert session.members["window"].read_message() == "closed"


def test_spare_command_covers_descendants_started_after_the_close(
    leash, start_session, process_monitor
):
    session = start_session("spare-command", "plain")
    assert close_session(leash, session) == {"spare-command"}
    session.members["spare-command"].send_command("start orphan")
    descendant = process_monitor.accept_process()
    session.members["spare-command"].send_command("exit 0")
    assert session.members["spare-command"].wait_for_exit()
    assert leash.run_json("reap")[0]["action"] == "none" and descendant.is_unsignalled()
    leash.run_json("close", "--spared", "k")
    assert descendant.wait_for_exit() and session.get_survivor_names() == []


def test_spare_pid_spares_a_member_and_refuses_an_unrelated_process(
    leash, start_session, unrelated_process
):
    session = start_session("orphan", "plain")
    assert leash("spare", str(unrelated_process.pid)).returncode == 1
    assert leash("spare", str(session.members["orphan"].pid)).returncode == 0
    assert close_session(leash, session) == {"orphan"}


def test_spare_option_matches_the_program_name_without_exe(leash, start_session):
    session = start_session("detached", options=["--spare", "python"])
    assert close_session(leash, session) == {"detached"}


def test_server_is_spared_while_it_has_a_client(leash, start_session):
    session = start_session("detached", "plain")
    (server := session.members["detached"]).send_command("serve")
    with socket.create_connection(("127.0.0.1", int(server.read_message()))):
        assert server.read_message() == "accepted"
        if all(each.raddr for each in psutil.Process(server.pid).net_connections("tcp")):
            pytest.skip("Wine does not report the owner of a listening socket")
        assert close_session(leash, session) == {"detached"}
    assert session.get_survivor_names() == []


@pytest.mark.parametrize("owner", ["python", pytest.param("node", marks=pytest.mark.needs("node"))])
def test_spared_process_survives_the_owner_but_not_the_keeper(leash, start_session, owner):
    session = start_session("window", owner=owner)
    session.owner.kill()
    wait_until(lambda: leash.get_lease(session.lease_id).report.has_spared_processes)
    assert session.members["window"].is_unsignalled()
    session.keeper.kill()
    assert session.get_survivor_names() == []


def test_hook_started_at_stdin_eof_is_spared_until_its_timeout(leash, process_monitor):
    script = "import subprocess as s, sys; sys.stdin.read(); s.Popen(sys.argv[1:], stdin=-3, "
    script += "stdout=-3, stderr=-3, creationflags=s.DETACHED_PROCESS)"
    hook_command = process_monitor.build_tree_command(name="hook")
    result = leash("run", "--", PYTHON, "-ISc", script, *hook_command, input="")
    assert "it started as the session closed" in result.stderr
    assert (hook := process_monitor.accept_process()).is_unsignalled() and hook.wait_for_exit()
