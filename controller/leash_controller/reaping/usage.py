"""The resource use of verified leases, and of other processes."""

from collections.abc import Iterable, Sequence

from leash_launcher import Lease
from leash_process import TICKS_PER_SECOND, system
from leash_process.model.process import Process
from leash_process.model.programs import describe_program

from .verify import Verdict, VerifiedLease


class ResourceUsage:
    """Measures each process once, on construction, even if it belongs to several nested leases."""

    def __init__(self, verified: Sequence[VerifiedLease], others: Iterable[Process] = ()) -> None:
        self.processes = {p.pid: p for _, verdict in verified for p in verdict.owned_processes}
        self.processes |= {process.pid: process for process in others}
        self._memory = {pid: system.meter.read_proportional_memory(pid) for pid in self.processes}
        wrapper_pids = {p.pid for _, verdict in verified for p in verdict.wrapper_processes}
        member_pids = [pid for pid in self.processes if pid not in wrapper_pids]
        self._ports = system.meter.read_listening_ports(member_pids) if member_pids else {}
        owner_pids = {lease.owner_pid for lease, verdict in verified if _has_owner(lease, verdict)}
        self._owners = {pid: system.processes.read_process(pid, 0) for pid in owner_pids}

    def sum_memory_bytes(self, processes: Iterable[Process]) -> int:
        """Proportional set size; resident set size for a process where that is unreadable."""
        return sum((self._memory.get(p.pid) or p).resident_bytes for p in processes)

    def sum_charged_bytes(self, processes: Iterable[Process]) -> int:
        """The part of their memory that `--max-memory` counts."""
        return sum(memory.charged_bytes for p in processes if (memory := self._memory.get(p.pid)))

    def list_ports(self, processes: Iterable[Process]) -> list[int]:
        return sorted({port for process in processes for port in self._ports.get(process.pid, ())})

    def get_owner_program(self, lease: Lease, verdict: Verdict) -> str | None:
        owner = self._owners.get(lease.owner_pid) if _has_owner(lease, verdict) else None
        return describe_program(owner) if owner else None


def sum_cpu_seconds(processes: Iterable[Process]) -> float:
    """Including the CPU time of the children that they have reaped."""
    return sum(process.cpu_ticks for process in processes) / TICKS_PER_SECOND


def _has_owner(lease: Lease, verdict: Verdict) -> bool:
    """Once the front has been reparented, an unrelated process may have the owner's PID."""
    wrappers = verdict.wrapper_processes
    return any(p.pid == lease.root_pid and p.parent_pid == lease.owner_pid for p in wrappers)
