"""Finds the processes that a command's PID or port names, among those of the current leases."""

from leash_launcher import Lease, State
from leash_process import LeashError, system
from leash_process.model.process import Process, ProcessSnapshot

from .inspection import build_context, verify_leases
from .outcome import EXIT_REFUSED
from .verify import Verdict

type Match = tuple[Lease, Verdict, Process]


def find_processes(
    state: State, number: int, is_port: bool = False
) -> tuple[ProcessSnapshot, list[Match]]:
    """A process matches in each lease that owns it, the outermost first. Raises if none does."""
    leases = state.store.list_current_leases()
    context = build_context(state, leases)
    verified = verify_leases(state, leases, context)
    owned = [(lease, verdict, p) for lease, verdict in verified for p in verdict.owned_processes]
    ports = system.meter.read_listening_ports([p.pid for _, _, p in owned]) if is_port else {}
    pids = {pid for pid in ports if number in ports[pid]} if is_port else {number}
    if (matches := [match for match in owned if match[2].pid in pids]) and context.snapshot:
        return context.snapshot, matches
    subject = f"no listener on TCP port {number} is" if is_port else f"PID {number} is not"
    raise LeashError(f"{subject} proven to be of any lease; see acp-leash ps", EXIT_REFUSED)
