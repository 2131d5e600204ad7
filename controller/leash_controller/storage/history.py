"""Message history: incremental writes and paged reads."""

import json
from dataclasses import dataclass

from leash_launcher.store.database import Database

from ..results import Message

MAX_PAGE_BYTES = 16 * 1024 * 1024
_BODY_FIELDS = ("role", "text", "at", "stop_reason", "prompt")

# Parameters: session key, exclusive upper bound of seq, maximum count, maximum bytes.
# The recursion steps back one message at a time, so nothing beyond the page is read.
_SELECT_PAGE = """
WITH RECURSIVE page (seq, count, size) AS (
    SELECT ?2, 0, 0
    UNION ALL
    SELECT m.seq, count + 1, size + length(body) + coalesce(length(tool_calls), 0)
        + (SELECT total(length(text)) FROM parts WHERE key = ?1 AND message_id = m.id)
    FROM page, messages m
    WHERE count < ?3 AND size < ?4
        AND m.seq = (SELECT max(seq) FROM messages WHERE key = ?1 AND seq < page.seq))
SELECT m.*, (
    SELECT json_group_array(json(text))
    FROM (SELECT text FROM parts WHERE key = ?1 AND message_id = m.id ORDER BY seq)) AS parts
FROM page JOIN messages m USING (seq)
WHERE count = 1 OR (count > 1 AND size <= ?4)
"""
_UPSERT_MESSAGE = """
INSERT INTO messages (key, id, lease_id, tool_calls, body) VALUES (?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET lease_id = excluded.lease_id, tool_calls = excluded.tool_calls
"""


@dataclass(frozen=True)
class HistoryEntry:
    id: str
    message: Message
    is_delta: bool = False
    """The message's text is appended to the text already stored under `id`."""
    lease_id: str | None = None
    """The lease of the adapter that is producing the message, until its turn ends."""


def save_entry(database: Database, key: str, entry: HistoryEntry) -> None:
    message = entry.message
    body = {name: getattr(message, name) for name in _BODY_FIELDS}
    columns = key, entry.id, entry.lease_id, json.dumps(message.tool_calls)
    if entry.is_delta:
        database.query(_UPSERT_MESSAGE, *columns, json.dumps(body | {"text": ""}))
        insert_part = "INSERT INTO parts (key, message_id, text) VALUES (?, ?, ?)"
        database.query(insert_part, key, entry.id, json.dumps(message.text))
    else:
        database.query(f"{_UPSERT_MESSAGE}, body = excluded.body", *columns, json.dumps(body))
        database.query("DELETE FROM parts WHERE key = ? AND message_id = ?", key, entry.id)


def read_page(database: Database, key: str, limit: int, before: int | None) -> list[HistoryEntry]:
    """Return up to `limit` entries with `seq` below `before`, oldest first.

    A page exceeds MAX_PAGE_BYTES only if it is a single message.
    """
    entries = []
    for row in database.query(_SELECT_PAGE, key, before or 2**62, limit, MAX_PAGE_BYTES):
        body = json.loads(row["body"])
        body["text"] = join_chunks([body["text"], *json.loads(row["parts"])])
        message = Message(**body, seq=row["seq"], tool_calls=json.loads(row["tool_calls"] or "[]"))
        entries.append(HistoryEntry(row["id"], message, lease_id=row["lease_id"]))
    return sorted(entries, key=lambda entry: entry.message.seq)


def get_last_seq(database: Database, key: str) -> int:
    """Return 0 if `key` has no history."""
    return int(database.query("SELECT max(seq) FROM messages WHERE key = ?", key)[0][0] or 0)


def join_chunks(chunks: list[str]) -> str:
    """Concatenate, recombining surrogate pairs that a JavaScript agent split between chunks."""
    text = "".join(chunks)
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
