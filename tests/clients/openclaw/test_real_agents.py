"""The plugin's runtime, and acpx's embedded one, with the real adapters."""

import json
import re
import subprocess
from urllib.parse import quote

import pytest

from support import REPOSITORY_ROOT
from support.gateway import RpcError
from support.machine import filter_alive, get_process_names
from support.mock_model import CLAUDE, CODEX, build_prompt
from support.openclaw import LineClient, PluginHost, read_recipe
from support.processes import wait_until

pytestmark = [pytest.mark.private, pytest.mark.needs("acpx", CLAUDE.program, CODEX.program)]

KEY = "agent:main:acp:1"


def start_embedded_acpx(machine, env, agent, prompt, options_source=""):
    """Return the process of a program that embeds acpx, once it has run `prompt`."""
    runtime_path = REPOSITORY_ROOT / ".tools/node_modules/acpx/dist/runtime.js"
    command = [
        *("node", REPOSITORY_ROOT / "tests/programs/embedded_acpx.mjs", runtime_path.as_uri()),
        *(f"data:text/javascript,{quote(options_source)}", machine.home / "state"),
        *(KEY, prompt, agent.program),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
    process = machine.start(command, env=env, **pipes)
    assert re.search("^(OK|DONE)", LineClient(process).read(), re.MULTILINE)
    return process


def get_option_values(host, handle):
    options = host.call("getStatus", handle=handle)["details"]["configOptions"]
    return {option["id"]: option["currentValue"] for option in options}


def test_model_references_are_translated_or_dropped(machine, agent_env):
    with PluginHost(machine.home, {}, agent_env) as host:
        handle = host.ensure(KEY, agent="claude", model="openai/gpt-6-astra")
        assert handle["appliedModel"] == {"kind": "dropped"}
        assert get_option_values(host, handle)["model"] == "default"
        host.call("setConfigOption", handle=handle, key="model", value="anthropic/claude-opus-4-6")
        assert get_option_values(host, handle)["model"] == "claude-opus-4-6"
        host.call("close", handle=handle, reason="test")

        with pytest.raises(RpcError, match="refused model=anthropic/other"):
            host.ensure(KEY, agent="codex", model="anthropic/other", modelExplicit=True)
        assert machine.list_leases("ps --state-dir acp-leash") == []
        handle = host.ensure(KEY, agent="codex", model="openai/gpt-6-astra/high")
        assert len(machine.list_leases("ps --state-dir acp-leash")) == 1
        values = get_option_values(host, handle)
        assert (values["model"], values["reasoning_effort"]) == ("gpt-6-astra", "high")


@pytest.mark.parametrize("agent_id", ["claude", "codex"])
def test_a_session_of_the_acpx_plugin_is_taken_over(machine, agent_env, model_requests, agent_id):
    codex_home = machine.home / "acpx/codex-home"  # where that plugin keeps Codex's conversations
    codex_home.parent.mkdir()
    (machine.home / ".codex").rename(codex_home)
    agent = CLAUDE if agent_id == "claude" else CODEX
    env = agent_env | {"CODEX_HOME": str(codex_home)}
    start_embedded_acpx(machine, env, agent, "The password is swordfish.")
    [record_path] = machine.home.glob("state/sessions/*.json")
    old_adapter = machine.open_process(json.loads(record_path.read_text())["pid"])

    with PluginHost(machine.home, {}, agent_env) as host:
        handle = host.ensure(KEY.upper(), agent=agent_id)
        assert old_adapter.wait_for_exit(0)
        assert host.run_turn(handle, "What is it?").endswith("OK")
    requests = map(json.dumps, model_requests)
    assert any("swordfish" in request and "What is it?" in request for request in requests)


def test_the_launch_process_recipe_leaves_nothing(machine, agent_env):
    command = f"setsid nohup {machine.build_sleep_command('daemon')} >/dev/null 2>&1 &"
    prompt = build_prompt(CLAUDE.build_shell_call(command))
    recipe = read_recipe("js", "launchProcess")
    gateway = start_embedded_acpx(machine, agent_env, CLAUDE, prompt, recipe)
    machine.wait_for_process("daemon")
    processes = machine.list_processes()
    assert {"claude", "daemon"} <= get_process_names(processes)
    gateway.kill()
    wait_until(lambda: not filter_alive(processes), 60)
