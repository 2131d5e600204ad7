"""The plugin in OpenClaw's real Gateway, installed as the manual says, with the real Claude."""

import json
import subprocess

import psutil
import pytest

from support.machine import filter_alive, get_process_names
from support.mock_model import CLAUDE, build_prompt
from support.openclaw import OpenClaw, read_recipe
from support.processes import wait_until

pytestmark = [
    pytest.mark.private,
    pytest.mark.exclusive,
    pytest.mark.needs("openclaw", CLAUDE.program),
    pytest.mark.timeout(900),
]

LONG_LIVED_NAMES = {"acp-leash", "claude", "work-daemon", "next-daemon"}


def install_gateway(machine, env, name, port):
    gateway = OpenClaw(machine, env, machine.home / name, port)
    command = read_recipe("sh", "plugins install")
    subprocess.run(command, shell=True, env=gateway.env, cwd=machine.home, check=True)
    gateway.update_config(**json.loads(read_recipe("json", '"backend"')))
    return gateway


def start_daemon(gateway, key, name):
    """Have the agent detach a process, and return every process of the Gateway's leases."""
    command = f"setsid nohup {gateway.machine.build_sleep_command(name)} >/dev/null 2>&1 & echo up"
    assert gateway.run_turn(key, build_prompt(CLAUDE.build_shell_call(command))) == "DONE up"
    gateway.machine.wait_for_process(name)
    processes = gateway.list_leased_processes()
    assert {name, "claude"} <= get_process_names(processes)
    return processes


def select_long_lived(processes):
    selected = [x for x in processes if get_process_names([x]) & LONG_LIVED_NAMES]
    assert "claude" in get_process_names(selected)
    return selected


def wait_for_exit(processes):
    wait_until(lambda: not filter_alive(processes), 60)


def get_last_turn_request(model_requests):
    return next(request for request in reversed(model_requests) if request.get("tools"))


def list_plugin_problems(gateway):
    """Its warnings and errors, and any other that is about ACP."""
    return [
        entry
        for entry in gateway.list_log_problems()
        if any(word in entry for word in ("acp-leash", "ACP", "Unhandled"))
    ]


def test_two_gateways_run_close_and_recover_their_own_sessions(machine, agent_env, model_requests):
    # One Gateway has the default policy. The other approves all, and is then killed.
    strict = install_gateway(machine, agent_env, ".openclaw", 18789)
    strict.start()
    permissive = install_gateway(machine, agent_env, ".openclaw-work", 19789)
    permissive.update_config(**json.loads(read_recipe("json", '"approve-all"')))
    permissive.start()
    strict.connect()
    permissive.connect()

    permissive_key = permissive.spawn_session("claude")
    permissive_processes = start_daemon(permissive, permissive_key, "work-daemon")

    assert "runtimeDoctor: ok" in strict.run_command("doctor")
    key = strict.spawn_session("claude")
    workspace = machine.home / ".openclaw/workspace"
    (notes := workspace / "notes.txt").write_text("first line\n")
    read_call = {"name": "Read", "input": {"file_path": str(notes)}}
    assert "first line" in strict.run_turn(key, build_prompt(read_call))

    write_call = {"name": "Write", "input": {"file_path": f"{workspace}/new.txt", "content": "x"}}
    state, text = strict.read_reply(strict.send_message(key, build_prompt(write_call)))
    assert state == "error" and "permission denied for a tool call of kind edit" in text
    assert not (workspace / "new.txt").exists()

    assert "Updated" in strict.run_command(f"model anthropic/claude-haiku-4-5 {key}")
    strict.run_command(f"set-mode acceptEdits {key}")
    assert strict.run_turn(key, build_prompt(write_call)).startswith("DONE File created")
    assert get_last_turn_request(model_requests)["model"] == "claude-haiku-4-5"

    [lease] = strict.list_leases()
    blocked_run_id = strict.send_message(
        key, build_prompt(CLAUDE.build_shell_call("tail -f notes.txt"))
    )
    tool_process = machine.wait_for_process("tail")
    assert "Cancel requested" in strict.run_command(f"cancel {key}")
    assert strict.read_reply(blocked_run_id)[0] == "aborted" and tool_process.wait_for_exit()
    assert strict.run_turn(key, build_prompt(read_call)).startswith("DONE")
    assert [each["leaseId"] for each in strict.list_leases()] == [lease["leaseId"]]
    strict_processes = strict.list_leased_processes()
    strict_bystanders = select_long_lived(strict_processes)

    # A SIGKILL ends one Gateway's trees, and neither it nor the restart's reap touches the other's.
    serve = [x for x in psutil.Process(permissive.process.pid).children() if "leash" in x.name()]
    assert len(serve) == 1 and list_plugin_problems(permissive) == []
    permissive.process.kill()
    wait_for_exit(permissive_processes + serve)
    assert permissive.list_leases() == []
    permissive.start()
    permissive.connect()
    permissive_processes = start_daemon(permissive, permissive_key, "next-daemon")
    assert "work-daemon" in json.dumps(get_last_turn_request(model_requests)["messages"])
    assert filter_alive(strict_bystanders) == strict_bystanders
    permissive_bystanders = select_long_lived(permissive_processes)

    assert "Closed ACP session" in strict.run_command(f"close {key}")
    assert filter_alive(strict_processes) == [] and strict.list_leases() == []
    assert filter_alive(permissive_bystanders) == permissive_bystanders
    assert "Closed ACP session" in permissive.run_command(f"close {permissive_key}")
    assert filter_alive(permissive_processes) == [] and permissive.list_leases() == []

    assert list_plugin_problems(permissive) == []
    assert [x for x in list_plugin_problems(strict) if "permission denied" not in x] == []
