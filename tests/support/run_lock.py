"""The readers-writer lock with which an `exclusive` test keeps the other xdist workers waiting.

`nice` would not protect their tests: with autogroups, Linux divides the CPU equally among sessions,
and such a test starts dozens of them.
"""

import fcntl
from contextlib import contextmanager


@contextmanager
def hold_run_lock(directory, is_exclusive):
    """`directory` is shared by the workers of one pytest run."""
    with open(directory / "run.lock", "w") as run_lock:
        # flock does not queue: without this second lock, shared holders could overlap for ever.
        with open(directory / "queue.lock", "w") as queue_lock:
            fcntl.flock(queue_lock, fcntl.LOCK_EX)
            fcntl.flock(run_lock, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(run_lock, fcntl.LOCK_UN)  # a forked process may still have the file open
