"""A home directory with clients' settings, for the tests of `acp-leash setup`."""

import json
import subprocess

from . import LEASH, TIMEOUT_SECONDS

CLAUDE_PACKAGE = "@agentclientprotocol/claude-agent-acp"
SETTINGS_PATHS = {
    "acpx": ".acpx/config.json",
    "zed": ".config/zed/settings.json",
    "jetbrains": ".jetbrains/acp.json",
    "openclaw": ".openclaw/openclaw.json",
}
ZED_REGISTRY = ".local/share/zed/external_agents/registry"
OPENCLAW_PLUGIN = ".openclaw/npm/projects/acpx/node_modules/@openclaw/acpx"


class ClientHome:
    """PATH has only `~/bin` and `search_paths`."""

    def __init__(self, path, *search_paths):
        self.path = path
        self.env = {"HOME": str(path), "PATH": ":".join(map(str, [path / "bin", *search_paths]))}
        (path / "bin").mkdir(parents=True)

    def write_file(self, name, content):
        """`name` is a client or a relative path; `content` is text or a JSON value."""
        path = self.path / SETTINGS_PATHS.get(name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    def read_text(self, client):
        return (self.path / SETTINGS_PATHS[client]).read_bytes().decode()

    def read_files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}

    def install_program(self, name, script=""):
        self.write_file(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def write_zed_registry(self, distributions):
        agents = [{"id": name, "distribution": each} for name, each in distributions.items()]
        self.write_file(f"{ZED_REGISTRY}/registry.json", {"version": "1.0.0", "agents": agents})

    def run(self, *command, status=0, input=""):
        """Return stdout and stderr. `status` is the expected exit status, or None for any."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "input": input}
        options = {"env": self.env, "cwd": self.path, "timeout": TIMEOUT_SECONDS * 3}
        result = subprocess.run(command, text=True, **streams | options)
        assert status in (None, result.returncode), result.stdout
        return result.stdout

    def run_setup(self, *arguments, **options):
        return self.run(LEASH, "setup", *arguments, **options)
