"""The commands, the launcher and the store."""

import ctypes
import os
import subprocess
from contextlib import ExitStack

import pytest

from leash_launcher import LeashError, State, launch
from leash_launcher.store.leases import RETENTION_MS, KeyInUseError
from leash_process import system
from leash_process.model.identity import Identity
from leash_process.model.report import Report
from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.leash import add_ended_leases, has_error_line
from support.windows_processes import wait_until

NOOP_COMMAND = [PYTHON, "-ISc", ""]


def test_ps_verify_reap_close_and_log_describe_a_running_tree(
    leash, start_session, unrelated_process
):
    session = start_session("orphan", "new-console")
    [row] = leash.run_json("ps")
    assert (row["verdict"], row["program"]) == ("running", "python.exe")
    assert {process["pid"]: process["role"] for process in row["processes"]} == {
        session.front.pid: "front",
        session.keeper.pid: "keeper",
        **{member.pid: "descendant" for member in session.members.values()},
        session.members["adapter"].pid: "adapter",
    }
    assert "[adapter]" in leash("ps", encoding="utf-8").stdout
    assert False not in [check["passed"] for check in leash.run_json("verify", "k")["evidence"]]
    assert [outcome["action"] for outcome in leash.run_json("reap")] == ["skipped"]
    assert all(member.is_unsignalled() for member in session.members.values())
    pids = {member.pid for member in session.members.values()}
    assert pids < set(leash.run_json("close", "k")[0]["endedPids"])
    assert {entry["pid"] for entry in leash.run_json("log", "k")[0]["fates"]} == pids


@pytest.mark.parametrize("name", ["agent:a:acp:1", "con", "a?*", "..\\x"])
def test_close_of_an_invalid_file_name_finds_no_lease(leash, name):
    leash("run", "--", *NOOP_COMMAND)
    assert has_error_line(leash("close", name), 3, "no lease")


def test_lease_with_the_pid_of_an_unrelated_process_signals_nothing(
    leash, start_session, unrelated_process
):
    session = start_session()
    session.front.kill()
    session.keeper.kill()
    assert session.get_survivor_names() == []
    with State() as state:
        start_ticks = state.files.read_lease(session.lease_id).report.root.start_ticks
        stale = Identity(unrelated_process.pid, start_ticks)
        entries = Report(root=stale, keeper=stale, adapter=stale).encode()
        state.files.append_entries(session.lease_id, entries)
    assert leash.run_json("close", "k")[0]["endedPids"] == []


def test_wrap_rewrites_an_executable_that_is_running(leash, start_session):
    path = leash("wrap", "w", "--session", "k", "--", PYTHON).stdout.strip()
    session = start_session(prefix=[path, "--openclaw-run-configured"])
    assert leash("wrap", "w", "--", PYTHON, "-ISc", "print('new')").stdout.strip() == path
    assert subprocess.check_output([path], text=True) == "new\n"
    session.owner.kill()
    assert session.get_survivor_names() == []


def test_launch_closes_its_lease_on_exit_from_the_context(leash, process_monitor):
    command = process_monitor.build_tree_command("orphan")
    with State() as state, launch(state, command, session_key="k") as launched:
        members = process_monitor.accept_tree("orphan").values()
        assert leash.run_json("verify", "k")["verdict"] == "running"
        with pytest.raises(KeyInUseError):
            launch(state, NOOP_COMMAND, session_key="k", exclusive=True)
    assert (launched.lease.state, launched.lease.cause) == ("closed", "asked to end")
    assert all(member.wait_for_exit(0) for member in members)
    assert not os.listdir(state.files.directory)


@pytest.mark.parametrize(
    ("command", "options", "status"),
    [(["no-such"], {}, 127), (NOOP_COMMAND, {"cwd": "/no/where"}, 125)],
)
def test_failed_spawn_leaves_no_open_lease(leash, command, options, status):
    with State() as state, pytest.raises(LeashError) as caught:
        launch(state, command, **options)
    assert caught.value.status == status
    assert [lease.state for lease in leash.list_leases()] == ["closed"]


def test_lease_is_locked_until_both_front_and_keeper_have_exited(leash, start_session):
    session = start_session(options=["--grace", "600"])
    session.front.kill()
    assert leash.get_lease(session.lease_id).is_locked
    session.keeper.kill()
    assert not leash.get_lease(session.lease_id).is_locked


def test_launch_succeeds_while_the_wrapper_is_being_renamed(leash):
    """A rename holds a handle with delete access, as `lock_file` does."""
    leash("run", "--", *NOOP_COMMAND)
    with State() as state:
        path = f"{state.wrapper_root}/acp-leash-wrapper"
    with open(path, "rb", opener=system.syscalls.open) as file:
        system.lock_file(file.fileno())
        assert (
            subprocess.call([LEASH, "run", "--", *NOOP_COMMAND], timeout=TIMEOUT_SECONDS * 3) == 0
        )


def test_runtime_refresh_succeeds_while_a_wrap_script_is_being_renamed(leash):
    script_path = leash("wrap", "w", "--", PYTHON).stdout.strip().removesuffix(".exe")
    (leash.state_directory / "wrappers/acp-leash-wrapper").unlink()
    with open(script_path, "rb", opener=system.syscalls.open) as file:
        system.lock_file(file.fileno())
        result = leash("run", "--", *NOOP_COMMAND)
    assert (result.returncode, result.stderr) == (0, "")


def test_store_is_created_while_another_launch_opens_its_new_link(leash, monkeypatch):
    def link_and_open(source, target, link=os.link):
        link(source, target)
        stack.callback(os.close, os.open(target, os.O_RDONLY))  # no FILE_SHARE_DELETE, as in SQLite

    monkeypatch.setattr(os, "link", link_and_open)
    with ExitStack() as stack, State() as state:
        assert state.instance_id


def test_ten_first_launches_at_once(leash):
    script = "import os; print(os.environ['OPENCLAW_GATEWAY_INSTANCE_ID'])"
    command = [LEASH, "run", "--", PYTHON, "-ISc", script]
    with ExitStack() as stack:
        processes = (subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(10))
        launches = list(map(stack.enter_context, processes))
        instance_ids = {p.communicate(timeout=TIMEOUT_SECONDS * 3)[0] for p in launches}
    assert [process.returncode for process in launches] == [0] * 10 and len(instance_ids) == 1
    assert [lease.state for lease in leash.list_leases()] == ["closed"] * 10


def test_run_expires_old_leases(leash):
    add_ended_leases(leash.state_directory, 5, age_ms=RETENTION_MS * 2)
    leash("run", "--", *NOOP_COMMAND)
    assert wait_until(lambda: len(leash.list_leases()) == 1)


def test_default_state_directory_is_under_local_app_data(leash, tmp_path):
    env = leash.env | {"LOCALAPPDATA": str(tmp_path), "ACP_LEASH_STATE_DIR": ""}
    assert leash("run", "--", *NOOP_COMMAND, env=env).returncode == 0
    assert (tmp_path / "acp-leash/leases.db").exists()


def test_state_directory_writable_by_everyone_is_refused(leash):
    leash.state_directory.mkdir()
    descriptor, advapi32 = ctypes.c_void_p(), ctypes.windll.advapi32
    convert = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert convert("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert advapi32.SetFileSecurityW(str(leash.state_directory), 4, descriptor)
    assert has_error_line(leash("ps"), 125, "another user can write")
