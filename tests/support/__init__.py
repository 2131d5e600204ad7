"""Helpers shared by the tests, the benchmarks and the chaos run."""

import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path

WINDOWS = sys.platform == "win32"
REPOSITORY_ROOT = Path(__file__).parents[2]
PYTHON = os.path.realpath(sys._base_executable if WINDOWS else sys.executable)
LEASH = str(Path(sys.executable).with_name("acp-leash"))
MACOS = sys.platform == "darwin" or bool(find_spec("leash_process.xnu"))  # or the macOS model
TIMEOUT_SECONDS = (
    60 if WINDOWS else 20
)  # default for every blocking operation; exceeding it fails the test
NAMESPACE_VARIABLE = "ACP_LEASH_TEST_NAMESPACE"
IN_PRIVATE_NAMESPACES = NAMESPACE_VARIABLE in os.environ


def build_program_command(name, *arguments):
    """Return the argv that runs `tests/programs/<name>.py` with `arguments`."""
    return [
        PYTHON,
        "-IS",
        str(REPOSITORY_ROOT / "tests/programs" / f"{name}.py"),
        *map(str, arguments),
    ]


def build_agent_command(*flags):
    """Return the argv of `mock_agent.py`, whose behaviour `flags` modify."""
    return build_program_command("mock_agent", *flags)


if WINDOWS:
    sys.modules[f"{__name__}.processes"] = importlib.import_module(".windows_processes", __name__)
