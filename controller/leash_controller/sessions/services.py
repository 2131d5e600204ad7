"""The dependencies that all sessions of one controller share."""

import asyncio
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..concurrency import TaskSet
from ..config import Handlers, Timeouts
from ..storage.repository import SessionRepository
from ..storage.worker import RepositoryWorker
from .leases import LeaseManager, find_acpx_record


@dataclass(frozen=True)
class Services:
    handlers: Handlers
    timeouts: Timeouts
    leases: LeaseManager
    writer: RepositoryWorker
    """For writes, and for reads that must observe the writes queued before them."""
    reader: RepositoryWorker
    """For reads that must not queue behind a write that is waiting for the database lock."""
    acpx_directory: str | os.PathLike[str] | None
    tasks: TaskSet = field(default_factory=set)
    """The tasks that must finish before the controller exits."""
    retaining_lease_ids: dict[str, list[str]] = field(default_factory=dict)
    """By session key, the leases that retained processes when the session was suspended."""
    late_text_agent_ids: set[str | None] = field(default_factory=set)
    """Agents that have sent a turn's text after the prompt's response, without a messageId."""
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the controller begins to close every session."""
    deletion_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    """Limits the adapters that run only to send `session/delete`."""

    async def find_current_acpx_record(self, key: str) -> Path | None:
        """Return the path of the key's acpx record, unless it is missing or superseded."""
        if not (path := find_acpx_record(self.acpx_directory, key)):
            return None
        is_superseded = self.reader.submit_job(SessionRepository.is_acpx_record_superseded, key)
        return None if await is_superseded else path
