"""The front: the process that the owner started. It relays signals and the exit status."""

__lazy_modules__ = [
    "collections.abc",
    "leash_process.system.contract",
    "leash_process.title",
    "leash_wrapper.teardown",
    "typing",
]

import sys
from collections.abc import Callable
from typing import NoReturn

from leash_process import EXIT_FAILED, LeashError, get_epoch_ms, system
from leash_process.model.entries import parse_boolean, unescape
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.reporter import Reporter, exit_with_error, print_warnings
from leash_process.request import LaunchRequest, hash_command
from leash_process.system.contract import FrontProcess
from leash_process.title import format_title_end, format_title_start

from .keeper import run_keeper
from .teardown import WrapperTeardown

_STOP_CHECK_INTERVAL_SECONDS = 0.5


def run_front(request: LaunchRequest, on_started: Callable[[], None] = lambda: None) -> NoReturn:
    """Start the keeper, wait for its teardown, and exit as the adapter did."""
    reporter, front = Reporter(request.report_fds), None
    entries = reporter.latest  # `model.report` maps these keys to documented fields
    try:
        system.check_prerequisites()
        front = system.Front(request, run_keeper)
        if request.report_fds:  # a caller that holds the lease verifies the command line itself
            _set_title(request)
        _wait_until_started(front, reporter)
        front.release_inherited_files()
        on_started()
        while (chunk := front.read_report(_get_keeper(reporter))) is not None:
            reporter.feed(chunk)
        if not int(entries.get("done", 0)):
            _handle_keeper_death(request, reporter)
        if "error" in entries:
            print_warnings(unescape(entries["error"]))
        front.exit_like_adapter(
            status=int(entries.get("status", EXIT_FAILED)),
            signal_number=int(entries.get("signal", 0)),
            wait_for_keeper=not parse_boolean(entries.get("staying", "False")),
        )
    except (LeashError, OSError) as error:
        finished_at_ms = 0 if front else get_epoch_ms()  # 0 leaves the tree to the reaper
        reporter.send_entries(error=str(error), status=EXIT_FAILED, done=finished_at_ms)
        exit_with_error(error)


def _set_title(request: LaunchRequest) -> None:
    title = format_title_start(
        request.lease_id, request.wrapper_path, hash_command(request.command)
    )
    title += format_title_end(sys.orig_argv[-len(sys.argv) :])
    if len(title) <= len(" ".join(sys.orig_argv)):  # a truncated title could not be verified
        system.set_process_title(title)


def _wait_until_started(front: FrontProcess, reporter: Reporter) -> None:
    """Or until the keeper has exited. One that is stopped before the start is killed."""
    while "running" not in reporter.latest:
        keeper = _get_keeper(reporter)
        if (chunk := front.read_report(keeper, _STOP_CHECK_INTERVAL_SECONDS)) is None:
            return
        reporter.feed(chunk)
        if not chunk and front.kill_stopped_keeper(keeper):
            reporter.send_entries(error="the keeper was stopped before it had started the adapter")


def _get_keeper(reporter: Reporter) -> Identity:
    return Identity.parse(reporter.latest.get("keeper", str(NULL_IDENTITY)))


def _handle_keeper_death(request: LaunchRequest, reporter: Reporter) -> None:
    reporter.send_entries(root=system.get_identity(system.getpid()), cause="keeper died")
    if (report := reporter.get_report()).exit_status is None:
        error = report.error or "the keeper died, so the session was ended"
        reporter.send_entries(status=EXIT_FAILED, error=error)
    WrapperTeardown(request, reporter).terminate_tree()
