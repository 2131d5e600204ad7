"""Keeps libraries from importing optional modules that `serve` does not use, which take 6 MB."""

import sys
from importlib.util import find_spec

_UNUSED_MODULES = (
    "ssl",  # for asyncio
    *("bz2", "compression.zstd", "lzma", "zlib"),  # for shutil and zipfile
    *("logfire", "opentelemetry"),  # for the SDK's telemetry; they need the modules above
)


def block_optional_imports() -> None:
    """Make their import raise ModuleNotFoundError, for the rest of this process."""
    # hmac would load OpenSSL through `_hashlib`. A FIPS build has no other SHA-256, and needs it.
    for name in (*_UNUSED_MODULES, "_hashlib") if find_spec("_sha2") else _UNUSED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
