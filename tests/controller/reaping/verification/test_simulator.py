"""The design's process lifecycle simulator: verdicts for leases on synthetic process snapshots."""

import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leash_controller.reaping.reaper import tear_down_trees
from leash_controller.reaping.verify import Finding, VerificationContext, verify_lease
from leash_launcher.lease import Lease, LeaseState
from leash_process import INSTANCE_VARIABLE, LEASE_VARIABLE, system
from leash_process.model import tag
from leash_process.model.identity import Host
from leash_process.model.policy import Policy
from leash_process.model.process import OpenFile, ProcessSnapshot, ProcessState
from leash_process.model.report import Report
from leash_process.request import LAUNCHER_FLAG, hash_command
from leash_process.system.snapshot import build_snapshot
from support.process_tables import LEASE_ENVIRONMENT, make_process

pytestmark = pytest.mark.posix_only("is platform-independent, so one run suffices")

HOST = Host("machine", "boot", "namespace")
WRAPPER_ROOT = "/state dir/wrappers"
COMMAND = ["my agent", "--name", 'it\'s "quoted"']
START_ENTRIES = (
    "root 10 100\nkeeper 11 101\nadapter 12 102\nadopter 3 3\nsubreaper True\nrunning True\n"
)
OWNER_PID, CALLER_PID = 5, 99
OTHER_LEASE_ENVIRONMENT = LEASE_ENVIRONMENT | {LEASE_VARIABLE: "M"}
OTHER_INSTANCE_ENVIRONMENT = LEASE_ENVIRONMENT | {INSTANCE_VARIABLE: "H"}


def make_lease(entries=START_ENTRIES, **changes):
    defaults = {
        "lease_id": "L",
        "gateway_instance_id": "G",
        "host": HOST,
        "owner_pid": OWNER_PID,
        "wrapper_root": WRAPPER_ROOT,
        "wrapper_path": f"{WRAPPER_ROOT}/w",
        "since": 100,
        "command_hash": hash_command(COMMAND),
        "report": Report().apply_entries(entries),
    }
    return Lease(**defaults | changes)


def make_front(parent_pid=1, start_ticks=100, wrapper_root=WRAPPER_ROOT, command=COMMAND, **fields):
    argv = ["python", "-IS", f"{wrapper_root}/w", LAUNCHER_FLAG, "--", *command]
    return make_process(10, parent_pid, start_ticks, argv=argv, **fields)


def build_context(processes):
    """`processes` is None if they cannot be listed."""
    init = make_process(1, 0, 0, {})
    snapshot = None if processes is None else ProcessSnapshot([init, *processes])
    return VerificationContext(HOST, "G", WRAPPER_ROOT, CALLER_PID, snapshot, "no /proc")


def simulate_verdict(processes, lease=None):
    """Return the finding, and the PIDs that may be signalled, in SIGTERM order."""
    verdict = verify_lease(lease or make_lease(), build_context(processes))
    targets = [*reversed(verdict.tree.targets), *verdict.wrapper_processes]
    return verdict.finding, [process.pid for process in targets if verdict.criteria]


FRONT, ORPHANED_FRONT = make_front(OWNER_PID), make_front()
KEEPER = make_process(11, 1, 101)
ADAPTER, ORPHANED_ADAPTER = make_process(12, 11, 102), make_process(12, 1, 102)
GRANDCHILD = make_process(13, 12, 103, {}, session_id=12)
GONE, UNPROVEN, SPARING = (Finding.GONE, []), (Finding.UNPROVEN, []), (Finding.SPARING, [])

# id: (processes, expected result of simulate_verdict)
DESIGN_CASES = {
    "PID reused by an unrelated process": (
        [make_process(10, 1, 500, {}), make_process(12, 1, 501, {})],
        GONE,
    ),
    "PID reused by another Gateway's wrapper": (
        [make_front(1, 500, wrapper_root="/other", environment=OTHER_INSTANCE_ENVIRONMENT)],
        GONE,
    ),
    "stored command quoted, live command unquoted": (
        [FRONT, KEEPER, ADAPTER],
        (Finding.RUNNING, [12, 10, 11]),
    ),
    "adapter exited, grandchild still in its group": (
        [make_process(13, 1, 103, session_id=12), make_process(14, 1, 104, {}, session_id=12)],
        (Finding.ORPHANED, [14, 13]),
    ),
    # test_ignored_sigterm_escalates_to_sigkill covers the teardown.
    "SIGTERM ignored": ([ORPHANED_ADAPTER], (Finding.ORPHANED, [12])),
    "process list unavailable": (None, UNPROVEN),
    "stale lease with no process": ([], GONE),
    "orphaned wrapper, child and grandchild": (
        [ORPHANED_FRONT, KEEPER, ADAPTER, GRANDCHILD],
        (Finding.ORPHANED, [13, 12, 10, 11]),
    ),
}
SAFEGUARD_CASES = {
    "root under another wrapper root": (
        [make_front(wrapper_root="/other"), ORPHANED_ADAPTER],
        UNPROVEN,
    ),
    "root without the ids": ([make_front(environment={})], UNPROVEN),
    "root with another command": ([make_front(command=["other"])], UNPROVEN),
    "root with unreadable environment": ([make_front(environment=None)], (Finding.ORPHANED, [10])),
    "adapter in another group": ([ORPHANED_FRONT, make_process(12, 1, 102, group_id=77)], UNPROVEN),
    "keeper without the ids": ([make_process(11, 1, 101, {}), ADAPTER], UNPROVEN),
    "adapter without the ids": ([make_process(12, 1, 102, {})], (Finding.ORPHANED, [12])),
    "zombie": ([make_process(12, 1, 102, state=ProcessState.ZOMBIE)], GONE),
    "child older than its parent": (
        [ORPHANED_ADAPTER, make_process(20, 12, 50, {})],
        (Finding.ORPHANED, [12]),
    ),
    "ids, older than the lease": ([make_process(20, 1, 50)], GONE),
    "ids, child of an unrelated process": (
        [make_process(7, 1, 7, {}), make_process(20, 7, 200)],
        GONE,
    ),
    "ids, child of the adopter": (
        [make_process(3, 1, 3, {}), make_process(20, 3, 200)],
        (Finding.ORPHANED, [20]),
    ),
    "ids, child of a process that reused the adopter's PID": (
        [make_process(3, 1, 150, {}), make_process(20, 3, 200)],
        GONE,
    ),
    "ids, outside a live keeper's tree": (
        [KEEPER, make_process(20, 1, 200)],
        (Finding.ORPHANED, [11]),
    ),
    "session id only": ([make_process(20, 1, 200, {}, session_id=12)], GONE),
    "session id, unreadable environment": (
        [make_process(20, 1, 200, None, session_id=12)],
        UNPROVEN,
    ),
    "session id reused": (
        [make_process(12, 1, 500, {}), make_process(20, 1, 501, session_id=12)],
        (Finding.ORPHANED, [20]),
    ),
    "tmux, its window and its orphaned jobs": (
        [
            make_process(20, 1, 200, name="tmux: server"),
            make_process(21, 20, 201),
            make_process(22, 1, 202, session_id=21),
            make_process(23, 1, 203, LEASE_ENVIRONMENT | {"TMUX": "/s,20,0"}),
        ],
        SPARING,
    ),
    "setgid screen beside a child of the adapter": (
        [
            *(KEEPER, ADAPTER, make_process(13, 12, 103)),
            make_process(20, 11, 200, None, argv=["SCREEN"]),
            make_process(21, 20, 201),
        ],
        (Finding.ORPHANED, [13, 12, 11]),
    ),
    "orphaned job of a setgid screen, no keeper": (
        [
            make_process(20, 1, 200, None, argv=["SCREEN"]),
            make_process(22, 1, 202, LEASE_ENVIRONMENT | {"STY": "20.x"}),
        ],
        SPARING,
    ),
    "adapter in the owner's tmux": (
        [
            make_process(7, 1, 7, {}, name="tmux: server"),
            make_process(12, 1, 102, LEASE_ENVIRONMENT | {"TMUX": "/s,7,0"}),
        ],
        (Finding.ORPHANED, [12]),
    ),
    "daemon with unreadable environment, newer than tmux": (
        [KEEPER, make_process(20, 11, 200, name="tmux: server"), make_process(21, 11, 201, None)],
        (Finding.ORPHANED, [11]),
    ),
    "daemon with unreadable environment, newer than an ssh master": (
        [
            KEEPER,
            make_process(20, 11, 200, name="ssh", argv=["ssh", "-M"]),
            make_process(21, 11, 201, None),
        ],
        (Finding.ORPHANED, [21, 11]),
    ),
    "caller with its ancestor, its child and a newer orphan": (
        [
            make_process(20, 1, 200),
            make_process(30, 1, 300),
            make_process(CALLER_PID, 30, 301),
            make_process(31, CALLER_PID, 302),
            make_process(32, 1, 303),
        ],
        (Finding.ORPHANED, [20]),
    ),
    "caller below the adapter, without the ids": (
        [ORPHANED_ADAPTER, make_process(CALLER_PID, 12, 300, {})],
        UNPROVEN,
    ),
    "caller in a live wrapper's tree": (
        [FRONT, KEEPER, ADAPTER, make_process(CALLER_PID, 12, 300)],
        (Finding.RUNNING, []),
    ),
    "caller below the keeper of a dead front": (
        [KEEPER, ADAPTER, make_process(CALLER_PID, 12, 300)],
        (Finding.ORPHANED, []),
    ),
}
CASES = DESIGN_CASES | SAFEGUARD_CASES


@pytest.mark.parametrize("case", CASES)
def test_snapshot_has_expected_verdict(case):
    processes, expected = CASES[case]
    assert simulate_verdict(processes) == expected


UNUSABLE_LEASES = {
    # id: (arguments of make_lease, expected finding)
    "other instance": ({"gateway_instance_id": "H"}, Finding.FOREIGN),
    "other wrapper root": ({"wrapper_root": "/copy"}, Finding.FOREIGN),
    "other machine": ({"host": Host("other", "other", "namespace")}, Finding.FOREIGN),
    "other namespace": ({"host": Host("machine", "boot", "other")}, Finding.FOREIGN),
    "earlier boot": ({"host": Host("machine", "earlier", "namespace")}, Finding.GONE),
    "closed": ({"state": LeaseState.CLOSED}, Finding.GONE),
    **{
        f"{key} PID {pid}": ({"entries": f"{START_ENTRIES}{key} {pid} 9\n"}, Finding.UNPROVEN)
        for key in ("root", "adapter")
        for pid in (0, 1, -1)
    },
}


@pytest.mark.parametrize("case", UNUSABLE_LEASES)
def test_unusable_lease_permits_no_signal(case):
    changes, expected_finding = UNUSABLE_LEASES[case]
    result = simulate_verdict([ORPHANED_FRONT, KEEPER, ADAPTER], make_lease(**changes))
    assert result == (expected_finding, [])


PENDING_LEASES = {
    # id: (processes, whether the lease file is locked, expected result)
    "launcher only": ([], True, (Finding.STARTING, [])),
    "front": ([FRONT], True, (Finding.STARTING, [])),
    "orphaned front": ([ORPHANED_FRONT], True, (Finding.ORPHANED, [10])),
    "caller below the front": (
        [ORPHANED_FRONT, make_process(CALLER_PID, 10, 101, {})],
        True,
        (Finding.ORPHANED, []),
    ),
    "orphan with the ids": ([make_process(20, 1, 200)], False, (Finding.ORPHANED, [20])),
    "no process": ([], False, GONE),
}


@pytest.mark.parametrize("case", PENDING_LEASES)
def test_pending_lease_has_expected_verdict(case):
    processes, is_locked, expected = PENDING_LEASES[case]
    assert simulate_verdict(processes, make_lease(entries="", is_locked=is_locked)) == expected


@pytest.mark.parametrize(
    ("lease_path", "arguments", "expected"),
    [
        ("/state dir/leases/L", COMMAND, (Finding.ORPHANED, [12, 10])),
        ("/state dir/leases/M", COMMAND, UNPROVEN),
        ("/state dir/leases/L", ["other"], UNPROVEN),
    ],
    ids=["match", "other lease file", "other arguments"],
)
def test_self_leased_front_is_verified_by_file_and_arguments(lease_path, arguments, expected):
    open_files = {3: OpenFile(lease_path, is_writable=True)}
    front = make_process(10, 1, 100, {}, argv=["python", *arguments], open_files=open_files)
    lease = make_lease(front_hash=hash_command(COMMAND), is_locked=True)
    assert simulate_verdict([front, ORPHANED_ADAPTER], lease) == expected


def test_tag_takes_precedence_over_ids():
    lease_tag = tag.create_tag(bytes(7))
    processes = [
        make_process(20, 1, 200),
        make_process(21, 1, 200, None, tag=lease_tag),
        make_process(22, 1, 200, tag=lease_tag + 8),
    ]
    lease = make_lease(f"{START_ENTRIES}tag {lease_tag}\n")
    assert simulate_verdict(processes, lease) == (Finding.ORPHANED, [21])


def test_parent_pid_reused_during_scan_proves_no_child():
    before_reuse = {12: ORPHANED_ADAPTER}
    after_reuse = {12: make_process(12, 1, 500, {}), 20: make_process(20, 12, 501, {})}

    def read_process(pid, min_start_ticks):
        return before_reuse.pop(pid, after_reuse[pid])

    snapshot = build_snapshot(lambda: [12, 20], read_process, 0)
    assert simulate_verdict(snapshot.by_pid.values()) == GONE


def test_child_of_process_that_forks_and_exits_during_scan_is_found():
    listings, processes = iter([[20], [21], [21]]), {21: make_process(21, 1, 200)}
    snapshot = build_snapshot(lambda: next(listings), lambda pid, _: processes.get(pid), 0)
    assert simulate_verdict(snapshot.by_pid.values()) == (Finding.ORPHANED, [21])


@st.composite
def draw_process_history(draw):
    """Simulate forks and exits in a range of 10 PIDs, so that PIDs are reused.

    Returns the live processes, and the PIDs of those that really belong to the lease.
    """
    front, keeper = make_front(OWNER_PID), make_process(11, 1, 101)
    alive = {process.pid: process for process in (front, keeper, make_process(12, 11, 102))}
    owned = {process.identity for process in alive.values()}
    immortal_pid = 7
    alive |= {pid: make_process(pid, 1, pid, {}) for pid in (OWNER_PID, immortal_pid)}
    for now_ticks in range(200, 200 + draw(st.integers(0, 25))):
        actor = alive[draw(st.sampled_from(sorted(alive)))]
        is_owned = actor.identity in owned
        used_pids = {pid for process in alive.values() for pid in (process.pid, process.session_id)}
        free_pids = sorted(set(range(10, 20)) - used_pids)
        if (draw(st.booleans()) or not free_pids) and actor.pid != immortal_pid:
            del alive[actor.pid]
            is_below_keeper = is_owned and actor is not front and alive.get(keeper.pid) is keeper
            for child in alive.values():
                if child.parent_pid == actor.pid:
                    child.parent_pid = keeper.pid if is_below_keeper else 1
        elif free_pids and actor is not front and actor is not keeper:
            pid = draw(st.sampled_from(free_pids))
            unrelated_environments = [OTHER_LEASE_ENVIRONMENT, OTHER_INSTANCE_ENVIRONMENT]
            environments = [LEASE_ENVIRONMENT] * 2 if is_owned else unrelated_environments
            environment = draw(st.sampled_from([{}, None, *environments]))
            session_id = draw(st.sampled_from([pid, actor.session_id]))
            alive[pid] = make_process(
                pid, actor.pid, now_ticks, environment, session_id, front.argv
            )
            if is_owned:
                owned.add(alive[pid].identity)
    return list(alive.values()), {p.pid for p in alive.values() if p.identity in owned}


@settings(max_examples=600)
@given(draw_process_history())
def test_no_history_selects_an_unrelated_process(history):
    processes, owned_pids = history
    selected_pids = set(simulate_verdict(processes)[1])
    assert selected_pids <= owned_pids
    if ProcessSnapshot(processes).find_process(KEEPER.identity):
        assert selected_pids == owned_pids


def test_ignored_sigterm_escalates_to_sigkill(monkeypatch):
    alive, sent = {12: ORPHANED_ADAPTER, 13: GRANDCHILD}, []

    def record_signal(identity, signal_number):
        sent.append((signal.Signals(signal_number).name.removeprefix("SIG"), identity.pid))
        if signal_number == signal.SIGKILL:
            del alive[identity.pid]

    def take_snapshot():
        return ProcessSnapshot(alive.values())

    monkeypatch.setattr(system, "send_signal", record_signal)
    monkeypatch.setattr(os, "getpid", lambda: CALLER_PID)
    verdict = verify_lease(make_lease(policy=Policy(grace=0.01)), build_context(alive.values()))
    tear_down_trees([verdict.criteria], take_snapshot(), take_snapshot)
    assert sent == [
        *[("STOP", 12), ("STOP", 13), ("TERM", 13), ("TERM", 12)],
        *[("CONT", 13), ("CONT", 12), ("KILL", 12), ("KILL", 13)],
    ]
