"""Real agents start real servers: teardown leaves only the spared job, and loses no data.

The mock model issues the tool calls. The client is acpx or the controller.
"""

import json
import shlex
import subprocess

import psutil
import pytest

from support import TIMEOUT_SECONDS, build_program_command
from support.gateway import Gateway
from support.machine import RUN_PREFIX, Machine, get_process_names
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.processes import get_parent_pid, wait_until
from support.real_programs import Redis, connect_client, send_request

pytestmark = [
    pytest.mark.needs("acpx", CLAUDE.program, CODEX.program, "vite", "redis-server", "tmux"),
    pytest.mark.private,
]
KEY = "agent:a:acp:1"


class ServeClient:
    def __init__(self, machine, env, agent, mcp_servers):
        gateway = Gateway(env["ACP_LEASH_STATE_DIR"], env=env, cwd=machine.home)
        self._gateway = machine.enter_context(gateway)
        gateway.ensure_session(KEY, [agent.program], mode=agent.shell_mode, mcpServers=mcp_servers)

    def start_turn(self, prompt):
        self._request_id = self._gateway.send("runTurn", sessionKey=KEY, text=prompt)

    def read_stop_reason(self):
        return self._gateway.read_response(self._request_id)["stopReason"]

    def cancel_turn(self):
        self._gateway.call("cancelTurn", sessionKey=KEY)

    def close_session(self):
        self._gateway.call("closeSession", sessionKey=KEY)
        self._gateway.process.communicate(timeout=TIMEOUT_SECONDS)

    def kill_owner(self):
        self._gateway.process.kill()


class AcpxClient:
    def __init__(self, machine, env, agent, mcp_servers):
        self._machine, self._env = machine, env
        self._options = ["--agent", shlex.join([*RUN_PREFIX, agent.program]), "--format", "json"]
        (config_path := machine.home / ".acpx/config.json").parent.mkdir()
        config_path.write_text(json.dumps({"mcpServers": mcp_servers}))
        self._run_acpx("sessions", "new")
        self._run_acpx("set-mode", agent.shell_mode)

    def _start_acpx(self, *arguments):
        command = ["acpx", *self._options, *arguments]
        return self._machine.start(command, env=self._env, stdout=subprocess.PIPE, text=True)

    def _run_acpx(self, *arguments):
        process = self._start_acpx(*arguments)
        output = process.communicate(timeout=TIMEOUT_SECONDS * 2)[0]
        assert process.returncode == 0, output

    def start_turn(self, prompt):
        self._prompt_process = self._start_acpx("prompt", prompt)

    def read_stop_reason(self):
        output = self._prompt_process.communicate(timeout=TIMEOUT_SECONDS * 2)[0]
        results = [json.loads(line).get("result") or {} for line in output.splitlines()]
        return next((x["stopReason"] for x in results if "stopReason" in x), output)

    def cancel_turn(self):
        self._run_acpx("cancel")

    def close_session(self):
        self._run_acpx("sessions", "close")

    def kill_owner(self):
        """Kill the prompt command, and acpx's detached queue owner, the wrapper's parent."""
        [lease] = [x for x in self._machine.list_leases() if x["state"] == "open"]
        owner = self._machine.open_process(get_parent_pid(lease["rootPid"]))
        self._prompt_process.kill()
        owner.kill()
        self.close_session()  # it is still open, so its detached processes would be retained


def build_background_call(agent, command):
    """Return a shell call that returns to `agent` while `command` keeps running."""
    if agent is CLAUDE:
        return agent.build_shell_call(command, run_in_background=True)
    return agent.build_shell_call(command, yield_time_ms=250)


def prepare_workload(machine, agent, redis):
    """Write a site, and return a prompt that starts vite, Redis, tmux and a `spare` job."""
    (machine.home / "site").mkdir()
    (machine.home / "site/index.html").write_text("hello")
    commands = [
        "vite site --host 127.0.0.1 --port 5173",
        f"{redis.build_start_command()} && {redis.build_slow_fill_command()}",
        f"tmux -L team-1 new-session -d {machine.build_sleep_command('helper')}",
        f"acp-leash spare --detach -- {machine.build_sleep_command('spared')}",
    ]
    set_path = f"PATH={shlex.quote(machine.env['PATH'])}"  # Codex's login shell resets PATH
    dev_server_command, *other_commands = (f"{set_path}; {command}" for command in commands)
    dev_server_call = build_background_call(agent, dev_server_command)
    return build_prompt(dev_server_call, *map(agent.build_shell_call, other_commands))


def is_dev_server_responding(machine):
    try:
        with connect_client(machine, ("127.0.0.1", 5173)) as client:
            return b"200 OK" in send_request(client, b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
    except ConnectionRefusedError:
        return False


@pytest.mark.parametrize("trigger", ["cancel-and-close", "sigkill-in-mid-turn"])
@pytest.mark.parametrize("client_class", [AcpxClient, ServeClient])
@pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])
def test_teardown_leaves_only_the_spared_job_and_redis_saves(
    tmp_path, agent, client_class, trigger
):
    with Machine(tmp_path) as machine, serve_mock_model(machine.home) as env:
        mcp_servers = []
        for name in ("one", "two"):
            command, *arguments = build_program_command("mcp_server", machine.home / name)
            mcp_servers.append({"name": name, "command": command, "args": arguments, "env": []})
        client, redis = client_class(machine, machine.env | env, agent, mcp_servers), Redis(machine)

        client.start_turn(prepare_workload(machine, agent, redis))
        assert client.read_stop_reason() == "end_turn"
        wait_until(lambda: is_dev_server_responding(machine))
        wait_until(lambda: all((machine.home / server["name"]).exists() for server in mcp_servers))
        assert machine.run(f"{redis.cli} dbsize") == "2500"
        spared_job = machine.wait_for_process("spared")
        machine.wait_for_process("helper")
        expected_pids = {spared_job.pid, get_parent_pid(spared_job.pid)}  # its parent is the keeper

        def list_unexpected_processes():
            return [x for x in machine.list_processes() if x.pid not in expected_pids]

        blocking_call = agent.build_shell_call(machine.build_sleep_command("build"))
        client.start_turn(build_prompt(blocking_call))
        machine.wait_for_process("build")
        if trigger == "sigkill-in-mid-turn":
            client.kill_owner()
        else:
            client.cancel_turn()
            assert client.read_stop_reason() == "cancelled"
            assert machine.run(f"{redis.cli} dbsize") == "2500"
            client.close_session()

        # Redis is spared for 10 s after its last client, and only then begins to save.
        psutil.wait_procs(list_unexpected_processes(), TIMEOUT_SECONDS * 2)
        assert get_process_names(list_unexpected_processes()) == set()
        assert not spared_job.wait_for_exit(0) and redis.count_keys() == 2500

        [lease] = machine.list_leases()
        machine.run(f"acp-leash close --spared {lease['leaseId']}")
        assert wait_until(lambda: not machine.list_processes()) and machine.list_leases() == []
