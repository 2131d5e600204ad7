"""Reading a consistent snapshot of processes while they fork and exit."""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Callable, Iterable

from ..model.process import Process, ProcessSnapshot

_MAX_LISTING_ROUNDS = 4


def build_snapshot(
    list_pids: Callable[[], list[int]],
    read_process: Callable[[int, int | None], Process | None],
    min_start_ticks: int,
) -> ProcessSnapshot:
    """Read the listed processes, with details for those no older than `min_start_ticks`.

    Reading takes time. Meanwhile a process may fork and exit, so the PIDs are listed repeatedly.
    And a parent may die and have its PID reused by an unrelated process, whose children would then
    be attributed to it, so each parent is read again afterwards.
    """
    found: dict[int, Process] = {}
    listed: set[int] = set()
    for _ in range(_MAX_LISTING_ROUNDS):
        if not (new_pids := [pid for pid in list_pids() if pid not in listed]):
            break
        listed.update(new_pids)
        found |= {pid: p for pid in new_pids if (p := read_process(pid, min_start_ticks))}
    for pid in {process.parent_pid for process in found.values()} & found.keys():
        current = read_process(pid, None)
        if current and current.start_ticks != found[pid].start_ticks:
            del found[pid]
    for process in [p for p in found.values() if p.parent_pid and p.parent_pid not in found]:
        current = read_process(process.pid, min_start_ticks)  # it has been reparented by now
        if current and current.start_ticks == process.start_ticks:
            found[process.pid] = current
    return ProcessSnapshot(found.values())


def list_subtree_pids(
    root_pids: Iterable[int], list_children: Callable[[int], Iterable[int]]
) -> list[int]:
    """One walk can miss an orphan that is reparented upwards meanwhile. The next finds it."""
    pids = list(root_pids)
    seen = set(pids)
    for pid in pids:
        children = [child for child in list_children(pid) if child not in seen]
        pids += children
        seen.update(children)
    return pids
