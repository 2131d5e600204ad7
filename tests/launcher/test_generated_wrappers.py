"""Generated wrappers accept OpenClaw's flags and any path, and survive an upgrade."""

import os
import shutil
import subprocess
import sys

import pytest

from support import LEASH, PYTHON, REPOSITORY_ROOT, TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway
from support.leash import Leash, has_error_line
from support.processes import wait_until

LEASE_FLAGS = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]
CONFIGURED_FLAG = "--openclaw-run-configured"
ECHO_IDS = ["sh", "-c", 'echo $OPENCLAW_ACPX_LEASE_ID $OPENCLAW_GATEWAY_INSTANCE_ID "$@"', "sh"]


def create_executable(leash, name, *arguments):
    return leash("wrap", name, *arguments, check=True).stdout.strip()


def build_path_env(executable):
    """Return an environment in which the directory of `executable` is first on PATH."""
    return {"PATH": f"{os.path.dirname(executable)}:/usr/bin:/bin"}


def test_executable_with_lease_flags_creates_no_lease(leash, check_output):
    executable = create_executable(leash, "gemini", "--", *ECHO_IDS, "preset")
    assert os.path.basename(executable) == "gemini"
    arguments = "a", *LEASE_FLAGS[:2], "b", *LEASE_FLAGS[2:]
    assert check_output(executable, *arguments) == "L G preset a b"
    assert check_output(executable, *LEASE_FLAGS, CONFIGURED_FLAG, *ECHO_IDS, "x") == "L G x"
    output = check_output(executable, "a", CONFIGURED_FLAG, *LEASE_FLAGS)
    assert output.endswith(f"a {CONFIGURED_FLAG}")
    assert leash.list_leases() == []


def test_executable_without_lease_flags_creates_lease_with_its_options(leash, check_output):
    options = "--grace=2", "--spare", "x", "--session", "k"
    executable = create_executable(leash, "a", *options, "--", *ECHO_IDS)
    env = {"OPENCLAW_ACPX_LEASE_ID": "outer", "XDG_CONFIG_HOME": leash.env["XDG_CONFIG_HOME"]}
    output = check_output(executable, "b", env=env)
    [lease] = leash.list_leases()
    assert output == f"{lease.lease_id} {lease.gateway_instance_id} b"
    assert (lease.grace, lease.spare[-2:], lease.session_key) == (2, ["ssh", "x"], "k")


def test_executable_skips_itself_in_path_search(leash, check_output):
    executable = create_executable(leash, "echo", "--", "echo")
    assert check_output("echo", "hi", env=build_path_env(executable)) == "hi"
    assert len(leash.list_leases()) == 1


def test_indirect_recursion_stops_at_maximum_nesting_depth(leash):
    script = "[ $((DEPTH += 1)) -lt 40 ] && export DEPTH && exec recurse"
    executable = create_executable(leash, "recurse", "--", "sh", "-c", script)
    env = build_path_env(executable)
    result = subprocess.run(
        executable, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert has_error_line(result, 125, "16 sessions", "PATH")
    assert leash.run_json("ps") == []


@pytest.mark.parametrize("name", ["two words", 'it\'s "quoted" \\ {x} $HOME é'])
def test_special_characters_in_paths_and_arguments_are_preserved(
    tmp_path, process_monitor, check_output, name
):
    leash = Leash(tmp_path / name, process_monitor)
    argument = f"'''\n]); import os #{name}\udcff"
    result = leash("wrap", "an agent", "--", "printf", "%s", argument, errors="surrogateescape")
    assert check_output(result.stdout[:-1], errors="surrogateescape") == argument
    tree = leash.start_tree("exit-on-term")
    assert leash.run_json("close", tree.lease_id)[0]["state"] == "closed"


def test_executable_runs_with_space_in_interpreter_path(leash, tmp_path, check_output):
    prefix = tmp_path / "my python's"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib").symlink_to(f"{sys.base_prefix}/lib")
    python = shutil.copy(PYTHON, prefix / "bin")
    paths = [f"{REPOSITORY_ROOT}/{name}" for name in ("controller", "launcher", "wrapper")]
    env = leash.env | {"PYTHONPATH": ":".join(paths)}
    executable = check_output(python, "-m", "leash_controller", "wrap", "a", "--", "echo", env=env)
    assert check_output(executable, "hi") == "hi"


def test_upgrade_updates_executables_and_signals_no_session(leash, installation, check_output):
    executable = create_executable(leash, "a", "--", "env")
    tree = leash.start_tree("ignore-term", "daemon")
    with open(installation / "leash_process/__init__.py", "a") as source_file:
        source_file.write("LEASE_VARIABLE = 'UPGRADED'\n")
    assert wait_until(lambda: "UPGRADED=" in check_output(executable, env=leash.env))
    assert tree.is_unsignalled()
    shutil.rmtree(installation)
    assert "UPGRADED=" in check_output(executable)
    tree.owner.kill()
    assert tree.wait_for_keeper_exit()


def test_executable_of_removed_installation_reaps_with_acp_leash_on_path(
    leash, installation, tmp_path, check_output
):
    environment = tmp_path / "venv"
    subprocess.check_call([PYTHON, "-m", "venv", "--copies", "--without-pip", environment])
    tree = leash.start_tree("ignore-term")
    command = [environment / "bin/python", "-m", "leash_controller", "wrap", "a", "--", "echo"]
    executable = check_output(*command, env=leash.env)
    shutil.rmtree(environment)
    shutil.rmtree(installation)
    tree.kill_owner_and_wrapper()
    assert check_output(executable, "hi", env=build_path_env(LEASH)) == "hi"
    assert tree.wait_for_keeper_exit()


def test_serve_starts_sessions_after_its_installation_is_removed(leash, installation):
    with Gateway(leash.state_directory, env=leash.env) as gateway:
        gateway.call("reapStartupOrphans")
        shutil.rmtree(installation)
        gateway.ensure_session("k", build_agent_command())
        assert gateway.run_turn("k", "hi") == "hi"


@pytest.mark.parametrize("file_name", ["bundle", "acp-leash-wrapper"])
def test_runtime_with_missing_file_is_repaired(leash, file_name):
    leash("run", "true")
    [runtime] = leash.state_directory.glob("wrappers/runtime-*")
    (runtime / file_name).unlink()
    assert leash("run", "echo", "hi").stdout == "hi\n"


def test_runtime_is_removed_one_week_after_its_last_use(leash, installation):
    def upgrade_and_list_runtimes():
        os.utime(installation / "leash_launcher/run.py")
        leash("run", "true")
        return set(leash.state_directory.glob("wrappers/runtime-*"))

    [first] = upgrade_and_list_runtimes()
    [second] = upgrade_and_list_runtimes() - {first}
    for runtime in (first, second):
        os.utime(runtime, (0, 0))
    assert upgrade_and_list_runtimes() & {first, second} == {second}
