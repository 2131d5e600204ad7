"""What each client runs for an agent, and how its settings spell a command."""

import json
import os
import re
import shlex
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL
from typing import ClassVar

from leash_process import system

from ..acp.fields import get_object, get_objects, get_string
from ..results import Json
from .document import KeyPath
from .files import get_environment_path


class UnknownCommandError(Exception):
    """No prefixed command is known to be equivalent to the entry. The message says why."""


class Client:
    """The defaults are an editor's: an entry has a program as `command`, and `args`."""

    name: str
    subcommand = "proxy"
    agents_path: KeyPath = ("agent_servers",)
    wrapped_programs: tuple[str, ...] = ()
    """It recognises these by the basename of `argv[0]`, so they need `wrap` and not a prefix."""
    default_entry: ClassVar[Json] = {}
    """The entry with which the client chooses the command."""
    is_strict_json = False
    note: str
    """Printed after its settings have changed."""

    def get_settings_path(self) -> Path:
        raise NotImplementedError

    def is_installed(self) -> bool:
        return self.get_settings_path().parent.is_dir()

    def has_leash_backend(self, settings: Json) -> bool:
        return False

    def list_default_agents(self, settings: Json) -> list[str]:
        """Return the agents that it runs even without an entry."""
        return []

    def resolve_entry(self, name: str, entry: Json) -> Json:
        """Return an equivalent of `entry` that spells out the command which the client runs."""
        return entry

    def read_command(self, entry: Json) -> list[str]:
        program = os.path.expanduser(get_string(entry, "command"))
        return _validate_command([program], entry.get("args", []))

    def write_command(self, entry: Json, command: list[str]) -> Json:
        return entry | {"command": command[0], "args": command[1:]}


class JetBrains(Client):
    name = "jetbrains"
    note = "Agents that the IDE bundles, or installs from its registry, are not covered."

    def get_settings_path(self) -> Path:
        return Path.home() / ".jetbrains/acp.json"


class Zed(Client):
    name = "zed"
    default_entry: ClassVar = {"type": "registry"}
    note = "To follow the updates of Zed's agent registry, run setup again."
    KEY_VARIABLES: ClassVar = {
        "claude-acp": {"ANTHROPIC_API_KEY"},
        "codex-acp": {"CODEX_API_KEY", "OPEN_AI_API_KEY"},
        "gemini": {"GEMINI_API_KEY"},
    }
    """Zed sets these. A registry entry's `env` overrides them, but a custom entry's does not."""

    def get_settings_path(self) -> Path:
        return Path(system.get_config_home(), "zed/settings.json")

    def resolve_entry(self, name: str, entry: Json) -> Json:
        if entry.get("type") != "registry":
            return entry
        directory, distribution = self._find_distribution(name)
        npx, environment = get_object(distribution, "npx"), get_object(entry, "env")
        if "binary" in distribution or not npx:
            raise UnknownCommandError("Zed downloads it as a binary, to a path that changes")
        if not shutil.which("npx"):
            raise UnknownCommandError("Zed runs it with its own Node, and npx is not on PATH")
        if keys := {key for key in self.KEY_VARIABLES.get(name, ()) if environment.get(key)}:
            raise UnknownCommandError(f"Zed would override {min(keys)} in a custom entry's env")
        if name == "claude-acp":  # an exported key would be billed in place of a subscription
            environment = environment | {"ANTHROPIC_API_KEY": ""}
        if environment := get_object(npx, "env") | environment:
            entry = entry | {"env": environment}
        # Zed's prefix has its copy of the package, and keeps npm from reading the project's.
        prefix = directory / "npx" / name
        options = ["--prefix", str(prefix)] if prefix.is_dir() else []
        command = ["npx", "-y", *options, get_string(npx, "package"), *npx.get("args", [])]
        return self.write_command(entry | {"type": "custom"}, command)

    def read_command(self, entry: Json) -> list[str]:
        """Zed gives a `command` that has no `args` to the shell, unquoted."""
        command = super().read_command(entry)
        if len(command) == 1 and re.search(r"[\s$`;&|<>]", command[0]):
            raise UnknownCommandError("its command is a shell line; move the arguments to args")
        return command

    def _find_distribution(self, name: str) -> tuple[Path, Json]:
        """Return the directory of Zed's cached registry, and how that distributes `name`."""
        for data_directory in (
            get_environment_path("XDG_DATA_HOME", "~/.local/share") / "zed",
            get_environment_path("LOCALAPPDATA", "~/Library/Application Support") / "Zed",
        ):
            directory = data_directory / "external_agents/registry"
            for agent in get_objects(_read_json(directory / "registry.json"), "agents"):
                if agent.get("id") == name:
                    return directory, get_object(agent, "distribution")
        raise UnknownCommandError("it is not in Zed's cached registry; start it in Zed once")


class _AcpxRuntime(Client):
    """acpx's library starts the agents, and splits a `command` that has no `args`."""

    subcommand = "run"
    wrapped_programs = (
        *("agent", "copilot", "cursor-agent", "devin", "gemini"),
        *("grok", "openclaw", "qoder", "qodercli"),
    )

    def read_command(self, entry: Json) -> list[str]:
        command = get_string(entry, "command")
        if "argv" in entry:
            return _validate_command([], entry["argv"])
        if re.search(r"[\\$]", re.sub(r"'[^'$]*'", "", command)):  # shlex would differ
            raise UnknownCommandError("its command has a backslash or a variable")
        try:
            return _validate_command(shlex.split(command), entry.get("args", []))
        except ValueError:
            raise UnknownCommandError("its command has an unterminated quote") from None


class Acpx(_AcpxRuntime):
    name = "acpx"
    agents_path = ("agents",)
    is_strict_json = True
    note = "It finds saved sessions by their command, so these agents start new ones."

    def get_settings_path(self) -> Path:
        return Path.home() / ".acpx/config.json"

    def is_installed(self) -> bool:
        return bool(shutil.which("acpx")) or super().is_installed()

    def list_default_agents(self, settings: Json) -> list[str]:
        return sorted({"claude", "codex", *get_object(self._built_ins, "defaults")})

    def resolve_entry(self, name: str, entry: Json) -> Json:
        defaults = get_object(self._built_ins, "defaults")
        if not (command := self.read_command(entry) if entry else defaults.get(name, [])):
            raise UnknownCommandError("its default command needs acpx 0.28 or later on PATH")
        substitutes = get_object(self._built_ins, "substitutes")
        return self.write_command(entry, substitutes.get(" ".join(command)) or command)

    def write_command(self, entry: Json, command: list[str]) -> Json:
        """Only `argv` takes a path with a space on every system."""
        return {k: v for k, v in entry.items() if k not in ("command", "args")} | {"argv": command}

    @cached_property
    def _built_ins(self) -> object:
        """The output of acpx_agents.mjs, or None if it fails."""
        node, acpx = shutil.which("node"), shutil.which("acpx")
        if not (node and acpx):
            return None
        command = [node, str(Path(__file__).with_name("acpx_agents.mjs")), os.path.realpath(acpx)]
        try:
            output = subprocess.check_output(command, stdin=DEVNULL, stderr=DEVNULL, timeout=60)
            return json.loads(output.strip().rpartition(b"\n")[2])  # a shim may print a banner
        except subprocess.SubprocessError, ValueError:
            return None


class OpenClaw(_AcpxRuntime):
    name = "openclaw"
    agents_path = ("plugins", "entries", "acpx", "config", "agents")
    note = "Restart the Gateway."
    ADAPTERS: ClassVar = {"claude": "claude-agent-acp", "codex": "codex-acp"}
    """The Gateway runs its own pinned copy of these, even for a command that names another."""

    def get_settings_path(self) -> Path:
        return get_environment_path("OPENCLAW_CONFIG_PATH", self._state_path / "openclaw.json")

    def is_installed(self) -> bool:
        return self.get_settings_path().exists()

    def has_leash_backend(self, settings: Json) -> bool:
        return get_object(settings, "acp").get("backend") == "acp-leash"

    def list_default_agents(self, settings: Json) -> list[str]:
        allowed = get_object(settings, "acp").get("allowedAgents")
        return list(map(str, allowed if allowed and isinstance(allowed, list) else self.ADAPTERS))

    def resolve_entry(self, name: str, entry: Json) -> Json:
        if not (adapter := self.ADAPTERS.get(name.strip().lower())):
            if not entry:
                raise UnknownCommandError("its default command is unknown; give it an entry")
            return entry
        if command := self.read_command(entry) if entry else []:
            pattern = rf"(.*[/\\])?{adapter}(@.+|\.exe|\.[cm]?js)?"
            indices = [index for index, word in enumerate(command) if re.fullmatch(pattern, word)]
            runners = (adapter, "node", "npx", "npm", "pnpm", "bunx")
            if not (indices and Path(command[0]).stem in runners):
                return entry
            command = [word for word in command[indices[-1] + 1 :] if word != "--"]
        return self.write_command(entry, ["npx", "-y", self._find_package(adapter), *command])

    def read_command(self, entry: Json) -> list[str]:
        program = get_string(entry, "command")
        is_path = os.path.isabs(program) and os.path.exists(program)
        return Client.read_command(self, entry) if is_path else super().read_command(entry)

    def write_command(self, entry: Json, command: list[str]) -> Json:
        """Older Gateways reject `args`."""
        if "args" in entry:
            return super().write_command(entry, command)
        return entry | {"command": shlex.join(command)}

    @property
    def _state_path(self) -> Path:
        home = get_environment_path("OPENCLAW_HOME", "~")
        return get_environment_path("OPENCLAW_STATE_DIR", home / ".openclaw")

    def _find_package(self, adapter: str) -> str:
        """Return NAME@VERSION from the manifest of the installed, or bundled, acpx plugin."""
        plugins = [*self._state_path.glob("npm/projects/*/node_modules/@openclaw/acpx")]
        plugins += self._state_path.glob("npm/node_modules/@openclaw/acpx")
        if program := shutil.which("openclaw"):
            plugins += Path(program).resolve().parent.glob("dist/extensions/acpx")
        manifests = [_read_json(plugin / "package.json") for plugin in plugins]
        packages = {
            f"{package}@{version}"
            for manifest in manifests
            for package, version in get_object(manifest, "dependencies").items()
            if package.endswith(f"/{adapter}")
        }
        if len(packages) != 1:
            raise UnknownCommandError("no acpx plugin was found that pins its adapter")
        return packages.pop()


CLIENTS = {client.name: client for client in (Acpx(), Zed(), JetBrains(), OpenClaw())}


def _validate_command(words: list[str], arguments: object) -> list[str]:
    if not isinstance(arguments, list) or not all(isinstance(each, str) for each in arguments):
        raise UnknownCommandError("its arguments are not an array of strings")
    if not (command := [*words, *arguments]) or not command[0]:
        raise UnknownCommandError("its entry has no command")
    return command


def _read_json(path: Path) -> Json:
    """A client's cache or manifest counts as empty if it cannot be read."""
    try:
        return get_object(json.loads(path.read_bytes()))
    except OSError, ValueError:
        return {}
