"""At a terminal, a wrapped adapter handles input, Ctrl-C, Ctrl-Z and hangup as any job does."""

import shlex
from types import SimpleNamespace

import pytest

from support.processes import read_status_field, wait_until

pytestmark = pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)


@pytest.fixture
def shell(leash_per_backend, start_shell):
    return start_shell(leash_per_backend.env | {"TERM": "dumb"})


@pytest.fixture
def job(shell, leash_per_backend, process_monitor):
    """A foreground `adapter` that echoes each line in upper case, and its `daemon`."""
    daemon_command = shlex.join(process_monitor.build_tree_command("daemon:ignore-term"))
    script = f"setsid -f {daemon_command}; echo PID=$$.; exec sed -u 's/.*/\\U&/'"
    shell.sendline(shlex.join([*leash_per_backend.build_prefix(), "sh", "-c", script]))
    shell.expect(r"PID=(\d+)\.")
    adapter = process_monitor.open_process(int(shell.match[1]))
    return SimpleNamespace(adapter=adapter, daemon=process_monitor.accept_process())


def assert_job_exited(shell, job, expected_status):
    """The teardown must already be complete when the prompt returns."""
    shell.expect("ready> ")
    shell.sendline("echo status=$?")
    shell.expect(r"status=(\d+)")
    assert int(shell.match[1]) == expected_status
    assert job.adapter.wait_for_exit(0)
    assert job.daemon.wait_for_termination(0)


def test_adapter_reads_terminal_input_until_eof(shell, job):
    shell.sendline("hello")
    shell.expect("HELLO")
    shell.sendeof()
    assert_job_exited(shell, job, 0)


def test_ctrl_c_terminates_tree_with_status_130(shell, job):
    shell.sendintr()
    assert_job_exited(shell, job, 130)


def test_adapter_stops_on_ctrl_z_and_continues_on_fg(shell, job):
    def is_adapter_stopped():
        return read_status_field(job.adapter.pid, "State").startswith("T")

    for line in ("first", "second"):
        shell.sendcontrol("z")
        shell.expect("Stopped.*ready> ")
        wait_until(is_adapter_stopped)
        shell.sendline("fg")
        wait_until(lambda: not is_adapter_stopped())
        shell.sendline(line)
        shell.expect(line.upper())
    shell.sendeof()
    assert_job_exited(shell, job, 0)


def test_hangup_terminates_tree(shell, job):
    shell.ptyproc.fileobj.close()
    assert job.adapter.wait_for_exit()
    assert job.daemon.wait_for_termination()


def test_ctrl_c_interrupts_enclosing_shell_loop(shell, leash_per_backend):
    command = [*leash_per_backend.build_prefix(), "sh", "-c", "echo iteration $((6 * 7)); exec cat"]
    shell.sendline(shlex.join(["bash", "-c", f"for i in 1 2; do {shlex.join(command)}; done"]))
    shell.expect("iteration 42")
    shell.sendintr()
    assert shell.expect(["ready> ", "iteration 42"]) == 0
