"""The top-level windows of this desktop."""

from ctypes import WINFUNCTYPE, byref, c_int, c_uint32, c_void_p, create_unicode_buffer
from functools import partial

from .api import call_unchecked

_WM_CLOSE = 0x10
_CONSOLE_CLASSES = ("ConsoleWindowClass", "PseudoConsoleWindow", "WineConsoleClass")

_call_user32 = partial(call_unchecked, dll="user32")


def get_pids_with_windows() -> set[int]:
    """Return the PIDs that have a visible window, which may be minimised."""
    return {pid for window, pid in _list_windows() if _is_visible(window)}


def close_windows(pid: int) -> None:
    """As their close buttons would. The caller must hold a handle to the process."""
    for window, window_pid in _list_windows():
        if window_pid == pid:
            _call_user32("PostMessageW", window, _WM_CLOSE, 0, 0)


def _list_windows() -> list[tuple[int, int]]:
    """Return each window with its PID, except consoles: Windows gives those a client's PID."""
    windows = []

    def add_window(window: int, _: object) -> bool:
        pid, class_name = c_uint32(), create_unicode_buffer(64)
        _call_user32("GetWindowThreadProcessId", window, byref(pid))
        _call_user32("GetClassNameW", window, class_name, len(class_name))
        if class_name.value not in _CONSOLE_CLASSES:
            windows.append((window, pid.value))
        return True

    _call_user32("EnumWindows", WINFUNCTYPE(c_int, c_void_p, c_void_p)(add_window), 0)
    return windows


def _is_visible(window: int) -> bool:
    """Some toolkits receive messages in a window of zero size that has the visible style."""
    rectangle = (c_int * 4)()
    _call_user32("GetWindowRect", window, rectangle)
    left, top, right, bottom = rectangle
    return bool(_call_user32("IsWindowVisible", window) and right > left and bottom > top)
