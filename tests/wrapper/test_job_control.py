"""The adapter keeps the controlling terminal, and job control works as it does unwrapped."""

import shlex
import subprocess

import pexpect
import pytest

from support import LEASH
from support.processes import read_status_field, wait_until

pytestmark = pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)

RUN_PREFIX = f"{shlex.quote(LEASH)} run --"


@pytest.fixture
def shell(leash, start_shell):
    return start_shell(leash.env | {"TERM": "xterm", "LC_ALL": "C", "SSH_ASKPASS_REQUIRE": "never"})


@pytest.fixture(params=["", RUN_PREFIX], ids=["unwrapped", "run"])
def prefix(request):
    return request.param


def is_shell_responding(shell):
    shell.sendline("echo $((6 * 7))=result")
    return shell.expect(["42=result", pexpect.TIMEOUT]) == 0


@pytest.mark.needs("ssh-keygen")
def test_passphrase_is_not_echoed(shell, prefix, tmp_path):
    options = ["-q", "-t", "ed25519", "-N", "top secret", "-f", tmp_path / "key"]
    subprocess.run(["ssh-keygen", *options], check=True)
    shell.sendline(f"{prefix} ssh-keygen -y -f key")
    shell.expect("passphrase")
    shell.sendline("top secret")
    shell.expect("ssh-ed25519 ")
    assert "secret" not in shell.before


def test_background_job_stops_on_terminal_read_until_fg(shell, prefix, process_monitor):
    shell.sendline("set -b")  # report a stopped job immediately
    shell.sendline(f"""{prefix} sh -c 'echo PID=$$.; exec sed -u "s/.*/\\U&/"' &""")
    shell.expect(r"PID=(\d+)\.")
    adapter = process_monitor.open_process(int(shell.match[1]))
    shell.expect("Stopped")
    assert is_shell_responding(shell)
    shell.sendline("fg")
    wait_until(lambda: not read_status_field(adapter.pid, "State").startswith("T"))
    shell.sendline("hello")
    shell.expect("HELLO")
    shell.sendeof()
    assert adapter.wait_for_exit()
    assert is_shell_responding(shell)


@pytest.mark.needs("vim.tiny")
def test_vim_stops_on_ctrl_z_and_continues_on_fg(shell, prefix, tmp_path):
    (tmp_path / "file").write_text("first line\n")
    shell.sendline(f"{prefix} vim.tiny -u NONE -n file")
    shell.expect("first line")
    shell.sendcontrol("z")
    shell.expect("Stopped")
    assert is_shell_responding(shell)
    shell.sendline("fg")
    shell.expect("first line")
    shell.send("dw:wq\r")
    shell.expect("ready> ")
    assert (tmp_path / "file").read_text() == "line\n"


def test_teardown_does_not_signal_other_pipeline_members(shell, process_monitor):
    producer = process_monitor.build_tree_command("exit-on-term", "ignore-term", "daemon")
    consumer = process_monitor.build_tree_command("consumer:ignore-term")
    shell.sendline(f"{RUN_PREFIX} {shlex.join(producer)} | {shlex.join(consumer)}")
    names = "adapter", "ignore-term", "daemon", "consumer"
    members = {member.name: member for member in process_monitor.accept_tree(*names)}
    members["adapter"].send_command("exit 0")
    assert members["ignore-term"].wait_for_termination()
    assert members["daemon"].wait_for_termination()
    assert members["consumer"].is_unsignalled()
