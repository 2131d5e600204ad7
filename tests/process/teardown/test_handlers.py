"""A SIGTERM handler gets `--linger` seconds, and more while it is busy. The agent does not."""

import os
import re
import shlex
import signal
import subprocess

import pytest

from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.machine import RUN_PREFIX, LeasedSession
from support.processes import wait_until
from support.real_programs import Postgres, Redis, build_detached_saver_command, has_saved

pytestmark = pytest.mark.private
SHORT_LINGER = ("--linger", "1")
LONG_LINGER = ("--linger", "3600")  # an extension would exceed the test's timeout
WAIT_PATTERN = r"waiting for python\S* \(PID \d+\) to exit, until \d\d:\d\d:\d\d"


def build_handler_command(handler_code, name="handler"):
    """Return a shell command that leaves a daemon, which runs `handler_code` on SIGTERM.

    It creates `NAME.ready`, a link to its PID, and after `handler_code` the file `NAME.saved`.
    It has no output before SIGTERM, so it is not spared as a job.
    """
    code = f"""import os, signal, sys, time
def handle_sigterm(*_):
    exec({handler_code!r})
    open("{name}.saved", "w")
    os._exit(0)
signal.signal(signal.SIGTERM, handle_sigterm)
os.symlink(str(os.getpid()), "{name}.ready")
signal.pause()"""
    wait_command = f"until [ -L {name}.ready ]; do sleep 0.05; done; sleep 0.2"
    return f"setsid -f {shlex.join([PYTHON, '-ISBc', code])} <>/dev/null >&0 2>&0; {wait_command}"


def build_endless_writer_command(ignores_sigterm=False):
    """Return a shell command that creates the file `notes`, and writes to it until it is killed.

    Unless it `ignores_sigterm`, only its SIGTERM handler writes.
    """
    code = f"""import signal, time
def write_forever(*_):
    while True: notes.write(bytes(65536)); time.sleep(0.02)
signal.signal(signal.SIGTERM, {"signal.SIG_IGN" if ignores_sigterm else "write_forever"})
notes = open("notes", "wb", 0)
{"write_forever" if ignores_sigterm else "signal.pause"}()"""
    return shlex.join([PYTHON, "-ISc", code])


def open_handler(machine):
    return machine.open_process(int(os.readlink(machine.home / "handler.ready")))


@pytest.mark.needs("redis-server")
@pytest.mark.parametrize("trigger", ["owner killed", "acp-leash close", "keeper killed", "reaped"])
def test_redis_saves_for_every_trigger(machine, trigger):
    session = machine.start_session("--linger", "2")
    redis = Redis(machine).start(session)
    session.run(redis.build_slow_fill_command())
    session.trigger_teardown(trigger)
    assert session.wait_for_cleanup() and redis.count_keys() == 2500
    assert session.get_disposition("redis-server") == "ended"


@pytest.mark.needs("pg_ctl", "psql")
def test_postgresql_shuts_down_cleanly(machine):
    """Crash recovery would truncate the unlogged table."""
    session = machine.start_session("--linger", "3")
    postgres = Postgres(machine).start(session)
    postgres.query(session, "CREATE UNLOGGED TABLE work AS SELECT generate_series(1, 1000000)")
    session.close()
    assert session.wait_for_cleanup()
    assert postgres.start(machine).query(machine, "SELECT count(*) FROM work") == "1000000"


@pytest.mark.parametrize(
    ("mode", "options"), [("idles", ()), ("writes", SHORT_LINGER), ("computes", SHORT_LINGER)]
)
def test_handler_completes_within_linger_or_while_busy(machine, mode, options):
    session = machine.start_session("--spare", "none", *options)
    session.run(build_detached_saver_command(mode))
    session.trigger_teardown()
    assert has_saved(machine) and session.wait_for_cleanup()
    assert "killed" not in session.read_stderr()
    assert "waiting for python" in session.read_stderr()


def test_idle_handler_is_killed_after_linger(machine):
    """It would finish within the 6 s that a busy handler gets."""
    session = machine.start_session(*SHORT_LINGER)
    session.run(build_handler_command("time.sleep(5)"))
    session.trigger_teardown()
    assert session.wait_for_cleanup() and not (machine.home / "handler.saved").exists()
    assert "acp-leash: killed python" in session.read_stderr()


@pytest.mark.parametrize(
    ("ignores_sigterm", "options"),
    [(True, ()), (False, ("--grace", "1"))],
    ids=["SIGTERM ignored", "explicit --grace"],
)
def test_ineligible_writer_is_killed_without_extension(machine, ignores_sigterm, options):
    session = machine.start_session("--spare", "none", *LONG_LINGER, *options)
    command = build_endless_writer_command(ignores_sigterm)
    session.run(f"setsid -f {command}; until [ -e notes ]; do sleep 0.01; done")
    session.trigger_teardown()
    assert session.wait_for_cleanup() and (machine.home / "notes").stat().st_size
    assert "acp-leash: killed python" in session.read_stderr()


def test_handler_that_only_logs_gets_no_extension_and_close_says_why_it_waits(machine):
    """It would finish within the 18 s that a busy handler gets."""
    session = machine.start_session("--linger", "3")
    log_code = "for _ in range(16): print('alive', file=open('log', 'a')); time.sleep(0.5)"
    session.run(build_handler_command(log_code))
    assert re.search(WAIT_PATTERN, machine.run(f"acp-leash close {session.lease_id}"))
    assert session.wait_for_cleanup() and not (machine.home / "handler.saved").exists()
    assert re.search(WAIT_PATTERN, session.read_stderr())


def test_handler_that_stays_busy_is_killed(machine):
    session = machine.start_session("--linger", "0.5")
    session.run(build_handler_command("while True: pass"))
    session.trigger_teardown()
    assert session.wait_for_cleanup() and "killed python" in session.read_stderr()


def test_starved_handler_counts_as_busy(machine):
    """At the lowest priority beside a busy loop, it gets less than 2% of a processor."""
    pin_command = f"taskset -c {min(os.sched_getaffinity(0))}"
    session = machine.start_session(*SHORT_LINGER)
    spin_code = "end = time.monotonic() + 2.5\nwhile time.monotonic() < end: pass"
    session.run(build_handler_command(spin_code))
    handler = open_handler(machine)
    machine.run(f"{pin_command.replace('-c', '-cp')} {handler.pid}")
    machine.run(f"renice -n 19 -p {handler.pid}; echo 19 >/proc/{handler.pid}/autogroup || :")
    machine.callback(machine.start(f"exec {pin_command} sh -c 'while :; do :; done'").kill)
    session.trigger_teardown()
    assert (machine.home / "handler.saved").exists()


@pytest.mark.exclusive
def test_40_sessions_that_end_together_all_save(machine):
    spin_code = "end = time.process_time() + 0.25\nwhile time.process_time() < end: pass"
    fronts = []
    for index in range(40):
        script = f"{build_handler_command(spin_code, index)}; echo; exec cat"
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        fronts.append(
            machine.enter_context(machine.start([*RUN_PREFIX, "sh", "-c", script], **pipes))
        )
    assert [front.stdout.readline() for front in fronts] == [b"\n"] * 40
    for front in fronts:
        front.terminate()
    for front in fronts:
        front.wait(TIMEOUT_SECONDS * 3)
    assert len([*machine.home.glob("*.saved")]) == 40


@pytest.mark.parametrize("stops_keeper", [True, False])
def test_time_spent_stopped_does_not_count(machine, stops_keeper):
    """The handler stops itself for longer than `--linger`, and then needs a moment to save."""
    session = machine.start_session("--linger", "2")
    stop_code = "open('stopping', 'w'); os.kill(os.getpid(), signal.SIGSTOP)"
    session.run(build_handler_command(f"time.sleep(0.1); {stop_code}; time.sleep(0.3)"))
    session.front.send_signal(signal.SIGTERM)
    wait_until((machine.home / "stopping").exists)
    handler = open_handler(machine)
    stopped = [handler, session.keeper] if stops_keeper else [handler]
    for process in stopped:
        process.stop()
    assert not handler.wait_for_exit(3)
    for process in stopped:
        process.send_signal(signal.SIGCONT)
    assert session.front.wait_for_exit() and (machine.home / "handler.saved").exists()


def test_handler_that_stays_stopped_is_killed(machine):
    session = machine.start_session("--linger", "0.5")
    session.run(build_handler_command("time.sleep(0.1); os.kill(os.getpid(), signal.SIGSTOP)"))
    session.trigger_teardown()
    assert session.wait_for_cleanup() and not (machine.home / "handler.saved").exists()


def test_process_that_takes_sigterm_with_sigwait_counts_as_handler(machine):
    code = """import signal, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
def save(): signal.sigwait([signal.SIGTERM]); time.sleep(2); open("notes", "w")
threading.Thread(target=save).start()
open("ready", "w")"""
    session = machine.start_session()
    command = shlex.join([PYTHON, "-ISBc", code])
    session.run(f"setsid -f {command}; until [ -e ready ]; do sleep 0.05; done")
    session.close()
    assert session.wait_for_cleanup() and (machine.home / "notes").exists()


@pytest.mark.parametrize("successor", ["front", "reaper"])
def test_handler_gets_no_second_sigterm_when_keeper_dies(machine, successor):
    session = machine.start_session()
    reset_code = "signal.signal(signal.SIGTERM, signal.SIG_DFL); time.sleep(4)"
    session.run(build_handler_command(reset_code))
    session.front.send_signal(signal.SIGTERM)
    wait_until(lambda: "waiting for" in session.read_stderr())
    session.trigger_teardown("keeper killed" if successor == "front" else "reaped")
    assert (machine.home / "handler.saved").exists()


def test_nested_session_of_agents_own_client_is_ended(machine):
    session = machine.start_session()
    adapter_command = machine.build_sleep_command("inner")
    session.run(f"acp-leash run -- {adapter_command} | cat &")
    machine.wait_for_process("inner")
    session.close()
    assert session.wait_for_cleanup()


def test_child_that_handler_leaves_behind_completes(machine):
    session = machine.start_session()
    session.run(build_handler_command("os.system('(sleep 2; touch notes) &')"))
    session.trigger_teardown()
    assert session.wait_for_cleanup() and (machine.home / "notes").exists()


def test_handler_that_restarts_itself_for_ever_is_ended(machine):
    script = "trap 'setsid -f sh \"$0\"; exit' TERM; touch ready; sleep 100 & wait"
    (machine.home / "restart.sh").write_text(script)
    session = machine.start_session(*SHORT_LINGER)
    session.run("setsid -f sh restart.sh; until [ -e ready ]; do sleep 0.05; done")
    session.close()
    assert session.wait_for_cleanup() and not machine.has_process_with_argument("restart.sh")


@pytest.mark.needs("node")
@pytest.mark.parametrize("trigger", ["owner killed", "acp-leash close"])
def test_daemon_under_nested_wrappers_gets_one_sigterm(machine, trigger):
    """After its first SIGTERM, `once` has restored the default action."""
    code = """const { writeFileSync } = require("fs"); setInterval(() => {}, 1e6);
        const save = () => process.exit(writeFileSync("notes", ""));
        process.once("SIGTERM", () => setTimeout(save, 1500));
        writeFileSync("ready", "")"""
    script = f"setsid -f node -e {shlex.quote(code)} </dev/null >/dev/null 2>&1; exec cat"
    session = LeasedSession(machine, [*RUN_PREFIX, *RUN_PREFIX, "sh", "-c", script])
    wait_until((machine.home / "ready").exists)
    session.trigger_teardown(trigger)
    assert session.wait_for_cleanup() and (machine.home / "notes").exists()


def assert_saver_is_killed_while_saving(machine, adapter_command):
    session = LeasedSession(machine, [LEASH, "run", *LONG_LINGER, "--", *adapter_command])
    output_path = machine.home / "notes"
    wait_until(output_path.exists)
    session.trigger_teardown("acp-leash close")
    assert session.wait_for_cleanup()
    assert output_path.stat().st_size  # only the SIGTERM handler writes


@pytest.mark.needs("npx")
def test_agent_started_by_npx_gets_no_extension(machine):
    (agent_path := machine.home / "node_modules/.bin/agent").parent.mkdir(parents=True)
    agent_path.write_text(f"#!/bin/sh\nexec {build_endless_writer_command()}\n")
    agent_path.chmod(0o755)
    (machine.home / "package.json").write_text("{}")
    assert_saver_is_killed_while_saving(machine, ["npx", "--offline", "--no", "agent"])


def test_child_with_stdin_piped_from_adapter_gets_no_extension(machine):
    script = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE).wait()"
    saver_command = shlex.split(build_endless_writer_command())
    assert_saver_is_killed_while_saving(machine, [PYTHON, "-c", script, *saver_command])


@pytest.mark.parametrize("keeps_stdout", [False, True])
def test_daemon_that_inherits_stdin_is_the_agent_only_if_it_can_answer(machine, keeps_stdout):
    redirection = "" if keeps_stdout else ">/dev/null"
    daemon = build_handler_command("time.sleep(3)").replace("<>/dev/null >&0 2>&0", redirection)
    agent = ["sh", "-c", f"{daemon}; sleep 1; touch started; exec cat"]
    session = LeasedSession(machine, [*RUN_PREFIX, *agent])
    wait_until((machine.home / "started").exists)
    session.trigger_teardown()
    assert (machine.home / "handler.saved").exists() is not keeps_stdout
