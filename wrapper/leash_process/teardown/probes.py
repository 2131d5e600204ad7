"""Collects the evidence for the sparing rules, reading only what the tree makes necessary."""

__lazy_modules__ = [
    "collections.abc",
    "glob",
    "leash_process.teardown.activity",
    "os",
    "re",
    "subprocess",
]

import glob
import os
import re
import stat
import time
from collections.abc import Collection
from subprocess import DEVNULL, SubprocessError, check_output

from .. import TICKS_PER_SECOND, get_epoch_ms, system
from ..model import known_servers, tag
from ..model.criteria import TreeCriteria
from ..model.disposition import SIGNALLED_KINDS, DispositionKind
from ..model.evidence import Evidence, MultiplexerUsage, Sockets
from ..model.identity import Identity
from ..model.process import NO_DETAILS, Process, ProcessMap, ProcessSnapshot
from ..model.relations import Relations
from ..model.report import Report
from .activity import ActivityMonitor
from .suspension import is_session_open

_ANONYMOUS_LINGER_FACTOR = 8640  # a day by default
_TMUX_TIMEOUT_SECONDS = 5
_MTIME_TOLERANCE_TICKS = 2


class EvidenceCollector:
    """For one tree. It caches across scans what is expensive to read."""

    def __init__(self) -> None:
        self._peer_pids: dict[str, int] = {}  # who holds each outside client socket; 0 if unknown
        self._usage: dict[Identity, MultiplexerUsage] = {}  # a stopped server could not answer
        self._activity: ActivityMonitor | None = None
        self._socket_files: dict[Identity, tuple[int, int]] = {}  # the first inode and mtime seen
        self._closed_connections: set[tuple[str, int]] = set()
        self._last_connection_ticks: dict[str, int] = {}

    def collect_evidence(
        self, criteria: TreeCriteria, snapshot: ProcessSnapshot, members: ProcessMap
    ) -> Evidence:
        """A `membership.Probe`."""
        report, now_ticks = criteria.report, system.get_ticks()
        permanent_kinds = () if report.unspare_requested else (DispositionKind.SPARED,)
        final = report.select_identities(*SIGNALLED_KINDS, *permanent_kinds)
        decided = snapshot.get_subtrees(p for p in members.values() if p.identity in final)
        if not (undecided := [process for pid, process in members.items() if pid not in decided]):
            return Evidence(now_ticks=now_ticks)
        probed = [*members.values(), *known_servers.find_unproven_ssh(criteria, snapshot, members)]
        sockets = read_connections(probed, report)
        relations = Relations(criteria, snapshot, members, sockets)
        graph = relations.graph
        peers = {s.peer for process in undecided for s in graph.get_client_connections(process)}
        # A subset's client may be a process of a suspended session, whose lease has ended.
        candidates = set() if criteria.select_subset else peers - {""}
        ignored_peers = self._find_ignored_peers(candidates, report.owner.pid)
        has_new_members = any(process.identity not in report.dispositions for process in undecided)
        usage = {}
        for server in members.values() if has_new_members else undecided:
            query_usage = _USAGE_QUERIES.get(known_servers.get_multiplexer_name(server))
            if query_usage and criteria.policy.spares_automatically:
                if server.identity not in self._usage:
                    arguments = snapshot.get_children(server), graph.get_listening_addresses(server)
                    self._usage[server.identity] = query_usage(server, *arguments)
                usage[server.pid] = self._usage[server.identity]
        detached, jobs = relations.find_detached_processes(), []
        detached = {pid: process for pid, process in detached.items() if pid not in decided}
        # During a grace period no job expires, and a stopped FUSE server would block the sample.
        if detached and not criteria.in_grace_period:
            self._activity = self._activity or ActivityMonitor(criteria.policy)
            groups = relations.group_jobs(detached)
            measured = self._activity.measure_groups([*map(known_servers.exclude_browsers, groups)])
            jobs = list(zip(groups, measured, strict=True))
        self._record_connections(criteria, sockets, now_ticks)
        return Evidence(
            now_ticks=now_ticks,
            sockets=sockets,
            ignored_peers=ignored_peers,
            multiplexer_usage=usage,
            last_connection_ticks=self._last_connection_ticks,
            unreachable_pids={p.pid for p in undecided if self._is_unreachable_ssh_agent(p)},
            jobs=jobs,
            is_session_open=bool(detached) and is_session_open(criteria),
        )

    def _is_unreachable_ssh_agent(self, process: Process) -> bool:
        if not (path := known_servers.find_ssh_agent_socket(process)):
            return False
        try:
            status = system.syscalls.stat(path)
        except OSError as error:  # any other, such as EACCES, says nothing about the socket
            return isinstance(error, (FileNotFoundError, NotADirectoryError))
        current = status.st_ino, status.st_mtime_ns
        return self._socket_files.setdefault(process.identity, current) != current

    def _record_connections(self, criteria: TreeCriteria, sockets: Sockets, now_ticks: int) -> None:
        """A short connection is seen only after it has closed, when its client is unknown.

        So that a server which polls itself ends, such connections count for a limited time.
        """
        max_ms = criteria.policy.linger_seconds * _ANONYMOUS_LINGER_FACTOR * 1000
        if 0 < criteria.report.finished_at_ms < get_epoch_ms() - max_ms:
            return
        closed = {(s.address, port) for s in sockets.values() for port in s.closed_connections}
        new_addresses = (address for address, _ in closed - self._closed_connections)
        self._last_connection_ticks |= dict.fromkeys(new_addresses, now_ticks)
        self._closed_connections = closed

    def _find_ignored_peers(self, peers: set[str], owner_pid: int) -> set[str]:
        self._peer_pids = {peer: pid for peer, pid in self._peer_pids.items() if peer in peers}
        if unknown := peers - self._peer_pids.keys():
            self._peer_pids |= dict.fromkeys(unknown, 0)
            all_pids = system.processes.take_snapshot(NO_DETAILS).by_pid
            for pid in (owner_pid, *sorted(all_pids, reverse=True)):
                files = system.processes.read_open_files(pid) or {}
                found = unknown & {file.target for file in files.values()}
                self._peer_pids |= dict.fromkeys(found, pid)
                if not (unknown := unknown - found):
                    break
        client_pids = {*self._peer_pids.values()} - {0}
        ignored = {pid for pid in client_pids if pid == owner_pid or _is_from_ended_session(pid)}
        return {peer for peer, pid in self._peer_pids.items() if pid in ignored}


def read_connections(processes: Collection[Process], report: Report) -> Sockets:
    """Set their `open_files`, and describe the sockets among those."""
    for process in processes:
        process.open_files = system.processes.read_open_files(process.pid)
    targets = {t for process in processes for t in process.file_targets if t.startswith("socket:")}
    targets -= {report.stdin, report.stdout, report.stderr}
    return system.processes.read_sockets(targets) if targets else {}


def _is_from_ended_session(pid: int) -> bool:
    """False for a process that the user spared, or that runs in a multiplexer's window."""
    client = ancestor = system.processes.read_process(pid, 0)
    if not (client and client.tag) or tag.get_role(client.tag) == tag.USER_SPARED:
        return False
    active_keeper_tag = tag.strip_role(client.tag) | tag.KEEPER
    while ancestor:
        if ancestor.tag == active_keeper_tag or known_servers.get_multiplexer_name(ancestor):
            return False
        parent_pid = ancestor.parent_pid
        ancestor = system.processes.read_process(parent_pid, 0) if parent_pid else None
    return True


def _query_tmux(server: Process, windows: list[Process], addresses: set[str]) -> MultiplexerUsage:
    """It runs the server's executable only if root owns that, or a sandboxed agent could choose
    what runs outside its sandbox. Otherwise it runs `tmux` from PATH."""
    window_sockets = (known_servers.parse_tmux_socket(w.environment or {}) for w in windows)
    if socket := next(filter(None, (*addresses, *window_sockets)), ""):
        socket = os.path.join((server.environment or {}).get("PWD", "/"), socket)
    name = known_servers.get_basename(socket)
    if socket and not os.path.exists(socket):
        return MultiplexerUsage(name=name, was_attached=False)  # no client can reach it
    path = system.processes.read_executable_path(server.pid)
    program = path if os.path.exists(path) and os.stat(path).st_uid == 0 else "tmux"
    command = [program, "-S", socket, "list-sessions", "-F", "#{pid} 0#{session_last_attached}"]
    try:
        output = check_output(command, input=b"", stderr=DEVNULL, timeout=_TMUX_TIMEOUT_SECONDS)
        rows = [[*map(int, line.split())] for line in output.splitlines()]
        if all(pid == server.pid for pid, _ in rows):
            was_attached = any(last_attached for _, last_attached in rows)
            return MultiplexerUsage(name=name, was_attached=was_attached, session_count=len(rows))
    except OSError, ValueError, SubprocessError:
        pass
    return MultiplexerUsage(name=name)


def _query_screen(server: Process, windows: list[Process], addresses: set[str]) -> MultiplexerUsage:
    """Its socket is created before its first window, and modified at each attach and detach."""
    created_ticks = min([server.start_ticks + TICKS_PER_SECOND, *(w.start_ticks for w in windows)])
    name, was_attached = "", True
    for path in (*addresses, *glob.glob(f"/run/screen/S-*/{server.pid}.*")):
        try:
            status = os.stat(path)
        except OSError, ValueError:
            continue
        if re.fullmatch(r"\d+\.(pts-\d+|tty\w+|)\..+", known_servers.get_basename(path)):
            name = "default"  # PID.tty.host
        modified_ticks = system.get_ticks() - (time.time() - status.st_mtime) * TICKS_PER_SECOND
        is_attached = bool(status.st_mode & stat.S_IXUSR)
        was_attached = is_attached or modified_ticks > created_ticks + _MTIME_TOLERANCE_TICKS
    return MultiplexerUsage(name=name, was_attached=was_attached)


_USAGE_QUERIES = {"tmux": _query_tmux, "screen": _query_screen}
