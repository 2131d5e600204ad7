"""What `log` and `reap` say about teardowns that are over."""

from dataclasses import replace

import pytest

from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.identity import Identity
from support.machine import Machine
from support.processes import wait_until


@pytest.mark.private
@pytest.mark.needs("vite")
def test_log_names_program_with_ports_and_directory(tmp_path):
    with Machine(tmp_path) as machine:
        session, directory = machine.start_session(), machine.home / "site"
        session.run("mkdir site; cd site; vite --port 5173 >../log &")
        wait_until(lambda: session.get_ps_entry()["ports"])
        session.close()
        assert session.wait_for_cleanup()
        [fate] = [x for x in session.get_log_entry()["fates"] if x["ports"]]
        assert (fate["program"], fate["ports"]) == ("node vite", [5173])
        assert fate["directory"] == str(directory) and "MainThread" in fate["name"]
        expected = f"  ended node vite (PID {fate['pid']}, :5173) in {directory}"
        assert expected in machine.run("acp-leash log")


def test_log_of_earlier_release_has_process_name(leash):
    leash("run", "true")
    [lease] = leash.list_leases()
    dispositions = {Identity(124, 1): Disposition(DispositionKind.ENDED, "MainThread")}
    leash.edit_lease(lease.lease_id, report=replace(lease.report, dispositions=dispositions))
    [entry] = leash.run_json("log")
    old_keys = {"pid": 124, "name": "MainThread", "fate": "ended", "reason": ""}
    assert entry["fates"] == [old_keys | {"program": "MainThread", "ports": [], "directory": None}]
    assert leash("log").stdout.endswith("\n  ended MainThread (PID 124)\n")


def test_killed_front_does_not_read_as_crash(leash):
    tree = leash.start_tree("exit-on-term")
    tree.front.kill()
    assert tree.wait_for_keeper_exit()
    assert [entry["cause"] for entry in leash.run_json("log")] == ["front died"]
    for command in ("log", "reap"):
        text = leash(command).stdout
        assert "an editor kills its agent" in text and "died" not in text


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
def test_reap_omits_processes_of_finished_teardown(leash, as_json):
    tree = leash.start_tree("exit-on-term", "exit-on-term")
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()
    if as_json:
        assert [(x["action"], x["endedPids"]) for x in leash.run_json("reap")] == [("none", [])]
    else:
        assert leash("reap").stdout == f"{tree.lease_id[:8]} closed: owner exited\n"


def test_close_spared_omits_processes_of_finished_teardown(leash):
    tree = leash.start_tree("exit-on-term", "daemon/exit-on-term")
    _, child, daemon = tree.members
    leash("spare", str(daemon.pid))
    assert child.pid in leash.run_json("close", tree.lease_id)[0]["endedPids"]
    [outcome] = leash.run_json("close", "--spared", tree.lease_id)
    assert daemon.pid in outcome["endedPids"] and child.pid not in outcome["endedPids"]
