"""A generated wrapper finds its interpreter on macOS, also after a Homebrew upgrade."""

import subprocess
import sys

import pytest

from leash_launcher import State
from leash_launcher.generated import WRAPPER_NAME
from leash_launcher.generated.runtime import refresh_runtime
from leash_process import system
from support import PYTHON


@pytest.mark.parametrize("directory", ["Application Support", 'it\'s "$HOME" \\ a\tb'])
def test_shebang_works_when_split_at_every_blank(tmp_path, monkeypatch, directory):
    """XNU, kern_exec.c: `exec_shell_imgact` does not interpret quotes."""
    (python := tmp_path / directory / "python").parent.mkdir()
    python.symlink_to(PYTHON)
    monkeypatch.setattr(system.launching, "find_interpreter", lambda: str(python))
    with State() as state, open(path := f"{refresh_runtime(state)}/{WRAPPER_NAME}") as script:
        macos_command = [*script.readline()[2:].split(), path]
    for command in (macos_command, [path]):
        assert subprocess.check_output([*command, "echo", "ran"]) == b"ran\n"


@pytest.mark.parametrize(
    ("linked_version", "expected"), [("3.15.1", "opt/py"), ("3.15.2", "Cellar/py/3.15.1")]
)
def test_homebrew_link_is_used_if_it_resolves_to_this_interpreter(
    tmp_path, monkeypatch, linked_version, expected
):
    for version in ("3.15.1", "3.15.2"):
        (tmp_path / "Cellar/py" / version).mkdir(parents=True)
        (tmp_path / "Cellar/py" / version / "python").touch()
    (tmp_path / "opt").mkdir()
    (tmp_path / "opt/py").symlink_to(f"../Cellar/py/{linked_version}")
    monkeypatch.setattr(sys, "executable", f"{tmp_path}/Cellar/py/3.15.1/python")
    assert system.launching.find_interpreter() == f"{tmp_path}/{expected}/python"
