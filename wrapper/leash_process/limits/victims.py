"""Which processes to kill when a tree exceeds a limit. No I/O."""

from enum import IntEnum

from ..model.identity import Identity
from ..model.process import Process

_MAX_VIOLATIONS = 3
_VIOLATION_EXPIRY_SECONDS = 1.0
_KILL_BIAS_MARGIN = 0.1  # of the limit; it covers the growth until the next measurement


class VictimRank(IntEnum):
    """Over the memory limit, the victim is the largest process of the highest rank."""

    ADAPTER = 0
    SPARED = 1
    UNSPARED = 2


def exclude_vfork_children(members: list[Process]) -> list[Process]:
    """Between `vfork` and `exec`, a child reports exactly its parent's memory as its own."""
    sizes = {p.pid: p.resident_bytes for p in members if p.resident_bytes}
    return [p for p in members if p.resident_bytes != sizes.get(p.parent_pid)]


def select_memory_victim(
    sizes: dict[Process, int], ranks: dict[Process, VictimRank], limit_bytes: int
) -> Process | None:
    """Only one, since its death changes the proportional sizes of the others."""
    if sum(sizes.values()) <= limit_bytes:
        return None
    return max(sizes, key=lambda process: (ranks[process], sizes[process]))


def compute_kill_biases(ranks: dict[Process, VictimRank], limit_bytes: int) -> dict[Process, float]:
    """For a kernel that kills the largest process: the fraction of the limit to add to each size.

    The biases are as low as the order allows. The kernel caps them, and a high one would protect
    a new child of the adapter, which has none until the next poll, however large it grows.
    """
    largest = dict.fromkeys(VictimRank, 0.0)
    for process, rank in ranks.items():
        largest[rank] = max(largest[rank], process.resident_bytes / limit_bytes)
    spared_score = max(largest[VictimRank.SPARED], largest[VictimRank.ADAPTER] + _KILL_BIAS_MARGIN)
    biases = {
        VictimRank.ADAPTER: 0.0,
        VictimRank.SPARED: spared_score - largest[VictimRank.SPARED],
        VictimRank.UNSPARED: spared_score + _KILL_BIAS_MARGIN,
    }
    return {process: biases[rank] for process, rank in ranks.items()}


def select_process_victims(
    thread_counts: dict[Process, int], previous_counts: dict[int, int], limit: int
) -> list[Process]:
    """Return the newest processes, newest first, until the others have at most `limit` threads.

    `previous_counts` has each PID's thread count when the tree was last within the limit. A
    process that created most of the new threads, and many, comes first whatever its age.
    """
    growth = {p: max(0, n - previous_counts.get(p.pid, 0)) for p, n in thread_counts.items()}
    threshold = max(sum(growth.values()) / 2, limit / 4)
    queue = sorted(thread_counts, key=lambda p: (growth[p] > threshold, p.start_ticks, p.pid))
    victims, excess = [], sum(thread_counts.values()) - limit
    while excess > 0:
        victims.append(queue.pop())
        excess -= thread_counts[victims[-1]]
    return victims


class ViolationCounter:
    """Detects a parent that keeps replacing the children that are killed for the process limit."""

    def __init__(self) -> None:
        self._violations: dict[Identity, tuple[int, float]] = {}  # the count, and the last time

    def record_violations(self, parents: list[Process], now_seconds: float) -> list[Process]:
        """Count a violation for each of `parents`. Returns those that reach the maximum."""
        oldest = now_seconds - _VIOLATION_EXPIRY_SECONDS
        recent = {identity: each for identity, each in self._violations.items() if each[1] > oldest}
        counts = {p.identity: recent.get(p.identity, (0, 0))[0] + 1 for p in parents}
        self._violations = recent | {identity: (n, now_seconds) for identity, n in counts.items()}
        return [parent for parent in parents if counts[parent.identity] >= _MAX_VIOLATIONS]
