"""A lease is written before its adapter starts, records the outcome, and later expires."""

import json
import os
import re
import subprocess
import sys

import pytest

from leash_launcher import LeashError, State, __version__, launch
from leash_launcher.lease import LeaseState
from leash_launcher.store.leases import MAX_ENDED_LEASES, RETENTION_MS, KeyInUseError
from support import LEASH, REPOSITORY_ROOT, TIMEOUT_SECONDS
from support.leash import add_ended_leases
from support.processes import list_pids, wait_until


def test_launch_records_ids_pids_and_exit_status(leash):
    script = "echo $$ $OPENCLAW_ACPX_LEASE_ID $OPENCLAW_GATEWAY_INSTANCE_ID; cat"
    with State() as state, launch(state, ["sh", "-c", script], session_key="k") as started:
        group_id, lease_id, instance_id = started.process.stdout.readline().decode().split()
        [row] = leash.run_json("ps")
        expected = {
            "leaseId": lease_id,
            "gatewayInstanceId": instance_id,
            "sessionKey": "k",
            "rootPid": started.process.pid,
            "processGroupId": int(group_id),
            "state": "open",
        }
        assert expected.items() <= row.items()
        assert expected.items() <= started.lease.as_json().items()
        assert row["wrapperPath"].startswith(row["wrapperRoot"] + "/")
        assert re.fullmatch("[0-9a-f]{64}", row["commandHash"])
    assert (started.lease.state, started.lease.exit_status) == ("closed", 143)


def test_lease_has_every_documented_field(leash):
    with State() as state, launch(state, ["sh", "-c", "exit 3"]) as started:
        started.process.wait(TIMEOUT_SECONDS)
    assert (started.lease.exit_status, started.lease.cause) == (3, "adapter exited")
    [row] = leash.run_json("ps", "--all")
    manual = (REPOSITORY_ROOT / "docs/leases.md").read_text()
    table = manual.partition("## Fields")[2].partition("## ")[0]
    first_column = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    fields = re.findall(r"`(\w+)`", first_column)
    assert "exitStatus" in fields
    for field in fields:
        value = getattr(started.lease, re.sub("([A-Z])", r"_\1", field).lower())
        assert json.loads(json.dumps(value)) == row[field], field


def test_session_key_may_be_longer_than_a_file_name():
    key = "k" * 300
    with State() as state:
        with launch(state, ["cat"], session_key=key, exclusive=True) as started:
            assert state.store.get_lease(key) is None  # the commands try it as a lease id first
            assert state.store.list_by_prefix(key) == []
            assert state.store.get_latest_lease(key).lease_id == started.lease.lease_id
            with pytest.raises(KeyInUseError):
                launch(state, ["cat"], session_key=key, exclusive=True)
        lease = state.store.get_latest_lease(key)
        assert (lease.lease_id, lease.session_key) == (started.lease.lease_id, key)
        assert lease.state == "closed"


@pytest.mark.parametrize(
    ("command", "options", "status"),
    [(["no-such-adapter"], {}, 127), (["/tmp"], {}, 126), (["true"], {"cwd": "/no/where"}, 125)],
    ids=["not found", "not executable", "missing cwd"],
)
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_failed_spawn_leaves_no_open_lease_or_descriptor(leash, command, options, status):
    with State() as state:
        initial_fds = os.listdir("/proc/self/fd")
        with pytest.raises(LeashError) as raised:
            launch(state, command, **options)
        assert raised.value.status == status
        assert os.listdir("/proc/self/fd") == initial_fds
    assert [lease.state for lease in leash.list_leases()] == ["closed"]


def test_arguments_and_environment_are_not_stored(leash):
    leash("run", "--", "true", "--token=hunter2", env=leash.env | {"KEY": "hunter2"})
    paths = [path for path in leash.state_directory.rglob("*") if path.is_file()]
    assert [path for path in paths if b"hunter2" in path.read_bytes()] == []
    assert leash.state_directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_50_concurrent_first_launches_share_one_instance_id(leash):
    command = [LEASH, "run", "--", "printenv", "OPENCLAW_GATEWAY_INSTANCE_ID"]
    fronts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(50)]
    instance_ids = {front.communicate(timeout=TIMEOUT_SECONDS * 3)[0] for front in fronts}
    assert [front.returncode for front in fronts] == [0] * 50
    assert len(instance_ids) == 1
    assert [lease.state for lease in leash.list_leases()] == ["closed"] * 50


# Usage: CALL_INDEX INTERFACE COMMAND... The launcher sends itself SIGKILL before that system call.
LAUNCH_AND_CRASH = """
import os, signal, subprocess, sys
import leash_launcher.launching, leash_launcher.run
from leash_controller.main import main
from leash_launcher import State, launch

SYSTEM_CALLS = "open flock write execute fork fork_exec pipe poll read close".split()
call_index, interface, *command = sys.argv[1:]
remaining_count, launcher_pid = int(call_index), os.getpid()

def count_call(frame, event, function):
    global remaining_count
    is_traced = frame.f_globals.get("__name__", "").startswith(("leash_", "subprocess"))
    if event == "c_call" and is_traced and function.__name__ in SYSTEM_CALLS:
        remaining_count -= os.getpid() == launcher_pid
        if remaining_count == 0:
            os.kill(launcher_pid, signal.SIGKILL)

sys.setprofile(count_call)
main(["run", "--", *command]) if interface == "run" else launch(State(), command)
"""


@pytest.mark.private
@pytest.mark.slow
@pytest.mark.parametrize("interface", ["run", "launch"])
def test_launcher_killed_at_any_system_call_leaves_no_unleased_process(leash, tmp_path, interface):
    leash("run", "true")
    initial_pids, ids_path = list_pids(), tmp_path / "lease-ids"
    script = f"echo $OPENCLAW_ACPX_LEASE_ID >> {ids_path}"
    adapter = ["sh", "-c", script if interface == "run" else f"{script}; exec sleep 100"]
    for call_index in range(1, 200):
        command = [sys.executable, "-c", LAUNCH_AND_CRASH, str(call_index), interface, *adapter]
        result = subprocess.run(command)
        wait_until(lambda: list_pids() <= initial_pids)
        leash.run_json("reap")
        assert all(lease.has_ended for lease in leash.list_leases())
        if result.returncode == 0:
            break
    assert result.returncode == 0
    assert call_index > 10
    assert set(ids_path.read_text().split()) <= {lease.lease_id for lease in leash.list_leases()}


def test_ended_leases_expire_by_age_and_by_count(leash):
    def reap_and_list_ids():
        leash.run_json("reap")
        return [lease.lease_id for lease in leash.list_leases()]

    tree = leash.start_tree("exit-on-term")
    leash.edit_lease(tree.lease_id, started_at=1)
    add_ended_leases(leash.state_directory, 5, age_ms=RETENTION_MS + 1000)
    assert reap_and_list_ids() == [tree.lease_id]
    ended_ids = add_ended_leases(leash.state_directory, MAX_ENDED_LEASES + 5)
    assert reap_and_list_ids() == [tree.lease_id, *ended_ids[5:]]


@pytest.mark.parametrize("entry_point", ["run", "wrap"])
def test_launch_expires_and_reaps_leases_in_background(leash, entry_point):
    command = [LEASH, "run", "true"]
    if entry_point == "wrap":
        command = [leash("wrap", "t", "true").stdout.strip()]
    add_ended_leases(leash.state_directory, 5, age_ms=RETENTION_MS * 2)
    subprocess.run(command, check=True)
    assert wait_until(lambda: len(leash.list_leases()) == 1)
    tree = leash.start_tree("ignore-term", "daemon")
    tree.kill_owner_and_wrapper()
    subprocess.run(command, check=True)
    assert tree.wait_for_keeper_exit()
    assert wait_until(lambda: leash.get_lease(tree.lease_id).state == "closed")


def test_ended_lease_keeps_its_state(leash):
    leash("run", "true")
    with State() as state:
        [lease] = state.store.list_all_leases()
        state.store.record_state(lease, LeaseState.CLOSED)
        for is_archived in (False, True):
            assert (state.files.list_ids() == []) == is_archived
            for new_state in (LeaseState.LOST, LeaseState.CLOSING, LeaseState.OPEN):
                state.store.record_state(lease, new_state)
                assert state.store.get_lease(lease.lease_id).state == "closed"
            state.store.expire_leases()


def test_state_directory_precedence_is_option_variable_xdg_home(leash, tmp_path):
    home_env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    xdg_env = home_env | {"XDG_STATE_HOME": f"{tmp_path}/xdg"}
    leash("ps", env=home_env)
    leash("ps", env=xdg_env)
    leash("ps", env=xdg_env | {"ACP_LEASH_STATE_DIR": f"{tmp_path}/variable"})
    leash("--state-dir", tmp_path / "before", "run", "true")
    leash("run", f"--state-dir={tmp_path}/after", "true")
    directories = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("leases.db")}
    assert directories == {".local/state/acp-leash", "xdg/acp-leash", "variable", "before", "after"}


def test_version_option_prints_package_version(leash):
    assert leash("--version").stdout == f"acp-leash {__version__}\n"
