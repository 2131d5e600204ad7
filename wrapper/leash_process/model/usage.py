"""Measurements of one process's resource use."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class UsageEstimate:
    """The figures that are cheap to read."""

    memory_bytes: int
    """Counts shared pages in full, so it is never less than `ProportionalMemory.charged_bytes`."""
    thread_count: int


@dataclass(frozen=True)
class ProportionalMemory:
    """Each shared page is divided among the processes that map it."""

    resident_bytes: int
    charged_bytes: int
    """What `--max-memory` counts: with swap, and without file-backed pages."""
