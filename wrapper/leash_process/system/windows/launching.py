"""A `contract.Launching`."""

__lazy_modules__ = ["importlib", "zipfile"]

import _winapi
import io
import os
import subprocess
import sys
from collections.abc import Callable
from importlib import resources
from typing import Any
from zipfile import ZipFile, ZipInfo

from .execute import SYSTEM_ROOT
from .files import duplicate_inheritable, has_console_stream
from .pipes import create_pipe as create_pipe
from .process_handle import open_current_process

_STUB_MAIN = """\
import sys
with open(sys.argv[0][:-4], "rb") as file:
    script = file.read()
exec(script)
"""


def find_interpreter() -> str:
    """A virtual environment's python.exe is only a stub that starts this one."""
    return open_current_process().executable_path


def build_shebang() -> str:
    return "#!python -IS"


def build_executable_files(path: str, script: bytes) -> dict[str, bytes]:
    """Node spawns only an .exe, so the script gets a launcher stub, as pip's commands do.

    An upgrade does not change the stub, which matters: a running .exe cannot be replaced.
    """
    machine = "64-arm" if "ARM64" in sys.version else "64" if sys.maxsize > 2**32 else "32"
    launcher = (resources.files("distlib") / f"t{machine}.exe").read_bytes()
    with ZipFile(archive := io.BytesIO(), "w") as package:
        package.writestr(ZipInfo("__main__.py"), _STUB_MAIN)
    stub = launcher + f'#!"{find_interpreter()}" -IS\n'.encode() + archive.getvalue()
    return {path: script, os.path.normpath(f"{path}.exe"): stub}


def open_inherited_directory(path: str) -> None:
    """No such marker is needed, because a process cannot hide its environment here."""


def spawn_wrapper(
    build_command: Callable[[list[int]], list[str]],
    fds: list[int],
    environment: dict[bytes, bytes],
    **popen_options: Any,
) -> subprocess.Popen[bytes]:
    handles = list(map(duplicate_inheritable, fds))
    variables = {os.fsdecode(n).upper(): os.fsdecode(value) for n, value in environment.items()}
    new_group = _winapi.CREATE_NEW_PROCESS_GROUP  # which Ctrl-C does not reach
    return subprocess.Popen(
        build_command([*handles]),
        env={"SYSTEMROOT": SYSTEM_ROOT} | variables,  # Python cannot start without it
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        creationflags=new_group if has_console_stream() else _winapi.DETACHED_PROCESS,
        **popen_options,
    )
