import shutil
import subprocess

import pytest

from support import REPOSITORY_ROOT, TIMEOUT_SECONDS


@pytest.fixture
def check_output():
    """`subprocess.check_output` with a timeout, which returns stripped text."""
    return lambda *command, **options: subprocess.check_output(
        command, text=True, timeout=TIMEOUT_SECONDS, **options
    ).strip()


@pytest.fixture
def installation(leash, tmp_path):
    """A copy of the packages that `leash` runs, and that the test may modify."""
    directory = tmp_path / "installation"
    for name in ("controller", "launcher", "wrapper"):
        shutil.copytree(REPOSITORY_ROOT / name, directory, dirs_exist_ok=True)
    leash.env["PYTHONPATH"] = str(directory)
    return directory
