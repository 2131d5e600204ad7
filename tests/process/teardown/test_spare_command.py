"""A process marked with `acp-leash spare` outlives its session, until `close --spared`."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import LEASH
from support.gateway import Gateway
from support.leash import has_error_line
from support.machine import TEARDOWN_TRIGGERS
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.processes import get_parent_pid, wait_until

pytestmark = pytest.mark.private
SANDBOX_MESSAGE = "acp-leash: the command cannot outlive this sandbox"


def start_jobs(machine, session, command_prefix="acp-leash spare --"):
    """Start jobs `leak` and `spared`. Returns the latter, which runs under `command_prefix`."""
    session.run(f"{machine.build_sleep_command('leak')} &")
    session.run(f"{command_prefix} {machine.build_sleep_command('spared')} &")
    machine.wait_for_process("leak")
    return machine.wait_for_process("spared")


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
def test_command_is_spared_for_every_trigger(machine, trigger):
    session = machine.start_session()
    start_jobs(machine, session)
    session.trigger_teardown(trigger)
    machine.run("acp-leash reap")
    assert session.get_survivor_names() == {"spared"}
    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert session.wait_for_cleanup()


@pytest.mark.parametrize(("caller", "trigger"), [("agent", "closed"), ("user", "reaped")])
def test_running_process_is_spared_by_pid(machine, caller, trigger):
    session = machine.start_session()
    job = start_jobs(machine, session, command_prefix="")
    (session if caller == "agent" else machine).run(f"acp-leash spare {job.pid}")
    session.trigger_teardown(trigger)
    assert session.get_survivor_names() == {"spared"}


def test_spare_command_overrides_spare_none(machine):
    session = machine.start_session("--spare", "none")
    start_jobs(machine, session)
    session.close()
    assert session.get_survivor_names() == {"spared"}


def test_daemon_of_exited_spared_command_is_spared(machine):
    session = machine.start_session()
    session.run(f"acp-leash spare -- env -i setsid -f {machine.build_sleep_command('spared')}")
    machine.wait_for_process("spared")
    session.trigger_teardown()
    assert session.get_survivor_names() == {"spared"}


def test_gateway_restarted_by_spared_script_survives(machine):
    session = machine.start_session()
    gateway_command = machine.build_sleep_command("gateway")
    (machine.home / "restart").write_text(
        f"read _ <fifo; kill {session.owner.pid}\n"
        f"while grep -qs '^State:.[^Z]' /proc/{session.front.pid}/status; do sleep 0.1; done\n"
        f"setsid -f {gateway_command}"
    )
    session.run("mkfifo fifo; setsid -f acp-leash spare -- sh restart")
    machine.run("echo >fifo")
    assert session.front.wait_for_exit()
    gateway = machine.wait_for_process("gateway")
    wait_until(lambda: not machine.has_process_with_argument("restart"))
    machine.run("acp-leash reap")
    assert not gateway.wait_for_exit(2.5)  # longer than the keeper's 2 s scan interval


def test_spare_outside_session_only_executes_command(machine):
    assert machine.run_unchecked("acp-leash spare -- sh -c 'echo ran; exit 9'") == (9, "ran")
    assert machine.list_leases() == []


def test_detached_command_has_own_session_and_log(machine):
    session = machine.start_session()
    script = f"echo output --detach; echo error >&2; exec {machine.build_sleep_command('spared')}"
    output = session.run(f"acp-leash spare --detach -- sh -c '{script}' | cat")
    pid, log_path = re.fullmatch(r"Started PID (\d+); its output is in (.+)", output).groups()
    assert machine.wait_for_process("spared").pid == int(pid) == os.getsid(int(pid))
    assert get_parent_pid(int(pid)) == session.keeper.pid
    assert Path(log_path).read_text() == "output --detach\nerror\n"
    session.close()
    assert session.get_survivor_names() == {"spared"}
    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert session.wait_for_cleanup()


def test_detach_flag_is_parsed_only_before_command(machine, leash):
    assert leash("spare", "--", "echo", "--detach").stdout == "--detach\n"
    assert leash("spare", "echo", "--detach").stdout == "--detach\n"
    assert has_error_line(leash("spare", "--detach", "no-such-program"), 127, "no-such-program")
    assert has_error_line(leash("spare", "--detach"), 125, "command")


@contextmanager
def start_real_agent(machine, agent, claude_settings=None, mode=None):
    """Yield a function that runs a tool call and returns its result; then close the session."""
    with serve_mock_model(machine.home, claude_settings) as env:
        options = {"env": env | machine.env, "cwd": machine.home}
        gateway = machine.enter_context(Gateway(env["ACP_LEASH_STATE_DIR"], **options))
        gateway.ensure_session("key", [agent.program], mode=mode or agent.shell_mode)
        yield lambda call: gateway.call("runTurn", sessionKey="key", text=build_prompt(call))[
            "text"
        ]
        gateway.call("closeSession", sessionKey="key")


@pytest.mark.needs(CLAUDE.program)
def test_detached_command_outlives_claude_background_task(machine):
    with start_real_agent(machine, CLAUDE) as run_call:
        for name, prefix in ("leak", ""), ("spared", f"{LEASH} spare --detach --"):
            command = f"{prefix} {machine.build_sleep_command(name)}"
            run_call(CLAUDE.build_shell_call(command, run_in_background=True))
        leak, job = machine.wait_for_process("leak"), machine.wait_for_process("spared")
    assert leak.wait_for_exit() and not job.wait_for_exit(0)


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("proc_option", ["--proc /proc", ""])
def test_spare_warns_in_sandbox_and_runs_command(machine, proc_option):
    sandbox = f"bwrap --dev-bind / / --unshare-pid {proc_option} --die-with-parent"
    status, output = machine.start_session().run_unchecked(
        f"{sandbox} acp-leash spare -- sh -c 'exit 9'"
    )
    assert status == 9 and output.startswith(SANDBOX_MESSAGE)


@pytest.mark.needs(CLAUDE.program, CODEX.program, "bwrap", "socat")
@pytest.mark.parametrize(
    ("agent", "options"),
    [(CLAUDE, {"claude_settings": {"sandbox": {"enabled": True}}}), (CODEX, {"mode": "agent"})],
    ids=["claude", "codex"],
)
def test_detach_is_refused_in_agent_sandbox(machine, agent, options):
    with start_real_agent(machine, agent, **options) as run_call:
        result = run_call(agent.build_shell_call(f"{LEASH} spare --detach -- true; echo status $?"))
    assert SANDBOX_MESSAGE in result and "status 125" in result


def test_spare_rejects_unrelated_pid(machine, leash):
    session = machine.start_session()
    unrelated = machine.start(machine.build_sleep_command("unrelated").split())
    assert has_error_line(leash("spare", str(unrelated.pid)), 1, str(unrelated.pid))
    session.close()
    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert session.wait_for_cleanup() and unrelated.poll() is None


def test_adapter_cannot_spare_itself(machine):
    session = machine.start_session()
    session.run_unchecked("acp-leash spare $PPID")
    session.trigger_teardown("acp-leash close")
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()


def test_close_without_spared_flag_leaves_spared_process(machine):
    session = machine.start_session()
    job = start_jobs(machine, session)
    session.close()
    machine.run(f"acp-leash close {session.lease_id}")
    assert not job.wait_for_exit(0)


def test_close_spared_terminates_entire_open_session(machine):
    session = machine.start_session()
    start_jobs(machine, session)
    session.snapshot_tree()
    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()


def test_close_spared_from_spared_process_is_refused(machine):
    session = machine.start_session()
    job = start_jobs(machine, session)
    script = f"read _ <fifo; acp-leash close --spared {session.lease_id}; echo $? >fifo"
    session.run(f"mkfifo fifo; acp-leash spare -- setsid -f sh -c '{script}'")
    session.close()
    assert machine.run("echo >fifo; cat fifo") == "1"
    assert not job.wait_for_exit(0)
