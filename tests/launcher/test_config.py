"""`config.toml` gives defaults for the options of `run` and of the executables of `wrap`."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from leash_launcher import State, launch
from leash_process.model.policy import POLICY_OPTIONS
from support import TIMEOUT_SECONDS
from support.escape_matrix import start_owner
from support.leash import has_error_line

CONTENT = '# café\nspare = ["indexer", "naïve"]\ngrace = 2.5\nlinger = 3\n'
POLICY = "--grace=2.5/--linger=3.0/--spare=indexer/--spare=naïve"
LEASE_FLAGS = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]


@pytest.fixture
def config_path(tmp_path):
    (directory := tmp_path / "config/acp-leash").mkdir(parents=True)
    return directory / "config.toml"


def get_latest_policy(leash):
    return str(max(leash.list_leases(), key=lambda lease: lease.started_at).policy)


def run_and_get_policy(leash, *flags, **options):
    result = leash("run", *flags, "--", "true", **options)
    assert (result.returncode, result.stderr) == (0, "")
    return get_latest_policy(leash)


VARIANTS = {
    "plain": CONTENT.encode(),
    "byte order mark": CONTENT.encode("utf-8-sig"),
    "CRLF": CONTENT.replace("\n", "\r\n").encode(),
    "byte order mark and CRLF": CONTENT.replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": CONTENT.rstrip().encode(),
    "blank lines, tabs and trailing spaces": CONTENT.replace("\n", "  \n\n\t").encode(),
    "multi-line array": CONTENT.replace('"]', '", # comment\n]').replace('"', "'").encode(),
    "quoted numbers": CONTENT.replace("2.5", '"2.5"').encode(),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_file_is_read_as_editors_save_it(leash, config_path, content):
    config_path.write_bytes(content)
    assert run_and_get_policy(leash) == POLICY


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"# grace = 2\n"])
def test_file_without_keys_changes_nothing(leash, config_path, content):
    config_path.write_bytes(content)
    assert run_and_get_policy(leash) == ""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--grace=0", "--spare=b"], "--grace=0.0/--linger=3.0/--spare=a/--spare=b"),
        (["--spare=none"], "--grace=2.0/--linger=3.0/--spare=none"),
    ],
)
def test_flags_add_to_spare_and_override_the_rest(leash, config_path, flags, expected):
    config_path.write_text('spare = ["a"]\ngrace = 2\nlinger = 3\n')
    assert run_and_get_policy(leash, *flags) == expected


def test_limits_are_combined_with_flags(leash, config_path):
    config_path.write_text('max_memory = "2G"\nmax_processes = 500\n')
    policy = run_and_get_policy(leash, "--max-processes=600")
    assert policy == f"--max-memory={2 * 1024**3}/--max-processes=600"


@pytest.mark.parametrize("option", POLICY_OPTIONS)
@pytest.mark.parametrize("value", ["true", "-1", '"x"', "[1]", "{ a = 1 }", "2027-01-01", "nan"])
def test_bad_value_is_an_error_that_names_file_and_key(leash, config_path, option, value):
    key = option.removeprefix("--").replace("-", "_")
    config_path.write_text(f"{key} = {value}\n")
    assert has_error_line(leash("run", "echo", "ran"), 125, f"{config_path}: {key} takes")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'max-memory = "2G"', ": unknown key 'max-memory'; the keys are grace,"),
        (b"[run]\ngrace = 2", ": unknown key 'run'"),
        (b'"\\u001b[2J" = 1', ": unknown key '\\x1b[2J'"),
        (b'spare = "indexer"', ": spare takes a list of names, such as ['indexer']"),
        (b"grace = 1\nmax_memory = 2G\n", ", line 2: invalid TOML"),
        (b"grace = 1\ngrace = 2", ", line 2: invalid TOML"),
        ("\ngrace =\u00a02".encode(), ", line 2: invalid TOML"),
        (b"grace = 1\rlinger = 2\r", ", line 1: invalid TOML"),
        (b'max_processes = ""', ": max_processes takes a number"),
        (b'\n\nspare = ["a"', ", line 3: invalid TOML"),
        ("spare = [\u201ca\u201d]".encode(), ", line 1: invalid TOML"),
        (CONTENT.encode("utf-16"), ", line 1: not UTF-8"),
        (f"\n{CONTENT}".encode("cp1252"), ", line 2: not UTF-8"),
    ],
)
def test_invalid_file_is_an_error_that_names_the_cause(leash, config_path, content, expected):
    config_path.write_bytes(content)
    assert has_error_line(leash("run", "echo", "ran"), 125, f"{config_path}{expected}")
    assert leash.list_leases() == []


def test_unreadable_file_is_an_error(leash, config_path):
    config_path.mkdir()
    assert has_error_line(leash("run", "echo", "ran"), 125, f"cannot read {config_path}")


@pytest.mark.parametrize("config_home", ["", "relative"])
def test_default_directory_is_below_home(leash, tmp_path, config_home):
    (directory := tmp_path / ".config/acp-leash").mkdir(parents=True)
    (directory / "config.toml").write_text(CONTENT)
    env = leash.env | {"XDG_CONFIG_HOME": config_home}
    assert run_and_get_policy(leash, env=env | {"HOME": str(tmp_path)}) == POLICY
    assert run_and_get_policy(leash, env=env | {"HOME": os.devnull}) == ""


def test_executable_of_wrap_reads_the_file_at_each_start(leash, config_path):
    config_path.write_text("linger = 1\nspare = ['removed']")
    executable = leash("wrap", "a", "--grace=2", "--", "true", check=True).stdout.strip()
    for linger_seconds in (4.0, 5.0):
        config_path.write_text(f"grace = 9\nlinger = {linger_seconds}")
        subprocess.run([executable], check=True, timeout=TIMEOUT_SECONDS)
        assert get_latest_policy(leash) == f"--grace=2.0/--linger={linger_seconds}"


def test_file_applies_when_the_caller_holds_the_lease(leash, config_path, process_monitor):
    executable = leash("wrap", "a", "--grace=0.1", "--", "env", check=True).stdout.strip()
    config_path.write_text("spare = ['process_tree.py']")
    kinds = "exit-on-term", "daemon"
    command = [executable, *LEASE_FLAGS, *process_monitor.build_tree_command(*kinds)]
    owner, front = start_owner(process_monitor, command)
    adapter, daemon = process_monitor.accept_tree(*kinds)
    owner.kill()
    assert adapter.wait_for_termination() and front.wait_for_exit()
    assert daemon.is_unsignalled()


def test_launch_does_not_read_the_file(config_path):
    config_path.write_text("invalid")
    with State() as state, launch(state, ["echo", "ran"]) as started:
        assert started.process.stdout.read() == b"ran\n"


def test_damaged_cache_is_ignored(leash, config_path):
    config_path.write_text(CONTENT)
    run_and_get_policy(leash)
    cache_path = leash.state_directory / "config-cache"
    cache_path.write_bytes(cache_path.read_bytes().rpartition(b"/")[0])
    assert run_and_get_policy(leash) == POLICY


def test_file_is_read_when_the_caller_ignores_sigchld(leash, config_path):
    run_and_get_policy(leash)
    config_path.write_text(CONTENT)
    ignore_sigchld = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    assert run_and_get_policy(leash, preexec_fn=ignore_sigchld) == POLICY


def test_unchanged_file_is_not_parsed_again(leash, config_path):
    def imports_tomllib():
        command = [sys.executable, "-X", "importtime", "-m", "leash_controller", "run", "true"]
        return b"tomllib" in subprocess.run(command, capture_output=True, check=True).stderr

    config_path.write_text(CONTENT)
    assert [imports_tomllib(), imports_tomllib()] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected"),
    [("grase = 1", "unknown key 'grase'"), ("spare = ['sleep', 'sh']", "--spare=sleep --spare=sh")],
)
def test_doctor_reports_the_file_and_runs_its_samples_without_it(
    leash, config_path, content, expected
):
    config_path.write_text(content)
    result = leash.run_doctor()
    checks = json.loads(result.stdout)["checks"]
    [detail] = [check["detail"] for check in checks if check["name"] == "configuration"]
    assert detail.startswith(f"{config_path}: {expected}")
    failures = [check["name"] for check in checks if check["passed"] is False]
    assert (result.returncode, failures) == (
        (1, ["configuration"]) if "unknown" in expected else (0, [])
    )
