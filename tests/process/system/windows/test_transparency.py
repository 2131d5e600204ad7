"""An adapter gets the same streams, environment and arguments as without the wrapper."""

import json
import os
import random
import re
import shutil
import subprocess

import pytest

from support import LEASH, PYTHON
from support.leash import has_error_line

ECHO_SCRIPT = "import json, sys; print(json.dumps(sys.argv[1:]))"
BATCH_ARGUMENTS = ["x&ver", "a b", "", "x|y>z<w", "^(!PATH!)", "ends with\\", "a=b;c,d", "ünï 日本"]
EXE_ARGUMENTS = [*BATCH_ARGUMENTS, 'say "x" \\"', "%PATH%", "two\nlines"]
NODE_SPAWN_SCRIPT = "const [c, ...a] = %s; process.stdout.write(child_process.execFileSync(c, a))"


@pytest.fixture
def special_directory(tmp_path):
    """A directory whose name has spaces, non-ASCII letters and cmd.exe metacharacters."""
    (directory := tmp_path / "Zoë & 日本 (x)").mkdir()
    return directory


@pytest.fixture
def shim(special_directory, leash):
    """Put `shim.cmd` on PATH beside a POSIX script, as npm does."""
    (special_directory / "echo.py").write_text(ECHO_SCRIPT)
    (special_directory / "shim.cmd").write_text(f'@"{PYTHON}" -IS "%~dp0echo.py" %*\n')
    (special_directory / "shim").write_text("#!/bin/sh\n")
    leash.env["PATH"] = f"{special_directory};{leash.env['PATH']}"


def test_mebibyte_of_binary_data_passes_through_each_stream(leash):
    data = random.Random(1).randbytes(2**20) + b"\r\n\n\x1a\0"
    script = "import sys; d = sys.stdin.buffer.read(); sys.stdout.buffer.write(d); "
    script += "sys.stderr.buffer.write(d)"
    result = leash("run", "--", PYTHON, "-ISc", script, input=data, text=False)
    assert result.returncode == 0 and result.stdout == data and result.stderr == data


@pytest.mark.parametrize("status", [0, 42, 256, 0xC0000005])
def test_exit_status_is_preserved(leash, status):
    script = f"import _winapi; _winapi.ExitProcess({status})"
    assert leash("run", "--", PYTHON, "-ISc", script).returncode == status


def test_environment_gains_only_the_ids(leash, special_directory):
    command = [PYTHON, "-ISc", "import json, nt; print(json.dumps([nt.getcwd(), nt.environ]))"]
    options = {"env": leash.env | {"Mixed_Case": "é 日本"}, "cwd": special_directory}
    directory, unwrapped_environment = json.loads(subprocess.check_output(command, **options))
    wrapped = json.loads(leash("run", "--", *command, **options).stdout)
    [lease] = leash.list_leases()
    ids = zip(("OPENCLAW_ACPX_LEASE_ID", "OPENCLAW_GATEWAY_INSTANCE_ID"), lease.ids, strict=True)
    assert wrapped == [directory, unwrapped_environment | dict(ids)]


def test_arguments_of_an_exe_are_preserved(leash):
    result = leash("run", "--", PYTHON, "-ISc", ECHO_SCRIPT, *EXE_ARGUMENTS)
    assert json.loads(result.stdout) == EXE_ARGUMENTS


def test_arguments_of_a_batch_file_are_preserved(leash, shim):
    assert json.loads(leash("run", "--", "shim", *BATCH_ARGUMENTS).stdout) == BATCH_ARGUMENTS


@pytest.mark.parametrize("argument", ['a"&ver', "%PATH%", "two\nlines"])
def test_unquotable_argument_of_a_batch_file_is_refused(leash, shim, argument):
    assert has_error_line(leash("run", "--", "shim", argument), 126, "shim.cmd", repr(argument))


@pytest.mark.needs("npx")
def test_npx_is_found(leash):
    result = leash("run", "--", "npx", "--version")
    assert result.returncode == 0 and re.search(r"^\d+\.\d+\.\d+$", result.stdout, re.M)


def test_working_directory_is_not_searched(leash, tmp_path):
    (tmp_path / "local.cmd").write_text("@echo ran\n")
    assert has_error_line(leash("run", "--", "local", cwd=tmp_path), 127, "local: not found")
    assert leash("run", "--", "./local", cwd=tmp_path).stdout == "ran\n"


def test_file_with_no_executable_extension_is_refused(leash, tmp_path):
    (script := tmp_path / "script.js").write_text("")
    assert has_error_line(leash("run", "--", script), 126, "cannot be executed")
    assert [lease.state for lease in leash.list_leases()] == ["closed"]


@pytest.mark.needs("node")
def test_node_spawns_a_wrap_executable_whose_path_has_special_characters(leash, special_directory):
    wrap_command = [LEASH, "wrap", "my tool", "--state-dir", special_directory / "state", "--"]
    path = os.fsdecode(
        subprocess.check_output([*wrap_command, PYTHON, "-ISc", ECHO_SCRIPT, "%x% é"])
    ).strip()
    assert path == str(special_directory / "state/wrappers/bin/my tool.exe")
    output = subprocess.check_output(
        ["node", "-e", NODE_SPAWN_SCRIPT % json.dumps([path, *EXE_ARGUMENTS])]
    )
    assert json.loads(output) == ["%x% é", *EXE_ARGUMENTS]


def test_wrap_executable_skips_itself_on_path(leash, shim):
    directory = os.path.dirname(leash("wrap", "shim", "--", "shim").stdout.strip())
    env = leash.env | {"PATH": f"{directory};{leash.env['PATH']}"}
    output = subprocess.check_output([shutil.which("shim.exe", path=directory), "x"], env=env)
    assert json.loads(output) == ["x"] and len(leash.list_leases()) == 1
