"""A process that the agent starts while it shuts down may run for `--linger` seconds."""

import json
import signal

import pytest

from support import LEASH
from support.gateway import Gateway
from support.machine import RUN_PREFIX, LeasedSession
from support.mock_model import CLAUDE, serve_mock_model
from support.processes import wait_until
from support.real_programs import build_detached_saver_command, has_saved

pytestmark = pytest.mark.private


def start_script(machine, script, *options):
    """Return a session whose adapter runs `script`, once it has created the file `ready`."""
    session = LeasedSession(machine, [LEASH, "run", *options, "--", "sh", "-c", script])
    wait_until((machine.home / "ready").exists)
    return session


@pytest.mark.parametrize(
    ("script", "trigger"),
    [
        ("trap 'sleep 2 && : >notes; exit' TERM; : >ready; cat", "acp-leash close"),
        ("sleep 0.6; : >ready; read _; sleep 2 && : >notes", "owner killed"),
    ],
    ids=["on SIGTERM", "at EOF"],
)
def test_agent_lives_while_it_waits_for_hook(machine, script, trigger):
    session = start_script(machine, script)
    session.trigger_teardown(trigger)
    assert session.wait_for_cleanup() and (machine.home / "notes").exists()
    assert "waiting for sleep (PID" in session.read_stderr()


def test_hung_hook_and_its_agent_are_ended(machine):
    hook_command = machine.build_sleep_command("hung")
    session = start_script(machine, f"trap '{hook_command}' TERM; : >ready; cat", "--linger", "2")
    session.trigger_teardown("acp-leash close")
    assert session.wait_for_cleanup() and not machine.has_process_with_argument("1000")
    assert session.get_disposition("hung") == "ended"


@pytest.mark.parametrize("action", ["''", ":"], ids=["ignores SIGTERM", "handles SIGTERM"])
def test_agent_that_keeps_editing_is_killed_without_waiting_for_linger(machine, action):
    script = f"trap {action} TERM; while :; do date >>ready; sleep 0.1; done"
    session = start_script(machine, script, "--linger", "3600")
    session.trigger_teardown()
    assert session.wait_for_cleanup() and "killed sh" in session.read_stderr()


def test_running_hook_does_not_block_owner_and_is_listed_by_ps(machine):
    session = machine.start_session(hooks=[f"setsid -f {machine.build_sleep_command('hook')}"])
    session.close()
    assert session.send_command("read stdout") == ""
    hook = machine.wait_for_process("hook")
    assert "hook" in {process["name"] for process in session.get_ps_entry()["processes"]}
    hook.kill()
    assert session.wait_for_cleanup()


def test_daemon_started_before_close_is_not_a_hook(machine):
    session = machine.start_session("--linger", "3600")
    session.run(f"setsid -f {machine.build_sleep_command('daemon')}")
    machine.wait_for_process("daemon")
    session.close()
    assert session.wait_for_cleanup() and session.get_disposition("daemon") == "ended"


def test_process_holding_session_stdout_is_no_hook_with_explicit_grace(machine):
    hook_command = f"setsid {machine.build_sleep_command('hook')} &"
    wait_for_exec = "until grep -qx hook /proc/$!/comm; do sleep 0.01; done"
    script = f": >ready; cat; exec </dev/null; {hook_command} {wait_for_exec}"
    session = start_script(machine, script, "--grace", "1", "--linger", "3600")
    session.close()
    assert session.wait_for_cleanup() and session.get_disposition("hook") == "ended"


@pytest.mark.needs(CLAUDE.program)
@pytest.mark.parametrize("subcommand", ["run", "serve"])
def test_claude_session_end_hook_completes_and_hung_hook_is_terminated(machine, subcommand):
    saver_command = build_detached_saver_command("hook")
    hung_command = machine.build_sleep_command("hung")
    script = f"exec </dev/null >/dev/null 2>&1; setsid -f {hung_command}; {saver_command}"
    settings = {"hooks": {"SessionEnd": [{"hooks": [{"type": "command", "command": script}]}]}}
    with serve_mock_model(machine.home, settings) as env:
        if subcommand == "run":
            session = LeasedSession(machine, [*RUN_PREFIX, CLAUDE.program], env=env)
            run_first_turn(session, machine.home)
            session.close()
        else:
            gateway = Gateway(env["ACP_LEASH_STATE_DIR"], env=env, cwd=machine.home)
            machine.enter_context(gateway).ensure_session("agent:a:1", [CLAUDE.program])
            gateway.run_turn("agent:a:1", "hello")
            gateway.call("closeSession", sessionKey="agent:a:1")
        wait_until((machine.home / "notes").exists)
        wait_until(lambda: not machine.has_process_with_argument("hook"))
        assert has_saved(machine)
        assert machine.wait_for_process("hung").wait_for_exit()
        wait_until(lambda: machine.list_leases() == [])


@pytest.mark.needs(CLAUDE.program)
@pytest.mark.parametrize("trigger", ["EOF", "SIGTERM", "SIGKILL"])
def test_claude_plain_session_end_hook_completes(machine, trigger):
    hook = {"type": "command", "command": "sleep 1; touch ~/notes", "timeout": 10}
    with serve_mock_model(machine.home, {"hooks": {"SessionEnd": [{"hooks": [hook]}]}}) as env:
        session = LeasedSession(machine, [*RUN_PREFIX, CLAUDE.program], env=env)
        run_first_turn(session, machine.home)
        if trigger == "EOF":
            session.close()
        else:
            session.front.send_signal(signal.Signals[trigger])
        assert session.wait_for_cleanup()
        assert (machine.home / "notes").exists(), session.read_stderr()


def run_first_turn(session, working_directory):
    """Initialize the agent, create an ACP session, and complete one prompt."""

    def call_agent(method, **params):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        response = session.send_command("call", request)
        assert "result" in response, json.dumps(response)
        return response["result"]

    call_agent("initialize", protocolVersion=1)
    session_id = call_agent("session/new", cwd=str(working_directory), mcpServers=[])["sessionId"]
    call_agent("session/prompt", sessionId=session_id, prompt=[{"type": "text", "text": "hello"}])
