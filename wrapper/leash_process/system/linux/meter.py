"""A `contract.Meter` that reads /proc."""

__lazy_modules__ = ["leash_process.system.linux.sockets"]

from ...model.usage import ProportionalMemory, UsageEstimate
from . import processes
from .procfs import read_optional_file
from .sockets import read_tcp_sockets


def list_candidate_pids(keeper_pid: int) -> list[int]:
    return processes.list_pids([keeper_pid])


def estimate_usage(pid: int) -> UsageEstimate | None:
    status = read_optional_file(f"/proc/{pid}/status")
    [thread_count] = _parse_fields(status, b"Threads")
    if not status or (thread_count <= 1 and b"\nState:\tZ" in status):
        return None
    resident, mapped, swap = _parse_fields(status, b"VmRSS", b"RssFile", b"VmSwap")
    return UsageEstimate(memory_bytes=(resident - mapped + swap) * 1024, thread_count=thread_count)


def read_proportional_memory(pid: int) -> ProportionalMemory | None:
    """The shared pages of a process whose page tables are unreadable count in full."""
    if rollup := read_optional_file(f"/proc/{pid}/smaps_rollup"):
        resident, mapped, swap = _parse_fields(rollup, b"Pss", b"Pss_File", b"SwapPss")
        return ProportionalMemory(resident * 1024, (resident - mapped + swap) * 1024)
    process, usage = processes.read_process(pid), estimate_usage(pid)
    if process and usage:
        return ProportionalMemory(process.resident_bytes, usage.memory_bytes)
    return None


def read_listening_ports(pids: list[int]) -> dict[int, list[int]]:
    listeners = {target: s for target, s in read_tcp_sockets().items() if s.is_listening}
    ports = {}
    for pid in pids if listeners else ():
        targets = {file.target for file in (processes.read_open_files(pid) or {}).values()}
        if addresses := {listeners[target].address for target in targets & listeners.keys()}:
            ports[pid] = sorted(int(address.removeprefix("tcp:")) for address in addresses)
    return ports


def _parse_fields(text: bytes, *names: bytes) -> list[int]:
    """Return the number on each line `NAME: NUMBER`, or 0. Sizes there are in KiB."""
    remainders = (text.partition(b"\n" + name + b":")[2] for name in names)
    return [int(remainder.split(None, 1)[0]) if remainder else 0 for remainder in remainders]
