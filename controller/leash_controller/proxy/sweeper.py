"""Tears down the processes of closed sessions, under the running adapter and under earlier ones."""

import asyncio
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from leash_launcher import Lease
from leash_process import LeashError, system
from leash_process.model.criteria import TreeCriteria
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.model.membership import find_members
from leash_process.model.process import Process, ProcessMap, ProcessSnapshot, get_earliest_boundary
from leash_process.reporter import print_warnings

from ..concurrency import TaskSet, ThreadRunner, spawn_task, wait_for_all
from ..reaping.attribution import Owners, find_named_sessions, find_owners
from ..reaping.inspection import build_context, verify_leases
from ..reaping.subset import narrow_criteria, tear_down_subset
from ..reaping.tool_processes import ToolCriteria, find_tool_processes, get_stdin_pipe
from ..reaping.verify import Finding
from ..sessions.leases import LeaseManager
from .adapter import Adapter
from .session import Session

_BATCH_WINDOW_SECONDS = 0.02
_REPEAT_DELAY_SECONDS = 10  # for what detaches after the close
_MAX_CONCURRENT_TEARDOWNS = 1000  # one lasts for as long as it spares a job or a server


type _Claim = tuple[str, frozenset[tuple[Session, int]]]
"""The processes of one lease that have exactly these closed owners, with their wake counts."""


@dataclass(frozen=True)
class _Scan:
    lease: Lease
    criteria: TreeCriteria
    owners: Owners[Session]
    possible_owners: frozenset[Session]


class _ProxyExitError(LeashError):
    """Ends a teardown that the lease's keeper is about to take over."""


class Sweeper:
    """Only the event loop changes its state. A thread copies that state after each snapshot."""

    def __init__(self, leases: LeaseManager, on_change: Callable[[], None]) -> None:
        self.starts: dict[str, dict[Session, Identity]] = {}
        """By lease id: since when each session may have been starting processes there."""
        self.sessions_by_agent_id: WeakValueDictionary[str, Session] = WeakValueDictionary()
        """Also by the ids of their subagents."""
        self._leases, self._on_change = leases, on_change
        self._claims: set[_Claim] = set()  # so that no process is in two teardowns
        self._batch_boundary = NULL_IDENTITY
        self._repeat_timer: asyncio.TimerHandle | None = None
        self._is_closing = threading.Event()
        self._scan_threads = ThreadRunner(2)
        self._teardown_threads = ThreadRunner(_MAX_CONCURRENT_TEARDOWNS)
        self._tasks: TaskSet = set()

    def record_wake(self, session: Session, adapter: Adapter) -> None:
        starts = self.starts.setdefault(adapter.tree.lease.lease_id, {})
        starts.setdefault(session, system.get_newest_identity())

    def record_exit(self, adapter: Adapter) -> None:
        self.starts.setdefault(adapter.tree.lease.lease_id, {})
        self.request_sweep(system.get_newest_identity())

    def request_sweep(self, close_boundary: Identity) -> None:
        """A process that is newer than `close_boundary` may be an end-of-session hook."""
        self._add_to_batch(close_boundary)
        if self._repeat_timer:
            self._repeat_timer.cancel()
        loop = asyncio.get_running_loop()
        self._repeat_timer = loop.call_later(
            _REPEAT_DELAY_SECONDS, self._repeat_sweep, close_boundary
        )

    async def find_session_tools(self, session: Session, criteria: ToolCriteria) -> list[Process]:
        """A tool that names no session holds every session that may have started it."""

        def find_tools() -> list[Process]:
            tools = {process.pid: process for process in find_tool_processes(lease, criteria)}
            named = find_named_sessions(tools, self._copy_session_ids()) if tools else {}
            return [p for pid, p in tools.items() if session in named[pid] or not named[pid]]

        assert session.adapter
        lease = session.adapter.tree.lease
        windows = [other.opening_window for other in self.starts.get(lease.lease_id, ())]
        criteria = replace(criteria, opening_windows=windows)
        return await self._scan_threads.run_job(find_tools)

    async def close(self) -> None:
        """End the retention of every lease. Call it when no adapter runs."""
        self._is_closing.set()
        await wait_for_all(self._tasks)
        await self._leases.close_suspended([*self.starts])

    def _repeat_sweep(self, boundary: Identity) -> None:
        self._repeat_timer = None
        self._add_to_batch(boundary)

    def _add_to_batch(self, boundary: Identity) -> None:
        if self._batch_boundary == NULL_IDENTITY:
            asyncio.get_running_loop().call_later(_BATCH_WINDOW_SECONDS, self._start_batch)
        self._batch_boundary = get_earliest_boundary(self._batch_boundary, boundary)

    def _start_batch(self) -> None:
        boundary, self._batch_boundary = self._batch_boundary, NULL_IDENTITY
        for lease_id in () if self._is_closing.is_set() else self.starts:
            spawn_task(self._sweep_lease(lease_id, boundary), self._tasks)

    async def _sweep_lease(self, lease_id: str, boundary: Identity) -> None:
        starts = self.starts.get(lease_id, {})
        # A closed session's hook may start a process until the sweep is repeated.
        is_repeat = not self._repeat_timer
        settled = (s for s in starts if (s.is_open or is_repeat) and not _is_attached(s, lease_id))
        inactive = {session: session.wake_count for session in settled}
        claims: set[_Claim] = set()
        try:
            scan = await self._scan_threads.run_job(self._scan_lease, lease_id)
            self._on_change()
            if not scan:
                self.starts.pop(lease_id, None)
                return
            # A session that is not awake, and has no process, cannot start one.
            for session, wake_count in inactive.items():
                if session.wake_count == wake_count and session not in scan.possible_owners:
                    starts.pop(session, None)
            found = (_build_claim(scan.lease, sessions) for sessions in scan.owners.values())
            if claims := set(filter(None, found)) - self._claims:
                self._claims |= claims
                await self._teardown_threads.run_job(self._tear_down, scan, claims, boundary)
        except _ProxyExitError:
            pass
        except (LeashError, OSError) as error:
            print_warnings(f"cannot end the processes of a closed session: {error}")
        finally:
            self._claims -= claims

    def _scan_lease(self, lease_id: str) -> _Scan | None:
        """Return None if no process of the lease is left."""
        state = self._leases.state
        if not (stored := state.store.get_lease(lease_id)):
            return None
        context = build_context(state, [stored])
        [(lease, verdict)] = verify_leases(state, [stored], context)
        if verdict.finding is Finding.GONE:
            return None
        if not ((criteria := verdict.criteria) and (snapshot := context.snapshot)):
            raise LeashError(verdict.reason)
        members, _ = find_members(criteria, snapshot)
        starts = self.starts.get(lease_id, {}).copy()
        owners = find_owners(criteria, snapshot, members, self._copy_session_ids(), starts)
        # An attached process that names no session may yet leave an orphan.
        unowned = [
            p
            for pid, p in members.items()
            if pid not in owners and not get_stdin_pipe(p.open_files)
        ]
        candidates = (s for s in starts if any(p.is_newer_than(starts[s]) for p in unowned))
        return _Scan(lease, criteria, owners, frozenset(candidates).union(*owners.values()))

    def _tear_down(self, scan: _Scan, claims: set[_Claim], boundary: Identity) -> None:
        lease, known_owners = scan.lease, dict[Identity, frozenset[Session]]()

        def select_claimed(snapshot: ProcessSnapshot, members: ProcessMap) -> ProcessMap:
            nonlocal known_owners
            evidence = self._copy_session_ids(), self.starts.get(lease.lease_id, {}).copy()
            owners = find_owners(scan.criteria, snapshot, members, *evidence, known_owners)
            subset = {
                pid: members[pid] for pid in owners if _build_claim(lease, owners[pid]) in claims
            }
            known_owners = {process.identity: owners[pid] for pid, process in subset.items()}
            return subset

        def sleep(seconds: float) -> None:
            if self._is_closing.wait(seconds):
                raise _ProxyExitError("the proxy is exiting")

        criteria = narrow_criteria(scan.criteria, select_claimed, boundary)
        tear_down_subset(self._leases.state, lease, criteria, sleep=sleep)

    def _copy_session_ids(self) -> dict[str, Session]:
        """An id in the proxy's own environment is in that of every process, and proves nothing."""
        inherited = set(os.environ.values())
        return {k: v for k, v in self.sessions_by_agent_id.copy().items() if k not in inherited}


def _is_attached(session: Session, lease_id: str) -> bool:
    return bool(session.adapter and session.adapter.tree.lease.lease_id == lease_id)


def _build_claim(lease: Lease, owners: frozenset[Session]) -> _Claim | None:
    """Return None if the process must stay. One with no owner ends with the adapter."""
    if any(session.is_open for session in owners) or not (owners or lease.has_ended):
        return None
    return lease.lease_id, frozenset((session, session.wake_count) for session in owners)
