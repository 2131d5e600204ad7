import pexpect
import pytest

from support import TIMEOUT_SECONDS


@pytest.fixture
def start_shell(process_monitor, tmp_path):
    """A factory of interactive shells on a pseudo-terminal, whose prompt is `ready> `."""

    def start_shell(env):
        # A suite that was started with `&` has SIGINT ignored.
        shell = pexpect.spawn(
            "env --default-signal bash --norc -i",
            env=env | {"PS1": "ready> ", "HOME": str(tmp_path), "HISTFILE": "/dev/null"},
            cwd=tmp_path,
            timeout=TIMEOUT_SECONDS,
            encoding="latin-1",
        )
        process_monitor.enter_context(shell)
        shell.expect("ready> ")
        return shell

    return start_shell
