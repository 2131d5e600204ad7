"""Processes that must be spared, inside a session into which faults are injected."""

import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack

from support import PYTHON
from support.processes import ProcessHandle, read_status_field, wait_until

from .oracle import assert_unsignalled

SPARED_PROGRAM = "devserver"
SERVER_SCRIPT = """
import os, socket
server = socket.socket(socket.AF_UNIX)
server.bind("server.sock")
server.listen()
print(os.getpid(), file=open("server-in-use.pid", "w"), flush=True)
client = server.accept()[0]
client.send(b".")
client.recv(1)
"""
NO_STDIO = "</dev/null >/dev/null 2>&1"
BLOCK_SIGNALS = "env --block-signal"


class SparedWorkload(ExitStack):
    """A program that `--spare` names, a server with a client, and a job from a spared tmux."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self._handles = directory, {}
        (directory / SPARED_PROGRAM).symlink_to(shutil.which("sleep"))
        self._tmux = ["tmux", "-S", str(directory / "default"), "-f", "/dev/null"]
        self.shell_commands = [
            f"{BLOCK_SIGNALS} ./{SPARED_PROGRAM} 1d {NO_STDIO} & echo $! > spare-option.pid;",
            f"{shlex.join(self._tmux)} new-session -d cat {NO_STDIO};",
            f"{BLOCK_SIGNALS} {shlex.join([PYTHON, '-ISc', SERVER_SCRIPT])} {NO_STDIO} &",
        ]

    def start_using(self):
        """Once the session is running, start a job through tmux, and connect to the server."""
        job = f"setsid -f sh -c 'echo $$ > tmux-job.pid; exec {BLOCK_SIGNALS} sleep 4d' {NO_STDIO}"
        subprocess.run([*self._tmux, "run-shell", f"cd {self.directory}; {job}"], check=True)
        self._wait_for_process("spare-option", SPARED_PROGRAM)
        self._wait_for_process("tmux-job", "sleep")
        self._wait_for_process("server-in-use")
        client = self.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(str(self.directory / "server.sock"))
        client.recv(1)

    def check_spared(self, counters):
        for kind, handle in self._handles.items():
            assert not handle.wait_for_exit(0), f"{kind} in {self.directory} was killed"
            assert_unsignalled(handle.pid, kind)
            counters[f"spared processes: {kind}"] += 1

    def _wait_for_process(self, kind, expected_name=None):
        pid_path = self.directory / f"{kind}.pid"
        pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
        wait_until(lambda: expected_name in (None, read_status_field(pid, "Name")))
        self._handles[kind] = self.enter_context(ProcessHandle(pid))
