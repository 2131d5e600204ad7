"""A `contract.Samples`."""

import shutil
import sys

_DAEMON_SCRIPTS = (
    "sleep 600 >&- & echo $!",
    "trap '' TERM HUP; sleep 600 >&- & echo $!",
    "trap '' TERM HUP; env -i sleep 600 >&- & echo $!",
)
_PYTHON_SCRIPT = """
import os, signal, sys
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.argv[1] != "attached":
        os.setsid()
        os.fork() and os._exit(0)
    wait = "import os; os.write(1, b'.'); os.read(0, 1)"
    environment = {} if sys.argv[1] == "cleared" else os.environ
    os.execve(sys.executable, [sys.executable, "-ISc", wait], environment)
os.read(0, 1)
"""
_DETACH_SCRIPT = """
import os, subprocess, sys
subprocess.check_call(sys.argv[1:], start_new_session=True)
os.write(1, b".")
os.read(0, 1)
"""
_SHELL_SCRIPT = "trap '' TERM HUP; sleep 10 & sleep 0.6"
_NODE_SCRIPT = """
const daemon = "process.title = 'daemon'; setTimeout(() => {}, 10000)";
const options = {detached: true, stdio: "inherit"};
require("child_process").spawn(process.execPath, ["-e", daemon], options).unref();
setTimeout(() => {}, 600);
"""


def build_daemon_commands() -> list[list[str]]:
    """macOS can trace a daemon only if its parent has run for half a second."""
    return [["sh", "-c", f"{script}; sleep 0.6"] for script in _DAEMON_SCRIPTS]


def build_escape_commands() -> dict[str, list[str]]:
    """macOS hides the environment of its shells, of `sleep`, and of Node once it has a title."""
    scripts = {
        "a child that ignores SIGTERM": [_PYTHON_SCRIPT, "attached"],
        "a daemon": [_PYTHON_SCRIPT, "daemon"],
        "a daemon with a cleared environment": [_PYTHON_SCRIPT, "cleared"],
    }
    for shell in filter(shutil.which, ("sh", "bash", "zsh")):
        scripts[f"a detached job of {shell} (sleep)"] = [_DETACH_SCRIPT, shell, "-c", _SHELL_SCRIPT]
    if shutil.which("node"):
        scripts["a Node daemon with a title"] = [_DETACH_SCRIPT, "node", "-e", _NODE_SCRIPT]
    return {name: [sys.executable, "-ISc", *arguments] for name, arguments in scripts.items()}
