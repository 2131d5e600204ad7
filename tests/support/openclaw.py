"""OpenClaw's real Gateway with an operator's chat client, and a host for the plugin alone."""

import json
import re
import secrets
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil

from . import LEASH, REPOSITORY_ROOT, TIMEOUT_SECONDS
from .gateway import Gateway
from .machine import filter_alive

INSTALL_DIRECTORY = REPOSITORY_ROOT / ".tools/gateway"
MANUAL_PAGE = REPOSITORY_ROOT / "docs/openclaw.md"
MAIN_KEY = "agent:main:main"
CLIENT_PATH = REPOSITORY_ROOT / "tests/programs/gateway_client.mjs"
HOST_PATH = REPOSITORY_ROOT / "tests/programs/plugin_host.mjs"
START_TIMEOUT_SECONDS = 240
_POLL_SECONDS = 0.2


def read_recipe(language, substring):
    """Return the only code block of the manual page in `language` that contains `substring`."""
    blocks = re.findall(f"```{language}\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL)
    [recipe] = [block for block in blocks if substring in block]
    return recipe


class OpenClaw:
    def __init__(self, machine, env, state_directory, port):
        self.machine, self.state_directory, self.port = machine, Path(state_directory), port
        self.env = env | {
            "OPENCLAW_STATE_DIR": str(state_directory),
            "OPENCLAW_GATEWAY_TOKEN": secrets.token_hex(),
            "OPENCLAW_NO_RESPAWN": "1",
        }
        self.log_path = self.state_directory / "gateway.log"

    def update_config(self, **sections):
        path = self.state_directory / "openclaw.json"
        offline_sections = {
            "gateway": {"mode": "local", "bind": "loopback", "port": self.port},
            "logging": {"file": str(self.log_path)},
            "update": {"checkOnStart": False},
            "discovery": {"mdns": {"mode": "off"}},
        }
        config = json.loads(path.read_text())
        path.write_text(json.dumps(_merge_objects(config, offline_sections | sections)))

    def start(self):
        """Start the Gateway without waiting for it."""
        self._output_path = self.state_directory / "output.txt"
        with open(self._output_path, "w") as output:
            command = ["openclaw", "gateway", "run"]
            self.process = self.machine.start(command, env=self.env, stdout=output, stderr=output)

    def connect(self):
        def is_ready():
            assert self.process.poll() is None, self._output_path.read_text()
            url = f"http://127.0.0.1:{self.port}/readyz"
            with suppress(OSError), urlopen(url, timeout=TIMEOUT_SECONDS):
                return True

        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_ready():
            assert time.monotonic() < deadline, self._output_path.read_text()
            time.sleep(_POLL_SECONDS)
        url, token = f"ws://127.0.0.1:{self.port}", self.env["OPENCLAW_GATEWAY_TOKEN"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
        command = ["node", CLIENT_PATH, INSTALL_DIRECTORY, url, token]
        self._client = LineClient(self.machine.start(command, env=self.env, **pipes))
        self.events = []

    def read_log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def list_log_problems(self):
        """Return the message of each warning and error."""
        entries = map(json.loads, self.read_log().splitlines())
        levels = ("WARN", "ERROR", "FATAL")
        return [x["message"] for x in entries if x["_meta"]["logLevelName"] in levels]

    def list_leases(self, command="ps"):
        return self.machine.list_leases(f"{command} --state-dir {self.state_directory}/acp-leash")

    def list_leased_processes(self):
        pids = [each["pid"] for lease in self.list_leases() for each in lease["processes"]]
        return filter_alive(p for p in psutil.process_iter() if p.pid in pids)

    def send_message(self, session_key, message, **params):
        """Return the run id, without waiting for the reply."""
        run_id = str(uuid.uuid4())
        params |= {"sessionKey": session_key, "message": message, "idempotencyKey": run_id}
        self._client.write(json.dumps(params).encode())
        return run_id

    def read_reply(self, run_id):
        """Return the state in which run `run_id` ended, and its text."""
        while True:
            for event in self.events:
                if event["runId"] == run_id and event["state"] in ("final", "aborted", "error"):
                    blocks = event.get("message", {}).get("content", [])
                    text = "".join(block.get("text", "") for block in blocks)
                    return event["state"], event.get("errorMessage", text)
            self.events.append(self._client.read())

    def run_turn(self, session_key, message, **params):
        state, text = self.read_reply(self.send_message(session_key, message, **params))
        assert state == "final", text
        return text

    def run_command(self, command):
        return self.run_turn(MAIN_KEY, f"/acp {command}")

    def spawn_session(self, agent_id):
        """Return the key of a new persistent session."""
        reply = self.run_command(f"spawn {agent_id} --mode persistent --thread off")
        key = re.search(rf"agent:{agent_id}:acp:[\w-]+", reply)
        assert key, reply
        return key[0]


class LineClient(Gateway):
    """Exchanges JSON lines with any process."""

    read_timeout_seconds = START_TIMEOUT_SECONDS

    def __init__(self, process):
        self._connect(process)


def _merge_objects(base, changes):
    return base | {
        name: _merge_objects(base.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


class PluginHost(Gateway):
    """Calls the plugin's runtime. `directory` is the Gateway's state directory and workspace."""

    def __init__(self, directory, config, env=None):
        plugin_directory = subprocess.check_output([LEASH, "plugin"], text=True).strip()
        context = dict.fromkeys(("stateDir", "workspaceDir"), str(directory))
        context["config"] = {"acp": {"defaultAgent": "mock"}}
        command = ["node", HOST_PATH, plugin_directory, json.dumps(config), json.dumps(context)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._connect(subprocess.Popen(command, env=env, **pipes))

    def __exit__(self, *exception):
        with suppress(OSError, subprocess.TimeoutExpired):
            self.process.stdin.close()
            self.process.wait(TIMEOUT_SECONDS)
        super().__exit__(*exception)

    def start_blocked_turn(self, handle):
        """Return the id of a `runTurn` call, once the mock agent is holding it."""
        self.notifications.clear()
        request_id = self.send("runTurn", handle=handle, text="hold")
        while self.read_notification()["method"] != "event":
            pass
        return request_id

    def ensure(self, session_key, agent="mock", **params):
        params |= {"sessionKey": session_key, "agent": agent, "mode": "persistent"}
        return self.call("ensureSession", **params)

    def run_turn(self, handle, text, **params):
        *events, last_event = self.call("runTurn", handle=handle, text=text, **params)
        assert last_event["type"] == "done", last_event
        return "".join(event["text"] for event in events if event.get("stream") == "output")

    def get_status(self, handle):
        return self.call("getStatus", handle=handle)["summary"].removeprefix("status=")

    def list_warnings(self):
        return [each["params"] for each in self.notifications if each["method"] == "warn"]
