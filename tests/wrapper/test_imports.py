"""An idle wrapper has imported no large module, and its teardown needs no module from disk."""

import ast
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import ExitStack

import pytest

from support import LEASH, PYTHON, REPOSITORY_ROOT
from support.escape_matrix import start_owner
from support.leash import RunningTree
from support.processes import get_parent_pid, wait_until

LEASE_FLAGS = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]
LARGE_MODULES = {
    *("asyncio", "dataclasses", "inspect", "logging", "psutil", "re", "sqlite3"),
    *("subprocess", "tomllib", "typing", "leash_launcher.lease", "leash_wrapper.teardown"),
    *(f"leash_process.model.{name}" for name in ("events", "process", "report", "sparing")),
}
# A teardown tries these, and proceeds without them: two if the tree holds a socket, as each test
# process does, and `_ctypes` in a front whose interpreter has no pidfd functions.
OPTIONAL_MODULES = {"_socket", "struct"} | (set() if hasattr(os, "pidfd_open") else {"_ctypes"})

# Executes the script in argv[1] unmodified. It imports only built-in modules, and the keeper
# inherits both of its hooks. Their output files are in the probe's own directory.
PROBE = """
import _signal, posix, sys
directory = sys.argv.pop(0).rpartition("/")[0]

def write_module_names(*_):
    with open(f"{directory}/draft", "wb") as file:
        file.write(repr(list(sys.modules)).encode())
    posix.rename(f"{directory}/draft", f"{directory}/modules-{posix.getpid()}")

class FailedImportRecorder:
    def find_spec(self, name, path, target=None):
        with open(f"{directory}/failed-imports", "ab") as file:
            file.write(f"{name} ".encode())

_signal.signal(_signal.SIGURG, write_module_names)
sys.meta_path.append(FailedImportRecorder())
with open(sys.argv[0], "rb") as script:
    exec(script.read(), {"__name__": "__main__"})
"""


def start_probed_tree(leash, tmp_path, entry_point, **popen_options):
    """Start a wrapper under PROBE, with an adapter and a daemon. Return once it is idle."""
    (probe := tmp_path / "probe.py").write_text(PROBE)
    # This also installs the runtime, which is the only thing that a first launch does in addition.
    executable = leash("wrap", "a", "--grace", "0.1", "--", "env", check=True).stdout.strip()
    prefix = {
        "run": [sys.executable, probe, LEASH, "run", "--grace", "0.1", "--"],
        "wrap": [PYTHON, "-IS", probe, executable],
        "lease flags": [PYTHON, "-IS", probe, executable, *LEASE_FLAGS],
    }[entry_point]
    process_monitor, kinds = leash.process_monitor, ("exit-on-term", "daemon")
    command = [*prefix, *process_monitor.build_tree_command(*kinds)]
    owner, front = start_owner(process_monitor, command, env=leash.env, **popen_options)
    members = process_monitor.accept_tree(*kinds)
    keeper = process_monitor.open_process(get_parent_pid(members[0].pid))
    tree = RunningTree(owner, front, keeper, members, lease_id="")
    for _ in range(2):  # the front may relay the first signal before its last start-up step
        front.send_signal(signal.SIGUSR1)
        assert tree.adapter.read_message() == "SIGUSR1"
    return tree


@pytest.mark.parametrize("has_config", [False, True], ids=["no config", "config"])
@pytest.mark.parametrize("entry_point", ["run", "wrap", "lease flags"])
@pytest.mark.linux_only("the portable back end needs psutil and the process model")
def test_idle_front_and_keeper_have_imported_no_large_module(
    leash, tmp_path, entry_point, has_config
):
    if has_config:
        (directory := tmp_path / "config/acp-leash").mkdir(parents=True)
        (directory / "config.toml").write_text("spare = ['indexer']\nlinger = 2.5\n")
    tree = start_probed_tree(leash, tmp_path, entry_point)
    for process in (tree.keeper, tree.front):
        process.send_signal(signal.SIGURG)
        wait_until((path := tmp_path / f"modules-{process.pid}").exists)
        module_names = set(ast.literal_eval(path.read_text()))
        assert "leash_wrapper.keeper" in module_names
        assert module_names & LARGE_MODULES == set()


@pytest.mark.private
@pytest.mark.parametrize("killed", ["owner", "keeper"])
@pytest.mark.parametrize("entry_point", ["run", "wrap"])
def test_teardown_needs_neither_installation_nor_standard_library(
    leash_per_backend, tmp_path, entry_point, killed
):
    tree = start_probed_tree(leash_per_backend, tmp_path, entry_point, stderr=subprocess.PIPE)
    daemon = tree.members[1]
    (failed_imports := tmp_path / "failed-imports").write_text("")
    with ExitStack() as mounts:
        for directory in (
            *(REPOSITORY_ROOT / name for name in ("controller", "launcher", "wrapper")),
            *map(sysconfig.get_path, ("platlib", "stdlib")),
            leash_per_backend.state_directory / "wrappers",
        ):
            subprocess.run(["mount", "-t", "tmpfs", "none", directory], check=True)
            mounts.callback(subprocess.run, ["umount", directory], check=True)
        getattr(tree, killed).kill()
        has_exited = tree.wait_for_keeper_exit()
    assert set(failed_imports.read_text().split()) <= OPTIONAL_MODULES
    assert has_exited
    assert daemon.signals == ["SIGTERM"]
    tree.owner.stdin.close()
    assert f"(PID {daemon.pid})" in tree.owner.stderr.read().decode()
    [lease] = leash_per_backend.list_leases()
    expected_cause = {"owner": "owner exited", "keeper": "keeper died"}[killed]
    assert (lease.state, lease.cause) == ("closed", expected_cause)
