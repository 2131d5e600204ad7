"""`acp-leash kill` of a process that an earlier teardown recorded as having survived SIGKILL."""

import pytest

from leash_controller.reaping.kill import kill_processes
from leash_launcher import State
from leash_process import system
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.events import DispositionsAssigned

pytestmark = pytest.mark.posix_only("starts a POSIX daemon")


def start_stuck_process(leash):
    """Return the lease id, and a member that its lease file lists as stuck."""
    tree = leash.start_tree("exit-on-term", "daemon", options=("--grace", "0"))
    process = tree.members[1]
    stuck = {system.get_identity(process.pid): Disposition(DispositionKind.STUCK, "python")}
    with State(leash.state_directory) as state:
        state.files.append_event(tree.lease_id, DispositionsAssigned(stuck))
    return tree.lease_id, process


def test_stuck_process_is_killed_again(leash):
    _, process = start_stuck_process(leash)
    [outcome] = leash.run_json("kill", str(process.pid))
    assert (outcome["action"], outcome["endedPids"]) == ("ended", [process.pid])
    assert process.wait_for_termination()


def test_process_that_survives_again_is_reported_and_stays_stuck(leash, monkeypatch):
    lease_id, process = start_stuck_process(leash)
    with State(leash.state_directory) as state, monkeypatch.context() as patch:
        patch.setattr(system, "send_signal", lambda *arguments: None)
        [outcome] = kill_processes(state, process.pid, False, print)
    assert (outcome.action, outcome.left_pids) == ("incomplete", [process.pid])
    stuck = leash.get_lease(lease_id).report.select_identities(DispositionKind.STUCK)
    assert stuck == {system.get_identity(process.pid)}
