"""No descendant survives, for each way of detaching and each teardown trigger."""

import subprocess

import pytest

from leash_process.model.disposition import DispositionKind
from support import PYTHON

pytestmark = pytest.mark.needs("node")

DESCENDANT_KINDS = (
    *("plain", "detached", "new-group", "new-console", "orphan"),
    *("cmd-start", "node-detached", "breakaway"),
)
# Each value is the trigger, followed by the causes that the lease may record.
TEARDOWN_TRIGGERS = {
    "owner terminated": (lambda session, leash: session.owner.kill(), "owner exited", "front died"),
    "front terminated": (lambda session, leash: session.front.kill(), "front died"),
    "keeper terminated": (lambda session, leash: session.keeper.kill(), "keeper died"),
    "adapter exits": (
        lambda session, leash: session.members["adapter"].send_command("exit 3"),
        "adapter exited",
    ),
    "close": (lambda session, leash: leash.run_json("close", "k"), "asked to end"),
}


@pytest.mark.parametrize("owner", ["python", "node"])
@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
def test_no_descendant_survives(leash, start_session, unrelated_process, owner, trigger):
    session = start_session(*DESCENDANT_KINDS, owner=owner)
    assert session.members.keys() == {"adapter", *DESCENDANT_KINDS}
    trigger_teardown, *expected_causes = TEARDOWN_TRIGGERS[trigger]
    trigger_teardown(session, leash)
    assert session.get_survivor_names() == []
    lease = leash.get_lease(session.lease_id)
    assert lease.state == "closed" and lease.cause in expected_causes


def test_every_descendant_survives_an_unwrapped_adapter(process_monitor):
    command = process_monitor.build_tree_command(*DESCENDANT_KINDS)
    adapter = process_monitor.enter_context(subprocess.Popen(command))
    members = process_monitor.accept_tree(*DESCENDANT_KINDS)
    adapter.kill()
    assert members.pop("adapter").wait_for_exit()
    assert all(member.is_unsignalled() for member in members.values())


def test_killing_front_and_keeper_terminates_the_job(leash, start_session, unrelated_process):
    session = start_session(*DESCENDANT_KINDS, options=["--grace", "600"])
    for process in (session.front, session.keeper, session.owner):
        process.kill()
    assert session.get_survivor_names() == []
    [outcome] = leash.run_json("reap")
    assert (outcome["state"], outcome["leftPids"]) == ("lost", []) and leash.run_json("ps") == []


def test_keeper_survives_the_job_of_a_node_owner_and_gives_the_grace_period(leash, start_session):
    session = start_session("detached", owner="node", options=["--grace", "600"])
    session.owner.kill()
    assert session.front.wait_for_exit()
    assert all(member.is_unsignalled() for member in session.members.values())
    for member in session.members.values():
        member.send_command("exit 0")
    assert session.get_survivor_names() == []
    assert not leash.get_lease(session.lease_id).report.select_identities(DispositionKind.KILLED)


def test_closing_one_session_does_not_signal_another(leash, start_session):
    first, second = start_session("orphan"), start_session("orphan")
    leash.run_json("close", first.lease_id)
    assert first.get_survivor_names() == []
    assert all(member.is_unsignalled() for member in second.members.values())


def test_closing_the_outer_session_terminates_a_nested_one(leash, process_monitor):
    command = [
        *leash.build_prefix("--session", "outer"),
        *leash.build_prefix(),
        *process_monitor.build_tree_command("orphan"),
    ]
    process_monitor.enter_context(subprocess.Popen(command, env=leash.env))
    members = process_monitor.accept_tree("orphan").values()
    for row in leash.run_json("ps"):
        assert {member.pid for member in members} < {p["pid"] for p in row["processes"]}
    leash.run_json("close", "outer")
    assert all(member.wait_for_exit() for member in members)


def test_owner_that_exits_before_the_start_triggers_teardown(leash, process_monitor):
    owner_script = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"
    command = [*leash.build_prefix(), PYTHON, "-ISc", "import time; time.sleep(60)"]
    subprocess.run([PYTHON, "-ISc", owner_script, *command], capture_output=True, timeout=30)
    assert [lease.cause for lease in leash.list_leases()] == ["owner exited"]
