"""A `contract.Processes`. Each keeper is presented as the subreaper of its job."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from ...model.evidence import ActivityCounters
from ...model.process import RETAINED_VARIABLES, OpenFile, Process, ProcessSnapshot, ProcessState
from ...model.sockets import Socket, describe_tcp_sockets
from ..portable import queries
from ..snapshot import build_snapshot
from . import desktop
from .job import query_job
from .process_handle import get_identity, open_process

read_environment, read_directory = queries.read_environment, queries.read_directory

_NO_END = ("", 0)  # where psutil has an empty tuple
_last_connections: list[Any] = []


def read_process(pid: int, min_start_ticks: int | None = None) -> Process | None:
    if not (handle := open_process(pid)) or handle.has_exited():
        return None
    name = os.path.basename(handle.executable_path)
    process = Process(
        pid=pid,
        parent_pid=parent.pid if (parent := handle.open_parent()) else 0,
        group_id=0,
        session_id=0,
        start_ticks=handle.identity.start_ticks,
        state=ProcessState.RUNNING,
        may_die_with_parent=True,  # Node and Python's launcher stubs hold their children in a job
        name=name[:-4] if name.lower().endswith(".exe") else name,
    )
    if min_start_ticks is not None and process.start_ticks >= min_start_ticks:
        with suppress(*queries.READ_ERRORS):  # `handle` prevents the PID's reuse meanwhile
            source = psutil.Process(pid)
            process.argv = source.cmdline()
            values = source.environ()  # with upper-case names
            names = (name for name in RETAINED_VARIABLES if name.upper() in values)
            process.environment = {name: values[name.upper()] for name in names}
            process.resident_bytes = source.memory_info().rss
    return process


def take_snapshot(
    min_start_ticks: int, root_pids: Collection[int] = (), extra_pids: Collection[int] = ()
) -> ProcessSnapshot:
    def list_job_pids() -> list[int]:
        members = (pid for root in root_pids for pid in query_job(get_identity(root))[0])
        return [*root_pids, *members, *extra_pids]

    _read_tcp_sockets.cache_clear()
    list_pids = list_job_pids if root_pids else psutil.pids
    found = build_snapshot(list_pids, read_process, min_start_ticks).by_pid
    # A console host exits with its last client, which may be spared.
    found = {pid: process for pid, process in found.items() if not _is_console_host(process)}
    _reparent_to_keepers(found)
    for pid in desktop.get_pids_with_windows() & found.keys():
        found[pid].has_window = True
    return ProcessSnapshot(found.values())


def read_open_files(pid: int) -> dict[int, OpenFile] | None:
    """Only TCP sockets, since a query about any other handle of another process can hang."""
    targets = (target for target, (owner, _) in _read_tcp_sockets().items() if owner == pid)
    return {-1 - index: OpenFile(target, is_writable=True) for index, target in enumerate(targets)}


def read_sockets(targets: set[str]) -> dict[str, Socket]:
    return {name: socket for name, (_, socket) in _read_tcp_sockets().items() if name in targets}


def read_counters(pid: int) -> ActivityCounters:
    """Windows does not tell a write to a file from one to a pipe, nor a job from the agent."""
    return ActivityCounters()


def read_executable_path(pid: int) -> str:
    return handle.executable_path if (handle := open_process(pid)) else ""


def _reparent_to_keepers(processes: dict[int, Process]) -> None:
    """Set `parent_pid` so that each keeper's descendants are exactly the members of its job.

    A keeper's `cpu_ticks` become those of its whole job, including members that have exited.

    The jobs are queried after the processes were read. If a member has reused a PID meanwhile, the
    earlier process counts as a member. That is safe: it is dead, and its children are not listed.
    """
    keeper_pids: dict[int, int] = {}  # by member; of nested jobs, the inner one is assigned last
    for process in sorted(processes.values(), key=lambda p: p.start_ticks):
        member_pids, cpu_ticks = query_job(process.identity)
        process.cpu_ticks = 0 if process.pid in keeper_pids else cpu_ticks  # or it counts twice
        keeper_pids |= dict.fromkeys(member_pids, process.pid)
    keepers = set(keeper_pids.values())
    for process in processes.values():
        keeper_pid, parent_pid = keeper_pids.get(process.pid, 0), process.parent_pid
        parent_keeper_pid = keeper_pids.get(parent_pid, 0) if parent_pid in processes else 0
        if keeper_pid and parent_pid == keeper_pid:  # the adapter
            process.group_id = process.pid
        elif parent_keeper_pid != keeper_pid or parent_pid in keepers:
            process.parent_pid = keeper_pid


def _is_console_host(process: Process) -> bool:
    path = os.path.expandvars(r"%SystemRoot%\system32\conhost.exe").lower()
    return process.name.lower() == "conhost" and read_executable_path(process.pid).lower() == path


@cache  # until the next snapshot, or a scan would read the whole table for each process
def _read_tcp_sockets() -> dict[str, tuple[int | None, Socket]]:
    """Return each socket with its owner's PID, by target."""
    # If the table grows during the read, use the last one: a keeper's failure terminates its job.
    with suppress(*queries.READ_ERRORS):
        _last_connections[:] = psutil.net_connections("tcp")
    by_target = {f"socket:{each.laddr}-{each.raddr}": each for each in _last_connections}
    sockets = describe_tcp_sockets(
        [(t, c.laddr or _NO_END, c.raddr or _NO_END, c.status) for t, c in by_target.items()]
    )
    return {target: (by_target[target].pid, socket) for target, socket in sockets.items()}
