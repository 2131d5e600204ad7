"""The command-line interface of `acp-leash serve`."""

__lazy_modules__ = ["leash_controller.serve.server"]  # other commands need only the flags

import gc
import math
from argparse import ArgumentParser, Namespace

from leash_process import system

from .server import run_server


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--acpx-sessions", metavar="DIR", help="resume and close the acpx records in DIR")
    add("--max-sessions", type=int, metavar="N", help="above it, suspend idle sessions (unlimited)")
    for flag, description in (
        ("--idle-timeout", "suspend a session that is idle this long (never)"),
        ("--turn-timeout", "fail a turn that takes this long (never)"),
        ("--inactivity-timeout", "fail a turn in which the agent is silent this long (never)"),
        ("--drain-timeout", "for running turns at shutdown (2 at EOF, 0 after a signal)"),
        ("--handshake-timeout", "for an agent to open its session (60)"),
        ("--cancel-timeout", "for an agent to confirm a cancel (5)"),
        ("--close-timeout", "for an agent to exit on close, before teardown (3)"),
        ("--grace", "as for run"),
    ):
        add(flag, type=seconds, metavar="S", help=description)
    add("--spare", action="append", metavar="NAME", help="as for run")
    add("--log-level", choices=("debug", "info", "warning"), default="info")


def seconds(text: str) -> float:
    """An argparse type. Its name appears in the error message: "invalid seconds value"."""
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main(arguments: Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if value is not None}
    del options["command"]
    gc.disable()  # until `run_server` is imported: imports allocate many objects, and free few
    system.set_process_title("acp-leash serve", has_runtime=False)  # `pkill python` then misses it
    run_server(options.pop("log_level").upper(), options)
    return 0
