"""Dispositions appear on stderr, in `ps` and in `log`. A keeper that outlives its front is idle."""

import re
import resource
import subprocess
import time

import pytest

from support import TIMEOUT_SECONDS
from support.machine import RUN_PREFIX
from support.processes import read_status_field, wait_until
from support.real_programs import Nginx, Redis

pytestmark = pytest.mark.private


def count_wakeups(pid, duration_seconds):
    """Sample at 4 Hz. One wake-up may block several times, and span two consecutive samples."""

    def read_context_switches():
        return [read_status_field(pid, f"{kind}voluntary_ctxt_switches") for kind in ("", "non")]

    count, previous, was_counted = 0, read_context_switches(), False
    for _ in range(duration_seconds * 4):
        time.sleep(0.25)
        current = read_context_switches()
        was_counted = current != previous and not was_counted
        count, previous = count + was_counted, current
    return count


@pytest.mark.needs("redis-server")
def test_stderr_ps_and_log_report_dispositions(machine):
    session = machine.start_session()
    redis = Redis(machine).start(session)
    exiting_command = machine.build_sleep_command("exit-on-term")
    ignoring_command = machine.build_sleep_command("ignore-term")
    session.run(f"{exiting_command} & trap '' TERM; {ignoring_command} &")
    names = "redis-server", "exit-on-term", "ignore-term"
    pids = {name: machine.wait_for_process(name).pid for name in names}
    client = redis.connect_client()
    session.close()

    warnings = re.findall(r"^acp-leash: (\w+) (\S+) \(PID (\d+)[,)]", session.read_stderr(), re.M)
    expected = {"redis-server": "spared", "ignore-term": "killed", "exit-on-term": "ended"}
    assert sorted(warnings) == sorted((kind, n, str(pids[n])) for n, kind in expected.items())

    lease = session.get_ps_entry()
    [spared] = [process for process in lease["processes"] if process["role"] == "spared"]
    assert (lease["state"], spared["pid"]) == ("closed", pids["redis-server"])
    assert "client" in spared["evidence"] and spared["evidence"] in machine.run("acp-leash ps")

    log_entry = session.get_log_entry()
    logged = {x["name"]: (x["pid"], x["fate"]) for x in log_entry["fates"] if x["name"] in pids}
    assert logged == {name: (pid, expected[name]) for name, pid in pids.items()}
    assert log_entry["cause"] == "adapter exited"
    log_text = machine.run("acp-leash log")
    assert all(word in log_text for word in (*expected, *expected.values()))

    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert not redis.is_responding(client) and session.wait_for_cleanup()
    assert session.get_disposition("redis-server") == "ended"


def test_terminated_process_is_named_and_agent_is_not(machine):
    session = machine.start_session()
    session.run(f"setsid -f {machine.build_sleep_command('exit-on-term')}")
    pid = machine.wait_for_process("exit-on-term").pid
    session.trigger_teardown("acp-leash close")
    assert session.read_stderr() == f"acp-leash: ended exit-on-term (PID {pid})\n"
    assert session.wait_for_cleanup()
    assert session.get_disposition("exit-on-term") == "ended"


def test_reap_does_not_wait_for_report_that_keeper_could_not_write(machine):
    session = machine.start_session()
    session.run(f"acp-leash spare -- setsid -f {machine.build_sleep_command('spared')}")
    spared = machine.wait_for_process("spared")
    resource.prlimit(session.keeper.pid, resource.RLIMIT_FSIZE, (0, 0))
    session.close()
    machine.run("acp-leash reap")  # it would time out
    assert not spared.wait_for_exit(0) and not session.keeper.wait_for_exit(0)
    spared.kill()
    assert session.keeper.wait_for_exit()


def test_keeper_of_spared_process_closes_session_streams(machine):
    spared_command = machine.build_sleep_command("spared")
    script = f"acp-leash spare -- setsid -f {spared_command} >/dev/null 2>&1; echo out"
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    front = machine.start([*RUN_PREFIX, "sh", "-c", script], **pipes)
    assert front.communicate(timeout=TIMEOUT_SECONDS)[0] == b"out\n"
    spared, [lease] = machine.wait_for_process("spared"), machine.list_leases()
    keeper = machine.open_process(lease["keeperPid"])
    assert not keeper.wait_for_exit(0)
    spared.kill()
    assert keeper.wait_for_exit() and machine.list_leases() == []


@pytest.mark.needs("tmux", "emacs")
def test_keeper_of_permanently_spared_processes_has_no_wakeups(machine):
    session = machine.start_session()
    session.run("tmux new-session -d cat; emacs -Q --daemon")
    session.run(f"acp-leash spare -- setsid -f {machine.build_sleep_command('spared')}")
    session.close()
    assert not session.keeper.wait_for_exit(0)
    wait_until(lambda: count_wakeups(session.keeper.pid, 1) == 0)  # the teardown has finished
    assert count_wakeups(session.keeper.pid, duration_seconds=5) == 0
    assert session.get_survivor_names() == {"tmux: server", "cat", "emacs", "spared"}


@pytest.mark.needs("redis-server")
def test_keeper_of_server_in_use_polls_at_most_every_two_seconds(machine):
    session = machine.start_session()
    redis = Redis(machine).start(session)
    client = redis.connect_client()
    session.close()
    assert not session.keeper.wait_for_exit(1)
    assert count_wakeups(session.keeper.pid, duration_seconds=10) <= 7
    assert redis.is_responding(client)


@pytest.mark.needs("redis-server", "nginx")
def test_reap_terminates_retitled_daemons_and_not_unrelated_ones(machine):
    unrelated_redis = Redis(machine, 7000).start(machine)
    session = machine.start_session("--linger", "2")
    Redis(machine).start(session)
    Nginx(machine).start(session)
    session.trigger_teardown("reaped")
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()
    assert unrelated_redis.is_responding(unrelated_redis.connect_client())
