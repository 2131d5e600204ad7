"""What a teardown does with one process, and why."""

from dataclasses import dataclass
from enum import StrEnum


class DispositionKind(StrEnum):
    """In order of importance to the user. The values are keys of the lease file."""

    STUCK = "stuck"  # survived SIGKILL
    SPARED = "spared"  # left running until it exits
    RETAINED = "retained"  # left running while its session is suspended
    NEEDED = "needed"  # left running while it is in use, or at work
    FINISHING = "finishing"  # left running for a few seconds, as a hook is
    DOUBTED = "doubted"  # not signalled, because its membership is unproven
    KILLED = "killed"  # received SIGKILL
    PROVEN = "proven"  # a member that has not been signalled yet
    ENDED = "ended"  # was sent SIGTERM
    EXITED = "exited"  # exited with no signal


EXPIRING_KINDS = (DispositionKind.RETAINED, DispositionKind.NEEDED, DispositionKind.FINISHING)
SPARED_KINDS = (DispositionKind.SPARED, *EXPIRING_KINDS)
SIGNALLED_KINDS = (DispositionKind.STUCK, DispositionKind.KILLED, DispositionKind.ENDED)


@dataclass(frozen=True)
class Disposition:
    """`is_inherited` and `confirmed_ticks` are not stored: only the scanning process has them."""

    kind: DispositionKind
    process_name: str = ""
    reason: str = ""
    is_inherited: bool = False
    """The process is spared only because an ancestor is."""
    confirmed_ticks: int = 0
    """When a scan last found that the reason held."""
    program: str = ""
    """As `ps` names it. Empty in the leases of earlier releases."""
    ports: tuple[int, ...] = ()
    """The TCP ports on which it listened."""
    directory: str = ""
    """Its working directory."""
