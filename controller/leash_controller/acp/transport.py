"""Lines of JSON over two file descriptors, with a size limit and backpressure.

It uses the descriptors directly: asyncio's streams do not accept regular files, and cannot be
made to report EOF while a grandchild process still holds the pipe open.
"""

import asyncio
import json
import math
import re
import sys
from enum import IntEnum
from itertools import islice

from leash_process import system

from ..errors import ControllerError, ErrorKind
from ..results import Json
from .fields import get_object

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_VALUE_COUNT = 2_000_000  # in a received message, with keys; each takes about 100 bytes parsed
_READ_BYTES = _HIGH_WATER_BYTES = 256 * 1024
_EXCERPT_BYTES = 1024
_VALUE_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[{]|[\w.+-]++')  # string, container or literal


class ErrorCode(IntEnum):
    """The error codes of JSON-RPC, and those that ACP adds."""

    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    AUTH_REQUIRED = -32000
    RESOURCE_NOT_FOUND = -32002


class MessageTooLargeError(ControllerError):
    def __init__(self, subject: str, limit: str = "64 MiB", excerpt: bytes = b"") -> None:
        super().__init__(ErrorKind.MESSAGE_TOO_LARGE, f"{subject} exceeds the limit of {limit}")
        self.excerpt = excerpt
        """The start and the end of a received line, where its id is."""


class LineTransport:
    """The caller opens and closes the descriptors."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.reads_after_write_error = False
        self._reader = system.streams.open_reader(read_fd)
        self._writer = system.streams.open_writer(write_fd)
        self._loop = asyncio.get_running_loop()
        self._is_batching = False
        self._can_wait = False  # epoll refuses a regular file, which never blocks
        self._read_buffer = bytearray()
        self._write_buffer = bytearray()
        self._readable = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._is_read_closed = self._is_write_closed = self._is_drained = False

    @property
    def unsent_bytes(self) -> int:
        return len(self._write_buffer)

    @property
    def is_congested(self) -> bool:
        return len(self._write_buffer) > _HIGH_WATER_BYTES

    def is_peer_reading(self) -> bool:
        return not self._is_write_closed and not self._writer.is_peer_closed()

    def send_line(self, line: bytes | bytearray) -> None:
        """Buffer `line`, which has no newline. Does nothing if the output is closed."""
        if self._is_write_closed:
            return
        self._write_buffer += line
        self._write_buffer += b"\n"
        if not self._flushed.is_set():
            return
        self._flushed.clear()
        if self._is_batching:
            self._loop.call_soon(self._write_buffered)
        else:  # the first line of an event loop iteration goes at once, and the others together
            self._write_buffered()
            self._is_batching = True
            self._loop.call_soon(setattr, self, "_is_batching", False)

    def send_notification(self, method: str, params: Json) -> None:
        """Does nothing if the output is closed."""
        self.send_line(encode_message({"jsonrpc": "2.0", "method": method, "params": params}))

    async def flush(self) -> None:
        await self._flushed.wait()

    async def flush_if_congested(self) -> None:
        if self.is_congested:
            await self.flush()

    def close_reading(self) -> None:
        """Report EOF once the data that has already arrived is consumed."""
        self._is_read_closed = True
        self._readable.set()

    def close_writing(self) -> None:
        """Discard unsent data."""
        if not self._is_write_closed:
            self._is_write_closed = True
            self._write_buffer.clear()
            self._writer.stop_watching()
            self._flushed.set()

    def _write_buffered(self) -> None:
        if self._is_write_closed:
            return
        try:
            del self._write_buffer[: self._writer.write(self._write_buffer)]
            if self._write_buffer:
                self._writer.start_watching(self._write_buffered)
            else:
                self._writer.stop_watching()
                self._flushed.set()
        except BlockingIOError:
            self._writer.start_watching(self._write_buffered)
        except OSError:
            self.close_writing()
            if not self.reads_after_write_error:
                self.close_reading()

    async def read_line(self) -> bytearray | None:
        """Return None at EOF. Raises MessageTooLargeError after consuming the offending line."""
        searched_bytes = dropped_bytes = 0
        while (end := self._read_buffer.find(b"\n", searched_bytes)) < 0:
            if dropped_bytes + len(self._read_buffer) > MAX_MESSAGE_BYTES:
                dropped_bytes += len(self._read_buffer) - 2 * _EXCERPT_BYTES
                del self._read_buffer[_EXCERPT_BYTES:-_EXCERPT_BYTES]
            searched_bytes = len(self._read_buffer)
            chunk = await self._read_chunk()
            if not chunk and not searched_bytes:
                return None
            self._read_buffer += chunk or b"\n"
        line = self._read_buffer[:end]
        del self._read_buffer[: end + 1]
        if dropped_bytes + end > MAX_MESSAGE_BYTES:
            raise MessageTooLargeError("a received line", excerpt=_get_excerpt(line))
        return line

    async def _read_chunk(self) -> bytes:
        """It always yields, so that a peer that writes continuously starves no other task."""
        if not self._is_drained or self._is_read_closed:
            await asyncio.sleep(0)
        while True:
            if self._is_drained and not self._is_read_closed:
                await self._wait_until_readable()
            try:
                chunk = self._reader.read(_READ_BYTES)
            except BlockingIOError:
                if self._is_read_closed:
                    return b""
                self._is_drained = True
            except OSError:
                return b""
            else:
                self._is_drained = self._can_wait and 0 < len(chunk) < _READ_BYTES
                return chunk

    async def _wait_until_readable(self) -> None:
        self._readable.clear()
        self._reader.start_watching(self._readable.set)
        try:
            await self._readable.wait()
        finally:
            self._reader.stop_watching()
        self._can_wait = True


def _parse_finite_float(text: str) -> float | None:
    """NaN and the infinities become null, since they could not be encoded again."""
    return number if math.isfinite(number := float(text)) else None


DECODER = json.JSONDecoder(parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
_RELAY_DECODER = json.JSONDecoder(  # `int` refuses a very long number, which a relay need not read
    parse_int=lambda text: int(text) if len(text) < sys.int_info.default_max_str_digits else None,
    parse_float=_parse_finite_float,
    parse_constant=_parse_finite_float,
)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False)


def encode_message(message: object) -> bytes:
    """Raises as `encode_json` does, or MessageTooLargeError."""
    if len(line := encode_json(message)) > MAX_MESSAGE_BYTES:
        raise MessageTooLargeError("the message")
    return line


def encode_json(value: object) -> bytes:
    """Encode as UTF-8 JSON. Raises ControllerError: `invalid_params`.

    Unpaired surrogates are escaped, and so are U+2028 and U+2029, at which some readers split.
    """
    try:
        text = _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ControllerError(ErrorKind.INVALID_PARAMS, f"not JSON-serializable: {error}") from None
    text = text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode(errors="backslashreplace")


def _get_excerpt(line: bytes | bytearray) -> bytes:
    return b"".join((line[:_EXCERPT_BYTES], line[-_EXCERPT_BYTES:]))


def limit_value_count(text: str) -> str:
    """Return `text`, or raise MessageTooLargeError. Parsed, 60 MB of `[],` would take 1.3 GB."""
    if len(text) > MAX_VALUE_COUNT and any(
        islice(_VALUE_TOKEN.finditer(text), MAX_VALUE_COUNT, None)
    ):
        limit = f"{MAX_VALUE_COUNT:,} JSON values"
        raise MessageTooLargeError("a received line", limit, _get_excerpt(text.encode()))
    return text


def decode_object(line: bytes | bytearray) -> Json:
    """Return an empty object for anything but a JSON object. Raises MessageTooLargeError."""
    try:
        return get_object(
            _RELAY_DECODER.decode(
                limit_value_count(line.decode(errors="replace").removeprefix("\ufeff"))
            )
        )
    except ValueError, RecursionError:
        return {}
