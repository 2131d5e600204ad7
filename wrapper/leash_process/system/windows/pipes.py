"""Pipes. An inherited one cannot be polled, so every call that may block runs in a thread."""

import _winapi
import msvcrt
import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_size_t, c_uint32, sizeof
from threading import Thread

from .api import call_unchecked
from .files import is_pipe, open_inherited_descriptor

_PIPE_BUFFER_BYTES = 1024 * 1024
_FILE_PIPE_LOCAL_INFORMATION, _PIPE_STATE_INDEX, _FILE_PIPE_CLOSING_STATE = 24, 8, 4
_UNBLOCKED_CALL_SECONDS = 0.05  # a call that is not blocked returns within this time


class BlockingCall[T]:
    """Runs `function` on the handle of `fd` in a new thread, which then calls `on_done`."""

    def __init__(
        self, fd: int, function: Callable[[int], T], on_done: Callable[[], object] = lambda: None
    ) -> None:
        self.result: T | None = None
        self.error: OSError | None = None
        self.is_done = False
        self._handle = msvcrt.get_osfhandle(fd)
        self._thread = Thread(target=self._run_function, args=(function, on_done), daemon=True)
        self._thread.start()

    def wait_for_result(self, timeout_seconds: float) -> T | None:
        """At the timeout, cancel the call and return None."""
        self._thread.join(timeout_seconds)
        self.cancel(_UNBLOCKED_CALL_SECONDS)
        return self.result

    def cancel(self, timeout_seconds: float = 1) -> None:
        """The cancellation is repeated, because the thread may not have started its call yet."""
        deadline = time.monotonic() + timeout_seconds
        while not self.is_done and time.monotonic() < deadline:
            call_unchecked("CancelIoEx", self._handle, None)
            self._thread.join(0.001)

    def _run_function(self, function: Callable[[int], T], on_done: Callable[[], object]) -> None:
        try:
            self.result = function(self._handle)
        except OSError as error:
            self.error = error
        self.is_done = True
        on_done()


def create_pipe() -> tuple[int, int]:
    """Its buffer holds a whole report."""
    read_fd, write_fd = map(open_inherited_descriptor, _winapi.CreatePipe(None, _PIPE_BUFFER_BYTES))
    return read_fd, write_fd


def wait_until_readable(fd: int, timeout_seconds: float) -> bool:
    """`fd` must be a pipe with no other reader."""
    deadline = time.monotonic() + timeout_seconds
    with suppress(BrokenPipeError):
        while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[0]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
    return True


def is_peer_closed(fd: int) -> bool:
    """False if `fd` is no pipe, or if the query is queued behind a blocked read or write."""

    def query_state(handle: int) -> int:
        status, info = (c_size_t * 2)(), (c_uint32 * 10)()
        arguments = handle, status, info, sizeof(info), _FILE_PIPE_LOCAL_INFORMATION
        call_unchecked("NtQueryInformationFile", *arguments, dll="ntdll")
        return int(info[_PIPE_STATE_INDEX])

    state = is_pipe(fd) and BlockingCall(fd, query_state).wait_for_result(_UNBLOCKED_CALL_SECONDS)
    return state == _FILE_PIPE_CLOSING_STATE


def write_if_possible(fd: int, data: bytes) -> None:
    """`fd` is a file or from `create_pipe`. Ignores errors: a closed pipe, or a full disk."""
    with suppress(OSError):
        os.write(fd, data)


def write_with_timeout(fd: int, data: bytes, timeout_seconds: float) -> None:
    """Drops `data` at the timeout."""
    with suppress(OSError):
        call = BlockingCall(fd, lambda handle: _winapi.WriteFile(handle, data))
        call.wait_for_result(timeout_seconds + _UNBLOCKED_CALL_SECONDS)
