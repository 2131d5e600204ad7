"""Except for the two ids and the tag, a wrapped adapter starts in the same state as unwrapped."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from leash_launcher import State, launch
from support import LEASH, TIMEOUT_SECONDS

SPECIAL_ARGUMENTS = [b"", b"a b", b"\xff\xfe", b"--", b"--help", b"$(x)", b"'\"\\\n", b"--grace"]
ID_PREFIXES = (b"OPENCLAW_ACPX_LEASE_ID=", b"OPENCLAW_GATEWAY_INSTANCE_ID=")
LEASE_FLAGS = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]


@pytest.fixture(params=["run", "wrap", "lease flags"])
def wrap_command(request, leash_per_backend):
    """A function that returns the argv that runs a command through one entry point."""

    def wrap_command(command):
        if request.param == "run":
            return [LEASH, "run", "--", *command]
        executable = leash_per_backend("wrap", "probe", "--", command[0]).stdout.strip()
        return [executable, *command[1:], *(LEASE_FLAGS if request.param == "lease flags" else [])]

    return wrap_command


@pytest.fixture
def capture_stdout(leash_per_backend):
    """A function that runs a command in a minimal environment, plus `env`."""
    variables = leash_per_backend.env.items()
    base_env = {b"PATH": b"/usr/bin:/bin"} | {
        name.encode(): value.encode() for name, value in variables if name.startswith("ACP_LEASH")
    }

    def capture_stdout(command, env=None, **options):
        options |= {"env": base_env | (env or {}), "timeout": TIMEOUT_SECONDS}
        return subprocess.run(command, stdout=subprocess.PIPE, **options).stdout

    return capture_stdout


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_argv_is_preserved(wrap_command, capture_stdout):
    command = ["sh", "-c", "cat /proc/$$/cmdline; exit", *SPECIAL_ARGUMENTS]
    assert capture_stdout(wrap_command(command)) == capture_stdout(command) != b""


def test_run_parses_no_option_after_double_dash(leash):
    arguments = ["--openclaw-run-configured", *LEASE_FLAGS, "--from-acp-leash-launcher", "-h"]
    assert leash("run", "--", "printf", "%s\n", *arguments).stdout.split() == arguments


ENVIRONMENTS = {
    "no locale": {},
    "UTF-8 locale": {b"LC_CTYPE": b"C.UTF-8"},
    "C locale": {b"LC_CTYPE": b"C"},
    "special": {
        b"LC_ALL": b"C",
        b"a name": b"\xff\n=",
        b"EMPTY": b"",
        b"PYTHONSTARTUP": b"x",
    },
    "inherited lease id": {b"OPENCLAW_ACPX_LEASE_ID": b"outer", b"LANG": b"C.UTF-8"},
}


@pytest.mark.parametrize("env", ENVIRONMENTS.values(), ids=ENVIRONMENTS)
def test_environment_is_preserved_except_for_ids(wrap_command, capture_stdout, env):
    def remove_ids(entries):
        return [entry for entry in entries if not entry.startswith(ID_PREFIXES)]

    expected = capture_stdout(["env", "-0"], env).split(b"\0")
    actual = capture_stdout(wrap_command(["env", "-0"]), env).split(b"\0")
    assert remove_ids(actual) == remove_ids(expected)
    assert sum(x.startswith(ID_PREFIXES) and not x.endswith(b"=outer") for x in actual) == 2


def set_non_default_process_state():
    for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM, signal.SIGURG])
    os.umask(0o027)
    resource.setrlimit(resource.RLIMIT_NOFILE, (99, 999))


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_signal_state_umask_limits_and_cwd_are_preserved(wrap_command, capture_stdout, tmp_path):
    (tmp_path / "relative").write_text("Umask: the pattern matches this line too")
    paths = "/proc/self/status", "/proc/self/limits", "relative"
    command = ["grep", "-hE", "^(Sig[BI]|Umask|Max ([^f]|file size))", *paths]
    for preexec_fn in (None, set_non_default_process_state):
        options = {"preexec_fn": preexec_fn, "cwd": tmp_path}
        expected = capture_stdout(command, **options)
        assert capture_stdout(wrap_command(command), **options) == expected != b""


@pytest.mark.parametrize("closed_fds", [(), (0,), (0, 2)], ids=str)
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_descriptors_are_preserved(wrap_command, capture_stdout, tmp_path, closed_fds):
    command = ["find", "/proc/self/fd/", "-mindepth", "1", "-lname", f"{tmp_path}*"]
    command += ["-printf", "%f %l\n", "-o", "-printf", "%f\n"]
    with open(tmp_path / "file", "w+") as file:
        options = {"pass_fds": [file.fileno()], "stdin": file, "stderr": file}
        options["preexec_fn"] = lambda: [os.close(fd) for fd in closed_fds]
        expected = capture_stdout(command, **options)
        assert capture_stdout(wrap_command(command), **options) == expected != b""


def test_wrapper_holds_neither_stdin_nor_inherited_descriptors(leash_per_backend):
    read_fd, write_fd = os.pipe()
    script = f"exec 0<&- {write_fd}>&-; echo; exec sleep 100"
    command = [*leash_per_backend.build_prefix(), "bash", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [write_fd]}
    with (
        subprocess.Popen(command, env=leash_per_backend.env, bufsize=0, **pipes) as front,
        open(read_fd) as reader,
    ):
        try:
            os.close(write_fd)
            assert reader.read() == ""
            with pytest.raises(BrokenPipeError):
                front.stdin.write(bytes(2**20))  # a partial write raises nothing
                front.stdin.write(b".")
        finally:
            front.terminate()


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137)]
)
def test_exit_status_is_propagated_and_stored(leash_per_backend, script, status):
    result = leash_per_backend("run", "--", "sh", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (status, "", "")
    [lease] = leash_per_backend.list_leases()
    assert (lease.state, lease.exit_status) == ("closed", status)


def test_signals_are_forwarded_only_to_adapters_group(leash_per_backend):
    tree = leash_per_backend.start_tree("exit-on-term", "exit-on-term", "setsid")
    adapter, child, session_leader = sorted(tree.members, key=lambda member: member.name)
    for name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH"):
        tree.front.send_signal(signal.Signals[name])
        assert adapter.read_message() == child.read_message() == name
    assert session_leader.is_unsignalled()


@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_keeper_is_retitled_and_lease_still_verifies(leash):
    tree = leash.start_tree("exit-on-term")
    leash("ps")
    title = Path(f"/proc/{tree.keeper.pid}/cmdline").read_text()
    assert title.startswith(f"acp-leash keeper {tree.lease_id}")
    assert all(check["passed"] for check in leash.run_json("verify", tree.lease_id)["evidence"])


@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_setproctitle_preserves_environment_of_keeper_and_adapter(process_monitor):
    command = process_monitor.build_tree_command("exit-on-term")
    with State() as state, launch(state, command, env={"NAME": "value"}) as started:
        adapter, lease = process_monitor.accept_process(), started.lease
        keeper = psutil.Process(lease.keeper_pid)
        assert " ".join(keeper.cmdline()).strip() == f"acp-leash keeper {lease.lease_id}"
        assert any("_setproctitle" in mapping.path for mapping in keeper.memory_maps())
        expected = {
            "NAME": "value",
            "OPENCLAW_ACPX_LEASE_ID": lease.lease_id,
            "OPENCLAW_GATEWAY_INSTANCE_ID": lease.gateway_instance_id,
        }
        assert keeper.environ() == psutil.Process(adapter.pid).environ() == expected


def test_script_without_shebang_runs_as_under_execvp(leash, tmp_path):
    (script := tmp_path / "script").write_text("echo $1")
    script.chmod(0o700)
    assert leash("run", script, "hi").stdout == "hi\n"
