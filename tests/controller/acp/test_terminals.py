"""Each command that the controller runs for `terminal/create` has its own wrapper and lease."""

import shlex

import pytest

from leash_controller.sessions.terminals import MAX_OUTPUT_BYTES, MAX_TERMINALS
from support import TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway, RpcError
from support.processes import read_status_field, wait_until
from support.sessions import SESSION_KEY

pytestmark = pytest.mark.posix_only("runs a POSIX shell")


class TerminalClient:
    """Makes the mock agent send `terminal/*` requests to the controller."""

    def __init__(self, gateway):
        self.gateway = gateway

    def call_method(self, name, **params):
        request = {"method": f"terminal/{name}", "params": params}
        return self.gateway.call(
            "agentRequest", sessionKey=SESSION_KEY, method="_call", params=request
        )

    def start_command(self, command, **params):
        return self.call_method("create", command=command, **params)

    def run_command(self, command, **params):
        """Run `command` to completion, and return its output and exit status in one dict."""
        terminal = self.start_command(command, **params)
        exit_status = self.call_method("wait_for_exit", **terminal)
        output = self.call_method("output", **terminal)
        assert output.pop("exitStatus") == exit_status
        self.call_method("release", **terminal)
        return output | exit_status


@pytest.fixture
def client(leash, tmp_path):
    options = {"terminal": True, "cwd": str(tmp_path), "env": {"A": "1", "HOME": None}}
    with Gateway(leash.state_directory, "--grace", "0.1") as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command(), **options)
        yield TerminalClient(gateway)


@pytest.mark.parametrize("trigger", ["release", "kill", "close", "SIGKILL"])
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_daemon_outlives_its_command_until_teardown(client, process_monitor, leash, trigger):
    daemon_command = shlex.join(process_monitor.build_tree_command("ignore-term"))
    terminal = client.start_command(f"setsid env -i {daemon_command} &")
    daemon = process_monitor.accept_process()
    assert client.call_method("wait_for_exit", **terminal)["exitCode"] == 0
    assert daemon.is_unsignalled()
    tree = [process_monitor.open_process(x["pid"]) for x in leash.run_json("ps")[1]["processes"]]
    if trigger == "SIGKILL":
        client.gateway.process.kill()
    elif trigger == "close":
        client.gateway.call("closeSession", sessionKey=SESSION_KEY)
    else:
        client.call_method(trigger, **terminal)
    assert daemon.wait_for_termination(TIMEOUT_SECONDS if trigger == "SIGKILL" else 0)
    assert all(process.wait_for_exit() for process in tree)
    expected_lease_count = 1 if trigger in ("release", "kill") else 0
    wait_until(lambda: len(leash.run_json("ps")) == expected_lease_count)


def test_command_receives_args_cwd_and_env_and_reports_its_exit_code(client, tmp_path):
    script = 'echo "$0 $A $B $HOME"; cat; pwd >&2; exit 3'
    result = client.run_command("sh", args=["-c", script, "a b"], env=[{"name": "B", "value": "2"}])
    expected_output = f"a b 1 2 \n{tmp_path}\n"
    assert result == {"output": expected_output, "truncated": False, "exitCode": 3, "signal": None}
    result = client.run_command("no-such-tool", args=["x"])
    assert result["exitCode"] == 127 and "no-such-tool" in result["output"]


def test_output_of_a_killed_command_is_readable_until_release(client):
    terminal = client.start_command("echo partial; sleep 600")
    assert wait_until(lambda: client.call_method("output", **terminal)["output"]) == "partial\n"
    assert "exitStatus" not in client.call_method("output", **terminal)
    client.call_method("kill", **terminal)
    exit_status = client.call_method("wait_for_exit", **terminal)
    assert exit_status == {"exitCode": None, "signal": "SIGTERM"}
    assert client.call_method("output", **terminal)["output"].startswith("partial\n")
    client.call_method("release", **terminal)
    with pytest.raises(RpcError, match="no terminal"):
        client.call_method("output", **terminal)


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_output_is_truncated_to_its_tail_in_bounded_memory(client):
    def read_peak_memory_kib():
        return int(read_status_field(client.gateway.process.pid, "VmHWM").split()[0])

    initial_peak_kib = read_peak_memory_kib()
    command = "head -c 300000000 /dev/zero | tr '\\0' x; echo end"
    result = client.run_command(command, outputByteLimit=2**40)
    assert (len(result["output"]), result["truncated"]) == (MAX_OUTPUT_BYTES, True)
    assert result["output"].endswith("xend\n")
    assert read_peak_memory_kib() - initial_peak_kib < 30_000
    result = client.run_command("printf %s яяя", outputByteLimit=5)
    assert (result["output"], result["truncated"]) == ("яя", True)


def test_create_rejects_invalid_params_and_excess_terminals(client, leash):
    for params, pattern in [
        ({"command": ""}, "needs a command"),
        ({"command": "ls", "args": [1]}, "are strings"),
        ({"command": "ls", "cwd": "/no/where"}, "/no/where"),
    ]:
        with pytest.raises(RpcError, match=pattern):
            client.call_method("create", **params)
    for _ in range(MAX_TERMINALS):
        client.start_command("true")
    with pytest.raises(RpcError, match="at most"):
        client.start_command("true")
    client.gateway.call("closeSession", sessionKey=SESSION_KEY)
    assert leash.run_json("ps") == []


def test_terminals_are_disabled_by_default(leash, get_received_params):
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command())
        with pytest.raises(RpcError, match="Method not found"):
            TerminalClient(gateway).start_command("true")
    assert get_received_params("initialize")[0]["clientCapabilities"] == {}
