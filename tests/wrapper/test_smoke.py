"""Basic behaviour on any POSIX system. These tests use no pidfd, /proc or namespace."""

import subprocess
import sys

import pytest

from support import LEASH, TIMEOUT_SECONDS, build_program_command

# The daemon inherits stderr, so EOF there proves that it has terminated. If the teardown fails,
# both processes exit after 60 s.
ADAPTER_WITH_DAEMON = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.fork() or os.write(2, b".") and time.sleep(60)
    os._exit(0)
time.sleep(60)
"""


@pytest.fixture(autouse=True)
def _select_portable_backend(monkeypatch):
    monkeypatch.setenv("ACP_LEASH_BACKEND", "portable")


@pytest.mark.parametrize("trigger", ["owner killed", "close"])
def test_teardown_kills_daemon_that_ignores_sigterm(trigger):
    adapter = [sys.executable, "-c", ADAPTER_WITH_DAEMON]
    command = [LEASH, "run", "--grace", "0.1", "--session", "k", "--", *adapter]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(build_program_command("owner", *command), bufsize=0, **pipes) as owner:
        assert owner.stderr.read(1) == b"."
        if trigger == "close":
            assert subprocess.run([LEASH, "close", "k"]).returncode == 0
        else:
            owner.kill()
        [warning] = owner.communicate(timeout=TIMEOUT_SECONDS)[1].splitlines()
        assert warning.startswith(b"acp-leash: killed ")


def test_exit_status_is_propagated():
    assert subprocess.run([LEASH, "run", "sh", "-c", "exit 42"]).returncode == 42
