"""Determines which processes are alive and whose they are, independently of the product.

Each session has its own working directory, which its descendants inherit. A keeper changes to `/`,
but has its state directory or its lease id in its command line.
"""

import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from leash_process import system
from support import MACOS
from support.processes import ProcessHandle, list_pids, read_status_field, wait_until

MAX_UNRELATED_PROCESSES = 12
REUSED_PID_RANGE = range(100, 400)
LAST_PID_PATH = Path("/proc/sys/kernel/ns_last_pid")


class SessionProcess(NamedTuple):
    pid: int
    directory: str
    command: str


class ProcessOracle(ExitStack):
    def __init__(self, rng, counters):
        super().__init__()
        self._rng, self._counters = rng, counters
        self._unrelated_processes = []
        self.callback(self._trim_unrelated_processes, 0)

    def force_pid_reuse(self):
        """Make the next forks allocate PIDs that were recently in use."""
        LAST_PID_PATH.write_text(str(self._rng.choice(REUSED_PID_RANGE)))

    def start_unrelated_processes(self, pids, variables=None):
        """Start one on each free PID of `pids`. It leads a group and a session with that id."""
        for pid in sorted(set(pids) - list_pids() - {0})[:MAX_UNRELATED_PROCESSES]:
            LAST_PID_PATH.write_text(str(pid - 1))
            command = ["env", "--block-signal", "sleep", "1d"]
            environment = os.environ | (variables or {})
            process = subprocess.Popen(command, env=environment, start_new_session=True)
            wait_until(lambda: read_status_field(process.pid, "Name") == "sleep")  # noqa: B023
            self._unrelated_processes.append(process)
            self._counters["unrelated processes on a stale lease's PID"] += process.pid == pid

    def check_invariants(self, driver):
        """After a reap, no unrelated process has been signalled, and `driver` has no process."""
        for process in self._unrelated_processes:
            assert process.poll() is None, f"unrelated process {process.pid} was killed"
            assert_unsignalled(process.pid, "unrelated process")
        self._trim_unrelated_processes(MAX_UNRELATED_PROCESSES)
        for process in self.list_processes(driver):
            is_expected = self.kill_if_known_escape(driver, process)
            assert is_expected, f"{process} survives; {driver.describe_lease(process.directory)}"

    def kill_known_escapes(self, driver, excluded_directory):
        for process in list(self.list_processes(driver)):
            if process.directory != str(excluded_directory):
                self.kill_if_known_escape(driver, process)

    def list_processes(self, driver):
        """Yield a `SessionProcess` for each live process of the sessions of `driver`."""
        for pid in list_pids():
            with suppress(OSError):
                directory = os.readlink(f"/proc/{pid}/cwd")
                command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
                is_keeper = command.startswith("acp-leash keeper") or "acp-leash-wrapper" in command
                is_keeper |= " run --state-dir " in command  # until it has set its title
                is_in_session = directory.startswith(f"{driver.sessions_directory}/")
                if is_in_session or (is_keeper and driver.owns_keeper(command)):
                    yield SessionProcess(pid, directory, command)

    def kill_if_known_escape(self, driver, process):
        """Return whether docs/systems.md says that `process` can escape, and if so kill it."""
        pid, directory, command = process
        if command.startswith("sleep 2d") and system.BACKEND == "portable":
            reason = "no tag, no environment, no session and no parent"
        elif MACOS and command.startswith("sleep 4d"):
            reason = "orphaned immediately, with a hidden environment"
        elif MACOS and "sleep 1d" in command and directory in driver.early_fault_directories:
            reason = "wrapper signalled within 0.5 s of its start, and a hidden environment"
        else:
            return False
        self._counters[f"known exception: {reason}"] += 1
        with suppress(ProcessLookupError), ProcessHandle(pid) as handle:
            handle.kill()
        return True

    def _trim_unrelated_processes(self, max_count):
        while len(self._unrelated_processes) > max_count:
            process = self._unrelated_processes.pop(0)
            process.kill()
            process.wait()


def assert_unsignalled(pid, description):
    """The process must block all signals, so that any that it receives stays pending."""
    state, pending_mask = (read_status_field(pid, name) for name in ("State", "ShdPnd"))
    assert state[0] != "T", f"{description} {pid} was stopped"
    assert int(pending_mask, 16) == 0, f"{description} {pid} has pending signals {pending_mask}"


def read_lease_id(pid):
    """A wrapper has its lease file open, and an adapter has the id in its environment."""
    process = psutil.Process(pid)
    ids = [os.path.basename(f.path) for f in process.open_files() if "/leases/" in f.path]
    return ids[0] if ids else process.environ().get("OPENCLAW_ACPX_LEASE_ID")
