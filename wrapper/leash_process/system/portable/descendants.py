"""Recording a tree while it runs. With no subreaper, an orphan cannot be traced afterwards."""

__lazy_modules__ = ["collections.abc"]

import posix
import sys
import time
from collections.abc import Callable

from ...model.identity import Identity
from ...model.process import NO_DETAILS, Process
from . import processes

if sys.platform == "darwin":
    from ..macos.kqueue import ProcessWatch

_ACTIVE_SCAN_INTERVAL_SECONDS = 0.1  # while the tree is changing
_IDLE_SCAN_INTERVAL_SECONDS = 0.55  # otherwise, and only where forks cannot be watched
_MIN_RECORDED_AGE_SECONDS = 0.2  # most processes exit sooner, and would only fill the lease file
_MIN_PID_REUSE_SECONDS = 0.25  # PIDs cannot wrap around in less
_COOLDOWN_FACTOR = 20  # a fork triggers no scan for this multiple of the last scan's duration


class DescendantTracker:
    def __init__(self, ids: tuple[str, str], on_change: Callable[[dict[int, int]], None]) -> None:
        """Create it before the adapter is forked. `ids` are the lease id and the instance id.

        `on_change` gets start ticks by PID, for each member that has reached the minimum age,
        and 0 for each of those that has exited.
        """
        self._ids, self._on_change = ids, on_change
        self._listed_pids = set(processes.list_pids())
        self._first_seen: dict[Identity, float] = {}  # of each current member
        self._session_ids: set[int] = set()  # of the sessions that members may have created
        self._recorded: dict[int, int] = {}
        self._last_scan_time = self._last_fork_time = self._cooldown_deadline = 0.0
        self._next_scan_time: float | None = 0.0
        self.fd: int | None = None
        """Readable when a member has forked. None where forks cannot be watched."""

    def start_tracking(self, adapter: Identity) -> None:
        self._adapter, self._first_seen = adapter, {adapter: time.monotonic()}
        if sys.platform == "darwin":
            self._fork_watch = ProcessWatch(watches_forks=True)
            self.fd = self._fork_watch.fd
        self._watch_forks(adapter.pid)

    def get_timeout_seconds(self) -> float | None:
        """Return the time until the next scan is due, or None if only a fork will trigger one."""
        if self._next_scan_time is None:
            return None
        return max(0, self._next_scan_time - time.monotonic())

    def handle_fork(self) -> None:
        if sys.platform == "darwin":
            self._fork_watch.clear_events()
        self._last_fork_time, self._next_scan_time = time.monotonic(), self._cooldown_deadline

    def scan_descendants(self) -> dict[int, int]:
        """Return the start ticks of every member, by PID."""
        start_time, previous = time.monotonic(), self._first_seen
        try:
            members = [process.identity for process in self._find_members(start_time)]
        except OSError, RuntimeError:  # a failed scan must not end the session
            self._next_scan_time = start_time + _ACTIVE_SCAN_INTERVAL_SECONDS
            return dict(previous.keys())
        self._first_seen = {member: previous.get(member, start_time) for member in members}
        for new_member in self._first_seen.keys() - previous.keys():
            self._watch_forks(new_member.pid)
        cutoff_time = start_time - _MIN_RECORDED_AGE_SECONDS
        self._record_changes(dict(m for m in members if self._first_seen[m] <= cutoff_time))
        self._schedule_scan(start_time)
        return dict(members)

    def _record_changes(self, members: dict[int, int]) -> None:
        if members != self._recorded:
            exited = dict.fromkeys(self._recorded.keys() - members.keys(), 0)
            self._on_change(exited | dict(members.items() - self._recorded.items()))
            self._recorded = members

    def _schedule_scan(self, start_time: float) -> None:
        # A new member may have forked before it was watched, and a child may not be listed yet.
        has_new_members = len(self._recorded) < len(self._first_seen)
        is_active = has_new_members or self._last_fork_time > self._last_scan_time
        self._last_scan_time, now = start_time, time.monotonic()
        cooldown_seconds = min((now - start_time) * _COOLDOWN_FACTOR, _ACTIVE_SCAN_INTERVAL_SECONDS)
        self._cooldown_deadline = now + cooldown_seconds
        if is_active:
            self._next_scan_time = now + _ACTIVE_SCAN_INTERVAL_SECONDS
        else:
            self._next_scan_time = now + _IDLE_SCAN_INTERVAL_SECONDS if self.fd is None else None

    def _watch_forks(self, pid: int) -> None:
        if sys.platform == "darwin":
            self._fork_watch.add_process(pid)

    def _find_members(self, now: float) -> list[Process]:
        listed_pids = set(processes.list_pids())
        new_pids = listed_pids - self._listed_pids
        root_pids = [posix.getpid(), *(member.pid for member in self._first_seen)]
        snapshot = processes.take_snapshot(NO_DETAILS, root_pids, new_pids)
        roots = [p for member in self._first_seen if (p := snapshot.find_process(member))]
        roots += filter(self._is_own_orphan, filter(None, map(snapshot.by_pid.get, new_pids)))
        members = snapshot.get_subtrees(roots)
        # A PID is not allocated while it is a session's id. So a session whose id is a member's
        # PID belongs to the tree for as long as it has a member, and until the PID can be reused.
        session_ids = members.keys() | self._session_ids & {p.session_id for p in members.values()}
        if now - self._last_scan_time < _MIN_PID_REUSE_SECONDS:
            session_ids |= self._session_ids - listed_pids
        in_sessions = (p for each in session_ids for p in snapshot.by_session.get(each, ()))
        members = snapshot.get_subtrees([*members.values(), *in_sessions])
        self._listed_pids = listed_pids
        self._session_ids = members.keys() | session_ids & {p.session_id for p in members.values()}
        return list(members.values())

    def _is_own_orphan(self, process: Process) -> bool:
        """A daemon's parent exits before any scan, but its environment may still have the ids.

        A nested session's keeper has them too. It is excluded, and tears down its own tree.
        """
        is_orphan = process.parent_pid in (1, posix.getppid())
        if not is_orphan or process.start_ticks < self._adapter.start_ticks:
            return False
        detailed = processes.read_process(process.pid, process.start_ticks)
        if not (detailed and detailed.identity == process.identity and detailed.ids == self._ids):
            return False
        detailed.open_files = processes.read_open_files(process.pid)
        return not detailed.holds_lease_file
