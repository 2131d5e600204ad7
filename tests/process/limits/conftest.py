import json
import os
import shlex
import subprocess

import pytest

from support import LEASH, build_program_command
from support.processes import wait_until, wait_until_readable


@pytest.fixture(autouse=True)
def _disable_systemd(tmp_path, monkeypatch):
    """Force the keeper's polling limit monitor. scripts/guest tests cgroups."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))


class ShellSession:
    """A `shell_agent.py` under `acp-leash run --session=key OPTIONS`."""

    def __init__(self, leash, *options):
        prefix = [LEASH, "run", "--session=key", *options, "--"]
        command = [*prefix, *build_program_command("shell_agent")]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._front = subprocess.Popen(command, env=leash.env, bufsize=0, **pipes)
        leash.process_monitor.enter_context(self._front)
        leash.process_monitor.callback(self._front.terminate)

    def run(self, command):
        """Run a shell command as the agent, and return its exit status and output."""
        self._front.stdin.write(json.dumps(command).encode() + b"\n")
        return tuple(json.loads(read_line(self._front.stdout)))

    def start_job(self, command, output_path):
        """Run `command` in the background, and return its first output."""
        self.run(f"{command} >{output_path} &")
        return wait_until(lambda: output_path.exists() and output_path.read_text())

    def read_warning(self):
        return read_line(self._front.stderr)


def read_line(pipe):
    assert wait_until_readable(pipe.fileno())
    return pipe.readline().decode()


@pytest.fixture
def start_session():
    return ShellSession


@pytest.fixture
def build_consumer_command(tmp_path):
    """A factory of shell commands that run `resource_consumer.py` until it is killed."""
    os.mkfifo(fifo_path := tmp_path / "stdin.fifo")

    def build_command(*arguments):
        return f"{shlex.join(build_program_command('resource_consumer', *arguments))} <>{fifo_path}"

    return build_command
