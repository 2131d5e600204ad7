"""`ps --unmanaged` on Linux, macOS and Windows. Other tests' processes may be listed too."""

import shutil
import subprocess
import uuid

import pytest

from support import PYTHON, WINDOWS
from support.leash import Leash

ORPHAN_SCRIPT = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"
AGENT_SCRIPT = "import subprocess, sys; subprocess.run(sys.argv[1:])"


def build_member_command(leash):
    return leash.process_monitor.build_tree_command(*[] if WINDOWS else ["job:exit-on-term"])


def start_member(leash, prefix, **variables):
    """Return the `Popen` of `prefix`, and the monitored process that it starts."""
    command, monitor = [*prefix, *build_member_command(leash)], leash.process_monitor
    options = {"stdin": subprocess.PIPE, "start_new_session": True}
    process = monitor.enter_context(subprocess.Popen(command, env=leash.env | variables, **options))
    monitor.callback(process.kill)
    return process, monitor.accept_process()


def find_tree(leash, process):
    trees = leash.run_json("ps", "--unmanaged")
    return next((x for x in trees if process.pid in (p["pid"] for p in x["processes"])), None)


@pytest.fixture
def agent_prefix(tmp_path):
    (script := tmp_path / "claude-agent-acp").write_text(AGENT_SCRIPT)
    return [PYTHON, "-IS", str(script)]


def test_bare_agent_is_listed_with_its_descendants(leash, agent_prefix):
    agent, child = start_member(leash, agent_prefix)
    tree = find_tree(leash, child)
    assert (tree["kind"], tree["evidence"]) == ("agent", "runs claude-agent-acp")
    assert [process["pid"] for process in tree["processes"]] == [agent.pid, child.pid]
    assert child.is_unsignalled()


def test_orphan_is_listed_with_its_session_id(leash):
    session_id = str(uuid.uuid4())
    parent, orphan = start_member(
        leash, [PYTHON, "-ISc", ORPHAN_SCRIPT], CODEX_THREAD_ID=session_id
    )
    parent.wait()
    tree = find_tree(leash, orphan)
    assert (tree["kind"], tree["sessionId"]) == ("leftover", session_id)
    assert orphan.is_unsignalled()


def test_agent_under_any_lease_is_not_listed(leash, agent_prefix, tmp_path):
    other = Leash(tmp_path / "other", leash.process_monitor)
    _, child = start_member(other, [*other.build_prefix(), *agent_prefix])
    assert find_tree(other, child) is None and find_tree(leash, child) is None


@pytest.mark.posix_only("Wine 8 cannot delete a file that is open")
def test_agent_is_listed_after_its_state_directory_is_deleted(leash, agent_prefix):
    _, child = start_member(leash, [*leash.build_prefix(), *agent_prefix])
    shutil.rmtree(leash.state_directory)
    tree = find_tree(leash, child)
    assert (tree["kind"], tree["evidence"]) == ("lease", "its lease's file was deleted")
    assert child.is_unsignalled()
