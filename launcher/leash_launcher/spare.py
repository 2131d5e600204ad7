"""`acp-leash spare -- COMMAND`: execute a command with markers that all its descendants inherit."""

__lazy_modules__ = [
    "leash_process.model.disposition",
    "leash_process.model.events",
    "leash_process.model.sparing",
    "subprocess",
    "tempfile",
    "typing",
]

import os
import subprocess
import sys
import tempfile
from typing import NoReturn

from leash_process import EXIT_NOT_FOUND, LEASE_VARIABLE, SPARE_VARIABLE, LeashError, system
from leash_process.model import tag
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.events import DispositionsAssigned
from leash_process.model.sparing import USER_SPARED_REASON
from leash_process.reporter import print_warnings
from leash_process.request import parse_request, split_options, validate_command

from .files import find_executables
from .lease_files import LeaseFiles
from .state_directory import resolve_state_directory

_SANDBOX_MESSAGE = (
    "the command cannot outlive this sandbox, which has its own PID namespace; "
    "run acp-leash spare outside the sandbox"
)


def exec_spared(arguments: list[str]) -> NoReturn:
    """`arguments` are `[--state-dir DIR] [--detach] [--] COMMAND…`."""
    is_detached, arguments = _extract_detach_flag(arguments)
    request = parse_request(arguments, ("--state-dir",))
    validate_command(request.command)
    environment = system.get_caller_environment()
    if lease_id := environment.get(LEASE_VARIABLE.encode()):
        environment[SPARE_VARIABLE.encode()] = lease_id
    if _is_in_sandbox(has_lease=bool(lease_id)):
        if is_detached:
            raise LeashError(_SANDBOX_MESSAGE)
        print_warnings(_SANDBOX_MESSAGE)
    elif tree_tag := _read_tree_tag(os.getpid()):
        system.set_tag(0, tree_tag | tag.USER_SPARED)
    elif lease_id and not is_detached:
        _mark_without_tag(os.fsdecode(lease_id), request.state_directory)
    if is_detached:
        _spawn_detached(request.command[0], arguments, environment)
        sys.exit(0)
    raise system.exec_command(request.command, environment)


def _extract_detach_flag(arguments: list[str]) -> tuple[bool, list[str]]:
    """A `--detach` that follows the start of the command is the command's own."""
    index = arguments.index("--detach") if "--detach" in arguments else None
    if index is None or "--" in arguments[:index] or split_options(arguments[:index])[1]:
        return False, arguments
    return True, arguments[:index] + arguments[index + 1 :]


def _is_in_sandbox(has_lease: bool) -> bool:
    """Whether the session has created this PID namespace, so that its init is in the tree."""
    try:
        system.check_prerequisites()
    except LeashError:
        if not has_lease:
            raise
        return True  # they held at the launch, so /proc is now that of an outer namespace
    own_tag = _read_tree_tag(os.getpid())
    return bool(own_tag) and own_tag == _read_tree_tag(1)


def _read_tree_tag(pid: int) -> int:
    """Return 0 if process `pid` has no tag."""
    process = system.processes.read_process(pid, 0)
    return tag.strip_role(process.tag) if process else 0


def _spawn_detached(program: str, arguments: list[str], environment: dict[bytes, bytes]) -> None:
    """Run `acp-leash spare ARGUMENTS` in a new session. It is an orphan once the caller exits.

    It needs both: Claude kills a tool call's process group, and all that descends from its shell.
    """
    if not find_executables(program):
        message = f"{program}: no such executable; check the command and PATH"
        raise LeashError(message, EXIT_NOT_FOUND)
    command = [sys.executable, "-P", "-m", "leash_controller", "spare", *arguments]
    log_fd, log_path = tempfile.mkstemp(".log", "acp-leash-spare-")
    streams = {"stdin": subprocess.DEVNULL, "stdout": log_fd, "stderr": log_fd}
    process = system.launching.spawn_wrapper(lambda _: command, [], environment, **streams)
    print(f"Started PID {process.pid}; its output is in {log_path}")


def _mark_without_tag(lease_id: str, state_directory: str) -> None:
    """macOS hides many environments, so the marker is also the name of an open directory.

    Some programs, such as ssh, close what they inherit, so the lease records this process too.
    """
    try:
        disposition = Disposition(DispositionKind.SPARED, reason=USER_SPARED_REASON)
        event = DispositionsAssigned({system.get_identity(os.getpid()): disposition})
        files = LeaseFiles(f"{resolve_state_directory(state_directory)}/leases")
        files.append_event(lease_id, event)
        marker_path = os.path.join(tempfile.gettempdir(), f"{SPARE_VARIABLE}={lease_id}")
        system.launching.open_inherited_directory(marker_path)
    except (LeashError, OSError) as error:
        print_warnings(f"cannot mark the command ({error}); sparing needs a readable environment")
