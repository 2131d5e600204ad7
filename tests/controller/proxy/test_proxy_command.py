"""`acp-leash proxy` as a command: streams, exit status, options and configuration."""

import json
import subprocess

import pytest

from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.leash import has_error_line
from support.remote_agent import INITIALIZE_RESULT

INITIALIZE = '{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":1}}\n'


@pytest.fixture
def write_config(tmp_path):
    (directory := tmp_path / "config/acp-leash").mkdir(parents=True)
    return (directory / "config.toml").write_text


def run_both(leash, *arguments, **options):
    """Assert that `run` and `proxy` give the same status and output, and return those."""
    results = [leash(name, *arguments, **options) for name in ("run", "proxy")]
    expected, actual = [(x.returncode, x.stdout, x.stderr) for x in results]
    assert actual == expected
    return actual


@pytest.mark.parametrize(
    "script, status",
    [
        ("cat; echo warning >&2; exit 5", 5),
        ("cat >/dev/null; seq -f %0999g 1000", 0),
        ("cat; kill -9 $$", 137),
        ("exit 6", 6),
    ],
)
def test_status_and_streams_are_those_of_run(leash, script, status):
    assert run_both(leash, "--", "sh", "-c", script, input="not JSON\n")[0] == status


@pytest.mark.parametrize("command, status", [("/missing/adapter", 127), ("/etc/passwd", 126)])
def test_command_that_cannot_start_fails_as_under_run(leash, command, status):
    assert run_both(leash, "--", command, input="")[0] == status


def test_adapter_has_the_callers_environment_directory_and_arguments(leash, tmp_path):
    code = """if True:
        import os, sys
        print(ascii(sorted(x for x in os.environ.items() if not x[0].endswith("LEASE_ID"))))
        print(ascii([os.getcwd(), sys.argv[1:], os.umask(0)]))"""
    env = {name: leash.env[name] for name in ("PATH", "ACP_LEASH_STATE_DIR", "XDG_CONFIG_HOME")}
    env |= {"ODD": "\udcff\n=", "EMPTY": "", "PYTHONPATH": "/missing"}
    command = (PYTHON, "-IS", "-c", code, "--idle-timeout", "", "\udcff")
    status, stdout, _ = run_both(leash, "--", *command, input="", env=env, cwd=tmp_path, umask=0o27)
    assert status == 0 and str(tmp_path) in stdout


def test_piped_request_is_answered_into_a_file(leash, tmp_path):
    (tmp_path / "input").write_text(INITIALIZE)
    script = """read line; sleep 0.5; echo '{"id":0,"result":{}}'"""
    for redirection in ('cat input | "$@" >output', '"$@" <input >output'):
        command = ["sh", "-c", redirection, "sh", LEASH, "proxy", "--", "sh", "-c", script]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=TIMEOUT_SECONDS)
        assert json.loads((tmp_path / "output").read_text()) == {"id": 0, "result": {}}


def test_agent_that_closes_its_stdin_still_reaches_the_client():
    command = [LEASH, "proxy", "--", "sh", "-c", "exec <&-; echo closed; sleep 0.5; echo last"]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as proxy:
        assert proxy.stdout.readline() == b"closed\n"
        assert proxy.communicate(b"line\n", TIMEOUT_SECONDS)[0] == b"last\n"


def test_last_line_is_delivered_without_its_newline(leash):
    assert leash("proxy", "--", "cat", input="no newline").stdout.splitlines() == ["no newline"]


def test_unusable_state_directory_has_the_same_result_as_under_run(leash, tmp_path):
    (tmp_path / "file").touch()
    run_both(leash, "--state-dir", tmp_path / "file/state", "--", "cat", input="line\n")


def test_session_key_in_use_has_the_same_result_as_under_run(leash):
    leash.start_tree("ignore-term", options=("--session", "key"))
    run_both(leash, "--session", "key", "--", "cat", input="line\n")


@pytest.mark.parametrize(
    "capabilities", [{}, {"sessionCapabilities": {"close": {}}}, {"loadSession": True}], ids=str
)
def test_agent_without_close_or_resume_is_never_suspended_or_restarted(connect, capabilities):
    link = connect("--idle-timeout", 0.01, stderr=subprocess.PIPE)
    link.initialize(INITIALIZE_RESULT | {"agentCapabilities": capabilities})
    link.run_turn("anchor")
    assert link.agent.is_silent_for(0.3)
    link.run_turn("anchor")
    link.agent.exit(7)
    link.client.expect_eof()
    assert (link.process.wait(), link.process.stderr.read()) == (7, b"")


@pytest.mark.parametrize(
    "configured, options, is_suspended",
    [(0.01, (), True), (0, ("--idle-timeout=0.01",), True), (0.01, ("--idle-timeout", 0), False)],
)
def test_idle_timeout_option_overrides_the_file(
    connect, write_config, configured, options, is_suspended
):
    write_config(f"idle_timeout = {configured}")
    (link := connect(*options)).initialize()
    link.run_turn("anchor")
    if is_suspended:
        link.agent.expect_call("session/close", sessionId="anchor")
    else:
        assert link.agent.is_silent_for(0.3)


def test_run_ignores_idle_timeout_in_the_file_and_refuses_the_option(leash, write_config):
    write_config("idle_timeout = 0.01")
    assert leash("run", "--", "sh", "-c", "sleep 0.1; cat", input="line\n").stdout == "line\n"
    assert has_error_line(leash("run", "--idle-timeout", "1", "--", "cat"), 125, "--idle-timeout")


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "true", '"10m"', "[1]"])
def test_invalid_idle_timeout_is_an_error_that_names_its_source(leash, write_config, value):
    result = leash("proxy", "--idle-timeout", value, "--", "cat", input="")
    assert has_error_line(result, 125, "--idle-timeout takes seconds", value)
    write_config(f"idle_timeout = {value}")
    assert has_error_line(leash("proxy", "--", "cat", input=""), 125, "config.toml: idle_timeout")


@pytest.mark.parametrize(
    "arguments, text",
    [((), "command"), (("--idle-timeout",), "--idle-timeout"), (("--idle", "1", "cat"), "--idle")],
)
def test_invalid_arguments_are_an_error(leash, arguments, text):
    assert has_error_line(leash("proxy", *arguments, input=""), 125, text)


def test_options_of_run_and_of_the_file_reach_the_lease(leash, write_config):
    write_config("grace = 3\nlinger = 4")
    run_both(leash, "--linger", "5", "--spare", "vite", "--session", "key", "--", "cat", input="")
    first, second = leash.list_leases()
    assert (first.session_key, first.policy) == (second.session_key, second.policy)
    assert second.session_key == "key"


def test_unresponsive_adapter_ends_when_the_client_closes_both_pipes(connect):
    """The owner lives on, and the proxy has input that the adapter does not read."""
    (link := connect()).initialize()
    link.client.send_notification("_large", text="x" * 2**20)
    link.process.stdin.close()
    link.process.stdout.close()
    assert link.agent.process.wait_for_exit()
