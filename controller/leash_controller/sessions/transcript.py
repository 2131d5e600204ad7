"""Assembles an agent's updates into history messages, and schedules their writes."""

import asyncio
import logging
import time
import uuid
from itertools import takewhile

from leash_process import get_epoch_ms

from ..acp.fields import get_object, get_string, get_text
from ..acp.transport import MAX_MESSAGE_BYTES
from ..results import Json, Message
from ..storage.history import HistoryEntry, join_chunks
from ..storage.repository import SessionRepository, WriteToken
from .services import Services

_log = logging.getLogger(__name__)
_FLUSH_DELAY_SECONDS = 0.5
_LATE_TEXT_WINDOW_SECONDS = 0.5  # text this soon after a prompt's response may belong to its turn
_MAX_TOOL_CALLS = 10_000
_MAX_TOOL_CALL_FIELD_LENGTH = 1000
_TOOL_CALL_DEFAULTS = {"title": "", "kind": "other", "status": "pending"}


class Reply:
    """One agent message, built from streamed updates. Content beyond the limits is dropped.

    `lease_id` is set while its turn runs; a background message, sent between turns, has none.
    """

    def __init__(self, lease_id: str | None = None) -> None:
        self.lease_id = lease_id
        self.text_bytes = 0
        self.message_ids: set[str] = set()
        self.tool_calls: dict[str, Json] = {}
        self._stop_reason = "interrupted" if lease_id else None  # stays if the controller dies
        self._entry_id, self._timestamp_ms = uuid.uuid4().hex, get_epoch_ms()
        self._chunks: list[str] = []
        self._stored_chunk_count = 0
        self._last_message_id = ""
        self._end_time = 0.0
        self._needs_paragraph_break = False

    @property
    def is_in_turn(self) -> bool:
        return self.lease_id is not None

    def is_in_late_window(self) -> bool:
        """Whether its turn has just ended."""
        return time.monotonic() - self._end_time < _LATE_TEXT_WINDOW_SECONDS

    def add_text(self, text: str, message_id: str) -> None:
        if message_id and message_id != self._last_message_id:
            self._last_message_id, self._needs_paragraph_break = message_id, True
            self.message_ids.add(message_id)
        if self._needs_paragraph_break and self._chunks:
            before, after = "".join(self._chunks[-2:])[-2:], text[:2]
            newline_count = len(before + after) - len(before.rstrip("\n") + after.lstrip("\n"))
            text = "\n" * (2 - newline_count) + text
        self._needs_paragraph_break = False
        self.text_bytes += len(text.encode(errors="replace"))
        if self.text_bytes <= MAX_MESSAGE_BYTES:
            self._chunks.append(text)

    def add_tool_call(self, update: Json) -> None:
        call_id = get_string(update, "toolCallId")
        if call_id not in self.tool_calls:
            self._needs_paragraph_break = True
            if len(self.tool_calls) == _MAX_TOOL_CALLS:
                return
        self.tool_calls[call_id] = {
            name: get_string(update, name)[:_MAX_TOOL_CALL_FIELD_LENGTH] or value
            for name, value in self.tool_calls.get(call_id, _TOOL_CALL_DEFAULTS).items()
        }

    def mark_finished(self, stop_reason: str) -> None:
        self._stop_reason, self.lease_id, self._timestamp_ms = stop_reason, None, get_epoch_ms()
        self._end_time = time.monotonic()

    def take_entry(self, is_delta: bool = False) -> HistoryEntry:
        """Return the whole message or, if `is_delta`, the text added since the previous call."""
        text = join_chunks(self._chunks[self._stored_chunk_count if is_delta else 0 :])
        self._stored_chunk_count = len(self._chunks)
        calls = list(self.tool_calls.values())
        message = Message("agent", text, self._timestamp_ms, self._stop_reason, tool_calls=calls)
        return HistoryEntry(self._entry_id, message, is_delta, self.lease_id)


class Transcript:
    def __init__(self, services: Services, token: WriteToken) -> None:
        self._services, self._token = services, token
        self._current: Reply | None = None
        """The running turn's reply, or a background message."""
        self._finished: list[Reply] = []
        """The last turn's reply, after those whose turns ended just before it."""
        self._dirty_replies: dict[Reply, None] = {}  # an ordered set
        self._flush_timer: asyncio.TimerHandle | None = None

    @property
    def expects_late_text(self) -> bool:
        return self._token.row.agent_id in self._services.late_text_agent_ids

    async def begin_turn(self, prompt: list[Json]) -> Reply:
        """Store `prompt` and an empty reply, which is `interrupted` until `end_turn`."""
        self.end_background_message()
        reply = Reply(self._token.row.lease_id)
        await self._save_entries([_build_prompt_entry(prompt), reply.take_entry()])
        self.end_background_message()  # one may have begun during the write
        self._current = reply
        return reply

    def end_turn(self, reply: Reply, stop_reason: str) -> tuple[str, asyncio.Future[None]]:
        """Return the turn's text, and the future of its already queued write."""
        self._current = None
        self._finished = [*filter(Reply.is_in_late_window, self._finished), reply]
        self._dirty_replies.pop(reply, None)
        reply.mark_finished(stop_reason)
        entry = reply.take_entry()
        return entry.message.text, self._save_entries([entry])

    def add_unsent_prompt(self, prompt: list[Json], stop_reason: str) -> None:
        """Queue a write of a turn that ended in the queue."""
        (reply := Reply()).mark_finished(stop_reason)
        write = self._save_entries([_build_prompt_entry(prompt), reply.take_entry()])
        write.add_done_callback(self._log_write_error)

    def end_background_message(self) -> None:
        if (reply := self._current) and not reply.is_in_turn:
            self._current = None
            self._dirty_replies.pop(reply, None)
            self._save_entries([reply.take_entry()]).add_done_callback(self._log_write_error)

    def add_update(self, kind: str, update: Json) -> bool:
        """Record the update's text or tool call. Return whether it belongs to a turn."""
        reply: Reply | None
        if kind == "agent_message_chunk" and (text := get_text(get_object(update, "content"))):
            message_id = get_string(update, "messageId")
            reply = self._find_reply_for_text(message_id)
            reply.add_text(text, message_id)
        elif kind.startswith("tool_call") and (reply := self._find_reply_for_call(kind, update)):
            reply.add_tool_call(update)
        else:
            return bool(self._current and self._current.is_in_turn)
        self._dirty_replies[reply] = None
        if not self._flush_timer:
            loop = asyncio.get_running_loop()
            self._flush_timer = loop.call_later(_FLUSH_DELAY_SECONDS, self.flush)
        return reply.is_in_turn or reply.is_in_late_window()

    def flush(self) -> None:
        """Queue a write of all unsaved content."""
        if self._flush_timer:
            self._flush_timer.cancel()
        entries = [reply.take_entry(is_delta=True) for reply in self._dirty_replies]
        self._dirty_replies, self._flush_timer = {}, None
        if entries:
            self._save_entries(entries).add_done_callback(self._log_write_error)

    def _find_reply_for_text(self, message_id: str) -> Reply:
        if not (self._current and (not message_id or message_id in self._current.message_ids)):
            recent = list(takewhile(Reply.is_in_late_window, reversed(self._finished)))
            if reply := next((x for x in recent if message_id in x.message_ids), None):
                return reply
            if recent and not self._current:
                self._services.late_text_agent_ids.add(self._token.row.agent_id)
                return recent[0]
        return self._get_or_create_reply()

    def _find_reply_for_call(self, kind: str, update: Json) -> Reply | None:
        """Return None for an update to a tool call of a reply that is no longer in memory."""
        if kind == "tool_call":
            return self._get_or_create_reply()
        for reply in (self._current, *reversed(self._finished)):
            if reply and get_string(update, "toolCallId") in reply.tool_calls:
                return reply
        return self._get_or_create_reply() if "title" in update else None

    def _get_or_create_reply(self) -> Reply:
        self._current = self._current or Reply()
        return self._current

    def _save_entries(self, entries: list[HistoryEntry]) -> asyncio.Future[None]:
        writer = self._services.writer
        return writer.submit_job(SessionRepository.save_entries, self._token, entries)

    def _log_write_error(self, write: asyncio.Future[None]) -> None:
        if error := write.exception():
            _log.warning("%s: cannot store a message: %s", self._token.row.key, error)


def _build_prompt_entry(prompt: list[Json]) -> HistoryEntry:
    is_plain_text = all(block.get("type") == "text" for block in prompt)
    text = "\n".join(filter(None, map(get_text, prompt)))
    message = Message("user", text, get_epoch_ms(), prompt=None if is_plain_text else prompt)
    return HistoryEntry(uuid.uuid4().hex, message)
