"""Writes a lease, then starts an adapter under the wrapper. It needs only the standard library."""

__lazy_modules__ = [f"leash_launcher.{name}" for name in ("launching", "lease", "state_directory")]

from leash_process import LeashError

from .launching import Launch, launch
from .lease import Lease
from .state_directory import State

__all__ = ["Launch", "Lease", "LeashError", "State", "launch"]
__version__ = "0.2.0"
