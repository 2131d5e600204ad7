"""The queries of `contract.Processes` that psutil answers alike on every system."""

import psutil

READ_ERRORS = (psutil.Error, OSError, RuntimeError, SystemError)
"""psutil raises the last two on macOS, if the process exits or execs during the read."""


def read_environment(pid: int) -> dict[str, str]:
    try:
        return psutil.Process(pid).environ()
    except READ_ERRORS:
        return {}


def read_directory(pid: int) -> str:
    try:
        return psutil.Process(pid).cwd()
    except READ_ERRORS:
        return ""
