"""The machine and its clock."""

import posix
import time

from ... import TICKS_PER_SECOND, LeashError
from ...model.identity import Host, Identity
from . import libc


def get_host() -> Host:
    """The host name changes with the network. It is an alias, for leases that have no UUID."""
    if not (boot_id := libc.read_sysctl_string(b"kern.bootsessionuuid")):
        raise LeashError("cannot read kern.bootsessionuuid; does a sandbox forbid sysctl?")
    machine_id = f"{libc.read_host_uuid().hex()} {posix.uname().nodename}".strip()
    return Host(machine_id, boot_id.decode(), "")


def get_ticks() -> int:
    """Return the present time, on the clock of process start times, which is the wall clock."""
    return round(time.time() * TICKS_PER_SECOND)


def get_newest_identity() -> Identity:
    """The last allocated PID is unavailable, so only the start time orders processes."""
    return Identity(0, get_ticks())


def does_init_reap() -> bool:
    return True
