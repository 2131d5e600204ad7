"""A `contract.Streams`. The Windows event loop cannot watch descriptors, so threads do the I/O."""

import _winapi
import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import pipes
from .files import is_pipe, is_regular_file
from .process_handle import ProcessHandle, open_current_process, open_process

_CHUNK_BYTES = 64 * 1024


class _Stream[T]:
    def __init__(self, fd: int) -> None:
        self._fd, self._loop = fd, asyncio.get_running_loop()
        self._call: pipes.BlockingCall[T] | None = None
        self._callback: Callable[[], object] | None = None

    def _start_call(self, function: Callable[[int], T]) -> None:
        self._call = pipes.BlockingCall(self._fd, function, self._wake_loop)

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._notify_if_done)

    def _notify_if_done(self) -> None:
        if self._callback and self._call and self._call.is_done:
            self._callback()


class Reader(_Stream[bytes]):
    """While it is watched, a thread is blocked in a read."""

    _buffer = b""
    _at_eof = False

    def read(self, size: int) -> bytes:
        self._finish_read()
        try:
            if self._buffer:
                chunk, self._buffer = self._buffer[:size], self._buffer[size:]
                return chunk
            if self._call or not self._is_ready():
                raise BlockingIOError
            return b"" if self._at_eof else os.read(self._fd, size)
        finally:
            if self._callback:
                self.start_watching(self._callback)

    def start_watching(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        if self._call:
            return
        if self._buffer or self._is_ready():
            self._loop.call_soon(self._notify_if_ready)
        else:
            self._start_call(lambda handle: _winapi.ReadFile(handle, _CHUNK_BYTES)[0])

    def stop_watching(self) -> None:
        self._callback = None
        self._finish_read()

    def _notify_if_ready(self) -> None:
        if self._callback and not self._call and (self._buffer or self._is_ready()):
            self._callback()

    def _finish_read(self) -> None:
        """Cancel the thread's read, so that all received data is in `_buffer` or in the pipe."""
        if call := self._call:
            call.cancel()
            if not call.is_done:  # it may still return data
                return
            self._call, self._buffer = None, self._buffer + (call.result or b"")
            was_cancelled = call.error and call.error.winerror == _winapi.ERROR_OPERATION_ABORTED
            is_eof = call.result == b"" and not is_pipe(self._fd)  # a pipe delivers empty writes
            self._at_eof = is_eof or bool(call.error and not was_cancelled)

    def _is_ready(self) -> bool:
        """Always False for a console, which only the thread can read."""
        has_data = is_pipe(self._fd) and not self._at_eof and pipes.wait_until_readable(self._fd, 0)
        return has_data or self._at_eof or is_regular_file(self._fd)


class Writer(_Stream[int]):
    """A thread writes. The first call of `write` after it has finished returns the byte count."""

    def write(self, data: bytes | bytearray) -> int:
        if not self._call:
            chunk = bytes(data[:_CHUNK_BYTES])
            self._start_call(lambda handle: _winapi.WriteFile(handle, chunk)[0])
        if not (call := self._call) or not call.is_done:
            raise BlockingIOError
        self._call = None
        if call.error:
            raise call.error
        return call.result or 0

    def start_watching(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        if not self._call:
            self._loop.call_soon(callback)

    def stop_watching(self) -> None:
        self._callback = None
        if self._call:
            self._call.cancel()

    def is_peer_closed(self) -> bool:
        return pipes.is_peer_closed(self._fd)


@contextmanager
def serve_stdio(on_termination: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(on_termination))
    yield


def watch_owner(pid: int, on_exit: Callable[[], object]) -> None:
    def wait_for_exit(owner: ProcessHandle) -> None:
        owner.wait_for_exit()
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(on_exit)

    loop = asyncio.get_running_loop()
    if owner := open_process(pid):
        threading.Thread(target=wait_for_exit, args=[owner], daemon=True).start()
    else:
        on_exit()


def build_holder_command(command: list[str] | str) -> list[str]:
    import_root = str(Path(__file__).parents[3])
    script = f"import sys; sys.path.append({import_root!a}); from {__package__}.holder import *"
    arguments = ["shell", command] if isinstance(command, str) else ["program", *command]
    return [open_current_process().executable_path, "-ISc", f"{script}; run_holder()", *arguments]


open_reader, open_writer, create_holder_channel = Reader, Writer, pipes.create_pipe
