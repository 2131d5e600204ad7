"""The asynchronous interface to the launcher and the reaper."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from leash_launcher import Launch, Lease, State, launch
from leash_launcher.generated.runtime import pin_wrapper, preload_modules
from leash_launcher.store.database import StoreError
from leash_launcher.store.leases import KeyInUseError
from leash_process import LeashError, escape_unprintable, system
from leash_process.model.disposition import DispositionKind
from leash_process.model.events import HoldsChanged
from leash_process.model.identity import Identity
from leash_process.model.keeper_event import KeeperEvent
from leash_process.model.process import Process

from ..concurrency import ThreadRunner, spawn_task, wait_for_all, wait_for_first, wait_with_timeout
from ..errors import ControllerError, ErrorKind
from ..reaping import legacy, listing, reaper, records
from ..reaping.inspection import inspect_leases
from ..reaping.outcome import Action, Outcome, summarize_lease
from ..reaping.tool_processes import ToolCriteria, find_tool_processes
from ..reaping.verify import PROVEN_FINDINGS
from ..results import Hold, Json

type LimitListener = Callable[[Mapping[str, object]], None]

_log = logging.getLogger(__name__)
_BATCH_WINDOW_SECONDS = 0.005
_HOLDS_WRITE_DELAY_SECONDS = 0.25  # so that a short turn adds nothing to the lease file
_WRAPPER_EXIT_TIMEOUT_SECONDS = 1


class LeasedTree:
    """A command's process tree under a lease. Call `terminate`, then `release`."""

    def __init__(self, launch: Launch, manager: LeaseManager) -> None:
        self.lease, self.process = launch.lease, launch.process
        self.terminating = asyncio.Event()
        """Set when the command has exited, or teardown has begun. A connection sets it at EOF."""
        self.terminated = asyncio.Event()
        """Set when the wrapper has closed its report pipe."""
        self._launch, self._manager = launch, manager
        self._outcome: Outcome | None = None
        self.is_suspension_requested = False
        self._on_limit_hit: LimitListener | None = None
        self._reported_hit_count = 0
        self._written_holds: list[Hold] = []
        self._holds_timer: asyncio.TimerHandle | None = None
        self._report_reader = system.streams.open_reader(launch.report_fd)
        self._report_reader.start_watching(self._read_report)

    @property
    def exit_status(self) -> int | None:
        return self._launch.report.exit_status

    @property
    def is_termination_requested(self) -> bool:
        """As by `acp-leash close`."""
        return self._launch.report.cause == KeeperEvent.TERMINATION_REQUESTED

    @property
    def is_retaining(self) -> bool:
        """Valid after `release`."""
        return self._launch.lease.report.is_retaining

    def set_limit_listener(self, listener: LimitListener) -> None:
        """Call `listener` for each resource limit hit, including those that have occurred."""
        self._on_limit_hit = listener
        self._report_limit_hits()

    def record_holds(self, holds: list[Hold]) -> None:
        """Write them to the lease file for `ps`, unless they change again at once."""
        if self._holds_timer:
            self._holds_timer.cancel()
        if holds != self._written_holds:
            loop = asyncio.get_running_loop()
            self._holds_timer = loop.call_later(
                _HOLDS_WRITE_DELAY_SECONDS, self._write_holds, holds
            )

    def begin_closing(self, boundary: Identity | None = None) -> None:
        """Notify the wrapper that what starts after `boundary`, or from now on, may be a hook."""
        self._launch.record_close_start(boundary)

    def set_retention(self, is_retaining: bool) -> None:
        """Whether the teardown retains detached processes, until `close_suspended`."""
        if is_retaining != self.is_suspension_requested:
            self.is_suspension_requested = is_retaining
            self._launch.record_suspension(is_retaining)

    def build_exit_error(self, stderr: str = "") -> ControllerError:
        status = self.exit_status
        cause = "was killed" if status is None else f"exited with status {status}"
        message = f"the agent {cause}" + (f"; its stderr ends: {stderr}" if stderr else "")
        return ControllerError(ErrorKind.AGENT_EXITED, message, exitStatus=status, stderr=stderr)

    async def terminate(self) -> None:
        """Tear down the tree. Other leases in the same batch delay this by at most 1 s."""
        if self._is_teardown_complete():
            return
        close_task = spawn_task(
            self._manager.close_lease(self.lease.lease_id, self.is_suspension_requested)
        )
        await wait_for_first(wait_for_all([close_task]), self.terminated.wait())
        if self._is_teardown_complete():
            await wait_for_all([close_task], _WRAPPER_EXIT_TIMEOUT_SECONDS)
            return
        timeout_seconds: float = _WRAPPER_EXIT_TIMEOUT_SECONDS
        try:
            self._outcome = await close_task
        except (LeashError, OSError) as error:
            key = self.lease.session_key
            _log.warning("%s: verified teardown failed; using the wrapper directly: %s", key, error)
        if not self._outcome:  # the wrapper does not need the lease store
            self._launch.request_teardown()
            timeout_seconds += reaper.get_max_teardown_seconds(self.lease)
        await wait_with_timeout(self.terminated.wait(), timeout_seconds)

    def release(self) -> Outcome:
        """Close the command's streams, and return the outcome of the teardown."""
        self._report_reader.stop_watching()
        lease = self._launch.release()
        self.terminating.set()
        self.terminated.set()
        return _log_outcomes([self._outcome or summarize_lease(lease)])[0]

    def _write_holds(self, holds: list[Hold]) -> None:
        self._written_holds = holds
        lines = (f"{hold.kind} {escape_unprintable(hold.reason)}\n" for hold in holds)
        self._manager.state.files.append_event(self.lease.lease_id, HoldsChanged("".join(lines)))

    def _is_teardown_complete(self) -> bool:
        report = self._launch.report
        is_finished = self.terminated.is_set() and bool(report.finished_at_ms)
        return is_finished and not report.select_identities(DispositionKind.STUCK)

    def _report_limit_hits(self) -> None:
        if self._on_limit_hit:
            for hit in list(self._launch.report.limit_hits.values())[self._reported_hit_count :]:
                self._reported_hit_count += 1
                self._on_limit_hit(listing.serialize_hit(self.lease, hit))

    def _read_report(self) -> None:
        if not self._launch.feed_report(self._report_reader.read(65536)):
            self._report_reader.stop_watching()
            self.terminated.set()
        self._report_limit_hits()
        report = self._launch.report
        if self.terminated.is_set() or report.cause or report.exit_status is not None:
            self.terminating.set()


class LeaseManager:
    def __init__(self, state: State, grace_seconds: float | None, spare: Sequence[str]) -> None:
        preload_modules()
        with suppress(LeashError):  # the first launch reports the error
            pin_wrapper(state)
        self.state = state
        self._policy: dict[str, Any] = {"grace": grace_seconds, "spare": spare}
        # Separate, so that a close never queues behind a launch, a query or another close.
        self._launch_threads, self._query_threads = ThreadRunner(4), ThreadRunner(4)
        self._teardown_threads = ThreadRunner(64)
        self._open_batch: tuple[dict[str, bool], asyncio.Task[list[Outcome]]] | None = None
        self._batch_tasks: set[asyncio.Task[list[Outcome]]] = set()

    async def launch_tree(
        self, command: Sequence[str], key: str, cwd: str, env: Mapping[str, str], **options: Any
    ) -> LeasedTree:
        """`options` go to `launch`. Must not be cancelled, or the tree would have no owner."""

        def launch_command() -> Launch:
            arguments = self._policy | options
            try:
                return launch(self.state, command, session_key=key, cwd=cwd, env=env, **arguments)
            except KeyInUseError, StoreError:
                raise
            except LeashError as error:
                kind = ErrorKind.SPAWN_FAILED
                raise ControllerError(kind, str(error), exitStatus=error.status) from None

        return LeasedTree(await self._launch_threads.run_job(launch_command), self)

    async def reap_session(self, key: str, acpx_record: Path | None) -> Outcome | None:
        """Terminate what an earlier controller or acpx left of `key`; `key_in_use` if it runs."""

        def reap_orphaned_processes() -> Outcome | None:
            outcomes = reaper.reap_leases(self.state, session_key=key)
            self.state.store.check_key_available(key)
            if acpx_record:
                outcomes.append(legacy.close_record_file(self.state, acpx_record))
            return _log_outcomes(outcomes)[-1] if outcomes else None

        return await self._query_threads.run_job(reap_orphaned_processes)

    async def reap_orphans(self) -> list[Outcome]:
        return _log_outcomes(await self._teardown_threads.run_job(reaper.reap_leases, self.state))

    async def get_last_outcome(self, key: str) -> Outcome | None:
        lease = await self._query_threads.run_job(self.state.store.get_latest_lease, key)
        return summarize_lease(lease) if lease else None

    async def get_lease(self, lease_id: str) -> Lease | None:
        return await self._query_threads.run_job(self.state.store.get_lease, lease_id)

    async def is_running(self, lease_id: str) -> bool:
        lease = await self.get_lease(lease_id)
        return bool(lease and lease.is_active and not lease.report.cause)

    async def verify_tree(self, lease_id: str) -> Json | None:
        run_job = self._query_threads.run_job
        if stored := await self.get_lease(lease_id):
            [(lease, verdict)] = await run_job(inspect_leases, self.state, [stored])
            if verdict.finding in PROVEN_FINDINGS:
                return await run_job(listing.serialize_lease, lease, verdict)
        return None

    async def find_tool_processes(self, lease: Lease, criteria: ToolCriteria) -> list[Process]:
        return await self._query_threads.run_job(find_tool_processes, lease, criteria)

    async def close_lease(self, lease_id: str, is_suspension: bool = False) -> Outcome | None:
        """Run the verified teardown. Concurrent calls are batched to share process scans."""
        if self._open_batch is None:
            batch: dict[str, bool] = {}
            self._open_batch = batch, spawn_task(self._close_batch(batch), self._batch_tasks)
        batch, task = self._open_batch
        batch[lease_id] = is_suspension
        outcomes = await asyncio.shield(task)
        return next((outcome for outcome in outcomes if outcome.lease_id == lease_id), None)

    async def close_suspended(self, lease_ids: list[str]) -> list[Outcome]:
        """Terminate the processes that these leases have retained since their suspension."""
        try:
            outcomes = await asyncio.gather(*map(self.close_lease, lease_ids))
        except (LeashError, OSError) as error:  # their keepers will, when this process exits
            _log.warning("cannot close the suspended leases %s: %s", lease_ids, error)
            return []
        return _log_outcomes(list(filter(None, outcomes)))

    async def wait_for_jobs(self) -> None:
        await wait_for_all(self._batch_tasks)
        for threads in (self._launch_threads, self._query_threads, self._teardown_threads):
            await threads.wait_for_jobs()

    async def _close_batch(self, batch: dict[str, bool]) -> list[Outcome]:
        """`batch` has the `is_suspension` of each lease id."""
        await asyncio.sleep(_BATCH_WINDOW_SECONDS)
        self._open_batch = None
        suspended_ids = {lease_id for lease_id, is_suspension in batch.items() if is_suspension}
        close = partial(reaper.close_leases, self.state, [*batch], suspended_ids=suspended_ids)
        return await self._teardown_threads.run_job(close)


def find_acpx_record(directory: str | os.PathLike[str] | None, key: str) -> Path | None:
    path = None if directory is None else records.get_record_path(directory, key)
    return path if path and os.path.exists(path) else None


def read_acp_session_id(acpx_record: Path) -> str | None:
    try:
        return records.read_record(acpx_record).acp_session_id
    except records.RecordError as error:
        raise ControllerError(ErrorKind.BAD_RECORD, str(error)) from None


def _log_outcomes(outcomes: list[Outcome]) -> list[Outcome]:
    for outcome in outcomes:
        has_failed = outcome.action in (Action.REFUSED, Action.INCOMPLETE)
        level = logging.WARNING if has_failed else logging.INFO
        lease = outcome.session_key, outcome.lease_id[:8] or "none", outcome.state, outcome.reason
        pids = outcome.ended_pids, outcome.spared_pids, outcome.left_pids
        _log.log(level, "%s: lease %s is %s (%s); ended %s, spared %s, left %s", *lease, *pids)
    return outcomes
