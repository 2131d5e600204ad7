"""The lease store: the files of open leases, and the database into which they are archived.

No launch and no teardown waits for the database.
"""

import os
import sqlite3
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from leash_process import LeashError, get_epoch_ms, system
from leash_process.model.entries import format_entries
from leash_process.model.events import Event
from leash_process.model.identity import Host
from leash_process.model.report import encode_fields

from ..lease import Lease, LeaseState, restore_policy
from ..lease_files import LeaseFiles
from .database import Database

_HOUR_MS = 3600 * 1000
RETENTION_MS = 7 * 24 * _HOUR_MS
MAX_ENDED_LEASES = 10_000

_SCHEMA = """
CREATE TABLE instance (id TEXT NOT NULL);
INSERT INTO instance VALUES ('{instance_id}');
CREATE TABLE leases (
    lease_id TEXT PRIMARY KEY, gateway_instance_id TEXT, session_key TEXT,
    wrapper_root BLOB, wrapper_path BLOB, command_hash TEXT, program TEXT,
    started_at INTEGER, since INTEGER, host TEXT, owner_pid INTEGER, grace REAL, spare BLOB,
    state TEXT, reported TEXT, noted TEXT, ended_at INTEGER, ended_order INTEGER);
CREATE INDEX by_session ON leases (session_key, started_at);
CREATE INDEX by_end ON leases (ended_at);
CREATE INDEX by_order ON leases (ended_order) WHERE ended_order IS NOT NULL
"""
_UNCONVERTED_COLUMNS = (
    *("lease_id", "gateway_instance_id", "session_key", "command_hash", "program"),
    *("started_at", "since", "owner_pid", "ended_at"),
)
_LAST_ORDER = "(SELECT max(ended_order) FROM leases WHERE ended_order IS NOT NULL)"
_IS_BEYOND_COUNT = f"ended_order IS NOT NULL AND ended_order <= {_LAST_ORDER} - ?"


class KeyInUseError(LeashError):
    """Another launch with this session key is still running."""


class LeaseStore:
    """Each `list_` method returns leases oldest first.

    `instance_id` is for a database that has to be created; if it is empty, one is generated.
    `can_verify` is `StateDirectory.can_verify`.
    """

    def __init__(
        self,
        directory: str,
        files: LeaseFiles,
        instance_id: str,
        can_verify: Callable[[Lease], bool],
        allow_degraded: bool,
    ) -> None:
        self._directory, self._files, self._can_verify = directory, files, can_verify
        self._format_1_reports = LeaseFiles(f"{directory}/reports")
        schema = _SCHEMA.format(instance_id=instance_id or uuid.uuid4())
        self.database = Database(f"{directory}/leases.db", [schema], allow_degraded)

    def read_instance_id(self) -> str:
        return str(self.database.query("SELECT id FROM instance")[0][0])

    def get_lease(self, lease_id: str) -> Lease | None:
        lease = self._files.read_lease(lease_id)
        return lease or next(iter(self._select_leases("lease_id = ?", lease_id)), None)

    def get_latest_lease(self, session_key: str) -> Lease | None:
        files = self._files.read_leases(session_key)
        rows = self._select_leases("session_key = ? ORDER BY started_at DESC LIMIT 1", session_key)
        return next(reversed(_merge_leases(rows, files)), None)

    def list_current_leases(self, session_key: str | None = None) -> list[Lease]:
        """Those that have not ended, and those that have but are not archived yet."""
        rows, key = [], () if session_key is None else (session_key,)
        with self.database.skip_if_unavailable():
            rows = self._select_leases("ended_at IS NULL" + " AND session_key = ?" * len(key), *key)
        return _merge_leases(rows, self._files.read_leases(session_key))

    def list_all_leases(self) -> list[Lease]:
        files = self._files.read_leases()  # first, since a file is removed after its row is added
        return _merge_leases(self._select_leases("1 ORDER BY rowid"), files)

    def list_by_prefix(self, prefix: str) -> list[Lease]:
        """Enough of the leases whose ids start with `prefix` to tell whether it is unique."""
        ids = (lease_id for lease_id in self._files.list_ids() if lease_id.startswith(prefix))
        files = list(filter(None, map(self._files.read_lease, ids)))
        rows = self._select_leases("lease_id BETWEEN ? AND ? LIMIT 2", prefix, prefix + "~")
        return _merge_leases(rows, files)

    def list_recently_ended(self, count: int) -> list[Lease]:
        files = [lease for lease in self._files.read_leases() if lease.has_ended]
        rows = self._select_leases("ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?", count)
        return sorted(_merge_leases(rows, files), key=lambda lease: lease.ended_at or 0)[-count:]

    def check_key_available(self, session_key: str) -> None:
        for lease in self.list_current_leases(session_key):
            if lease.is_active:
                raise KeyInUseError(f"{session_key} is running for PID {lease.owner_pid}")

    def record_state(self, lease: Lease, state: LeaseState, event: Event | None = None) -> None:
        """Append `event` and `state` in one write. A lease that has ended keeps its state."""
        transition = {"state": state, "ended_at": get_epoch_ms() if state.is_final else None}
        entries = encode_fields(vars(event)) if event else ""  # in full: a file is not a pipe
        entries += format_entries({} if lease.has_ended else transition)
        self._files.append_entries(lease.lease_id, entries)

    def archive_leases(self, leases: list[Lease]) -> None:
        """Replace their files with rows. If the database is unavailable, its next user will."""
        if not leases:
            return
        with self.database.skip_if_unavailable():
            with self.database:
                for lease in leases:
                    self._insert_lease(lease)
            for lease in leases:
                self._format_1_reports.remove_file(lease.lease_id)
                self._files.remove_file(lease.lease_id)
            self._schedule_expiry()

    def expire_leases(self) -> None:
        """Archive the leases that need no file, and delete those that are too old or too many."""
        cutoff_ms, delete = get_epoch_ms() - RETENTION_MS, "DELETE FROM leases WHERE"
        archivable = []
        for lease in self._files.read_leases():
            # The host on which its spared processes run would not find it among the rows.
            is_sparing = lease.has_ended and lease.report.has_spared_processes
            is_foreign = not lease.is_locked and not self._can_verify(lease)
            if lease.is_archivable or (
                is_foreign and (not is_sparing or lease.started_at < cutoff_ms)
            ):
                archivable.append(lease)
        self.archive_leases(archivable)
        with self.database.skip_if_unavailable():
            old_leases = self._select_leases("ended_at IS NULL AND started_at < ?", cutoff_ms)
            with self.database:
                condition = f"ended_at < ? OR ({_IS_BEYOND_COUNT})"
                self.database.query(f"{delete} {condition}", cutoff_ms, MAX_ENDED_LEASES)
                for lease in old_leases:  # a foreign lease's end can never be observed here
                    if not (lease.is_locked or self._can_verify(lease)):
                        self.database.query(f"{delete} lease_id = ?", lease.lease_id)
                        self._format_1_reports.remove_file(lease.lease_id)
            self._schedule_expiry()
        for lease_id in self._files.list_ids():  # a launcher killed early leaves an empty file
            with suppress(OSError):
                status = os.stat(self._files.get_path(lease_id))
                if not status.st_size and status.st_mtime * 1000 < get_epoch_ms() - _HOUR_MS:
                    self._files.remove_file(lease_id)

    def _schedule_expiry(self) -> None:
        """The margins of an hour and 100 leases avoid an expiry after every launch."""
        oldest_ms = self.database.query("SELECT min(ended_at) FROM leases")[0][0] or get_epoch_ms()
        sql = f"SELECT 1 FROM leases WHERE {_IS_BEYOND_COUNT}"
        is_full = self.database.query(sql, MAX_ENDED_LEASES + 100)
        due_seconds = 0 if is_full else (oldest_ms + RETENTION_MS + _HOUR_MS) / 1000
        with suppress(OSError):  # the directory is read-only, or the disk is full
            os.close(os.open(path := f"{self._directory}/expiry", os.O_CREAT, 0o600))
            os.utime(path, (due_seconds, due_seconds))

    def _insert_lease(self, lease: Lease) -> None:
        row = {name: getattr(lease, name) for name in _UNCONVERTED_COLUMNS} | {
            "state": lease.state,
            "wrapper_root": os.fsencode(lease.wrapper_root),
            "wrapper_path": os.fsencode(lease.wrapper_path),
            "host": str(lease.host),
            "grace": lease.grace,
            "spare": os.fsencode("/".join(lease.spare)),
            "reported": lease.report.encode(),
            "noted": format_entries({"policy": lease.policy, "front_hash": lease.front_hash}),
        }
        delete = "DELETE FROM leases WHERE lease_id = ? AND ended_at IS NULL"
        self.database.query(delete, lease.lease_id)
        order = f"coalesce({_LAST_ORDER}, 0) + 1" if lease.has_ended else "NULL"
        values = f"({', '.join(row)}, ended_order) VALUES ({'?, ' * len(row)}{order})"
        self.database.query(f"INSERT OR IGNORE INTO leases {values}", *row.values())

    def _select_leases(self, condition: str, *values: object) -> list[Lease]:
        rows = self.database.query(f"SELECT * FROM leases WHERE {condition}", *values)
        return [x if x.has_ended else self._restore_file(x) for x in map(_parse_row, rows)]

    def _restore_file(self, lease: Lease) -> Lease:
        """An open row is another host's lease, or one of format 1. If it is ours, give it a file.

        Format 1 kept the report in a separate file. That, with its lock, becomes the lease file.
        """
        report_path = self._format_1_reports.get_path(lease.lease_id)
        if not self._can_verify(lease):
            with suppress(FileNotFoundError), Path(report_path).open("rb") as file:
                return replace(lease, is_locked=system.is_locked(file.fileno()))
            return lease
        with suppress(FileExistsError):
            if not os.path.exists(path := self._files.get_path(lease.lease_id)):
                os.makedirs(self._files.directory, 0o700, exist_ok=True)
                try:
                    self._format_1_reports.append_entries(lease.lease_id, lease.encode())
                    os.link(report_path, path)
                except FileNotFoundError:
                    os.close(self._files.create_file(lease.lease_id, lease.encode()))
        return self._files.read_lease(lease.lease_id) or lease


def _merge_leases(rows: list[Lease], files: list[Lease]) -> list[Lease]:
    by_id = {lease.lease_id: lease for lease in (*rows, *files)}
    return sorted(by_id.values(), key=lambda lease: lease.started_at)


def _parse_row(row: sqlite3.Row) -> Lease:
    spare = [name for name in os.fsdecode(row["spare"]).split("/") if name]
    lease = Lease(
        **{name: row[name] for name in _UNCONVERTED_COLUMNS},
        state=LeaseState(row["state"]),
        wrapper_root=os.fsdecode(row["wrapper_root"]),
        wrapper_path=os.fsdecode(row["wrapper_path"]),
        host=Host.parse(row["host"]),
        policy=restore_policy(row["grace"], spare),
    )
    return lease.apply_entries(f"{row['reported']}\n{row['noted']}")
