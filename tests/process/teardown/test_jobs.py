"""A detached job is spared while it is at work. What only looks like one is terminated."""

import shlex
import signal

import pytest

from support import PYTHON
from support.machine import TEARDOWN_TRIGGERS
from support.processes import wait_until

pytestmark = pytest.mark.private
SHORT_LINGER = ("--linger", "1")
BUSY_LOOP = "sh -c 'while :; do :; done'"


def build_job_command(step_code):
    """Return a shell command that repeats `step_code` until the file `stop` exists, and saves."""
    code = f"""import os, time
print("started", flush=True)
while not os.path.exists("stop"): {step_code}
print("saved")"""
    return f"nohup {shlex.join([PYTHON, '-ISc', code])}"


def start_job(session, command):
    """`command` must write to the file `log`."""
    session.run(f"{command} & until [ -s log ]; do sleep 0.05; done; sleep 0.2")


def assert_job_outlives_linger_and_saves(machine, session):
    assert not session.keeper.wait_for_exit(3)
    assert "at work" in machine.run("acp-leash ps")
    (machine.home / "stop").touch()
    assert session.wait_for_cleanup() and (machine.home / "log").read_text().endswith("saved\n")


@pytest.mark.parametrize(
    "step_code",
    ["pass", "open('data', 'wb').write(bytes(20_000)); time.sleep(0.05)"],
    ids=["computes", "writes"],
)
def test_job_at_work_is_spared_without_blocking_owner(machine, step_code):
    session = machine.start_session(*SHORT_LINGER)
    start_job(session, f"{build_job_command(step_code)} >log")
    session.close()
    assert "it is a detached job at work" in session.read_stderr()
    assert_job_outlives_linger_and_saves(machine, session)


def test_job_is_not_idle_after_it_was_stopped_with_its_keeper(machine):
    """As when the machine sleeps."""
    session = machine.start_session(*SHORT_LINGER)
    start_job(session, f"{build_job_command('pass')} >log & echo $! >pid")
    job = machine.open_process(int((machine.home / "pid").read_text()))
    session.close()
    session.keeper.stop()
    job.stop()
    assert not job.wait_for_exit(3)
    session.keeper.send_signal(signal.SIGCONT)
    assert not job.wait_for_exit(0.3)
    job.send_signal(signal.SIGCONT)
    assert_job_outlives_linger_and_saves(machine, session)


def test_idle_writer_of_busy_pipeline_is_spared(machine):
    session = machine.start_session(*SHORT_LINGER)
    writer = machine.build_sleep_command("writer")
    start_job(session, f"{writer} | {build_job_command('pass')} >log")
    session.close()
    assert not machine.wait_for_process("writer").wait_for_exit(2)
    assert_job_outlives_linger_and_saves(machine, session)


@pytest.mark.parametrize("trigger", ["keeper killed", "reaped"])
def test_job_at_work_is_spared_without_keeper(machine, trigger):
    session = machine.start_session(*SHORT_LINGER)
    start_job(session, f"setsid {build_job_command('pass')} >log")
    session.trigger_teardown(trigger)
    machine.run("acp-leash reap")
    (machine.home / "stop").touch()
    wait_until(lambda: (machine.home / "log").read_text().endswith("saved\n"))


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
def test_heartbeat_loop_is_terminated(machine, trigger):
    session = machine.start_session(*SHORT_LINGER)
    start_job(session, "setsid nohup sh -c 'while :; do date; sleep 0.5; done' >log")
    session.trigger_teardown(trigger)
    assert session.wait_for_cleanup()


@pytest.mark.parametrize("command", [BUSY_LOOP, "yes"])
def test_busy_loop_without_output_is_terminated_at_once(machine, command):
    session = machine.start_session()
    session.run(f"nohup {command} >/dev/null 2>&1 &")
    session.close()
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()


@pytest.mark.parametrize("command", [BUSY_LOOP, "yes"])
def test_busy_loop_that_never_writes_to_its_output_file_is_terminated(machine, command):
    session = machine.start_session("--linger", "0.05")
    session.run(f"nohup {command} >/dev/null 2>log &")
    session.close()
    assert "at work" in session.read_stderr() and session.wait_for_cleanup()


@pytest.mark.needs("vite")
def test_idle_dev_server_is_terminated_at_once_and_named_with_its_port(machine):
    session = machine.start_session("--linger", "3600")
    session.run("nohup vite --port 5173 >log 2>&1 & until grep -q Local log; do sleep 0.05; done")
    machine.wait_until_idle()  # its dependency scan follows the banner
    session.close()
    assert session.wait_for_cleanup()
    [entry] = [x for x in session.get_log_entry()["fates"] if x["program"] == "node vite"]
    assert session.get_log_entry()["program"].startswith("python")
    assert (entry["ports"], entry["directory"]) == ([5173], str(machine.home))
    assert f"acp-leash: ended node vite (PID {entry['pid']}, :5173)\n" in session.read_stderr()
