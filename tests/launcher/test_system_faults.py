"""On an unusual or faulty system a launch succeeds, or fails with one line and leaks nothing."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from leash_launcher import LeashError, State, launch
from leash_process import get_epoch_ms
from support import LEASH, PYTHON, TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway, RpcError
from support.leash import has_error_line
from support.processes import list_pids, wait_until, wait_until_readable

SESSION_KEY, OTHER_SESSION_KEY = "agent:a:acp:1", "agent:a:acp:2"
DAY_MS = 24 * 3600 * 1000

RUN_WITHOUT_BUILT_IN_HASHES = """
import runpy, sys
sys.modules.update(_sha2=None, _sha256=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_command_hash_is_computed_without_built_in_sha256(check_output):
    command = [sys.executable, "-c", RUN_WITHOUT_BUILT_IN_HASHES, LEASH]
    assert check_output(*command, "run", "echo", "hi") == "hi"
    executable = check_output(*command, "wrap", "a", "--", "echo")
    assert check_output(PYTHON, "-IS", "-c", RUN_WITHOUT_BUILT_IN_HASHES, executable, "hi") == "hi"
    rows = json.loads(check_output(*command, "ps", "--all", "--json"))
    assert [row["commandHash"] for row in rows] == [hashlib.sha256(b"echo\0hi").hexdigest()] * 2


HOLD_WRITE_LOCK = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], timeout=20, isolation_level=None)
connection.execute("BEGIN IMMEDIATE")
print("locked", flush=True)
sys.stdin.read()
"""


def start_lock_holder(leash):
    """Return a handle to a stopped process that holds the write lock of leases.db."""
    command = [PYTHON, "-c", HOLD_WRITE_LOCK, leash.state_directory / "leases.db"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder = leash.process_monitor.open_process(leash.process_monitor.enter_context(process).pid)
    assert process.stdout.readline() == b"locked\n"
    holder.stop()
    return holder


def test_commands_do_not_wait_for_locked_database(leash, check_output):
    executable = check_output(LEASH, "wrap", "a", "--", "echo")
    holder = start_lock_holder(leash)
    assert check_output(LEASH, "run", "echo", "hi") == check_output(executable, "hi") == "hi"
    with State() as state, launch(state, ["echo", "hi"]) as started:
        assert started.process.stdout.read(3) == b"hi\n"
    closed_tree = leash.start_tree("ignore-term", "daemon")
    orphaned_tree = leash.start_tree("ignore-term", "daemon")
    assert leash.run_json("close", closed_tree.lease_id)[0]["state"] == "closed"
    assert closed_tree.wait_for_keeper_exit()
    orphaned_tree.kill_owner_and_wrapper()
    leash.run_json("reap")
    assert orphaned_tree.wait_for_keeper_exit()
    holder.kill()
    leash.run_json("reap")
    assert [lease.state for lease in leash.list_leases()] == ["closed"] * 5


def test_serve_does_not_wait_for_locked_database(leash):
    command, keys = build_agent_command(), [f"{OTHER_SESSION_KEY}{index}" for index in range(5)]
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session(SESSION_KEY, command)
        holder = start_lock_holder(leash)
        ensure_ids = [
            gateway.send("ensureSession", sessionKey=key, agentId="a", command=command)
            for key in keys
        ]
        close_id = gateway.send("closeSession", sessionKey=SESSION_KEY)
        assert len({gateway.read_response(each)["leaseId"] for each in ensure_ids}) == 5
        assert gateway.read_response(close_id)["state"] == "closed"
        holder.kill()
        assert sorted(row["sessionKey"] for row in leash.run_json("ps")) == keys


@pytest.mark.parametrize("key", [SESSION_KEY, OTHER_SESSION_KEY], ids=["running", "new"])
def test_serve_writes_to_recreated_state_directory(leash, key):
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command())
        shutil.rmtree(leash.state_directory)
        leash("run", "true", check=True)
        if key == OTHER_SESSION_KEY:
            lease_id = gateway.ensure_session(key, build_agent_command())["leaseId"]
            assert leash.run_json("verify", lease_id)["verdict"] == "running"
        try:
            gateway.run_turn(key, "remember")
        except RpcError as error:  # it may reject a session whose row has been deleted
            assert key == SESSION_KEY
            assert error.kind in ("store_failed", "not_running")
            return
        with Gateway(leash.state_directory) as reader:
            history = reader.call("sessions.history", sessionKey=key, requesterSessionKey=key)
        assert [message["text"] for message in history["messages"]] == ["remember"] * 2


@pytest.mark.private
def test_leases_of_killed_containers_are_archived_and_expire(leash, process_monitor):
    def start_container(key):
        """EOF on the returned Popen's stdin kills every process of the container."""
        command = [
            *("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@" & read _', "sh"),
            *leash.build_prefix("--grace", "60", "--session", key),
            *process_monitor.build_tree_command("ignore-term"),
        ]
        container = process_monitor.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        adapter = process_monitor.accept_process()
        [lease_id] = [lease.lease_id for lease in leash.list_leases() if lease.session_key == key]
        return container, adapter, lease_id

    _, adapter, running_id = start_container("running")
    killed_ids = []
    for key in ("six days old", "eight days old"):
        container, _, lease_id = start_container(key)
        container.communicate(timeout=TIMEOUT_SECONDS)
        killed_ids.append(lease_id)
    leash.run_json("reap")
    assert os.listdir(leash.state_directory / "leases") == [running_id]  # each launch reads these

    for lease_id, age_days in zip([running_id, *killed_ids], (8, 6, 8), strict=True):
        leash.edit_lease(lease_id, started_at=get_epoch_ms() - age_days * DAY_MS)
    leash.run_json("reap")
    assert {lease.session_key for lease in leash.list_leases()} == {"running", "six days old"}
    assert adapter.is_unsignalled()


@pytest.mark.parametrize("entry_point", ["run", "wrap", "serve"])
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_upgrade_is_detected_with_unchanged_mtimes_and_sizes(
    leash, installation, check_output, entry_point
):
    def install_release(variable_prefix):
        """Rename the lease variable, and set each mtime to 1, as Nix does."""
        source_path = installation / "leash_process/__init__.py"
        source = source_path.read_text()
        source_path.write_text(re.sub(r"\w+(?=_ACPX_LEASE_ID)", variable_prefix, source))
        shutil.rmtree(source_path.with_name("__pycache__"), ignore_errors=True)
        for path in installation.rglob("*"):
            os.utime(path, (1, 1))

    def read_variable_prefixes():
        if entry_point == "serve":
            with Gateway(leash.state_directory, env=leash.env) as gateway:
                gateway.ensure_session(SESSION_KEY, build_agent_command())
                adapter_pid = gateway.run_turn(SESSION_KEY, "pid")
                environment = check_output("cat", f"/proc/{adapter_pid}/environ")
                gateway.call("closeSession", sessionKey=SESSION_KEY)
        else:
            command = [executable] if entry_point == "wrap" else [LEASH, "run", "env"]
            environment = check_output(*command, env=leash.env)
        return set(re.findall(r"(\w+)_ACPX_LEASE_ID=", environment))

    install_release("ORIGINAL")
    executable = check_output(LEASH, "wrap", "a", "--", "env", env=leash.env)
    assert read_variable_prefixes() == {"ORIGINAL"}
    install_release("UPGRADED")
    assert read_variable_prefixes() == {"UPGRADED"}


@pytest.mark.private
@pytest.mark.parametrize("arguments", [["run", "echo", "ran"], ["ps"]], ids=["run", "ps"])
def test_user_without_home_or_passwd_entry_gets_error(tmp_path, arguments):
    command = ["unshare", "--map-user=1234567", LEASH, *arguments]
    options = {"env": {"PATH": os.environ["PATH"]}, "cwd": tmp_path, "timeout": TIMEOUT_SECONDS}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert has_error_line(result, 125, "HOME")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.private
@pytest.mark.parametrize("interface", ["run", "launch"])
def test_portable_backend_on_noexec_mount_runs_or_fails_cleanly(
    leash, tmp_path, monkeypatch, interface
):
    (directory := leash.state_directory).mkdir()
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", "noexec,mode=700", "x", directory])
    monkeypatch.setenv("ACP_LEASH_BACKEND", "portable")
    initial_pids, marker = list_pids(), tmp_path / "started"
    adapter = ["sh", "-c", 'sleep 600 >&- 2>&- & : > "$0"; echo ready', str(marker)]
    if interface == "run":
        result = leash("run", "--", *adapter, env=os.environ)
        has_run = (result.returncode, result.stdout) == (0, "ready\n")
        assert not has_run or re.fullmatch(r"acp-leash: ended \w+ \(PID \d+\)\n", result.stderr)
        assert has_run or has_error_line(result, 125, str(directory))
    else:
        try:
            with State() as state, launch(state, adapter) as started:
                has_run = started.process.stdout.readline() == b"ready\n"
        except LeashError as error:
            has_run = False
            assert str(directory) in str(error)
            assert "\n" not in str(error)
    assert marker.exists() == has_run
    assert wait_until(lambda: list_pids() <= initial_pids)
    assert leash.run_json("ps") == []


# A signal from the test could arrive after the keeper's report. So this preloaded library stops
# the only process that is a subreaper, when it forks the adapter.
STOP_SUBREAPER_AT_FORK = """
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

static void stop(void) {
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    if (is_subreaper) raise(SIGSTOP);
}

__attribute__((constructor)) static void install_handlers(void) { pthread_atfork(HANDLERS); }
"""


@pytest.mark.private
@pytest.mark.needs("gcc")
@pytest.mark.parametrize("handlers", ["stop,0,0", "0,stop,0"], ids=["before fork", "after fork"])
def test_keeper_stopped_at_adapter_fork_fails_launch_and_leaks_nothing(leash, tmp_path, handlers):
    library = str(tmp_path / "stop.so")
    gcc = ["gcc", "-shared", "-fPIC", "-pthread", f"-DHANDLERS={handlers}", "-o", library]
    subprocess.run([*gcc, "-xc", "-"], input=STOP_SUBREAPER_AT_FORK, text=True, check=True)
    with Gateway(leash.state_directory) as gateway:
        initial_pids = list_pids()
        request_id = gateway.send(
            "ensureSession",
            sessionKey=SESSION_KEY,
            agentId="a",
            command=build_agent_command("ignore-term"),
            env={"LD_PRELOAD": library},
        )
        assert wait_until_readable(gateway.process.stdout)
        with pytest.raises(RpcError) as raised:
            gateway.read_response(request_id)
        assert raised.value.kind == "spawn_failed"
        assert wait_until(lambda: list_pids() <= initial_pids)
        assert leash.run_json("ps") == []
        gateway.ensure_session(SESSION_KEY, build_agent_command())
        assert gateway.run_turn(SESSION_KEY, "hi") == "hi"
