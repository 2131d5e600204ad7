"""Lease a command and become its front: `acp-leash run`, and the executables of `wrap`."""

__lazy_modules__ = [
    "leash_launcher.generated.runtime",
    "leash_launcher.lease",
    "leash_process.config",
    "leash_wrapper.front",
    "subprocess",
    "typing",
]

import subprocess
import sys
from typing import NoReturn

from leash_process import EXIT_NOT_FOUND, LEASE_VARIABLE, LeashError, system
from leash_process.config import apply_config
from leash_process.reporter import exit_with_error
from leash_process.request import LaunchRequest, hash_command
from leash_process.system import syscalls
from leash_wrapper.front import run_front

from .files import find_executables, path_exists, read_if_exists
from .generated import WRAPPER_NAME, Origin, compute_fingerprint
from .generated.runtime import load_runtime, refresh_runtime
from .lease import Lease
from .state_directory import StateDirectory, resolve_state_directory

_MAX_NESTING_DEPTH = 16
_MAX_UNARCHIVED_LEASES = 32


def run_command(request: LaunchRequest) -> NoReturn:
    """`acp-leash run`."""
    directory = _open_directory(request, resolve_state_directory(request.state_directory))
    runtime_path = refresh_runtime(directory)
    load_runtime(runtime_path)  # the installation may be removed before the teardown
    _lease_and_run(directory, request, runtime_path, [sys.executable, "-m", "leash_controller"])


def run_generated(
    request: LaunchRequest, state_path: str, runtime_path: str, origin: Origin
) -> NoReturn:
    """As `run_command`, from a generated script whose runtime was copied from `origin`."""
    python, package_paths, fingerprint = origin
    try:
        directory = _open_directory(request, state_path)
        request.command = _skip_own_script(request.command)
        if has_moved := not all(map(path_exists, package_paths)):
            sibling = f"{python.rpartition('/')[0]}/acp-leash"
            cli_command = [sibling if path_exists(sibling) else "acp-leash"]
        else:
            cli_command = [python, "-m", "leash_controller"]
            if compute_fingerprint(package_paths) != fingerprint:
                _upgrade_and_restart(python, directory)
        _lease_and_run(directory, request, runtime_path, cli_command, force_reap=has_moved)
    except (LeashError, OSError) as error:
        exit_with_error(error)


def _open_directory(request: LaunchRequest, state_path: str) -> StateDirectory:
    request.owner_pid = system.getppid()
    system.reserve_standard_descriptors()
    return StateDirectory(state_path)


def _upgrade_and_restart(python: str, directory: StateDirectory) -> None:
    """Have the installation rewrite this script, and execute it. Returns if it is unchanged."""
    old_script, null = read_if_exists(sys.argv[0]), subprocess.DEVNULL
    if path_exists(python):
        command = [python, "-m", "leash_launcher.generated", directory.path]
        subprocess.call(command, stdin=null, stdout=null, stderr=null, cwd="/")
    if read_if_exists(sys.argv[0]) != old_script:
        syscalls.execve(sys.argv[0], sys.argv, system.get_caller_environment())


def _lease_and_run(
    directory: StateDirectory,
    request: LaunchRequest,
    runtime_path: str,
    cli_command: list[str],
    force_reap: bool = False,
) -> NoReturn:
    """`cli_command` starts `acp-leash`. Its `reap` also repairs the scripts of a moved install."""
    system.check_prerequisites()
    request.policy = apply_config(request.policy, directory.path)
    outer_id = syscalls.environ.get(LEASE_VARIABLE.encode(), b"").decode(errors="replace")
    outer_lease = directory.files.read_lease(outer_id) if outer_id else None
    request.wrapper_path = f"{runtime_path}/{WRAPPER_NAME}"
    directory.create_lease(
        request,
        front=system.get_identity(system.getpid()),
        front_hash=hash_command(sys.orig_argv[1:]),
        depth=_compute_nesting_depth(outer_lease),
    )

    def start_reap_if_needed() -> None:
        """The reap is told to skip the outer lease, whose tree it may itself be part of."""
        if force_reap or system.evaluate_in_child(lambda: _is_reap_needed(directory, request)):
            keep = ["--keep", outer_id] if outer_lease else []
            system.spawn_in_background([*cli_command, "reap", "--state-dir", directory.path, *keep])

    run_front(request, on_started=start_reap_if_needed)


def _compute_nesting_depth(outer_lease: Lease | None) -> int:
    """Without a maximum, `wrap gemini -- env gemini`, first on PATH, would recurse for ever."""
    if outer_lease is None or not outer_lease.is_active:
        return 0
    if outer_lease.depth + 1 >= _MAX_NESTING_DEPTH:
        raise LeashError(
            f"{_MAX_NESTING_DEPTH} sessions are nested; if {outer_lease.program} finds its own "
            "wrapper on PATH, give it the adapter's full path"
        )
    return outer_lease.depth + 1


def _is_reap_needed(directory: StateDirectory, request: LaunchRequest) -> bool:
    """A cheap estimate. The reaper verifies each lease itself."""
    archivable_count, owner_pids = 0, set()
    other_ids = set(directory.files.list_ids()) - {request.lease_id}
    for lease in filter(None, map(directory.files.read_lease, other_ids)):
        if lease.is_archivable:
            archivable_count += 1
        elif not lease.is_locked and (not lease.has_ended or directory.can_verify(lease)):
            return True
        elif lease.owner_pid and not lease.has_ended and directory.can_verify(lease):
            owner_pids.add(lease.owner_pid)
    has_dead_owner = not all(system.processes.read_process(pid) for pid in owner_pids)
    return has_dead_owner or archivable_count > _MAX_UNARCHIVED_LEASES or directory.is_expiry_due()


def _skip_own_script(command: list[str]) -> list[str]:
    """`wrap gemini -- gemini` must not find itself when it is first on PATH."""
    found = find_executables(command[0])
    own_inode_and_device = syscalls.stat(sys.argv[0])[1:3]
    others = [path for path in found if syscalls.stat(path)[1:3] != own_inode_and_device]
    if others[:1] == found[:1]:
        return command
    if not others:
        message = f"{command[0]}: not found; only its own wrapper has that name"
        raise LeashError(message, EXIT_NOT_FOUND)
    return [others[0], *command[1:]]
