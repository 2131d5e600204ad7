"""ACP terminals, each of which has its own lease."""

import pytest

from support import PYTHON, build_agent_command
from support.gateway import Gateway
from support.sessions import SESSION_KEY


@pytest.fixture
def call_terminal(leash):
    def call_method(verb, **params):
        request = {"method": f"terminal/{verb}", "params": params}
        return gateway.call("agentRequest", sessionKey=SESSION_KEY, method="_call", params=request)

    with Gateway(leash.state_directory, "--grace", "0.1") as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command(), terminal=True)
        yield call_method


def test_shell_line_and_argv_report_output_and_status(call_terminal):
    echo_arguments = ["-ISc", "import sys; print(sys.argv[1]); sys.exit(4)", "x&ver"]
    for request, expected_output, expected_status in (
        ({"command": 'echo "a b"& exit 3'}, '"a b"', 3),
        ({"command": PYTHON, "args": echo_arguments}, "x&ver", 4),
        ({"command": "no-such", "args": ["x"]}, "no-such: not found", 127),
    ):
        terminal = call_terminal("create", **request)
        assert call_terminal("wait_for_exit", **terminal)["exitCode"] == expected_status
        assert call_terminal("output", **terminal)["output"].startswith(expected_output)


def test_daemon_runs_until_the_terminal_is_released(call_terminal, process_monitor):
    program, *arguments = process_monitor.build_tree_command("detached")
    terminal = call_terminal("create", command=program, args=arguments)
    members = process_monitor.accept_tree("detached")
    members["adapter"].send_command("exit 0")
    assert call_terminal("wait_for_exit", **terminal)["exitCode"] == 0
    assert members["detached"].is_unsignalled()
    call_terminal("release", **terminal)
    assert members["detached"].wait_for_exit(0)
