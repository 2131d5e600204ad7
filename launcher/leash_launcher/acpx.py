"""Finding the acpx session that a launch belongs to. This is on the start-up path.

acpx passes no session id to an adapter. But the adapter that serves a session's prompts is the
child of that session's "queue owner", whose lock file names its PID and the session.
"""

import time

from leash_process import TICKS_PER_SECOND, system
from leash_process.system import syscalls

from .files import read_if_exists

OPEN_MARKER = '\n  "closed": false,'
"""The record of an open session has this top-level field, before its messages."""


def find_session_record(owner_pid: int) -> str | None:
    """Return the path of the record of the session whose queue owner is `owner_pid`, if any."""
    home = syscalls.environ.get(b"HOME") or syscalls.environ.get(b"USERPROFILE", b"")
    root = f"{home.decode(errors='surrogateescape')}/.acpx"
    try:
        names = [name for name in syscalls.listdir(f"{root}/queues") if name.endswith(".lock")]
    except OSError:
        return None
    session_ids = {_read_session_id(f"{root}/queues/{name}", owner_pid) for name in names} - {""}
    return f"{root}/sessions/{session_ids.pop()}.json" if len(session_ids) == 1 else None


def _read_session_id(lock_path: str, owner_pid: int) -> str:
    """Return "" unless the process that now has `owner_pid` wrote the lock file."""
    try:
        content = read_if_exists(lock_path).decode(errors="replace")
        if f'\n  "pid": {owner_pid},' not in content:
            return ""
        lock_age_ticks = (time.time() - syscalls.stat(lock_path).st_mtime) * TICKS_PER_SECOND
    except OSError:
        return ""
    if lock_age_ticks > system.get_ticks() - system.get_identity(owner_pid).start_ticks:
        return ""  # a killed queue owner left it, and the PID has been reused
    return content.partition('\n  "sessionId": "')[2].partition('"')[0]
