"""A `contract.Meter` that uses psutil."""

from contextlib import suppress

import psutil

from ...model.usage import ProportionalMemory, UsageEstimate
from .queries import READ_ERRORS


def list_candidate_pids(keeper_pid: int) -> list[int]:
    return psutil.pids()


def estimate_usage(pid: int) -> UsageEstimate | None:
    with suppress(*READ_ERRORS):
        process = psutil.Process(pid)
        rss_bytes = process.memory_info().rss
        return UsageEstimate(memory_bytes=rss_bytes, thread_count=process.num_threads())
    return None


def read_proportional_memory(pid: int) -> ProportionalMemory | None:
    """Uses PSS; where the system has none, USS; and where the page tables are unreadable, RSS."""
    try:
        memory = psutil.Process(pid).memory_full_info()
        size_bytes = getattr(memory, "pss", memory.uss)
    except READ_ERRORS:
        if not (usage := estimate_usage(pid)):
            return None
        size_bytes = usage.memory_bytes
    return ProportionalMemory(resident_bytes=size_bytes, charged_bytes=size_bytes)


def read_listening_ports(pids: list[int]) -> dict[int, list[int]]:
    ports = {}
    for pid in pids:
        with suppress(*READ_ERRORS):
            sockets = psutil.Process(pid).net_connections("tcp")
            if listening := {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}:
                ports[pid] = sorted(listening)
    return ports
