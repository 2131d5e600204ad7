"""acpx stops the adapter of an open session at `--ttl`. Detached processes last until it closes."""

import json
import os
import shlex
import signal
import subprocess
import time

import pytest

from support import LEASH, TIMEOUT_SECONDS, build_agent_command
from support.machine import get_process_names
from support.mock_model import CLAUDE, build_prompt, serve_mock_model
from support.processes import get_parent_pid, wait_until

pytestmark = [pytest.mark.needs("acpx"), pytest.mark.private]

RETENTION_SECONDS = 3.6
SHORT_LINGER = ("--linger", str(RETENTION_SECONDS / 360))
TTL_SECONDS = "0.8"  # a process that starts within 0.5 s of the end counts as a hook


class Acpx:
    def __init__(self, machine, agent_command, **env):
        self._machine, self._env = machine, machine.env | env
        self.prefix = ["acpx", "--agent", shlex.join(agent_command), "--format", "quiet"]

    def run(self, *arguments):
        options = {"env": self._env, "stdout": subprocess.PIPE, "text": True}
        process = self._machine.start([*self.prefix, *arguments], **options)
        output = process.communicate(timeout=TIMEOUT_SECONDS * 2)[0]
        assert process.returncode == 0, output
        return output.strip()

    def prompt_and_wait_for_ttl(self, *arguments):
        """Return the reply once the queue owner has stopped the adapter, and exited."""
        reply = self.run("--ttl", TTL_SECONDS, "prompt", *arguments)
        wait_until(lambda: not self._machine.has_process_with_argument("__queue-owner"))
        return reply


def open_session(machine, *run_options):
    acpx = Acpx(machine, [LEASH, "run", *run_options, "--", *build_agent_command()])
    acpx.run("sessions", "new")
    return acpx


def build_daemon_prompt(machine, name):
    return f"spawn setsid -f {machine.build_sleep_command(name)}"


def retain_daemon(machine, acpx, name="daemon", *prompt_options):
    """Return a daemon that has outlived its adapter, and its lease as `ps` has it."""
    acpx.prompt_and_wait_for_ttl(*prompt_options, build_daemon_prompt(machine, name))
    daemon = machine.wait_for_process(name)
    [lease] = [x for x in machine.list_leases() if x["keeperPid"] == get_parent_pid(daemon.pid)]
    [entry] = machine.list_leases(f"log {lease['leaseId']}")
    [disposition] = [x for x in entry["fates"] if x["pid"] == daemon.pid]
    assert entry["state"] == "closed" and "session is still open" in disposition["reason"]
    assert entry["program"] == os.path.basename(build_agent_command()[0])
    return daemon, lease


def get_record_path(machine):
    [path] = [x for x in machine.home.glob(".acpx/sessions/*.json") if x.name != "index.json"]
    return path


def wait_for_cleanup(machine):
    return wait_until(lambda: not machine.list_processes()) and machine.list_leases() == []


@pytest.mark.needs("acpx", CLAUDE.program, "vite")
@pytest.mark.parametrize("prefix", [[], [LEASH, "run", "--linger", "1", "--"]], ids=["bare", "run"])
def test_dev_server_of_claude_outlives_the_ttl_and_only_bare_outlives_the_close(machine, prefix):
    (machine.home / "site").mkdir()
    (machine.home / "site/index.html").write_text("hello from vite")
    start = "nohup vite site --host 127.0.0.1 --port 5173 >vite.log 2>&1 &"
    fetch = "node -e \"fetch('http://127.0.0.1:5173').then(r => r.text()).then(console.log)\""
    wait_for_start = "until grep -q ready vite.log; do sleep 0.1; done"  # makes no connection
    with serve_mock_model(machine.home) as env:
        acpx = Acpx(machine, [*prefix, CLAUDE.program], **env | {"PATH": machine.env["PATH"]})
        acpx.run("sessions", "new")
        acpx.run("set-mode", CLAUDE.shell_mode)
        acpx.prompt_and_wait_for_ttl(
            build_prompt(*map(CLAUDE.build_shell_call, (start, wait_for_start)))
        )
        reply = acpx.run("prompt", build_prompt(CLAUDE.build_shell_call(fetch)))
        assert "hello from vite" in reply
        acpx.run("sessions", "close")
    assert wait_for_cleanup(machine) if prefix else "hello from vite" in machine.run(fetch)


@pytest.mark.parametrize("ending", ["close", "new", "record deleted", "acp-leash close"])
def test_retained_daemon_ends_with_its_session(machine, ending):
    acpx = open_session(machine)
    daemon, lease = retain_daemon(machine, acpx)
    machine.run("acp-leash reap")
    assert not daemon.wait_for_exit(0)
    if ending == "acp-leash close":
        [outcome] = machine.list_leases(f"close {lease['leaseId']}")
        assert daemon.pid in outcome["endedPids"] and daemon.wait_for_exit(0)
    elif ending == "record deleted":
        get_record_path(machine).unlink()
    else:
        acpx.run("sessions", ending)
    assert wait_for_cleanup(machine)


def test_successor_of_a_retained_daemon_is_retained_until_acp_leash_close(machine):
    """The lease file does not list a process that starts after the teardown."""
    os.mkfifo(fifo_path := machine.home / "fifo")
    script = machine.home / "restart.sh"
    script.write_text(f"read _ <{fifo_path}; sleep 0.5; {machine.build_sleep_command('second')} &")
    acpx = open_session(machine, "--linger", "0.5")  # the script outlasts the window for hooks
    acpx.prompt_and_wait_for_ttl(f"spawn setsid -f sh {script}")
    fifo_path.write_text("")
    successor = machine.wait_for_process("second")
    machine.run("acp-leash reap")
    assert not successor.wait_for_exit(0.5)
    [lease] = machine.list_leases()
    [outcome] = machine.list_leases(f"close {lease['leaseId']}")
    assert successor.pid in outcome["endedPids"] and successor.wait_for_exit(0)


def test_wrap_executable_retains_for_each_session_separately(machine):
    executable = machine.run(shlex.join([LEASH, "wrap", "mock", "--", *build_agent_command()]))
    acpx, daemons = Acpx(machine, [executable]), {}
    for name in ("first", "second"):
        acpx.run("sessions", "new", "--name", name)
        daemons[name], _ = retain_daemon(machine, acpx, name, "-s", name)
    acpx.run("sessions", "close", "first")
    machine.run("acp-leash reap")
    assert daemons["first"].wait_for_exit(0) and not daemons["second"].wait_for_exit(0)


def test_acp_leash_close_of_a_running_lease_retains_nothing(machine):
    open_session(machine).run("prompt", build_daemon_prompt(machine, "daemon"))
    daemon, [lease] = machine.wait_for_process("daemon"), machine.list_leases()
    machine.run(f"acp-leash close {lease['leaseId']}")
    assert daemon.wait_for_exit(0)


@pytest.mark.parametrize("ending", ["sessions close", "acp-leash close"])
def test_reaper_retains_without_a_keeper_until_the_close(machine, ending):
    acpx = open_session(machine)
    daemon, lease = retain_daemon(machine, acpx)
    machine.open_process(lease["keeperPid"]).kill()
    machine.run("acp-leash reap")
    assert not daemon.wait_for_exit(0)
    if ending == "sessions close":
        acpx.run("sessions", "close")
    machine.run("acp-leash reap" if ending == "sessions close" else f"{ending} {lease['leaseId']}")
    assert daemon.wait_for_exit(0) and machine.list_leases() == []


def test_reap_without_a_keeper_applies_the_timeout(machine):
    open_session(machine, *SHORT_LINGER).run("prompt", build_daemon_prompt(machine, "daemon"))
    daemon, [lease] = machine.wait_for_process("daemon"), machine.list_leases()
    processes = [machine.open_process(lease[key]) for key in ("rootPid", "keeperPid", "ownerPid")]
    for process in processes:
        process.stop()
    for process in processes:
        process.kill()
    os.utime(get_record_path(machine), (0, 0))
    machine.run("acp-leash reap")
    assert daemon.wait_for_exit(0)


def test_retention_expires_only_after_the_last_adapter(machine):
    acpx = open_session(machine, *SHORT_LINGER)
    acpx.prompt_and_wait_for_ttl(build_daemon_prompt(machine, "daemon"))
    daemon = machine.wait_for_process("daemon")
    keeper = machine.open_process(get_parent_pid(daemon.pid))
    keeper.stop()  # under load, acpx can take longer than the retention to start an adapter
    acpx.run("--ttl", "0", "prompt", "hello")
    keeper.send_signal(signal.SIGCONT)
    assert not daemon.wait_for_exit(RETENTION_SECONDS + 1)

    # After SIGKILL acpx does not write the record, whose age therefore exceeds the retention.
    [lease] = [x for x in machine.list_leases() if x["state"] == "open"]
    kill_time = time.monotonic()
    machine.open_process(lease["ownerPid"]).kill()
    assert daemon.wait_for_exit() and time.monotonic() - kill_time >= RETENTION_SECONDS / 2
    assert wait_for_cleanup(machine)
    assert json.loads(get_record_path(machine).read_text())["closed"] is False


def test_record_of_many_megabytes_is_read_as_open(machine):
    acpx = open_session(machine)
    record = json.loads((path := get_record_path(machine)).read_text())
    path.write_text(json.dumps(record | {"title": '\n  "closed": false,' * 500_000}))
    retain_daemon(machine, acpx)
    assert path.stat().st_size > 10**7
    acpx.run("sessions", "close")
    assert wait_for_cleanup(machine)


def test_exec_inside_an_open_session_retains_nothing(machine):
    acpx = open_session(machine, "--linger", "0.5")  # the daemon is new enough to count as a hook
    inner_command = shlex.join([*acpx.prefix, "exec", build_daemon_prompt(machine, "inner")])
    (script := machine.home / "inner.sh").write_text(f"{inner_command} >/dev/null && touch done")
    acpx.run("prompt", f"spawn sh {script}")
    wait_until((machine.home / "done").exists)
    wait_until(lambda: "inner" not in get_process_names(machine.list_processes()))
    dispositions = [x for lease in machine.list_leases("log") for x in lease["fates"]]
    assert "inner" in {disposition["name"] for disposition in dispositions}


@pytest.mark.parametrize(
    ("lock_ages", "is_retained"),
    [([0], True), ([10**6], False), ([0, 10**6], True), ([0, 0], False)],
    ids=["own lock", "reused PID", "own lock and reused PID", "ambiguous"],
)
def test_only_a_single_lock_that_the_parent_wrote_names_the_session(
    machine, lock_ages, is_retained
):
    for directory in ("queues", "sessions"):
        (machine.home / ".acpx" / directory).mkdir(parents=True)
    (machine.home / ".acpx/queues/directory.lock").mkdir()
    for index, age_seconds in enumerate(lock_ages):
        lock = {"pid": os.getpid(), "sessionId": str(index), "queueDepth": 0}
        (path := machine.home / f".acpx/queues/{index}.lock").write_text(json.dumps(lock, indent=2))
        os.utime(path, (time.time() - age_seconds,) * 2)
        record = json.dumps({"closed": False, "messages": []}, indent=2)
        (machine.home / f".acpx/sessions/{index}.json").write_text(record)
    command = [LEASH, "run", "--", "setsid", "-f", *machine.build_sleep_command("daemon").split()]
    assert machine.start(command).wait(TIMEOUT_SECONDS) == 0
    assert len(machine.list_leases()) == is_retained
