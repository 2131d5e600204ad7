"""The only module that signals other processes. Windows has no signals, so it emulates them.

SIGTERM is every available shutdown request, and SIGKILL is TerminateProcess. SIGSTOP and SIGCONT
do nothing: they keep a forking tree from escaping, and no process can escape a job.
"""

import os
from contextlib import suppress
from ctypes import WINFUNCTYPE, c_int, c_uint32

from ...model.identity import Identity
from . import api, desktop
from .process_handle import ProcessHandle, find_process, format_object_name, get_identity

SIGKILL, SIGTERM, SIGCONT, SIGSTOP = 9, 15, 18, 19
_PROCESS_TERMINATE, _EVENT_MODIFY_STATE = 0x1, 0x2
_CTRL_BREAK_EVENT = 1  # CTRL_C_EVENT is 0
_MAX_CONSOLE_PROCESSES = 4096
_IGNORING_HANDLER = WINFUNCTYPE(c_int, c_uint32)(lambda event: event <= _CTRL_BREAK_EVENT)

_sigterm_recipients: set[Identity] = set()  # only those that share this process's console


def send_signal(identity: Identity, *signal_numbers: int) -> bool:
    """Pin, check, signal. The handle keeps referring to the process that passed the check."""
    if identity.pid == os.getpid() or not (process := find_process(identity, _PROCESS_TERMINATE)):
        return False
    if SIGTERM in signal_numbers:
        _request_termination(process)
    if SIGKILL in signal_numbers:
        return bool(api.call_unchecked("TerminateProcess", process.handle, 128 + SIGKILL))
    return True


def has_group(group_id: int) -> bool:
    return bool(get_identity(group_id).start_ticks)


def send_group_signal(group_id: int, signal_number: int) -> None:
    """The only group is the adapter itself, whose PID the keeper's handle protects from reuse."""
    send_signal(get_identity(group_id), signal_number)


def create_termination_event(wrapper: Identity) -> api.Handle:
    """Create or open the event that a SIGTERM to `wrapper`, a front or a keeper, sets."""
    return api.open_handle("CreateEventW", None, False, False, format_object_name("end", wrapper))


def ignore_console_interrupts() -> None:
    """Ignore Ctrl-C and Ctrl-Break. Children do not inherit this."""
    api.call_unchecked("SetConsoleCtrlHandler", _IGNORING_HANDLER, True)


def _request_termination(process: ProcessHandle) -> None:
    with suppress(OSError):  # only a front or a keeper has a termination event
        name = format_object_name("end", process.identity)
        event = api.open_handle("OpenEventW", _EVENT_MODIFY_STATE, False, name)
        api.call_checked("SetEvent", event)
        return
    desktop.close_windows(process.pid)
    # Ctrl-Break reaches every process on a console, so it is sent once all of them are recipients.
    if process.pid in (other_pids := _get_console_pids() - {os.getpid()}):
        _sigterm_recipients.add(process.identity)
        if _sigterm_recipients.issuperset(map(get_identity, other_pids)):
            ignore_console_interrupts()
            api.call_unchecked("GenerateConsoleCtrlEvent", _CTRL_BREAK_EVENT, 0)


def _get_console_pids() -> set[int]:
    pids = (c_uint32 * _MAX_CONSOLE_PROCESSES)()
    return set(pids[: api.call_unchecked("GetConsoleProcessList", pids, len(pids))])
