"""A versioned SQLite file that many processes and threads share."""

import os
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock

from leash_process import LeashError

_APPLICATION_ID = 0x4C534831  # "LSH1"
_BUSY_TIMEOUT_SECONDS = 10.0
_SHORT_BUSY_TIMEOUT_SECONDS = 0.05
_BUSY_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_CORRUPT_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_READ_ONLY_CODES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
_NO_SPACE_CODES = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)


class StoreError(LeashError):
    """A database could not be read or written. `code` is SQLite's primary result code, or 0."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Database:
    """`with database:` is one write transaction. Every SQLite error becomes a StoreError.

    The format number is the count of `migrations` that have been applied. Each migration is a
    script of semicolon-separated statements. The first query opens or creates the file.

    With `allow_degraded`, it also opens on a full disk, where it locks out all other processes,
    and in a read-only directory, where it does not see their writes. So that is only for a
    short-lived process.
    """

    def __init__(self, path: str, migrations: Sequence[str], allow_degraded: bool = False) -> None:
        self.path, self._migrations = path, migrations
        self._allow_degraded = allow_degraded
        self._lock = RLock()
        self._busy_timeout_seconds = _BUSY_TIMEOUT_SECONDS
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._file_status: os.stat_result | None = None

    def query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            try:
                if not self._connection.in_transaction:
                    self._reopen_if_replaced()
                # An open cursor in a traceback would keep the connection's locks.
                with closing(self._connection.cursor()) as cursor:
                    cursor.row_factory = sqlite3.Row
                    return cursor.execute(sql, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                raise self._build_error(str(error), code) from None

    @contextmanager
    def skip_if_unavailable(self) -> Iterator[None]:
        """Abandon the block if the database is locked for 50 ms, or degraded and unwritable."""
        with self._lock:
            self._set_busy_timeout(_SHORT_BUSY_TIMEOUT_SECONDS)
            try:
                yield
            except StoreError as error:
                is_unwritable = error.code in (*_READ_ONLY_CODES, *_NO_SPACE_CODES)
                is_degraded = self._allow_degraded and self._file_status and is_unwritable
                if error.code not in _BUSY_CODES and not is_degraded:
                    raise
            finally:
                self._set_busy_timeout(_BUSY_TIMEOUT_SECONDS)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self.query("BEGIN IMMEDIATE")
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        try:
            if exception_type is None:
                self.query("COMMIT")
        finally:
            try:
                self._connection.rollback()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _reopen_if_replaced(self) -> None:
        """No other process could read what is written to a deleted or replaced file."""
        if not os.path.exists(self.path):
            _create_database(self.path, self._migrations)
        if self._file_status and os.path.samestat(self._file_status, os.stat(self.path)):
            return
        try:
            self._connect(self.path)
        except StoreError as error:
            if self._allow_degraded and error.code in _NO_SPACE_CODES:
                self._connect(self.path, "EXCLUSIVE")  # this mode needs no shared-memory file
            elif self._allow_degraded and error.code in _READ_ONLY_CODES:
                self._connect(f"{Path(self.path).as_uri()}?immutable=1")
            else:
                raise

    def _connect(self, path_or_uri: str, locking_mode: str = "NORMAL") -> None:
        self._connection.close()
        self._file_status = os.stat(self.path)
        try:
            self._connection = sqlite3.connect(
                path_or_uri,
                timeout=self._busy_timeout_seconds,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            self.query(f"PRAGMA locking_mode = {locking_mode}")
            # A commit then survives the death of any process. A power failure may undo the last.
            self.query("PRAGMA synchronous = NORMAL")
            if self._read_format() < len(self._migrations):
                self._migrate_schema()
        except BaseException:
            self._connection.close()
            self._connection = sqlite3.connect(":memory:", check_same_thread=False)
            self._file_status = None
            raise

    def _read_format(self) -> int:
        format_number: int = self.query("PRAGMA user_version")[0][0]
        if self.query("PRAGMA application_id")[0][0] != _APPLICATION_ID:
            raise self._build_error("it is not a database of acp-leash", sqlite3.SQLITE_NOTADB)
        if format_number > len(self._migrations):
            raise StoreError(
                f"{self.path} has format {format_number} and this acp-leash reads up to format "
                f"{len(self._migrations)}; upgrade acp-leash, or use another --state-dir"
            )
        return format_number

    def _migrate_schema(self) -> None:
        with self:  # the format is read again, since another process may have migrated it
            for statement in ";".join(self._migrations[self._read_format() :]).split(";"):
                self.query(statement)
            self.query(f"PRAGMA user_version = {len(self._migrations)}")

    def _set_busy_timeout(self, seconds: float) -> None:
        self._busy_timeout_seconds = seconds
        with suppress(sqlite3.ProgrammingError):  # it is closed, which the next query reports
            self._connection.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}").close()

    def _build_error(self, detail: str, code: int) -> StoreError:
        if code in _BUSY_CODES:
            advice = "a stopped process may hold its lock"
        elif code in _CORRUPT_CODES:
            advice = "it is corrupt; move it aside to start with an empty one"
        else:
            advice = "check that its directory is writable and its disk has free space"
        return StoreError(f"cannot use {self.path} ({detail}): {advice}", code)


def _create_database(path: str, migrations: Sequence[str]) -> None:
    """Build it under another name and link it to `path`, so that one concurrent creator wins."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = Path(f"{path}.{uuid.uuid4().hex}.new")
    draft.touch(0o600, exist_ok=False)
    try:
        with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.executescript(
                f"BEGIN; {';'.join(migrations)}; PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {len(migrations)}; COMMIT; PRAGMA journal_mode = WAL"
            )
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        with suppress(PermissionError):  # on Windows, if another process has opened it as `path`
            draft.unlink()
