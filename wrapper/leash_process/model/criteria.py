"""What decides which processes are a lease's members."""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Callable
from dataclasses import dataclass

from .identity import NULL_IDENTITY, Identity
from .policy import Policy
from .process import ProcessMap, ProcessSnapshot
from .report import Report

type SubsetSelector = Callable[[ProcessSnapshot, ProcessMap], ProcessMap]
"""Returns some of the members, in the same order."""


@dataclass(frozen=True, kw_only=True)
class TreeCriteria:
    """Everything besides a snapshot that decides which processes belong to one lease."""

    ids: tuple[str, str]
    """The lease id and the instance id."""
    min_start_ticks: int
    """No process that started earlier descends from the adapter."""
    policy: Policy
    report: Report
    wrapper_identities: set[Identity]
    searches_all_processes: bool
    """Whether a process outside the keeper's descendants can be a member. If a subreaper has held
    the whole tree, any such process that has the ids was only passed them."""
    owns_session_id: bool = False
    """The adapter has exited, but its session id cannot have been reused yet."""
    teardown_boundary: Identity = NULL_IDENTITY
    """As `Report.close_boundary`, for the teardown's start. Null if `--grace` allows no hooks."""
    first_finish_ticks: int = 0
    """The first `Report.only_spared_ticks`, which each later grace period resets."""
    agent_identities: frozenset[Identity] = frozenset()
    """From earlier scans. The evidence for them disappears as the rest of the agent exits."""
    in_grace_period: bool = False
    """While this is set no sparing expires, or the process would get SIGKILL with no SIGTERM."""
    caller_start_ticks: int | None = None
    """If the caller of `close` or `reap` inherited the ids: when its first such ancestor started.
    An orphan that is newer may have inherited them from the caller."""
    select_subset: SubsetSelector | None = None
    """For the teardown of a part of the tree. The other members then count as outside it."""
