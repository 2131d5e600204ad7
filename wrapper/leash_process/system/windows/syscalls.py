"""`system.syscalls`: the part of the `posix` module that the launcher uses, with its semantics."""

import _winapi
import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from os import F_OK, O_APPEND, O_CREAT, O_EXCL, O_RDWR, O_WRONLY, X_OK
from typing import NoReturn

from . import api, files
from .execute import exec_command

# fmt: off
__all__ = [
    "F_OK", "O_APPEND", "O_CREAT", "O_EXCL", "O_RDWR", "O_WRONLY", "X_OK",
    "access", "close", "environ", "execve", "listdir", "open", "replace", "scandir", "stat",
    "unlink", "urandom",
]
# fmt: on

_CREATE_NEW, _OPEN_ALWAYS = 1, 4
_NOT_FOUND_ERRORS = (5, 6, 123, 161)  # directory or pending delete; device; invalid name; or path
_SHARING_TIMEOUT_SECONDS = 2

close, listdir, scandir, stat, urandom = os.close, os.listdir, os.scandir, os.stat, os.urandom
environ = {os.fsencode(name): os.fsencode(value) for name, value in os.environ.items()}


def open(path: str, flags: int, mode: int = 0o600) -> int:
    """For reading and appending. Unlike `os.open`, it lets others delete or rename the file."""
    rights = files.READ_ACCESS | (files.APPEND_ACCESS if flags & O_APPEND else 0)
    creation = _CREATE_NEW if flags & O_EXCL else _OPEN_ALWAYS
    creation = creation if flags & O_CREAT else _winapi.OPEN_EXISTING
    try:
        handle = api.open_handle(
            "CreateFileW", path, rights, files.SHARE_ALL, None, creation, 0, None
        )
    except OSError as error:
        if flags & O_CREAT or error.winerror not in _NOT_FOUND_ERRORS:
            raise
        raise FileNotFoundError(errno.ENOENT, error.strerror, path) from None
    if not files.is_regular_file(fd := files.open_descriptor(handle)):
        close(fd)  # a device such as CON, which exists in every directory
        raise FileNotFoundError(errno.ENOENT, "it is a device", path)
    return fd


def access(path: str, mode: int) -> bool:
    """Windows would resolve `FILE/.` to FILE."""
    return os.path.isdir(path) if path.endswith("/.") else os.access(path, mode)


def execve(path: str, command: list[str], environment: dict[bytes, bytes]) -> NoReturn:
    raise exec_command([path, *command[1:]], environment)


def unlink(path: str) -> None:
    _retry_while_in_use(lambda: os.unlink(path))


def replace(source: str, target: str) -> None:
    _retry_while_in_use(lambda: os.replace(source, target))


def _retry_while_in_use(operation: Callable[[], None]) -> None:
    """A file cannot be deleted or replaced while a reader or a virus scanner has it open."""
    deadline = time.monotonic() + _SHARING_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return operation()
        time.sleep(0.005)
    return operation()
