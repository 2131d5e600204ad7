"""Creating processes. `subprocess` cannot create one inside a job."""

import _winapi
import ctypes
import nt
import os
from collections.abc import Sequence
from contextlib import suppress
from ctypes import Structure, addressof, byref, c_size_t, c_uint32, c_void_p, sizeof
from typing import Any

from ... import EXIT_NOT_EXECUTABLE, LeashError
from .api import Handle, call_checked, call_unchecked
from .command_line import resolve_command
from .files import duplicate_inheritable
from .process_handle import ProcessHandle
from .signals import ignore_console_interrupts

_CREATE_UNICODE_ENVIRONMENT, _EXTENDED_STARTUPINFO_PRESENT = 0x400, 0x80000
_HANDLE_LIST, _JOB_LIST = 0x20002, 0x2000D  # PROC_THREAD_ATTRIBUTE_*
SYSTEM_ROOT = os.environ.get("SYSTEMROOT", "\\")
"""The working directory of background processes: Windows cannot delete one that is in use."""


class _StartupInfoEx(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("names", c_void_p * 3),
        ("geometry", c_uint32 * 7),
        ("flags", c_uint32),
        ("show_window", c_uint32),
        ("reserved", c_void_p),
        ("standard_handles", c_void_p * 3),
        ("attributes", c_void_p),
    )


class _ProcessInformation(Structure):
    _fields_ = (("process", c_void_p), ("thread", c_void_p), ("pid", c_uint32), ("tid", c_uint32))


def create_process(
    command: list[str],
    environment: dict[bytes, bytes],
    *,
    standard_fds: Sequence[int] = (0, 1, 2),
    handles: Sequence[int] = (),
    jobs: Sequence[int] = (),
    flags: int = 0,
    cwd: str | None = None,
) -> ProcessHandle:
    """It inherits only `standard_fds` and `handles`, and starts in `jobs`. Raises LeashError."""
    path, command_line = resolve_command(command)
    standard_handles = list(map(duplicate_inheritable, standard_fds))
    lists = {_HANDLE_LIST: [*standard_handles, *handles], _JOB_LIST: jobs}
    arrays = {key: (c_void_p * len(values))(*values) for key, values in lists.items() if values}
    size = c_size_t()
    call_unchecked("InitializeProcThreadAttributeList", None, len(arrays), 0, byref(size))
    attributes = (c_void_p * size.value)()
    call_checked("InitializeProcThreadAttributeList", attributes, len(arrays), 0, byref(size))
    for key, array in arrays.items():
        call_checked("UpdateProcThreadAttribute", attributes, 0, key, array, sizeof(array), 0, 0)
    startup = _StartupInfoEx(sizeof(_StartupInfoEx), flags=_winapi.STARTF_USESTDHANDLES)
    startup.standard_handles, startup.attributes = tuple(standard_handles), addressof(attributes)
    flags |= _CREATE_UNICODE_ENVIRONMENT | _EXTENDED_STARTUPINFO_PRESENT
    block, created = _build_environment_block(environment), _ProcessInformation()
    options = None, None, True, flags, block, cwd, byref(startup), byref(created)
    try:
        call_checked("CreateProcessW", path, ctypes.create_unicode_buffer(command_line), *options)
    except OSError as error:
        message = f"{command[0]}: cannot be executed: {error.strerror}"
        raise LeashError(message, EXIT_NOT_EXECUTABLE) from None
    finally:
        call_unchecked("DeleteProcThreadAttributeList", attributes)
    _winapi.CloseHandle(created.thread)
    return ProcessHandle(created.pid, Handle(created.process))


def create_breakaway_process(
    command: list[str], environment: dict[bytes, bytes], *, flags: int, **options: Any
) -> ProcessHandle:
    """Outside this process's job, which may be closed with the owner, if that job allows it."""
    with suppress(LeashError):
        breakaway_flags = flags | _winapi.CREATE_BREAKAWAY_FROM_JOB
        return create_process(command, environment, flags=breakaway_flags, **options)
    return create_process(command, environment, flags=flags, **options)


def spawn_in_background(command: list[str]) -> None:
    """At low priority, with no inherited handle. A failure is ignored."""
    flags = _winapi.CREATE_NO_WINDOW | _winapi.BELOW_NORMAL_PRIORITY_CLASS
    with suppress(LeashError, OSError), open(os.devnull, "r+b", 0) as null:
        options = {"standard_fds": [null.fileno()] * 3, "cwd": SYSTEM_ROOT}
        create_breakaway_process(command, get_caller_environment(), flags=flags, **options)


def exec_command(command: list[str], environment: dict[bytes, bytes]) -> LeashError:
    """Windows has no exec, so run a child and exit with its status. Or return the error."""
    ignore_console_interrupts()
    try:
        process = create_process(command, environment)
    except LeashError as error:
        return error
    process.wait_for_exit()
    _winapi.ExitProcess(_winapi.GetExitCodeProcess(process.handle))


def get_caller_environment() -> dict[bytes, bytes]:
    """With the names in their original case, unlike `os.environ`."""
    return {os.fsencode(name): os.fsencode(value) for name, value in nt.environ.items()}


def _build_environment_block(environment: dict[bytes, bytes]) -> object:
    """Windows requires the names to be sorted and unique, ignoring case."""
    entries = {os.fsdecode(n).upper(): os.fsdecode(n + b"=" + v) for n, v in environment.items()}
    text = "".join(f"{entries[name]}\0" for name in sorted(entries)) + "\0"
    return ctypes.create_string_buffer(text.encode("utf-16-le", "surrogatepass"), len(text) * 4)
