"""The ACP SDK's JSON-RPC layer, imported without the rest of the SDK.

The SDK's `__init__` imports `acp.schema`, which takes 0.7 s and 30 MB, and parses its own metadata.
The controller needs neither, so `__init__` runs only when the program accesses the package itself.
"""

import sys
from importlib import import_module
from importlib.util import LazyLoader, find_spec, module_from_spec

if "acp" not in sys.modules and (_spec := find_spec("acp")) and _spec.loader:
    _package = sys.modules["acp"] = module_from_spec(_spec)
    import_module("acp.connection")  # first, since reading a lazy package's `__path__` executes it
    LazyLoader(_spec.loader).exec_module(_package)

from acp.connection import Connection
from acp.exceptions import RequestError

__all__ = ["Connection", "RequestError"]
