"""The keeper: the adapter's parent, outside the owner's tree. It starts the teardown."""

__lazy_modules__ = [
    "leash_process.limits.monitor",
    "leash_process.model.keeper_event",
    "leash_process.system.contract",
    "leash_wrapper.teardown",
]

import time

from leash_process import TICKS_PER_SECOND, LeashError, get_epoch_ms, system
from leash_process.limits.monitor import LimitMonitor
from leash_process.model.entries import parse_boolean, split_entries
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.model.keeper_event import KeeperEvent
from leash_process.model.policy import Policy
from leash_process.reporter import Reporter
from leash_process.request import LaunchRequest
from leash_process.system.contract import KeeperProcess

from .teardown import WrapperTeardown

_STDOUT_CLOSED_TIMEOUT_SECONDS = 0.2  # for the adapter to exit by itself
_CLOSE_LEAD_SECONDS = 0.5  # `session/close`, which may start hooks, precedes the EOF on stdin
_OWNER_EXIT_LAG_SECONDS = 0.1  # a dying owner closes stdin before its exit is visible


def run_keeper(request: LaunchRequest, keeper: KeeperProcess) -> None:
    """On an error the keeper reports it and exits, and the front tears down the tree."""
    reporter, monitor = Reporter(keeper.report_fds), None
    try:
        if request.policy.limits:
            monitor = LimitMonitor(request.policy.limits, request, keeper, reporter)
        keeper.start_adapter(reporter)
        reporter.send_entries(running=True)
        if not parse_boolean(reporter.latest["subreaper"]):
            _ = WrapperTeardown  # load it now: orphans can be proven only by a prompt scan
        cause, eof_ticks = _wait_for_cause(monitor or keeper, request.policy.linger_seconds)
        keeper.begin_teardown()
        owner = Identity.parse(reporter.latest["owner"])
        boundary = _estimate_close_boundary(eof_ticks, owner, request.policy)
        reporter.send_entries(cause=cause, closing=boundary)
        has_spared = "spared" in dict(split_entries(reporter.read_lease_file()))
        if keeper.is_tree_empty() and not has_spared and not monitor:
            # The usual case. Importing `teardown` would take most of the time to exit.
            reporter.send_entries(done=get_epoch_ms())
            keeper.release_front()
        else:
            _tear_down(WrapperTeardown(request, reporter), keeper, monitor)
    except LeashError as error:
        # With an adapter, done=0 (unfinished) has the front tear down the tree.
        finished_at_ms = 0 if "adapter" in reporter.latest else get_epoch_ms()
        reporter.send_entries(error=str(error), status=error.status, done=finished_at_ms)
    except Exception as error:
        reporter.send_entries(error=f"the keeper failed: {error}")
        if monitor:  # for the processes that the front will spare
            monitor.remove_limits()


def _wait_for_cause(
    source: KeeperProcess | LimitMonitor, linger_seconds: float
) -> tuple[KeeperEvent, int]:
    """Return the event that starts the teardown, and when stdin was closed, in ticks, or 0.

    After a hangup, the adapter has `linger_seconds` to handle its SIGHUP and exit.
    """
    deadline, hangup, eof_ticks = None, None, 0
    while deadline is None or time.monotonic() < deadline:
        events = source.wait_for_events(None if deadline is None else deadline - time.monotonic())
        if KeeperEvent.STDIN_CLOSED in events:
            eof_ticks = eof_ticks or system.get_ticks()
        if KeeperEvent.TERMINAL_HUNG_UP in events:
            deadline, hangup = time.monotonic() + linger_seconds, KeeperEvent.TERMINAL_HUNG_UP
        for cause in (
            KeeperEvent.TERMINATION_REQUESTED,
            KeeperEvent.FRONT_DIED,
            KeeperEvent.OWNER_EXITED,
            KeeperEvent.ADAPTER_EXITED,
        ):
            # A hangup ends the interactive shell too, which does not shorten the adapter's time.
            if cause in events and not (hangup and cause is KeeperEvent.OWNER_EXITED):
                return hangup or cause, eof_ticks
        if KeeperEvent.STDOUT_CLOSED in events:
            deadline = time.monotonic() + _STDOUT_CLOSED_TIMEOUT_SECONDS
    return hangup or KeeperEvent.STDOUT_CLOSED, eof_ticks


def _estimate_close_boundary(eof_ticks: int, owner: Identity, policy: Policy) -> Identity:
    """See `Report.close_boundary`. An agent may run its hooks at any EOF on stdin."""
    elapsed_seconds = (system.get_ticks() - eof_ticks) / TICKS_PER_SECOND
    is_close = not owner.pid or system.is_alive(owner) or elapsed_seconds > _OWNER_EXIT_LAG_SECONDS
    if eof_ticks and is_close:
        return Identity(0, eof_ticks - round(_CLOSE_LEAD_SECONDS * TICKS_PER_SECOND))
    if policy.explicit_grace_seconds is not None:
        return NULL_IDENTITY
    if eof_ticks:  # the owner has died, and the agent may have seen that before the keeper
        return Identity(0, eof_ticks - round(_OWNER_EXIT_LAG_SECONDS * TICKS_PER_SECOND))
    return system.get_newest_identity()


def _tear_down(
    teardown: WrapperTeardown, keeper: KeeperProcess, monitor: LimitMonitor | None
) -> None:
    if monitor:
        monitor.relax_for_teardown()
    teardown.terminate_tree((monitor or keeper).wait_for_events)
    if monitor:
        monitor.remove_limits()
    keeper.release_front()
    teardown.monitor_spared_processes(keeper)
    if monitor:
        monitor.kernel_limits.close()
