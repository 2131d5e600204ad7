"""The queries and transactions of sessions.db. They block; `worker.py` runs them on a thread."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, replace

from leash_launcher import State
from leash_launcher.store.database import Database
from leash_process import get_epoch_ms

from ..config import Settings
from ..errors import ControllerError, ErrorKind
from ..results import Page, SessionRow
from ..visibility import Access, Row, can_see_session_row, parse_agent_id
from . import history, ownership
from .history import HistoryEntry
from .ownership import OWNER_FIELDS
from .schema import MIGRATIONS

BUSY_TIMEOUT_SECONDS = 10
_ALWAYS_VACUUM_PAGE_COUNT = 4096


@dataclass
class WriteToken:
    """A session's right to write under its key. Discarding the key revokes it."""

    row: SessionRow
    settings: Settings
    database_id: str


@dataclass(frozen=True)
class Conversation:
    """The ACP session of a key, if it has one."""

    acp_session_id: str | None = None
    has_turns: bool = False
    settings: Settings = field(default_factory=Settings)
    is_required: bool = False
    """The caller has named it, so it is never replaced by a new one."""


class DiscardedError(ControllerError):
    def __init__(self, key: str) -> None:
        message = f"{key} has been discarded; ensure the session again"
        super().__init__(ErrorKind.NOT_RUNNING, message)


class SessionRepository:
    """Methods that take a WriteToken raise DiscardedError if it has been revoked."""

    def __init__(self, state: State) -> None:
        self.queued_seconds = 0.0
        """Time that the current job spent queued; subtracted from `busy_timeout`."""
        self._database = Database(f"{state.path}/sessions.db", MIGRATIONS)
        self._database.query("")  # opens and migrates it, so that an error is raised here
        self._state = state
        self._needs_purge = False

    def close(self) -> None:
        self._database.close()

    def get_row(self, key: str) -> SessionRow | None:
        records = self._database.query("SELECT * FROM sessions WHERE key = ?", key)
        return SessionRow(*records[0]) if records else None

    def get_visible_row(self, key: str, access: Access) -> SessionRow:
        """Raises `not_found` for both a missing row and a hidden one."""
        row = self.get_row(key)
        if row is None or not can_see_session_row(row, access).allowed:
            message = f"no session {key} is visible to this requester"
            raise ControllerError(ErrorKind.NOT_FOUND, message)
        return row

    def list_visible_rows(self, access: Access, limit: int, after_key: str) -> Page:
        rows: list[SessionRow] = []
        for row in self._scan_candidate_rows(access, after_key, limit + 1):
            if can_see_session_row(row, access).allowed:
                if len(rows) == limit:
                    return Page(rows, rows[-1].key)
                rows.append(row)
        return Page(rows, None)

    def read_history(
        self, key: str, access: Access, limit: int, before: int | None
    ) -> list[HistoryEntry]:
        """Uses one snapshot, so the owner cannot change between the access check and the read."""
        self._database.query("BEGIN")
        try:
            self.get_visible_row(key, access)
            return history.read_page(self._database, key, limit, before)
        finally:
            self._database.query("ROLLBACK")

    def list_descendants(self, key: str, unstored_rows: list[Row]) -> list[list[str]]:
        """Return the keys that `key` transitively owns, grouped by depth, each key once.

        `unstored_rows` are those of sessions that are still starting.
        """
        sql = " UNION ".join(f"SELECT key FROM sessions WHERE {name} = ?1" for name in OWNER_FIELDS)
        seen, levels = {key}, [[key]]
        while parents := set(levels[-1]):
            children = {row[0] for parent in parents for row in self._database.query(sql, parent)}
            children |= {
                row.key
                for row in unstored_rows
                if parents.intersection(ownership.get_owners(row)) and not self.get_row(row.key)
            }
            levels.append(sorted(children - seen))
            seen |= children
        return levels[1:-1]

    def is_acpx_record_superseded(self, key: str) -> bool:
        """True if a controller has run or discarded `key`, which makes its acpx record stale."""
        row = self.get_row(key)
        discarded = self._database.query("SELECT 1 FROM discarded_records WHERE key = ?", key)
        return bool(discarded or (row and row.lease_id))

    def register_row(self, row: Row) -> SessionRow:
        with self._open_transaction():
            return self._write_row(self._merge_with_stored(row))

    def load_conversation(self, row: Row, token: WriteToken | None) -> Conversation:
        """Return what a new adapter should resume. A waking session passes its `token`."""
        if token:
            self.save_entries(token, [])  # validates the token
        session_id = self._merge_with_stored(row).acp_session_id
        if not session_id:
            return Conversation()
        sql = "SELECT * FROM conversations WHERE key = ? AND acp_session_id = ?"
        last_seq = history.get_last_seq(self._database, row.key)
        for record in self._database.query(sql, row.key, session_id):
            settings = Settings(**json.loads(record["settings"]))
            return Conversation(session_id, last_seq > record["opened_after"], settings)
        return Conversation(session_id, last_seq > 0)  # stored in format 1

    def adopt_conversation(self, row: Row, stored: Conversation, session_id: str) -> Conversation:
        """Raises `conflict` if `stored` would be lost, or if another key has `session_id`."""
        self._check_conversation_available(row, session_id)
        if stored.has_turns and stored.acp_session_id != session_id:
            message = f"{row.key} is stored with a different ACP session; discard it first"
            raise ControllerError(ErrorKind.CONFLICT, message)
        return replace(stored, acp_session_id=session_id, has_turns=True, is_required=True)

    def acquire_token(
        self, row: Row, lease_id: str, loaded: Conversation, opened: Conversation
    ) -> WriteToken:
        """Record that the key runs `opened`. Raises `conflict` if `loaded` is no longer stored."""
        with self._open_transaction():
            stored = self._merge_with_stored(row)
            if stored.acp_session_id != loaded.acp_session_id:
                message = f"{row.key} was modified while it was starting; try again"
                raise ControllerError(ErrorKind.CONFLICT, message)
            if opened.is_required:
                self._check_conversation_available(row, opened.acp_session_id)
            stored = replace(stored, backend="acpx", lease_id=lease_id)
            return self._write_conversation(stored, opened)

    def save_entries(self, token: WriteToken, entries: list[HistoryEntry]) -> None:
        with self._open_transaction(token):
            for entry in entries:
                history.save_entry(self._database, token.row.key, entry)

    def save_settings(self, token: WriteToken, settings: Settings) -> None:
        with self._open_transaction(token):
            sql = "UPDATE conversations SET settings = ? WHERE key = ?"
            self._database.query(sql, json.dumps(asdict(settings)), token.row.key)
            token.settings = settings

    def discard_session(self, key: str, has_acpx_record: bool) -> None:
        """Delete the key's rows. An acpx record is never modified, so it gets a tombstone."""
        with self._open_transaction():
            for table in ("sessions", "conversations", "messages", "parts"):
                self._database.query(f"DELETE FROM {table} WHERE key = ?", key)
            if has_acpx_record:
                self._database.query("REPLACE INTO discarded_records VALUES (?)", key)
        self._needs_purge = True

    def purge_discarded_data(self) -> None:
        """Truncate the write-ahead log, after a VACUUM if the file is small or a quarter free."""
        if self._needs_purge:
            page_count = self._database.query("PRAGMA page_count")[0][0]
            free_page_count = self._database.query("PRAGMA freelist_count")[0][0]
            if page_count <= max(4 * free_page_count, _ALWAYS_VACUUM_PAGE_COUNT):
                self._database.query("VACUUM")
            self._needs_purge = self._database.query("PRAGMA wal_checkpoint(TRUNCATE)")[0]["busy"]

    @contextmanager
    def _open_transaction(self, token: WriteToken | None = None) -> Iterator[None]:
        timeout_seconds = max(0, BUSY_TIMEOUT_SECONDS - self.queued_seconds)
        self._database.query(f"PRAGMA busy_timeout = {timeout_seconds * 1000:.0f}")
        self._database.query("PRAGMA secure_delete = ON")
        with self._database:
            reissued = token and self._validate_token(token)
            yield
        if token and reissued:
            token.row, token.database_id = reissued.row, reissued.database_id

    def _validate_token(self, token: WriteToken) -> WriteToken | None:
        """If the database file was replaced, store the session again and return a new token."""
        row = token.row
        if token.database_id != self._get_database_id():
            stored = self._merge_with_stored(row)
            stored = replace(stored, backend=row.backend, lease_id=row.lease_id)
            conversation = Conversation(row.acp_session_id, True, token.settings)
            return self._write_conversation(stored, conversation)
        if not (current := self.get_row(row.key)) or current.created_at != row.created_at:
            raise DiscardedError(row.key)
        return None

    def _check_conversation_available(self, row: Row, session_id: str | None) -> None:
        sql = "SELECT key FROM sessions WHERE acp_session_id = ? AND agent_id = ? AND key != ?"
        if others := self._database.query(sql, session_id, row.agent_id, row.key):
            message = f"ACP session {session_id} belongs to {others[0]['key']}"
            raise ControllerError(ErrorKind.CONFLICT, message, sessionKey=others[0]["key"])

    def _get_database_id(self) -> str:
        return str(self._database.query("SELECT id FROM identity")[0][0])

    def _merge_with_stored(self, row: Row) -> SessionRow:
        if stored := self.get_row(row.key):
            has_history = history.get_last_seq(self._database, row.key) > 0
            return ownership.merge_rows(row, stored, has_history)
        return ownership.create_row(row, self._state.instance_id, get_epoch_ms())

    def _write_row(self, row: SessionRow) -> SessionRow:
        values = astuple(row)
        placeholders = ", ".join("?" * len(values))
        self._database.query(f"REPLACE INTO sessions VALUES ({placeholders})", *values)
        return row

    def _write_conversation(self, row: SessionRow, conversation: Conversation) -> WriteToken:
        database, settings = self._database, conversation.settings
        row = self._write_row(replace(row, acp_session_id=conversation.acp_session_id))
        opened_after = -1 if conversation.has_turns else history.get_last_seq(database, row.key)
        values = row.key, row.acp_session_id, opened_after, json.dumps(asdict(settings))
        database.query("REPLACE INTO conversations VALUES (?, ?, ?, ?)", *values)
        return WriteToken(row, settings, self._get_database_id())

    def _scan_candidate_rows(
        self, access: Access, after_key: str, batch_size: int
    ) -> Iterator[SessionRow]:
        """Yield a superset of the visible rows in key order, using indexes to skip the rest."""
        requester, visibility = access.requester_session_key, access.effective_visibility
        filters: dict[str, str | None] = {"key": requester}  # column = value; any may match
        if visibility != "self":
            filters |= dict.fromkeys(OWNER_FIELDS, requester)
        if visibility in ("agent", "all"):
            filters["agent_id"] = parse_agent_id(requester)
        if visibility == "all" and access.a2a_policy.enabled:
            filters = {"'any'": "any"}  # always true
        subquery = (
            "SELECT * FROM (SELECT * FROM sessions WHERE {} = ? AND key > ? ORDER BY key LIMIT ?)"
        )
        sql = " UNION ".join(map(subquery.format, filters)) + " ORDER BY key LIMIT ?"
        while True:
            values = [item for value in filters.values() for item in (value, after_key, batch_size)]
            records = self._database.query(sql, *values, batch_size)
            yield from (SessionRow(*record) for record in records)
            if len(records) < batch_size:
                return
            after_key = records[-1]["key"]
