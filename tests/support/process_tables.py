"""Synthetic processes, for tests of pure functions."""

from leash_process import INSTANCE_VARIABLE, LEASE_VARIABLE
from leash_process.model.process import Process, ProcessState

LEASE_ENVIRONMENT = {LEASE_VARIABLE: "L", INSTANCE_VARIABLE: "G"}


def make_process(
    pid,
    parent_pid,
    start_ticks,
    environment=LEASE_ENVIRONMENT,
    session_id=None,
    argv=("x",),
    **fields,
):
    """By default it is running, has the lease's ids, and leads a session and a process group."""
    defaults = {"group_id": session_id or pid, "state": ProcessState.RUNNING, "name": "x"}
    return Process(
        pid=pid,
        parent_pid=parent_pid,
        session_id=session_id or pid,
        start_ticks=start_ticks,
        argv=list(argv),
        environment=environment,
        **defaults | fields,
    )
