"""The two orders in which SIGTERM is sent.

In neither can a shell run its next command because its child was terminated first.
"""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Callable, Sequence

from .. import system
from ..model.identity import Identity
from .driver import SnapshotSource, Teardown

_MAX_STOP_ROUNDS = 4


def terminate_parents_first(teardowns: Sequence[Teardown], take_snapshot: SnapshotSource) -> None:
    """For the wrapper. It stops no process, so the caller may be killed at any point."""
    for teardown in teardowns:
        for process in teardown.sigterm_recipients:
            system.send_signal(process.identity, system.SIGTERM, system.SIGCONT)
        teardown.start_grace_period()


def terminate_children_first(
    teardowns: Sequence[Teardown], take_snapshot: SnapshotSource, record_targets: Callable[[], None]
) -> None:
    """For the reaper. Without a subreaper, a tree must be stopped so that no fork escapes.

    `record_targets` is called before new targets are signalled, and again after SIGTERM.
    """
    stopped: dict[Identity, None] = {}  # an ordered set
    try:
        for _ in range(_MAX_STOP_ROUNDS):
            targets = [p.identity for teardown in teardowns for p in teardown.tree.targets]
            if not (new_targets := [identity for identity in targets if identity not in stopped]):
                break
            record_targets()
            for identity in new_targets:  # parents first, so that none sees its child stop
                stopped[identity] = None
                system.send_signal(identity, system.SIGSTOP)
            snapshot = take_snapshot()
            for teardown in teardowns:
                teardown.scan_processes(snapshot)
        final_targets = {p.identity for t in teardowns for p in t.sigterm_recipients}
        for identity in filter(final_targets.__contains__, reversed(stopped)):
            system.send_signal(identity, system.SIGTERM)
    finally:
        for identity in reversed(stopped):
            system.send_signal(identity, system.SIGCONT)
    for teardown in teardowns:
        teardown.start_grace_period()
    if stopped:
        record_targets()
