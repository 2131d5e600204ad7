"""Process handles. While one is open, the PID of its process cannot be reused."""

import _winapi
import os
from ctypes import byref, c_size_t, c_uint32, c_uint64, create_unicode_buffer, sizeof

from ... import TICKS_PER_SECOND
from ...model.identity import Identity
from .api import Handle, call_checked, call_unchecked

FILETIME_UNITS_PER_TICK = 10_000_000 // TICKS_PER_SECOND
_UNIX_EPOCH_FILETIME = 116_444_736_000_000_000
_QUERY_AND_WAIT = 0x1000 | _winapi.SYNCHRONIZE  # with PROCESS_QUERY_LIMITED_INFORMATION
_MAX_PATH_LENGTH = 32_768


class ProcessHandle:
    def __init__(self, pid: int, handle: Handle) -> None:
        self.pid, self.handle = pid, handle
        created, unused = c_uint64(), c_uint64()
        call_checked("GetProcessTimes", handle, byref(created), *[byref(unused)] * 3)
        self._creation_time = created.value - _UNIX_EPOCH_FILETIME
        self.identity = Identity(pid, self._creation_time // FILETIME_UNITS_PER_TICK)

    @property
    def creator_pid(self) -> int:
        """The parent's PID at creation. It may have been reused since."""
        info = (c_size_t * 6)()  # PROCESS_BASIC_INFORMATION
        arguments = self.handle, 0, info, sizeof(info), None
        call_unchecked("NtQueryInformationProcess", *arguments, dll="ntdll")
        return int(info[5])

    @property
    def executable_path(self) -> str:
        path, size = create_unicode_buffer(_MAX_PATH_LENGTH), c_uint32(_MAX_PATH_LENGTH)
        call_unchecked("QueryFullProcessImageNameW", self.handle, 0, path, byref(size))
        return str(path.value)

    def open_parent(self) -> ProcessHandle | None:
        """Return None if the parent has exited, or may not be opened."""
        parent = open_process(self.creator_pid)
        is_older = parent and parent._creation_time <= self._creation_time
        return parent if parent and is_older and not parent.has_exited() else None

    def has_exited(self) -> bool:
        return _winapi.WaitForSingleObject(self.handle, 0) == _winapi.WAIT_OBJECT_0

    def wait_for_exit(self) -> None:
        _winapi.WaitForSingleObject(self.handle, _winapi.INFINITE)


def open_process(pid: int, extra_rights: int = 0) -> ProcessHandle | None:
    """Return None if there is no such process, or access is denied."""
    if pid % 4 or not 0 < pid < 2**32:  # Windows would ignore the other bits
        return None
    try:
        return ProcessHandle(pid, _open_handle(pid, extra_rights))
    except OSError:
        return None


def open_current_process() -> ProcessHandle:
    return ProcessHandle(os.getpid(), _open_handle(os.getpid()))


def find_process(identity: Identity, extra_rights: int = 0) -> ProcessHandle | None:
    """Open that process, but never a later process with its PID."""
    process = open_process(identity.pid, extra_rights)
    return process if process and process.identity == identity else None


def get_identity(pid: int) -> Identity:
    """Of the process that has `pid` now. The start time is 0 if there is none, or it is hidden."""
    return process.identity if (process := open_process(pid)) else Identity(pid, 0)


def is_alive(identity: Identity) -> bool:
    return bool((process := find_process(identity)) and not process.has_exited())


def getppid() -> int:
    """Return 0 if the parent may not be opened."""
    return 0 if is_access_denied(pid := open_current_process().creator_pid) else pid


def is_access_denied(pid: int) -> bool:
    """Whether the process exists and may not be opened, as a service may not."""
    try:
        _open_handle(pid)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def format_object_name(kind: str, identity: Identity) -> str:
    """For a kernel object that belongs to one process. All logon sessions share the name."""
    return f"Global\\acp-leash-{kind}-{identity.pid}-{identity.start_ticks}"


def _open_handle(pid: int, extra_rights: int = 0) -> Handle:
    return Handle(_winapi.OpenProcess(_QUERY_AND_WAIT | extra_rights, False, pid))
