"""A driver for the `acp-leash` command line."""

import json
import os
import re
import subprocess
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from leash_launcher import State
from leash_launcher.lease import LeaseState
from leash_process.model.report import Report
from leash_process.request import LaunchRequest

from . import LEASH, TIMEOUT_SECONDS
from .escape_matrix import kill_owner_and_wrapper, start_owner
from .processes import MonitoredProcess, ProcessHandle, wait_until


@dataclass
class RunningTree:
    """The processes of one `acp-leash run`. `members` are the adapter and its descendants."""

    owner: subprocess.Popen
    front: ProcessHandle
    keeper: ProcessHandle
    members: list[MonitoredProcess]
    lease_id: str

    @property
    def adapter(self):
        return self.members[0]

    def kill_owner_and_wrapper(self):
        kill_owner_and_wrapper(self.owner, self.front, self.keeper)

    def wait_for_teardown(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether all members and the front exit. The keeper may remain."""
        return all(
            member.wait_for_termination(timeout_seconds) for member in self.members
        ) and self.front.wait_for_exit(timeout_seconds)

    def wait_for_keeper_exit(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether all members, the front and the keeper exit."""
        return self.wait_for_teardown(timeout_seconds) and self.keeper.wait_for_exit(
            timeout_seconds
        )

    def is_unsignalled(self):
        return all(member.is_unsignalled() for member in self.members)


class Leash:
    """Runs `acp-leash` with one state directory and one backend."""

    def __init__(self, state_directory, process_monitor, backend="linux"):
        self.state_directory, self.process_monitor, self.backend = (
            state_directory,
            process_monitor,
            backend,
        )
        self.env = os.environ | {
            "ACP_LEASH_STATE_DIR": str(state_directory),
            "ACP_LEASH_BACKEND": backend,
        }

    def __call__(self, *arguments, **options):
        defaults = {
            "env": self.env,
            "capture_output": True,
            "text": True,
            "timeout": TIMEOUT_SECONDS,
        }
        return subprocess.run([LEASH, *arguments], **defaults | options)

    def run_doctor(self):
        """Return the result of `doctor --json`, with a HOME in which no client has settings."""
        env = {name: value for name, value in self.env.items() if "OPENCLAW" not in name}
        env["HOME"] = str(self.state_directory.parent)
        return self("doctor", "--json", env=env, timeout=TIMEOUT_SECONDS * 3)  # many launches

    def run_json(self, *arguments, status=0):
        """Run a command with `--json`, assert its exit `status`, and return the parsed output."""
        result = self(*arguments, "--json")
        stderr = re.sub(r"(?m)^waiting for .*\n", "", result.stderr)  # on a slow machine
        assert (result.returncode, stderr) == (status, ""), result.stdout
        return json.loads(result.stdout)

    def build_prefix(self, *options):
        """Return the argv prefix `acp-leash run OPTIONS --`, with a short grace period."""
        return [LEASH, "run", "--grace", "0.1", *options, "--"]

    def list_leases(self):
        with State(self.state_directory) as state:
            return state.store.list_all_leases()

    def get_lease(self, lease_id):
        return next(lease for lease in self.list_leases() if lease.lease_id == lease_id)

    def edit_lease(self, lease_id, /, **changes):
        """Apply `changes` to a stored lease, to simulate a crash, corruption or elapsed time."""
        with State(self.state_directory) as state:
            if lease := state.files.read_lease(lease_id):
                path = Path(state.files.get_path(lease_id))
                path.write_text(replace(lease, **changes).encode())
                path.rename(path.with_name(changes.get("lease_id", lease_id)))
            for name, value in {} if lease else changes.items():
                update = f"UPDATE leases SET {name} = ? WHERE lease_id = ?"
                state.store.database.query(update, value, lease_id)

    def clear_descendants(self, lease_id):
        """Simulate a wrapper that was killed before it recorded any descendant."""
        self.edit_lease(lease_id, report=replace(self.get_lease(lease_id).report, descendants={}))

    def start_tree(self, *kinds, options=(), command_prefix=(), **popen_options):
        """Start a wrapped process tree under a new owner, and return its `RunningTree`.

        `options` go to `acp-leash run`; `command_prefix` goes between the wrapper and the adapter.
        """
        command = [
            *self.build_prefix(*options),
            *command_prefix,
            *self.process_monitor.build_tree_command(*kinds),
        ]
        owner, front = start_owner(self.process_monitor, command, env=self.env, **popen_options)
        members = self.process_monitor.accept_tree(*kinds)
        return self.wait_until_running(owner, front, members)

    def wait_until_running(self, owner, front, members):
        """Wait until the lease of `front` is running, and return its `RunningTree`."""

        def is_current(lease):
            return lease.report.has_started and lease.root_pid == front.pid and not lease.has_ended

        lease = wait_until(lambda: next(filter(is_current, reversed(self.list_leases())), None))
        keeper = self.process_monitor.open_process(lease.report.keeper.pid)
        return RunningTree(owner, front, keeper, members, lease.lease_id)

    def start_unrelated_process(self, name="unrelated", **popen_options):
        """Start a process outside any lease, which reports the signals that it receives."""
        process = subprocess.Popen(
            self.process_monitor.build_tree_command(f"{name}:ignore-term"), **popen_options
        )
        self.process_monitor.callback(process.wait)
        self.process_monitor.callback(process.kill)
        return self.process_monitor.accept_process()


def has_error_line(result, status, *substrings):
    """Assert `status`, empty stdout and one stderr line; return whether it has `substrings`."""
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("acp-leash: ") and result.stderr.count("\n") == 1, result.stderr
    return all(substring in result.stderr for substring in substrings)


def build_lease(state):
    """Return a pending lease of `state` that is not stored."""
    request = LaunchRequest(["true"])
    request.wrapper_path = "wrapper"
    state.create_lease(request)
    os.close(request.report_fds[0])
    lease = state.files.read_lease(request.lease_id)
    state.files.remove_file(request.lease_id)
    return lease


def add_ended_leases(state_directory, count, age_ms=0):
    """Store `count` leases that ended `age_ms` ago, and return their ids."""
    with State(state_directory) as state:
        template = build_lease(state)
        ended_at, report = template.started_at - age_ms, Report(exit_status=0)
        ended = replace(template, state=LeaseState.CLOSED, ended_at=ended_at, report=report)
        leases = [replace(ended, lease_id=str(uuid.uuid4())) for _ in range(count)]
        state.store.archive_leases(leases)
    return [lease.lease_id for lease in leases]
