"""XNU, kern_prot.c: `getpgid` and `getsid` use `proc_find`, which finds no zombie."""

import errno
import os


def is_zombie(pid):
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b") ")[2].split()
    except FileNotFoundError, ProcessLookupError:
        return True
    return fields[0] in b"ZX" and int(fields[17]) <= 1


def find_process(pid):
    """Return `pid`, or raise ESRCH if the process is a zombie or does not exist."""
    if is_zombie(pid):
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
    return pid


def getpgid(pid):
    return os.getpgid(find_process(pid))


def getsid(pid):
    return os.getsid(find_process(pid))


def __getattr__(name):
    return getattr(os, name)
