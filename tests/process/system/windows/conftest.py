import json
import subprocess
from dataclasses import dataclass

import pytest

from support import LEASH, PYTHON
from support.windows_processes import MonitoredProcess, ProcessHandle, wait_until

# Owner scripts: each spawns a command with piped stdin, as a Gateway does, and blocks.
_PYTHON_OWNER = (
    "import os, subprocess as s, sys; p = s.Popen(sys.argv[1:], stdin=s.PIPE); os.read(0, 1)"
)
_NODE_OWNER = (
    "const [c, ...a] = %s; child_process.spawn(c, a, {stdio: ['pipe', 'pipe', 'inherit']})"
)


@dataclass
class Session:
    owner: subprocess.Popen
    front: ProcessHandle
    keeper: ProcessHandle
    members: dict[str, MonitoredProcess]
    lease_id: str

    def get_survivor_names(self):
        """Return the names of the processes that do not exit within the timeout."""
        processes = self.members | {"front": self.front, "keeper": self.keeper}
        return [name for name, process in processes.items() if not process.wait_for_exit()]


@pytest.fixture
def start_session(leash, process_monitor):
    def start_session(*kinds, owner="python", prefix=None, options=()):
        """Start a wrapped tree of `kinds`. `options` go to `run`; `prefix` replaces `run`."""
        prefix = prefix or leash.build_prefix("--session", "k", *options)
        command = [*prefix, *process_monitor.build_tree_command(*kinds)]
        owners = {
            "python": [PYTHON, "-ISc", _PYTHON_OWNER, *command],
            "node": ["node", "-e", _NODE_OWNER % json.dumps(command)],
        }
        env = leash.env | {"LEASH": LEASH}
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = process_monitor.enter_context(subprocess.Popen(owners[owner], env=env, **pipes))
        process_monitor.callback(process.kill)
        members = process_monitor.accept_tree(*kinds)
        adapter_pid = members["adapter"].pid

        def is_current(lease):
            return lease.report.has_started and lease.report.adapter.pid == adapter_pid

        lease = wait_until(lambda: next(filter(is_current, leash.list_leases()), None))
        front, keeper = map(process_monitor.open_process, (lease.root_pid, lease.keeper_pid))
        return Session(process, front, keeper, members, lease.lease_id)

    return start_session


@pytest.fixture
def unrelated_process(process_monitor):
    """A process outside any lease. After the test it must still be unsignalled."""
    command = process_monitor.build_tree_command(name="unrelated")
    process_monitor.enter_context(subprocess.Popen(command))
    yield (process := process_monitor.accept_process())
    assert process.is_unsignalled()
