"""A `contract.Samples`."""

from _winapi import CREATE_BREAKAWAY_FROM_JOB, DETACHED_PROCESS

from .process_handle import open_current_process

# Python cannot start without SYSTEMROOT, so a cleared environment still has that variable.
_PREAMBLE = """
import os, subprocess as s, sys
flags, clear_env = map(int, sys.argv[1:])
env = {"SYSTEMROOT": os.environ["SYSTEMROOT"]} if clear_env else None
def spawn(code, *arguments, **streams):
    command = [sys.executable, "-ISc", code, *arguments]
    return s.Popen(command, creationflags=flags, env=env, **streams)
"""
_DAEMON = 'print(spawn("import time; time.sleep(600)", stdin=s.DEVNULL, stdout=s.DEVNULL).pid)'
_ORPHAN = """
parent = "import subprocess as s, sys; s.Popen(sys.argv[1:], stdout=1, creationflags=%d)" % flags
spawn(parent, sys.executable, "-ISc", "import time; time.sleep(10)", stdout=1).wait()
os.write(1, b".")
os.read(0, 1)
"""


def build_daemon_commands() -> list[list[str]]:
    variants = (0, False), (DETACHED_PROCESS, False), (DETACHED_PROCESS, True)
    return [_build_command(_DAEMON, flags, clear_env) for flags, clear_env in variants]


def build_escape_commands() -> dict[str, list[str]]:
    return {
        "a daemon": _build_command(_ORPHAN, DETACHED_PROCESS),
        "a daemon with a cleared environment": _build_command(_ORPHAN, DETACHED_PROCESS, True),
        "a process that asks to break away": _build_command(_ORPHAN, CREATE_BREAKAWAY_FROM_JOB),
    }


def _build_command(script: str, creation_flags: int, clear_env: bool = False) -> list[str]:
    python = open_current_process().executable_path
    return [python, "-ISc", _PREAMBLE + script, str(creation_flags), str(int(clear_env))]
