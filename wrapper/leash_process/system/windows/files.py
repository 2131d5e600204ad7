"""Descriptors and their handles, file locks, and the state directory's location and access list."""

import _winapi
import msvcrt
import os
from ctypes import Structure, WinError, byref, c_uint8, c_uint16, c_uint32, c_void_p, sizeof
from functools import partial
from itertools import count

from . import api

READ_ACCESS, APPEND_ACCESS, _DELETE_ACCESS = 0x120089, 0x120004, 0x10000
_SHARE_READ_WRITE, SHARE_ALL = 0x3, 0x7
_FILE_TYPE_DISK, _FILE_TYPE_PIPE = 1, 3
_SE_FILE_OBJECT, _DACL_SECURITY_INFORMATION = 1, 4
_ACCESS_ALLOWED_ACE_TYPE, _INHERIT_ONLY_ACE = 0, 0x8
_WRITE_RIGHTS = 0x2 | 0x4 | 0x40 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_SHARED_GROUPS = (1, 11, 17, 27, 28)  # Everyone, Interactive, Authenticated Users, Users, Guests

_call_advapi32 = partial(api.call_unchecked, dll="advapi32")


class _AccessControlEntry(Structure):
    """The trustee's SID follows it in memory."""

    _fields_ = (("type", c_uint8), ("flags", c_uint8), ("size", c_uint16), ("rights", c_uint32))


def lock_file(fd: int) -> None:
    """The lock is a handle with delete access, which no other handle of this program requests.

    So it lasts until every process that inherits the handle has closed it. A LockFileEx lock would
    be released when the process that took it exits.
    """
    access = READ_ACCESS | APPEND_ACCESS | _DELETE_ACCESS
    locked_fd = open_descriptor(_reopen_file(fd, access, SHARE_ALL))
    os.dup2(locked_fd, fd, inheritable=False)
    os.close(locked_fd)


def is_deleted(target: str) -> bool:
    return not os.path.exists(target)


def is_locked(fd: int) -> bool:
    try:
        _reopen_file(fd, READ_ACCESS, _SHARE_READ_WRITE)
    except OSError as error:
        return error.winerror == api.ERROR_SHARING_VIOLATION
    return False


def is_regular_file(fd: int) -> bool:
    return api.call_unchecked("GetFileType", msvcrt.get_osfhandle(fd)) == _FILE_TYPE_DISK


def is_pipe(fd: int) -> bool:
    return api.call_unchecked("GetFileType", msvcrt.get_osfhandle(fd)) == _FILE_TYPE_PIPE


def has_console_stream() -> bool:
    """Whether any standard stream is a console. `os.isatty` is true for NUL too."""
    handles = map(msvcrt.get_osfhandle, (0, 1, 2))
    return any(api.call_unchecked("GetConsoleMode", each, byref(c_uint32())) for each in handles)


def read_if_file(fd: int) -> bytes:
    """Return a regular file's whole content; otherwise b"". Appends ignore the moved offset."""
    if not is_regular_file(fd):
        return b""
    os.lseek(fd, 0, os.SEEK_SET)
    return os.read(fd, os.fstat(fd).st_size)


def open_inherited_descriptor(number: int) -> int:
    """Return a descriptor that owns the handle `number`."""
    return msvcrt.open_osfhandle(number, os.O_NOINHERIT)


def open_descriptor(handle: api.Handle) -> int:
    """Return a descriptor that owns a duplicate of `handle`."""
    return open_inherited_descriptor(_duplicate_handle(handle, inheritable=False))


def duplicate_inheritable(fd: int) -> api.Handle:
    """Return a duplicate of the descriptor's handle. A child inherits it with the same value."""
    return api.Handle(_duplicate_handle(msvcrt.get_osfhandle(fd), inheritable=True))


def reserve_standard_descriptors() -> None:
    """If the caller passed no 0, 1 or 2, keep other files from getting it."""
    for fd in (0, 1, 2):
        try:
            os.fstat(fd)
        except OSError:
            redirect_to_null(fd)


def redirect_to_null(fd: int) -> None:
    if (null_fd := os.open(os.devnull, os.O_RDWR)) != fd:
        os.dup2(null_fd, fd)
        os.close(null_fd)


def get_state_home() -> str:
    return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"


def get_config_home() -> str:
    directory = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("APPDATA")
    return directory or os.path.expanduser("~/AppData/Roaming")


def is_private(directory: str) -> bool:
    """Whether its access list gives write access to none of _SHARED_GROUPS."""
    acl, descriptor, entry = c_void_p(), c_void_p(), c_void_p()
    query = _SE_FILE_OBJECT, _DACL_SECURITY_INFORMATION, None, None, byref(acl), None
    if error_code := _call_advapi32("GetNamedSecurityInfoW", directory, *query, byref(descriptor)):
        raise WinError(error_code)
    try:
        for index in count() if acl else ():
            if not _call_advapi32("GetAce", acl, index, byref(entry)):
                return True
            if _allows_shared_write(entry.value or 0):
                break
        return False  # also for a NULL list, which allows everything
    finally:
        api.call_unchecked("LocalFree", descriptor)


def _allows_shared_write(entry_address: int) -> bool:
    entry = _AccessControlEntry.from_address(entry_address)
    if entry.type != _ACCESS_ALLOWED_ACE_TYPE or entry.flags & _INHERIT_ONLY_ACE:
        return False
    sid = entry_address + sizeof(entry)
    is_shared = any(_call_advapi32("IsWellKnownSid", sid, group) for group in _SHARED_GROUPS)
    return is_shared and bool(entry.rights & _WRITE_RIGHTS)


def _reopen_file(fd: int, access: int, share_mode: int) -> api.Handle:
    return api.open_handle("ReOpenFile", msvcrt.get_osfhandle(fd), access, share_mode, 0)


def _duplicate_handle(handle: int, inheritable: bool) -> int:
    process, options = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
    return _winapi.DuplicateHandle(process, handle, process, 0, inheritable, options)
