"""A bounded buffer of a process's most recent output."""

from collections.abc import Callable

from leash_process import system

_READ_BYTES = 64 * 1024
_MAX_PIPE_CAPACITY_BYTES = 1024 * 1024
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class PipeTail:
    """Reads `fd` and keeps the last `max_bytes`. The caller closes `fd`, after `close`."""

    def __init__(
        self, fd: int, max_bytes: int, on_chunk: Callable[[bytes], None] | None = None
    ) -> None:
        self.is_truncated = False
        self._max_bytes, self._on_chunk = max_bytes, on_chunk
        self._buffer = bytearray()
        self._is_open = True
        self._reader = system.streams.open_reader(fd)
        self._reader.start_watching(self._read_chunk)

    def read_text(self) -> str:
        """Drain the pipe and return the tail, without a character that truncation has split."""
        for _ in range(_MAX_PIPE_CAPACITY_BYTES // _READ_BYTES):
            if not self._read_chunk():
                break
        tail = self._buffer.lstrip(_UTF8_CONTINUATION_BYTES) if self.is_truncated else self._buffer
        return tail.decode(errors="replace")

    def close(self) -> None:
        self.read_text()
        self._stop_reading()

    def _read_chunk(self) -> bool:
        """Return whether any data was available."""
        try:
            chunk = self._reader.read(_READ_BYTES) if self._is_open else b""
        except BlockingIOError:
            return False
        if not chunk:
            self._stop_reading()
            return False
        if self._on_chunk:
            self._on_chunk(chunk)
        self._buffer += chunk
        if (excess_bytes := len(self._buffer) - self._max_bytes) > 0:
            del self._buffer[:excess_bytes]
            self.is_truncated = True
        return True

    def _stop_reading(self) -> None:
        if self._is_open:
            self._is_open = False
            self._reader.stop_watching()
