"""One scan of a teardown makes a number of calls that is linear in the size of the tree."""

import cProfile
from dataclasses import replace

import pytest

from leash_process import system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.evidence import ActivityCounters
from leash_process.model.policy import Policy
from leash_process.model.process import OpenFile, ProcessSnapshot
from leash_process.model.report import Report
from leash_process.model.sockets import Socket
from leash_process.teardown.driver import Teardown
from support.process_tables import make_process

KEEPER = make_process(11, 1, 101)
FIRST_PID = 10**7  # above any real PID


def make_files(targets):
    return {fd: OpenFile(t.lstrip("<"), not t.startswith("<")) for fd, t in enumerate(targets)}


def build_server(size):
    sockets = {f"socket:{n}": Socket(address="tcp:80", is_connected=True) for n in range(size)}
    sockets["socket:listener"] = Socket(address="tcp:80", is_listening=True)
    return [make_process(FIRST_PID, 11, 200, open_files=make_files(sockets))], sockets


def build_nested_handlers(size):
    parent_pids = [11, *range(FIRST_PID, FIRST_PID + size)]
    processes = [make_process(FIRST_PID + n, parent_pids[n], 200) for n in range(size)]
    return [replace(process, handles_sigterm=True) for process in processes], {}


def build_nested_spared_processes(size):
    processes, _ = build_nested_handlers(size)
    return [replace(process, name="kept") for process in processes], {}


def build_pipeline(size):
    """Its first process is spared, and each of the others reads from the one before."""
    files = (make_files([f"<pipe:{n}", f"pipe:{n + 1}"]) for n in range(size))
    processes = [make_process(FIRST_PID + n, 11, 200, open_files=f) for n, f in enumerate(files)]
    return [replace(processes[0], name="kept"), *processes[1:]], {}


def count_calls(monkeypatch, processes, sockets):
    files = {process.pid: process.open_files for process in processes}
    monkeypatch.setattr(system.processes, "read_open_files", files.get)
    monkeypatch.setattr(system.processes, "read_sockets", lambda _: sockets)
    monkeypatch.setattr(system.processes, "read_counters", lambda _: ActivityCounters())
    monkeypatch.setattr(system.processes, "read_directory", lambda _: "/")
    monkeypatch.setattr(system, "send_signal", lambda *_: pytest.fail("a process was signalled"))
    criteria = TreeCriteria(
        ids=("L", "G"),
        min_start_ticks=100,
        policy=Policy(spare=["kept"]),
        report=Report(keeper=KEEPER.identity),
        wrapper_identities={KEEPER.identity},
        searches_all_processes=False,
    )
    teardown, snapshot = Teardown(criteria, [], print), ProcessSnapshot([KEEPER, *processes])
    with cProfile.Profile() as profile:
        teardown.scan_processes(snapshot)
        teardown.start_grace_period()
        teardown.advance_teardown(snapshot)
    assert len(teardown.tree.members) == len(processes)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "build_tree",
    [build_server, build_nested_handlers, build_nested_spared_processes, build_pipeline],
)
def test_ten_times_the_size_takes_at_most_eleven_times_the_calls(monkeypatch, build_tree):
    small, large = (count_calls(monkeypatch, *build_tree(size)) for size in (40, 400))
    assert large <= 11 * small
