"""Adding acp-leash to a command, and removing it."""

import os
import re
import shutil
import sys
from pathlib import Path

from leash_launcher import State
from leash_launcher.generated.install import read_wrap_executables
from leash_launcher.generated.runtime import wrap_command
from leash_launcher.state_directory import StateDirectory
from leash_process import LeashError, system
from leash_process.request import LaunchRequest, split_options

from .clients import Client, UnknownCommandError


class Prefixer:
    def __init__(self, state_path: str) -> None:
        self.state_path = state_path
        self.missing_wrappers: list[Path] = []
        self._wrappers: dict[str, list[str]] = {}
        """By name, the command of each executable of `wrap`, whether it exists or is planned."""
        if os.path.isdir(state_path):
            executables = read_wrap_executables(StateDirectory(state_path))
            self._wrappers = {Path(path).name: request.command for path, request in executables}

    def add_prefix(self, client: Client, command: list[str]) -> list[str]:
        if re.search(r"acp-leash\S* (run|proxy)( |$)", " ".join(command)):
            raise UnknownCommandError("another program already starts acp-leash for it")
        if (name := _get_program_name(command)) not in client.wrapped_programs:
            return [find_executable(), client.subcommand, "--", *command]
        path = Path(self.state_path, "wrappers/bin", name)
        if name not in self._wrappers:
            self._wrappers[name] = command[:1]
            self.missing_wrappers.append(path)
        elif self._wrappers[name] != command[:1]:
            raise UnknownCommandError(f"it needs the wrapper {path}, which has another command")
        return [[*system.launching.build_executable_files(str(path), b"")][-1], *command[1:]]

    def remove_prefix(self, command: list[str]) -> list[str] | None:
        """Return None if `command` has no prefix. A deleted wrapper stands for its own name."""
        name = _get_program_name(command)
        if name == "acp-leash" and command[1:2] in (["run"], ["proxy"]):
            return split_options(command[2:])[1]
        if Path(command[0]).parent.match("wrappers/bin"):
            return [*self._wrappers.get(name, [name]), *command[1:]]
        return None

    def generate_wrappers(self) -> None:
        for path in self.missing_wrappers:
            with State(self.state_path) as state:
                wrap_command(state, path.name, LaunchRequest(self._wrappers[path.name]))


def find_executable() -> str:
    """Return this installation's `acp-leash`, by its link on PATH if any: upgrades keep that."""
    directories = os.pathsep.join(os.path.dirname(path) for path in (sys.argv[0], sys.executable))
    if not (path := shutil.which("acp-leash", path=directories)):
        raise LeashError(f"there is no acp-leash executable in {directories}")
    link = shutil.which("acp-leash")
    return os.path.abspath(link if link and os.path.samefile(link, path) else path)


def _get_program_name(command: list[str]) -> str:
    return re.sub(r"\.(exe|cmd|bat)$", "", Path(command[0]).name.lower())
