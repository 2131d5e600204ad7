"""Runs work scenarios in cells. A cell is one scenario, under one trigger and one wrapper.

Each cell executes this module in private namespaces. It prints one line when its set-up is
complete, and then its `CellResult` as JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import NAMESPACE_VARIABLE, REPOSITORY_ROOT
from .machine import Machine
from .namespaces import INIT_COMMAND, UNSHARE_COMMAND
from .triggered_session import TriggeredSession
from .work_scenarios import SCENARIOS

MAX_CONCURRENT_CELLS = 32
CELL_TIMEOUT_SECONDS = 300


class Cell(NamedTuple):
    scenario: str
    trigger: str
    prefix: tuple[str, ...]
    """The wrapper's argv prefix; empty for no wrapper."""


class CellResult(NamedTuple):
    is_complete: bool = False
    """Whether the scenario's work was completed or preserved."""
    error: str = ""
    """A leak under acp-leash, or the traceback of a scenario that could not run."""
    stderr: str = ""
    """What the wrapper and the agent wrote to stderr."""


def run_cells(cells, scratch_directory, max_concurrent_setups=1):
    """Return a dictionary with the `CellResult` of each of `cells`.

    A set-up is CPU-bound and the rest of a cell mostly waits, so set-ups have their own limit.
    """
    setup_semaphore = threading.Semaphore(max_concurrent_setups)
    run_cell = partial(_run_in_namespaces, scratch_directory, setup_semaphore)
    with ThreadPoolExecutor(MAX_CONCURRENT_CELLS) as pool:
        return dict(zip(cells, pool.map(run_cell, cells), strict=True))


def _run_in_namespaces(scratch_directory, setup_semaphore, cell):
    with (
        tempfile.TemporaryDirectory(dir=scratch_directory) as directory,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        command = [
            *("timeout", "--signal=KILL", str(CELL_TIMEOUT_SECONDS), *UNSHARE_COMMAND),
            *(*INIT_COMMAND, "env", "--default-signal", sys.executable, "-m", __name__),
            *(directory, cell.scenario, cell.trigger, *cell.prefix),
        ]
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(REPOSITORY_ROOT / "tests"),
            "ACP_LEASH_STATE_DIR": f"{directory}/state",
            NAMESPACE_VARIABLE: "1",
        }
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        with setup_semaphore:
            process = subprocess.Popen(command, env=env, **streams)
            process.stdout.readline()
        with process:
            output = process.stdout.read()
        if process.returncode == 0:
            return CellResult(*json.loads(output))
        stderr.seek(0)
        return CellResult(error=f"exit status {process.returncode}\n{stderr.read()}")


def _run_scenario(directory, scenario, trigger, *prefix):
    with Machine(Path(directory)) as machine:
        sessions = []

        def start_session(*arguments, **options):
            sessions.append(TriggeredSession(machine, prefix, trigger, *arguments, **options))
            return sessions[-1]

        is_complete = SCENARIOS[scenario].check_work(machine, start_session)
        [session] = [each for each in sessions if each.trigger_time]
        return CellResult(is_complete, session.describe_leaks(), session.read_stderr())


if __name__ == "__main__":
    print(json.dumps(_run_scenario(*sys.argv[1:])))
