"""A `contract.Streams`."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import backend
from .files import READER_CLOSED, wait_until_ready

_HOLDER_SCRIPT = 'exec 3>&2 2>&-; (exec "$@" </dev/null 2>&3 3>&-); echo $? >&0; read -r _'


class _Stream:
    def __init__(self, fd: int) -> None:
        self._fd, self._loop = fd, asyncio.get_running_loop()
        os.set_blocking(fd, False)


class Reader(_Stream):
    def read(self, size: int) -> bytes:
        return os.read(self._fd, size)

    def start_watching(self, callback: Callable[[], object]) -> None:
        self._loop.add_reader(self._fd, callback)

    def stop_watching(self) -> None:
        self._loop.remove_reader(self._fd)


class Writer(_Stream):
    def write(self, data: bytes | bytearray) -> int:
        return os.write(self._fd, data)

    def start_watching(self, callback: Callable[[], object]) -> None:
        self._loop.add_writer(self._fd, callback)

    def stop_watching(self) -> None:
        self._loop.remove_writer(self._fd)

    def is_peer_closed(self) -> bool:
        return wait_until_ready(self._fd, READER_CLOSED)


@contextmanager
def serve_stdio(on_termination: Callable[[], object]) -> Iterator[None]:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, on_termination)
    was_blocking = {fd: os.get_blocking(fd) for fd in (0, 1)}
    try:
        yield
    finally:
        for fd, mode in was_blocking.items():  # a terminal is shared with the shell
            os.set_blocking(fd, mode)


def watch_owner(pid: int, on_exit: Callable[[], object]) -> None:
    def handle_exit(fd: int) -> None:
        loop.remove_reader(fd)
        on_exit()

    loop, exit_fd = asyncio.get_running_loop(), backend.open_exit_watch(pid)
    if os.getppid() != pid:  # so the PID may have been reused
        on_exit()
    elif exit_fd is not None:
        loop.add_reader(exit_fd, handle_exit, exit_fd)


def create_holder_channel() -> tuple[int, int]:
    own_end, holder_end = socket.socketpair()
    return own_end.detach(), holder_end.detach()


def build_holder_command(command: list[str] | str) -> list[str]:
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    return ["/bin/sh", "-c", _HOLDER_SCRIPT, "sh", *argv]


open_reader, open_writer = Reader, Writer
