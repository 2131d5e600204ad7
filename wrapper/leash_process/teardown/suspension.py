"""Whether a lease's session is still open, although its adapter has stopped.

The launcher or the controller writes the policy to the lease file, as fields of `Report`.
"""

import time

from .. import TICKS_PER_SECOND, system
from ..model.criteria import TreeCriteria
from ..model.disposition import EXPIRING_KINDS, DispositionKind
from ..model.report import Report

_RETENTION_LINGER_FACTOR = 360  # an hour by default
_RECORD_HEAD_BYTES = 65_536  # a record can have many megabytes


def is_retaining(criteria: TreeCriteria) -> bool:
    """Whether a process is RETAINED, or will be when another reason to spare it expires."""
    select_identities = criteria.report.select_identities
    will_retain = select_identities(*EXPIRING_KINDS) and is_session_open(criteria)
    return bool(will_retain or select_identities(DispositionKind.RETAINED))


def is_session_open(criteria: TreeCriteria) -> bool:
    """It is open while `session_retainer` is alive, and with a `session_record` for longer."""
    report = criteria.report
    if report.is_session_closed:
        return False
    if not report.session_record:
        return is_retainer_alive(report)
    try:
        with open(report.session_record, "rb", buffering=0, opener=system.syscalls.open) as file:
            head = file.read(_RECORD_HEAD_BYTES)
        record_age_seconds = abs(time.time() - system.syscalls.stat(report.session_record).st_mtime)
    except OSError:
        return False
    # A keeper sees each adapter exit. Without one, the record's last write is the estimate.
    idle_seconds = record_age_seconds
    if seen_ticks := report.retainer_seen_ticks:
        idle_seconds = min(idle_seconds, (system.get_ticks() - seen_ticks) / TICKS_PER_SECOND)
    timeout_seconds = _RETENTION_LINGER_FACTOR * criteria.policy.linger_seconds
    has_marker = report.session_open_marker in head.decode(errors="replace")
    return has_marker and (idle_seconds < timeout_seconds or is_retainer_alive(report))


def is_retainer_alive(report: Report) -> bool:
    return bool(report.session_retainer.pid) and system.is_alive(report.session_retainer)
