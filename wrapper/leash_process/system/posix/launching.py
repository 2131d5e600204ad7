"""A `contract.Launching`."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_MAX_SHEBANG_BYTES = 127
_ENV_ESCAPES = str.maketrans({" ": r"\_", "\t": r"\t", "\n": r"\n"} | {c: f"\\{c}" for c in '\\"$'})

create_pipe = os.pipe


def find_interpreter() -> str:
    python = os.path.realpath(sys.executable)
    if sys.prefix != sys.base_prefix and python.startswith(os.path.realpath(sys.prefix) + "/"):
        name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
        original = f"{sys.base_prefix}/bin/{name}"  # of a `venv --copies`
        python = os.path.realpath(original) if os.path.exists(original) else python
    return _prefer_homebrew_link(python)


def build_shebang() -> str:
    python = find_interpreter()
    if python.split() != [python] or len(os.fsencode(f"#!{python} -IS\n")) > _MAX_SHEBANG_BYTES:
        # The kernel would truncate the path. A shell could run it, but changes the environment.
        # macOS splits the line at every blank before env sees it, so blanks are escaped.
        python = f'/usr/bin/env -S "{python.translate(_ENV_ESCAPES)}"'
    return f"#!{python} -IS"


def build_executable_files(path: str, script: bytes) -> dict[str, bytes]:
    return {path: script}


def open_inherited_directory(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    os.set_inheritable(os.open(path, os.O_RDONLY), True)


def spawn_wrapper(
    build_command: Callable[[list[int]], list[str]],
    fds: list[int],
    environment: dict[bytes, bytes],
    **popen_options: Any,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        build_command(fds), env=environment, pass_fds=fds, start_new_session=True, **popen_options
    )


def _prefer_homebrew_link(python: str) -> str:
    """An upgrade removes Cellar/NAME/VERSION, and keeps the link opt/NAME."""
    prefix, _, keg_path = python.partition("/Cellar/")
    name, _, versioned_path = keg_path.partition("/")
    link = f"{prefix}/opt/{name}/{versioned_path.partition('/')[2]}"
    return link if keg_path and os.path.realpath(link) == python else python
