"""The selected back end's `contract.Processes` and `contract.Meter`."""

__lazy_modules__ = [f"leash_process.system.{name}" for name in ("contract", "linux", "portable")]

from ..contract import Meter, Processes
from .backend import IS_NATIVE

__all__ = ["meter", "processes"]

meter: Meter
processes: Processes

if IS_NATIVE:
    from ..linux import meter, processes
else:
    from ..portable import meter, processes
