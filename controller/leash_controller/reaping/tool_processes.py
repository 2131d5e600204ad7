"""Finds the processes of an agent's tools that would not survive the agent."""

from collections.abc import Sequence
from dataclasses import dataclass

from leash_launcher import Lease
from leash_process import system
from leash_process.model.identity import Identity
from leash_process.model.process import OpenFile, Process

from .inspection import take_snapshot


@dataclass(frozen=True, kw_only=True)
class ToolCriteria:
    boundary: Identity
    """A process that is not newer is part of the agent, as an MCP server is."""
    has_own_session: bool
    """The agent is known to start each tool in a new POSIX session."""
    includes_nohup: bool
    """Whether a process that ignores SIGHUP counts."""
    opening_windows: Sequence[tuple[Identity, Identity]] = ()
    """The boundaries between which other sessions opened, and started their servers."""

    def is_in_opening_window(self, process: Process) -> bool:
        is_newer_than = process.is_newer_than
        return any(is_newer_than(x) and not is_newer_than(y) for x, y in self.opening_windows)


def find_tool_processes(lease: Lease, criteria: ToolCriteria) -> list[Process]:
    """Return the topmost of the adapter's descendants that may be running a tool."""
    snapshot = take_snapshot([lease])
    if not (adapter := snapshot.find_live_process(lease.report.adapter)):
        return []
    _, *descendants = (p for p in snapshot.get_subtrees([adapter]).values() if not p.is_zombie)
    if not (new := {p.pid: p for p in descendants if p.is_newer_than(criteria.boundary)}):
        return []
    read_open_files = system.processes.read_open_files
    stdin_pipes = {p.pid: get_stdin_pipe(read_open_files(p.pid)) for p in descendants}
    server_pipes = {
        stdin_pipes[p.pid]
        for p in descendants
        if p.pid not in new
        or criteria.is_in_opening_window(p)
        or (criteria.has_own_session and p.session_id == adapter.session_id)
    } - {None, lease.report.stdin}
    # A teardown may take a process that reads a pipe for the agent, and then does not retain it.
    nohup_roots = (p for p in new.values() if p.ignores_sighup and not stdin_pipes[p.pid])
    detached = {} if criteria.includes_nohup else snapshot.get_subtrees(nohup_roots)
    tool_pids = {pid for pid in new if pid not in detached and stdin_pipes[pid] not in server_pipes}
    return [p for p in new.values() if p.pid in tool_pids and p.parent_pid not in tool_pids]


def get_stdin_pipe(open_files: dict[int, OpenFile] | None) -> str | None:
    """A stdio MCP server reads a pipe or a socket, which it shares with a parent such as `npx`."""
    stdin = (open_files or {}).get(0)
    return stdin.target if stdin and stdin.target.startswith(("pipe:", "socket:")) else None
