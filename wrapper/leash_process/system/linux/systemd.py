"""Asking the user's systemd manager for a cgroup. An ordinary user has no other way to get one."""

import os
import subprocess
import time
from collections.abc import Callable

from ... import LeashError

_TIMEOUT_SECONDS = 10
_MANAGER = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"


def enter_scope(unit: str, is_inside: Callable[[], bool]) -> None:
    """Move this process into a new scope, which is removed when it is empty. Raises LeashError.

    `systemd-run --scope` can only start a new program there. Besides delegating the subtree,
    `Delegate` keeps systemd from stopping the whole scope when the kernel kills one process.
    """
    runtime_directory = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    if not os.path.exists(f"{runtime_directory}/systemd/private"):
        raise LeashError("this user has no systemd manager, and the caller no delegated cgroup")
    properties = [
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("Description", "s", "An agent's session, limited by acp-leash"),
    ]
    command = ["busctl", "--user", f"--timeout={_TIMEOUT_SECONDS}", "call", *_MANAGER.split()]
    command += ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties))]
    command += [*(word for words in properties for word in words), "0"]
    search_path = f"{os.defpath}:{os.environ.get('PATH', '')}"
    environment = {"PATH": search_path, "XDG_RUNTIME_DIR": runtime_directory}
    result = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    if result.returncode:
        raise LeashError(f"systemd did not create a scope ({result.stderr.strip()})")
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not is_inside():  # the call has only queued the move
        if time.monotonic() > deadline:
            raise LeashError(f"systemd did not start {unit} within {_TIMEOUT_SECONDS} s")
        time.sleep(0.002)
