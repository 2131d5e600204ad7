"""`acp-leash spare PID`: mark a running process so that it outlives its session."""

from leash_launcher import State
from leash_process import LeashError
from leash_process.model import tag
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.events import DispositionsAssigned
from leash_process.model.sparing import USER_SPARED_REASON
from leash_process.teardown.driver import assign_role

from .lookup import find_processes
from .outcome import EXIT_REFUSED


def spare_process(state: State, pid: int) -> list[str]:
    """Return the ids of the leases that will spare `pid`: several, if sessions are nested."""
    (snapshot, matches), lease_ids = find_processes(state, pid), []
    for lease, verdict, process in matches:
        if process in verdict.wrapper_processes:
            continue
        if process.identity == lease.report.adapter:
            raise LeashError(f"PID {pid} is an adapter, which is never spared", EXIT_REFUSED)
        # The keeper does not record a target that ignores SIGTERM, and it may now have a client.
        current = verdict.tree.spared_dispositions.get(pid)
        is_recorded = process.identity in lease.report.dispositions
        if lease.cause and not (
            current and (is_recorded or current.kind != DispositionKind.NEEDED)
        ):
            raise LeashError(f"PID {pid} is already being ended", EXIT_REFUSED)
        disposition = Disposition(DispositionKind.SPARED, process.name, USER_SPARED_REASON)
        event = DispositionsAssigned({process.identity: disposition})
        state.files.append_event(lease.lease_id, event)
        for member in snapshot.get_subtrees([process]).values():
            assign_role(member, tag.USER_SPARED)
        lease_ids.append(lease.lease_id)
    if not lease_ids:
        raise LeashError(f"PID {pid} is a wrapper, which is never spared", EXIT_REFUSED)
    return lease_ids
