"""Invalid input gives one error line and its exit status, and starts or overwrites nothing."""

import sqlite3
import subprocess
from contextlib import closing

import pytest

from leash_launcher import LeashError, State, launch
from support.leash import Leash, has_error_line


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "--", "no-such-adapter"], 127, "no-such-adapter: not found"),
        (["run", "--", "clear\x1b[2J\n"], 127, "clear\\x1b[2J\\n"),
        (["run", "--", "/etc/passwd"], 126, "Permission denied"),
        (["run", "--", "/tmp"], 126, "cannot be executed"),
        (["run"], 125, "no adapter command"),
        (["run", "--grace"], 125, "needs a value"),
        *(
            (["run", "--grace", value, "--", "echo"], 125, "--grace")
            for value in ("x", "-1", "nan", "inf")
        ),
        (["run", "--graze", "1", "--", "echo"], 125, "--graze"),
        (["run", "--spare", "/bin/x", "--", "echo"], 125, "--spare"),
        (["run", "--session", "a\nb", "--", "echo"], 125, "session key"),
        (["wrap", "a/b", "--", "echo"], 125, "slash"),
        (["wrap", "..", "--", "echo"], 125, "NAME"),
        (["wrap", "--", "echo", "x"], 125, "NAME"),
        (["wrap", "a"], 125, "no adapter command"),
        (["wrap", "a", "--", "no-such-adapter"], 127, "not found"),
        (["wrap", "a", "--", "/etc/passwd"], 126, "cannot be executed"),
        (["close", "unknown"], 3, "no lease"),
        (["close"], 125, "required"),
        (["serve", "--max-sessions", "0"], 125, "max_sessions"),
        (["frobnicate"], 125, "frobnicate"),
    ],
)
def test_invalid_arguments_give_one_error_line(leash, arguments, status, message):
    assert has_error_line(leash(*arguments), status, message)
    assert all(lease.has_ended for lease in leash.list_leases())


def test_script_with_missing_interpreter_exits_126(leash, tmp_path):
    (script := tmp_path / "script").write_text("#!/no/such/node\n")
    script.chmod(0o700)
    assert has_error_line(leash("run", "--", script), 126, "interpreter")


def set_newer_format(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")


def overwrite_after_header(path):
    content = path.read_bytes()
    path.write_bytes(content[:100].ljust(len(content), b"\xa5"))


@pytest.mark.parametrize(
    ("modify_database", "message"),
    [
        (lambda path: path.write_bytes(b"not SQLite" * 100), "corrupt"),
        (lambda path: path.write_bytes(b""), "corrupt"),
        (overwrite_after_header, "corrupt"),
        (set_newer_format, "upgrade"),
    ],
    ids=["not SQLite", "empty", "overwritten pages", "newer format"],
)
@pytest.mark.parametrize("directory_name", ["state", "unlocked"])
def test_unreadable_database_is_reported_and_not_modified(
    tmp_path, process_monitor, directory_name, modify_database, message
):
    """An error whose text contains "locked" must not be classified as SQLITE_BUSY."""
    leash = Leash(tmp_path / directory_name, process_monitor)
    leash("ps")
    modify_database(path := leash.state_directory / "leases.db")
    original_content = path.read_bytes()
    for command in (["run", "--", "echo", "ran"], ["ps"], ["reap"]):
        assert has_error_line(leash(*command), 125, "leases.db", message)
    assert path.read_bytes() == original_content


def test_corrupt_database_raises_error_with_sqlite_code(tmp_path):
    State(directory := tmp_path / "unlocked").close()
    (directory / "leases.db").write_bytes(b"not SQLite" * 100)
    with pytest.raises(LeashError, match="it is corrupt") as raised:
        State(directory)
    assert raised.value.code == sqlite3.SQLITE_NOTADB


@pytest.mark.private
@pytest.mark.parametrize("lease_count", [0, 1])
@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_unwritable_state_directory_starts_nothing(leash, lease_count, fault):
    (directory := leash.state_directory).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "x", directory], check=True)
    if lease_count:
        leash("run", "true")
        leash("ps")
    if fault == "read-only":
        subprocess.run(["mount", "-o", "remount,ro", directory], check=True)
    else:
        subprocess.run(["cp", "--sparse=never", "/dev/zero", directory], capture_output=True)
    assert has_error_line(leash("run", "--", "echo", "ran"), 125, str(directory))
    subprocess.run(["mount", "-o", "remount,rw,size=16m", directory], check=True)
    assert len(leash.list_leases()) == lease_count


def test_world_writable_state_directory_is_rejected(leash):
    leash.state_directory.mkdir()
    leash.state_directory.chmod(0o777)
    assert has_error_line(leash("run", "--", "echo", "ran"), 125, "another user")
    assert not any(leash.state_directory.iterdir())


def test_non_utf8_state_directory_is_rejected(leash, tmp_path):
    directory = tmp_path / "bytes\udcff"
    assert has_error_line(leash("run", "--state-dir", directory, "echo", "ran"), 125, "not UTF-8")
    assert not directory.exists()


def test_lease_flag_without_instance_flag_is_rejected(leash):
    executable = leash("wrap", "a", "--", "echo").stdout.strip()
    command = [executable, "--openclaw-acpx-lease-id", "L"]
    assert has_error_line(subprocess.run(command, capture_output=True, text=True), 125, "both")


def test_launch_rejects_string_for_spare_list(leash):
    with State() as state, pytest.raises(LeashError, match="spare"):
        launch(state, ["true"], spare="vite").close()
    assert leash.list_leases() == []


@pytest.mark.parametrize("command", [[], ["run"], ["wrap"], ["ps"], ["close"], ["serve"]], ids=str)
def test_help_prints_usage_and_creates_no_state_directory(leash, command):
    result = leash(*command, "--help")
    assert result.returncode == 0
    assert result.stdout.startswith(" ".join(["usage: acp-leash", *command]))
    assert not leash.state_directory.exists()
