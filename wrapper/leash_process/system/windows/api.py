"""Calls, through ctypes, the Win32 functions that `_winapi` lacks."""

import _winapi
import ctypes
from collections.abc import Callable
from functools import cache

ERROR_SHARING_VIOLATION = 32
ERROR_ALREADY_EXISTS = 183
ERROR_MORE_DATA = 234
INVALID_HANDLE_VALUE = -1


class Handle(int):
    """A kernel handle that is closed with its last reference."""

    def __del__(self, close: Callable[[int], None] = _winapi.CloseHandle) -> None:
        close(self)


def call_unchecked(function_name: str, *arguments: object, dll: str = "kernel32") -> int:
    """Return the result as a 32-bit integer. Integer arguments are passed pointer-sized."""
    converted = (ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments)
    return int(getattr(_load_library(dll), function_name)(*converted))


def call_checked(function_name: str, *arguments: object) -> int:
    """Raises OSError if the function returns 0."""
    if not (result := call_unchecked(function_name, *arguments)):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def open_handle(function_name: str, *arguments: object) -> Handle:
    """Call a function that returns a handle. Raises OSError for NULL or INVALID_HANDLE_VALUE."""
    if (result := call_checked(function_name, *arguments)) == INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return Handle(result)  # a handle has 32 significant bits


@cache
def _load_library(name: str) -> ctypes.WinDLL:
    return ctypes.WinDLL(name, use_last_error=True)
