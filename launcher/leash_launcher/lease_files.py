"""One append-only file for each open lease, so that no writer waits for another.

The launcher and the wrapper hold a lock on it. The kernel releases the lock with the last of
them, so it shows exactly whether one is alive.
"""

__lazy_modules__ = ["dataclasses", "io", "leash_launcher.lease", "leash_process.model.events", "os"]

import errno
import os
from dataclasses import replace
from io import FileIO

from leash_process import system
from leash_process.model.entries import escape
from leash_process.model.events import Event
from leash_process.system import syscalls

from .files import path_exists, read_if_exists
from .lease import Lease

_KEY_ENTRY_START = b"\nsession_key "
_NOT_A_LEASE_ERRNOS = (errno.ENOENT, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)


class LeaseFiles:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._session_keys: dict[str, str | None] = {}
        """By lease id. A lease's key never changes, so a lookup opens only the files it needs."""

    def get_path(self, lease_id: str) -> str:
        return f"{self.directory}/{system.get_basename(lease_id)}"

    def create_file(self, lease_id: str, entries: str) -> int:
        """Return the descriptor of the locked file, for the wrapper to inherit."""
        if not path_exists(self.directory):
            os.makedirs(self.directory, 0o700, exist_ok=True)
        flags = syscalls.O_RDWR | syscalls.O_APPEND | syscalls.O_CREAT | syscalls.O_EXCL
        fd = syscalls.open(self.get_path(lease_id), flags, 0o600)
        try:
            system.lock_file(fd)
            with open(fd, "ab", closefd=False) as file:
                file.write(entries.encode())
        except BaseException:
            syscalls.close(fd)
            self.remove_file(lease_id)
            raise
        return fd

    def append_event(self, lease_id: str, event: Event) -> None:
        self.append_entries(lease_id, event.encode())

    def append_entries(self, lease_id: str, entries: str) -> None:
        """Errors are ignored: a missing file, a full disk or a read-only one stops no teardown."""
        try:
            fd = syscalls.open(self.get_path(lease_id), syscalls.O_WRONLY | syscalls.O_APPEND)
        except OSError:
            return
        system.write_if_possible(fd, entries.encode())
        syscalls.close(fd)

    def append_to_matching(self, expected_entry: str, entries: str) -> None:
        """Append `entries` to each file that has `expected_entry`, without parsing any."""
        for lease_id in self.list_ids():
            try:
                content = read_if_exists(self.get_path(lease_id))
            except OSError:  # it is not a lease file
                continue
            if f"\n{expected_entry}".encode() in content:
                self.append_entries(lease_id, entries)

    def read_lease(self, lease_id: str) -> Lease | None:
        """Return None if there is no such lease.

        The lock is tested before the last read: once it is free, the wrapper's report is complete.
        """
        try:
            # On Windows, `open` would take the name CON for the console, whatever its opener.
            with FileIO(self.get_path(lease_id), opener=syscalls.open) as file:
                if _KEY_ENTRY_START not in (content := file.read()):  # it is not yet locked
                    return None
                is_locked = system.is_locked(file.fileno())
                content += file.read()
        except OSError as error:
            if error.errno in _NOT_A_LEASE_ERRNOS:
                return None
            raise
        lease = Lease(is_locked=is_locked).apply_entries(content.decode(errors="replace"))
        return replace(lease, lease_id=lease_id).infer_closed_state()

    def list_ids(self) -> list[str]:
        try:
            return syscalls.listdir(self.directory)
        except FileNotFoundError:
            return []

    def read_leases(self, session_key: str | None = None) -> list[Lease]:
        """Oldest first."""
        lease_ids = self.list_ids()
        if session_key is not None:
            known = self._session_keys
            self._session_keys = keys = {x: known.get(x) or self._read_key(x) for x in lease_ids}
            escaped_key = escape(session_key)
            lease_ids = [lease_id for lease_id, key in keys.items() if key == escaped_key]
        leases = filter(None, map(self.read_lease, lease_ids))
        return sorted(leases, key=lambda lease: lease.started_at)

    def remove_file(self, lease_id: str) -> None:
        try:
            syscalls.unlink(self.get_path(lease_id))
        except FileNotFoundError:
            return

    def _read_key(self, lease_id: str) -> str | None:
        """Return the escaped session key, without parsing the file. None if it has none yet."""
        try:
            content = read_if_exists(self.get_path(lease_id))
        except OSError as error:
            if error.errno in _NOT_A_LEASE_ERRNOS:
                return None
            raise
        key, newline, _ = content.partition(_KEY_ENTRY_START)[2].partition(b"\n")
        return key.decode(errors="replace") if newline else None
