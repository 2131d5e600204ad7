"""`acp-leash doctor`: tests on real processes which guarantees hold on this machine."""

import json
import os
import socket
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory

from leash_launcher import State, __version__, launch
from leash_launcher.generated.runtime import refresh_runtime
from leash_process import LeashError, system
from leash_process.config import get_config_path, read_config
from leash_process.model.limits import Resource

from ..reaping.inspection import inspect_leases
from ..reaping.verify import Check, Finding
from .display import format_checks
from .setup import check_clients

# Keys of `samples.build_escape_commands`
_EVIDENCE_SAMPLE = "a daemon"
_SAMPLE_NEEDING_SUBREAPER = "a daemon with a cleared environment"

_PYTHON_COMMAND = [sys.executable, "-ISc"]
_OWNER_SCRIPT = "import subprocess, sys; subprocess.call(sys.argv[1:])"
_ALLOCATION_SCRIPT = "import os; block = b'x' * 80_000_000; os.read(0, 1)"
_START_TIMEOUT_SECONDS = 10
_TEARDOWN_TIMEOUT_SECONDS = 3
_REPORT_TIMEOUT_SECONDS = 5
_LIMIT_TIMEOUT_SECONDS = 20


def run_doctor(options: Namespace) -> int:
    system.check_prerequisites()
    checks = [_check_versions(), _check_state_directory(options.state_dir)]
    checks += [_check_config(), _check_sockets(), _check_signals()]
    with TemporaryDirectory(prefix="acp-leash-doctor-") as directory, State(directory) as state:
        for sample_name, adapter_command in system.samples.build_escape_commands().items():
            checks += _check_teardown(state, sample_name, adapter_command)
        try:
            checks += [_check_memory_limit(state), _check_cpu_limit(state)]
        except LeashError as error:
            checks.append(Check("memory limit", False, str(error)))
    sections = {"checks": checks, "clients": check_clients(options.state_dir)}
    if options.json:
        print(json.dumps({"backend": system.BACKEND} | sections, default=asdict))
    else:
        print("\n\n".join("\n".join(format_checks(each)) for each in sections.values() if each))
    return int(any(check.passed is False for each in sections.values() for check in each))


def _check_versions() -> Check:
    versions = (
        f"acp-leash {__version__}",
        f"{system.BACKEND} back end",
        system.describe_platform(),
        f"Python {sys.version.split()[0]} at {system.launching.find_interpreter()}",
        f"psutil {version('psutil')}",
    )
    return Check("versions", True, ", ".join(versions))


def _check_state_directory(directory: str | None) -> Check:
    try:
        with State(directory) as state:
            refresh_runtime(state)
            integrity = state.store.database.query("PRAGMA quick_check")[0][0]
            return Check("state directory", integrity == "ok", f"{state.path}: store {integrity}")
    except LeashError as error:
        return Check("state directory", False, str(error))


def _check_config() -> Check:
    try:
        options = " ".join(read_config().format_options())
    except LeashError as error:
        return Check("configuration", False, str(error))
    return Check("configuration", True, f"{get_config_path()}: {options or 'nothing is set'}")


def _check_sockets() -> Check:
    try:
        server = socket.create_server(("127.0.0.1", 0))
    except OSError as error:
        return Check("sockets", None, f"cannot listen on loopback: {error.strerror}")
    with server:
        address = f"tcp:{server.getsockname()[1]}"
        open_files = system.processes.read_open_files(os.getpid()) or {}
        sockets = system.processes.read_sockets({file.target for file in open_files.values()})
    if any(each.is_listening and each.address == address for each in sockets.values()):
        return Check("sockets", True, "they can be seen, so a server that is in use is spared")
    return Check("sockets", None, "they cannot be seen, so a server is ended even if it is in use")


def _check_signals() -> Check:
    if mechanism := system.describe_signal_mechanism():
        return Check("signals", True, f"they go through {mechanism}, so no reused PID gets one")
    return Check("signals", None, "PIDs are rechecked, but cannot be pinned")


def _check_teardown(state: State, sample_name: str, adapter_command: list[str]) -> list[Check]:
    """Run one sample under an owner, kill the owner, and wait for EOF on the sample's stdout."""
    command = [*_PYTHON_COMMAND, _OWNER_SCRIPT, sys.executable, "-m", "leash_controller", "run"]
    command += ["--state-dir", state.path, "--grace", "0.1", "--session", sample_name]
    environment = os.environ | {"XDG_CONFIG_HOME": state.path}  # the user's file may spare a sample
    with Popen(
        [*command, "--", *adapter_command], env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    ) as owner:
        assert owner.stdout
        try:
            if _read_byte(owner.stdout.fileno(), _START_TIMEOUT_SECONDS) != b".":
                return [Check("teardown", False, f"{sample_name} did not start")]
            checks = [_check_evidence(state)] if sample_name == _EVIDENCE_SAMPLE else []
        finally:
            owner.kill()
        has_exited = _read_byte(owner.stdout.fileno(), _TEARDOWN_TIMEOUT_SECONDS) == b""
    detail = f"{sample_name} {'ends with' if has_exited else 'OUTLIVES'} an owner that is killed"
    if not has_exited and sample_name == _SAMPLE_NEEDING_SUBREAPER:
        lease = state.store.get_latest_lease(sample_name)
        if lease and not lease.report.has_subreaper:
            return [Check("teardown", None, f"{detail}, as it may where there is no subreaper")]
    return [*checks, Check("teardown", has_exited, detail)]


def _check_evidence(state: State) -> Check:
    deadline = time.monotonic() + _REPORT_TIMEOUT_SECONDS
    while True:  # the adapter starts shortly before its keeper reports that
        leases = state.store.list_current_leases(_EVIDENCE_SAMPLE)
        [(lease, verdict)] = inspect_leases(state, leases)
        if lease.report.has_started or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    is_running = verdict.finding is Finding.RUNNING
    if is_running and not system.processes.read_open_files(os.getpid()):  # the store is open
        return Check("evidence", None, "it proves the tree, although no open files can be seen")
    is_proven = is_running and all(check.passed for check in verdict.checks)
    return Check("evidence", is_proven, "all of it can be read" if is_proven else verdict.reason)


def _check_memory_limit(state: State) -> Check:
    command = [*_PYTHON_COMMAND, _ALLOCATION_SCRIPT]
    with launch(state, command, max_memory="40MB", stderr=DEVNULL) as started:
        while system.wait_until_readable(started.report_fd, _LIMIT_TIMEOUT_SECONDS):
            if not started.read_report():
                break
        report = started.close().report
    is_enforced = any(hit.resource is Resource.MEMORY for hit in report.limit_hits.values())
    result = "is stopped by" if is_enforced else "GETS PAST"
    detail = f"a process of 80 MB {result} a limit of 40 MB, held by {report.limit_enforcer}"
    return Check("memory limit", is_enforced, detail)


def _check_cpu_limit(state: State) -> Check:
    """A system that cannot enforce this limit refuses it, which is not a failure."""
    try:
        with launch(state, [*_PYTHON_COMMAND, ""], max_cpus=1, stderr=DEVNULL) as started:
            return Check("CPU limit", True, f"it would be held by {started.report.limit_enforcer}")
    except LeashError as error:
        return Check("CPU limit", None, str(error))


def _read_byte(fd: int, timeout_seconds: float) -> bytes | None:
    """Return b"" at EOF, and None at the timeout."""
    return os.read(fd, 1) if system.wait_until_readable(fd, timeout_seconds) else None
