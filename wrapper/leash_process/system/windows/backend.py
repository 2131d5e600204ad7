"""The host, the clock, and the functions of the contract that are trivial on Windows."""

__lazy_modules__ = ["leash_process.system.windows.processes"]

import os
import time
import winreg
from collections.abc import Callable
from contextlib import suppress

from ... import TICKS_PER_SECOND, LeashError
from ...model.identity import Host, Identity
from .processes import read_process

BACKEND = "windows"


def check_prerequisites() -> None:
    """Raise LeashError if processes cannot be inspected."""
    try:
        read_process(os.getpid())
    except ImportError as error:
        raise LeashError(f"cannot load psutil ({error}); reinstall acp-leash") from None


def get_host() -> Host:
    """Start times are wall-clock, so no identity recurs after a reboot: the boot id is fixed."""
    access = winreg.KEY_READ | winreg.KEY_WOW64_64KEY
    path = r"SOFTWARE\Microsoft\Cryptography"
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path, access=access) as key:
        machine_id = winreg.QueryValueEx(key, "MachineGuid")[0]
    return Host(machine_id, machine_id, "")


def get_ticks() -> int:
    return int(time.time() * TICKS_PER_SECOND)


def get_newest_identity() -> Identity:
    return Identity(0, get_ticks())


def describe_signal_mechanism() -> str:
    return "process handles"


def set_tag(pid: int, tag: int) -> bool:
    """There are no tags. They identify a tree that has outlived its keeper, and here none can."""
    return False


def set_process_title(title: str, has_runtime: bool = True) -> None:
    """A process cannot change the name or the command line by which others find it."""


def restore_default_sigpipe() -> None:
    """There is no SIGPIPE: a write to a pipe with no reader raises OSError."""


def evaluate_in_child(predicate: Callable[[], bool]) -> bool:
    """Return `predicate()`, or False on an OSError. With no fork, it runs in this process."""
    with suppress(OSError):
        return predicate()
    return False
