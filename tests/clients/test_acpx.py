"""The wrapper under the real acpx, and `close --record` on the session records that acpx writes."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from support import LEASH, TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway
from support.processes import ProcessHandle, get_parent_pid, list_pids, set_next_pid, wait_until

pytestmark = [pytest.mark.needs("acpx", "tmux"), pytest.mark.private]

AGENT_WITH_QUOTED_ARGUMENT = build_agent_command("a 'quoted' word")


@pytest.fixture
def start_acpx(leash, tmp_path):
    def start_acpx(agent_command, *arguments):
        options = ["--agent", shlex.join(agent_command), "--ttl", "60", "--format", "quiet"]
        env = leash.env | {"HOME": str(tmp_path)}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        return subprocess.Popen(
            ["acpx", *options, *arguments], env=env, cwd=tmp_path, text=True, **pipes
        )

    return start_acpx


@pytest.fixture
def run_acpx(start_acpx):
    def run_acpx(agent_command, *arguments):
        process = start_acpx(agent_command, *arguments)
        output = process.communicate(timeout=TIMEOUT_SECONDS * 2)[0]
        assert process.returncode == 0
        return output.strip()

    return run_acpx


@pytest.mark.parametrize("subcommand", ["run", "wrap"])
def test_exec_and_persistent_session_leave_only_the_spared_tmux(
    leash, start_acpx, run_acpx, process_monitor, subcommand
):
    tmux_socket = Path(process_monitor.address).with_name("default")
    baseline_pids, command = list_pids(), [LEASH, "run", "--", LEASH, "agent"]
    if subcommand == "wrap":
        command = [leash("wrap", "toy", "--", LEASH).stdout.strip(), "agent"]
    assert len(run_acpx(command, "exec", "daemons").split()) == 3
    assert wait_until(lambda: list_pids() <= baseline_pids)

    run_acpx(command, "sessions", "new", "--name", "s")
    adapter_pid = run_acpx(command, "prompt", "-s", "s", "pid")
    run_acpx(command, "prompt", "-s", "s", "daemons")
    tmux_pid = int(run_acpx(command, "prompt", "-s", "s", f"tmux {tmux_socket}"))
    blocked_prompt = start_acpx(command, "--format", "json", "prompt", "-s", "s", "hold")
    assert any("holding" in line for line in blocked_prompt.stdout)
    run_acpx(command, "cancel", "-s", "s")
    assert "cancelled" in blocked_prompt.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert run_acpx(command, "prompt", "-s", "s", "pid") == adapter_pid
    run_acpx(command, "sessions", "close", "s")

    pane_pid = subprocess.check_output(["tmux", "-S", tmux_socket, "display", "-p", "#{pane_pid}"])
    [entry] = leash.run_json("ps")
    expected_pids = {tmux_pid, int(pane_pid), entry["keeperPid"]}
    assert wait_until(lambda: list_pids() - baseline_pids == expected_pids)
    leash.run_json("close", "--spared", entry["leaseId"])
    assert wait_until(lambda: list_pids() <= baseline_pids)
    assert leash.run_json("ps") == []
    assert {lease.state for lease in leash.list_leases()} == {"closed"}


def test_acpx_leaks_daemons_without_the_wrapper(run_acpx):
    daemon_pids = set(map(int, run_acpx([LEASH, "agent"], "exec", "daemons").split()))
    assert daemon_pids & list_pids()


@pytest.fixture
def start_session(run_acpx, tmp_path, process_monitor):
    def start_session(*command_prefix, sigterm_action="exit-on-term"):
        """Start an acpx session whose agent has a child that reports SIGTERM.

        Returns the record's path, the process that the record names, and the child.
        """
        command = [*command_prefix, *AGENT_WITH_QUOTED_ARGUMENT]
        prompt = " ".join(["spawn", *process_monitor.build_tree_command(sigterm_action)])
        run_acpx(command, "sessions", "new", "--name", "s")
        run_acpx(command, "prompt", "-s", "s", prompt)
        paths = tmp_path.glob(".acpx/sessions/*.json")
        [record_path] = [path for path in paths if path.name != "index.json"]
        root = ProcessHandle(json.loads(record_path.read_text())["pid"])
        return record_path, root, process_monitor.accept_process()

    return start_session


@pytest.mark.parametrize("leased", [False, True])
def test_close_record_terminates_the_live_agent_and_its_child(leash, start_session, leased):
    prefix = leash.build_prefix() * leased
    record_path, root, child = start_session(*prefix, sigterm_action="ignore-term")
    result = leash("close", "--record", record_path, "--json", check=True)
    assert leased or "waiting" in result.stderr  # with no --grace, a handler gets 10 s
    [outcome] = json.loads(result.stdout)
    assert (outcome["action"], bool(outcome["leaseId"])) == ("ended", leased)
    assert root.wait_for_exit(0) and child.wait_for_termination(0) and child.signals == ["SIGTERM"]


def test_close_record_refuses_a_wrapper_of_another_state_directory(leash, start_session, tmp_path):
    record_path, root, child = start_session(*leash.build_prefix())
    options = ["--state-dir", tmp_path / "other-state"]
    [outcome] = leash.run_json("close", "--record", record_path, *options, status=1)
    assert "another state directory" in outcome["reason"]
    assert not root.wait_for_exit(0) and child.is_unsignalled()


def test_close_record_refuses_a_truncated_edited_or_stale_record(leash, start_session, tmp_path):
    record_path, root, child = start_session()
    text, copy_path = record_path.read_text(), tmp_path / "copy.json"

    def get_refusal_reason(content):
        copy_path.write_text(content)
        return leash.run_json("close", "--record", copy_path, status=1)[0]["reason"]

    def edit_record(**changes):
        return json.dumps(json.loads(text) | changes)

    assert "truncated" in get_refusal_reason(text[: len(text) // 2])
    assert "impossible PID" in get_refusal_reason(edit_record(pid=1))
    assert "agent_started_at" in get_refusal_reason(edit_record(agent_started_at=None))
    assert "record's command" in get_refusal_reason(edit_record(agent_argv=["other"]))
    assert not root.wait_for_exit(0) and child.is_unsignalled()

    # Kill acpx first: it forks when its agent exits, and that child could take root.pid.
    ProcessHandle(get_parent_pid(root.pid)).kill()
    root.kill()
    set_next_pid(root.pid)
    with subprocess.Popen(AGENT_WITH_QUOTED_ARGUMENT, stdin=subprocess.PIPE) as unrelated_process:
        assert unrelated_process.pid == root.pid
        assert "not the record's agent" in get_refusal_reason(text)
    assert unrelated_process.returncode == 0


def test_close_record_accepts_a_bom_crlf_and_no_agent_argv(leash, start_session, tmp_path):
    record_path, root, _ = start_session()
    # With no agent_argv, the quoted agent_command is parsed and compared instead.
    record = json.loads(record_path.read_text()) | {"agent_argv": None}
    copy_path = tmp_path / "copy.json"
    copy_path.write_text(json.dumps(record, indent="\t"), "utf-8-sig", newline="\r\n")
    assert leash.run_json("close", "--record", copy_path)[0]["action"] == "ended"
    assert root.wait_for_exit(0)


@pytest.mark.parametrize("first_method", ["ensureSession", "closeSession"])
def test_serve_imports_an_acpx_record_without_modifying_it(
    leash, start_session, tmp_path, first_method
):
    record_path, root, child = start_session()
    key, text = "agent:a:acp:1", record_path.read_text()
    (records_directory := tmp_path / "records").mkdir()
    (imported_path := records_directory / "agent%3Aa%3Aacp%3A1.json").write_text(text)
    with Gateway(leash.state_directory, "--acpx-sessions", records_directory) as gateway:
        if first_method == "closeSession":
            assert root.pid in gateway.call("closeSession", sessionKey=key)["endedPids"]
        handle = gateway.ensure_session(key, build_agent_command())
        assert handle["resumed"] and handle["acpSessionId"] == json.loads(text)["acp_session_id"]
        assert root.wait_for_exit(0) and child.wait_for_termination(0)
        gateway.call("closeSession", sessionKey=key, discardPersistentState=True)
        assert not gateway.ensure_session(key, build_agent_command())["resumed"]
    assert imported_path.read_text() == text
