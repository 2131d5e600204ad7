"""The Windows half of the keeper: it creates the adapter inside a job, and waits on handles."""

__lazy_modules__ = ["leash_process.system.contract"]

import _winapi
import math
import os
import time
from functools import cached_property

from ... import SPARING_VARIABLES, LeashError
from ...model.identity import Identity
from ...model.keeper_event import KeeperEvent
from ...model.limits import Limits
from ...request import LaunchRequest
from ..contract import ReportSink
from . import execute, files, pipes, signals
from .api import Handle, call_unchecked
from .job import Job, JobLimits
from .process_handle import find_process, open_current_process, open_process

CALLERS_VARIABLE = "ACP_LEASH_CALLERS"
"""Set only in a keeper: the identities of the front, its launcher stubs and the owner."""
_JOB_POLL_INTERVAL_SECONDS = 1.0  # only while the job's first member cannot be waited for


class Keeper:
    """A `contract.KeeperProcess`."""

    def __init__(self, request: LaunchRequest) -> None:
        self.report_fds = request.report_fds
        self._command = request.command
        self._environment = execute.get_caller_environment()
        callers = self._environment.pop(CALLERS_VARIABLE.encode()).decode().split(",")
        self._front, *self._stubs, self._owner = map(Identity.parse, callers)
        self._identity = open_current_process().identity
        self._events_by_handle: dict[Handle, KeeperEvent] = {}
        self._pending_events: set[KeeperEvent] = set()  # from before the first wait

    @cached_property
    def _job(self) -> Job:
        """Created on first use, so that `run_keeper` reports a failure."""
        return Job(self._identity)

    def create_kernel_limits(self, limits: Limits) -> JobLimits:
        return JobLimits(self._job, limits)

    def start_adapter(self, reporter: ReportSink) -> None:
        self._reporter = reporter
        for identity in (self._front, self._identity):
            handle = signals.create_termination_event(identity)
            self._events_by_handle[handle] = KeeperEvent.TERMINATION_REQUESTED
        for identity in (self._front, *self._stubs):
            self._watch_process(identity, KeeperEvent.FRONT_DIED)
        if self._owner.pid:
            self._watch_process(self._owner, KeeperEvent.OWNER_EXITED)
        inherited = "\n".join(f"{n}={os.environ[n]}" for n in SPARING_VARIABLES if n in os.environ)
        reporter.send_entries(owner=self._owner, root=self._front, keeper=self._identity)
        reporter.send_entries(subreaper=True, inherited=inherited)
        flags = 0 if files.has_console_stream() else _winapi.CREATE_NO_WINDOW  # a hidden console
        try:
            self._adapter = execute.create_process(
                self._command, self._environment, jobs=self._job.handles, flags=flags
            )
        except LeashError as error:
            reporter.send_entries(error=str(error), status=error.status)
            self._pending_events.add(KeeperEvent.ADAPTER_EXITED)
        else:
            reporter.send_entries(adapter=self._adapter.identity)
            self._events_by_handle[self._adapter.handle] = KeeperEvent.ADAPTER_EXITED
        os.chdir(execute.SYSTEM_ROOT)

    def wait_for_events(self, timeout_seconds: float | None, *handles: Handle) -> set[KeeperEvent]:
        """It also returns when one of `handles` is signalled."""
        events, self._pending_events = self._pending_events, set()
        seconds = timeout_seconds
        timeout_ms = _winapi.INFINITE if seconds is None else math.ceil(max(0, seconds) * 1000)
        while True:
            waited = [*self._events_by_handle, *handles]
            index = _winapi.WaitForMultipleObjects(waited, False, 0 if events else timeout_ms)
            if index >= len(self._events_by_handle):  # one of `handles`, or WAIT_TIMEOUT
                return events
            events |= self._consume_event(waited[index])

    def is_tree_empty(self) -> bool:
        """False until the adapter's exit status has been reported."""
        is_adapter_watched = KeeperEvent.ADAPTER_EXITED in self._events_by_handle.values()
        return not (is_adapter_watched or self._job.list_pids())

    def begin_teardown(self) -> None:
        """Attach to the tree's console, since Ctrl-Break can be sent only to the caller's own."""
        files.redirect_to_null(0)
        any(call_unchecked("AttachConsole", pid) for pid in self._job.list_pids())
        signals.ignore_console_interrupts()

    def release_front(self) -> None:
        for fd in (1, 2):
            files.redirect_to_null(fd)
        call_unchecked("FreeConsole")  # closing its window would terminate the keeper and the job

    def wait_for_spared(self, timeout_seconds: float | None) -> None:
        """The job cannot become empty before any given member has exited, so wait for the first."""
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        while (pids := self._job.list_pids()) and (seconds := deadline - time.monotonic()) > 0:
            member = open_process(pids[0])
            if member and not member.has_exited() and member.pid in self._job.list_pids():
                remaining_seconds = None if timeout_seconds is None else seconds
                events = self.wait_for_events(remaining_seconds, member.handle)
            else:
                events = self.wait_for_events(min(seconds, _JOB_POLL_INTERVAL_SECONDS))
            if KeeperEvent.TERMINATION_REQUESTED in events:
                return

    def _watch_process(self, identity: Identity, exit_event: KeeperEvent) -> None:
        if process := find_process(identity):
            self._events_by_handle[process.handle] = exit_event
        else:
            self._pending_events.add(exit_event)

    def _consume_event(self, handle: Handle) -> set[KeeperEvent]:
        event = self._events_by_handle[handle]
        if event is not KeeperEvent.TERMINATION_REQUESTED:  # that one is an auto-reset event
            del self._events_by_handle[handle]
        if event is not KeeperEvent.ADAPTER_EXITED:
            return {event}
        self._reporter.send_entries(status=_winapi.GetExitCodeProcess(handle))
        return {event, KeeperEvent.STDIN_CLOSED} if pipes.is_peer_closed(0) else {event}
