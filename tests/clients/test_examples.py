"""The examples run, and killing a Gateway in mid-turn leaks no process and loses no history."""

import json
import os
import re
import signal
import subprocess
import sys

import pexpect
import pytest

from support import LEASH, REPOSITORY_ROOT, TIMEOUT_SECONDS
from support.gateway import Gateway

KEY = "agent:toy:acp:example"
EXAMPLES = REPOSITORY_ROOT / "examples"
NODE_GATEWAY = ["node", EXAMPLES / "gateway.mjs"]
AGENT_PARAMS = {"agentId": "toy", "command": [LEASH, "agent"]}


@pytest.fixture(autouse=True)
def _add_leash_to_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(LEASH)}:{os.environ['PATH']}")


def capture_output(*command):
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS * 2)


def open_leased_processes(leash):
    pids = [process["pid"] for entry in leash.run_json("ps") for process in entry["processes"]]
    return [leash.process_monitor.open_process(pid) for pid in pids]


def resume_and_read_history(leash):
    with Gateway(leash.state_directory) as gateway:
        assert leash.run_json("ps") == []
        assert gateway.call("ensureSession", sessionKey=KEY, **AGENT_PARAMS)["resumed"]
        history = gateway.call("sessions.history", sessionKey=KEY, requesterSessionKey=KEY)
        return [message["text"] for message in history["messages"]]


def wait_for_blocked_turn(client):
    """Read the output of `gateway.mjs --stay` until its turn blocks, and return serve's PID."""
    return int(next(line for line in client.stdout if line.startswith("in mid-turn")).split()[-1])


def test_session_example_allows_the_request_and_terminates_the_daemons():
    output = capture_output(sys.executable, EXAMPLES / "session.py")
    assert "turn: end_turn allow" in output and output.endswith("closed and ended 3 daemons\n")


def test_visibility_example_allows_two_requests():
    assert capture_output(sys.executable, EXAMPLES / "visibility.py").count("True") == 2


@pytest.mark.needs("node")
def test_node_gateway_streams_cancels_and_closes():
    output = capture_output(*NODE_GATEWAY)
    assert "update: 0 \nupdate: 1 \nupdate: 2 \nstream 3: 0 1 2 \n" in output
    assert "ask: allow" in output and "child: reject\nunrelated: not_found\n" in output
    pid_before_cancel, pid_after_cancel = re.findall(r"^pid: (\d+)", output, re.MULTILINE)
    assert pid_before_cancel == pid_after_cancel and "cancel: cancelled cancelled" in output
    assert "close: closed" in output and output.endswith("serve exited with 0\n")
    assert re.findall(r"^event: (\w+) agent:toy:(\w+)", output, re.MULTILINE) == [
        ("started", "acp"),
        ("started", "subagent"),
        ("closed", "subagent"),
        ("closed", "acp"),
    ]


@pytest.mark.needs("node")
@pytest.mark.parametrize("target", ["client", "serve"])
def test_sigkill_in_mid_turn_terminates_the_trees_and_keeps_history(leash, process_monitor, target):
    with subprocess.Popen([*NODE_GATEWAY, "--stay"], stdout=subprocess.PIPE, text=True) as client:
        owners = {
            "client": process_monitor.open_process(client.pid),
            "serve": process_monitor.open_process(wait_for_blocked_turn(client)),
        }
        leased_processes = open_leased_processes(leash)
        owners[target].kill()
        assert len(leased_processes) == 6 + 3
        assert all(process.wait_for_exit() for process in [*leased_processes, *owners.values()])
    assert resume_and_read_history(leash)[:4] == ["stream 3", "0 1 2 ", "ask", "allow"]


@pytest.mark.needs("node")
def test_node_gateway_exits_with_0_on_sigterm(leash, process_monitor):
    with subprocess.Popen([*NODE_GATEWAY, "--stay"], stdout=subprocess.PIPE, text=True) as client:
        client_handle = process_monitor.open_process(client.pid)
        wait_for_blocked_turn(client)
        client_handle.send_signal(signal.SIGTERM)
        assert client.stdout.read().endswith("serve exited with 0\n") and client.wait() == 0
    assert leash.run_json("ps") == []


def test_serve_on_a_terminal_runs_turns_and_keeps_history_after_sigkill(leash):
    with pexpect.spawn(LEASH, ["serve"], timeout=TIMEOUT_SECONDS, echo=False) as serve:

        def send_and_expect(method, pattern, **params):
            params["sessionKey"] = KEY
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            serve.sendline(json.dumps(request))
            serve.expect(pattern)

        send_and_expect("ensureSession", r'"processGroupId":(\d+),', **AGENT_PARAMS)
        adapter_pid = serve.match[1].decode()
        send_and_expect("runTurn", '"end_turn"', text="daemons")
        send_and_expect("runTurn", "holding", text="hold")
        send_and_expect("cancelTurn", '"outcome":"cancelled"')
        send_and_expect("runTurn", f'"end_turn","text":"{adapter_pid}"', text="pid")
        send_and_expect("runTurn", "holding", text="hold")
        leased_processes = open_leased_processes(leash)
        serve.kill(signal.SIGKILL)
        assert all(process.wait_for_exit() for process in leased_processes)
    *stored_texts, interrupted_text = resume_and_read_history(leash)[2:]
    assert stored_texts == ["hold", "holding", "pid", adapter_pid, "hold"]
    assert interrupted_text in ("", "holding")  # streamed text is flushed after up to 0.5 s
