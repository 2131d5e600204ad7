"""Which arguments are acp-leash's own, and which modules a subcommand imports."""

import subprocess
import sys

import pytest

from support import TIMEOUT_SECONDS
from support.leash import has_error_line

PRINT_ARGUMENTS = ["printf", "[%s]"]


@pytest.mark.parametrize("flag", ["-h", "--help"])
@pytest.mark.parametrize(
    "prefix",
    [["run"], ["run", "--"], ["run", "--grace=1"], ["spare"], ["spare", "--"]],
    ids=" ".join,
)
def test_help_flag_after_the_command_is_passed_to_it(leash, prefix, flag):
    result = leash(*prefix, *PRINT_ARGUMENTS, flag, "--", flag)
    assert (result.returncode, result.stdout) == (0, f"[{flag}][--][{flag}]")


@pytest.mark.parametrize("subcommand", ["run", "spare"])
def test_grep_with_its_h_option_runs(leash, tmp_path, subcommand):
    (tmp_path / "users").write_text("root\nnobody\n")
    result = leash(subcommand, "grep", "-h", "root", tmp_path / "users")
    assert (result.returncode, result.stdout) == (0, "root\n")


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_wrap_stores_the_help_flag_of_its_command(leash, separator):
    path = leash("wrap", "name", *separator, "grep", "-h", "root", check=True).stdout.strip()
    output = subprocess.check_output([path], input="root\nx\n", text=True, timeout=TIMEOUT_SECONDS)
    assert output == "root\n"


@pytest.mark.parametrize(
    "command_line",
    [
        "run --grace 1 --session x --help",
        "run --grace=1 -h",
        "run --help --grace invalid -- true",
        "run -h true",
        "--state-dir directory run --grace 1 --help",
        "wrap --help",
        "wrap --grace 1 --session x --help",
        "wrap --grace 1 name --session x --help -- true",
        "spare --state-dir directory --help -- true",
        "spare 123 --help",
    ],
)
def test_help_flag_among_the_options_prints_help(leash, command_line):
    arguments = command_line.split()
    subcommand = next(word for word in arguments if word in ("run", "wrap", "spare"))
    result = leash(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(f"usage: acp-leash {subcommand} ")


def test_wrap_without_a_name_ignores_the_help_flag_of_its_command(leash):
    assert has_error_line(leash("wrap", "--", "grep", "-h"), 125, "NAME")


@pytest.mark.parametrize("length", [300, 1024])
def test_session_key_longer_than_a_file_name_is_resolved(leash, length):
    key = "k" * length
    assert has_error_line(leash("log", key), 3, "no lease or session key matches")
    tree = leash.start_tree("adapter:exit-on-term", options=("--session", key))
    assert leash.run_json("verify", key)["leaseId"] == tree.lease_id
    assert [outcome["action"] for outcome in leash.run_json("close", key)] == ["ended"]
    assert tree.wait_for_keeper_exit()
    assert [entry["leaseId"] for entry in leash.run_json("log", key)] == [tree.lease_id]
    assert [outcome["action"] for outcome in leash.run_json("close", key)] == ["none"]


def list_imported_modules(leash, *arguments):
    """Return the modules that are loaded at the first fork, or else at the exit."""
    script = """
import atexit, posix, sys
def print_modules():
    print(*sys.modules, flush=True)
    posix._exit(0)
atexit.register(print_modules)
posix.register_at_fork(before=print_modules)
from leash_controller.main import main
main()
"""
    command = [sys.executable, "-c", script, *arguments]
    return set(subprocess.check_output(command, env=leash.env, text=True).split())


@pytest.mark.linux_only("the portable back end needs psutil and the process model")
def test_run_imports_no_expensive_module_before_it_forks_the_keeper(leash):
    leash("run", "true", check=True)  # the first launch generates the runtime
    modules = list_imported_modules(leash, "run", "true")
    assert "leash_controller.main" in modules
    assert not modules & {"argparse", "typing", "dataclasses", "re", "enum"}


@pytest.mark.parametrize("subcommand", ["ps", "log", "reap", "--help"])
def test_subcommand_does_not_import_the_sdk(leash, subcommand):
    modules = list_imported_modules(leash, subcommand)
    assert "argparse" in modules and not modules & {"acp", "pydantic"}
