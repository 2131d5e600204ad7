"""The entry point. `run` is on every adapter's start-up path, so it bypasses argparse."""

__lazy_modules__ = [
    "leash_controller.cli.parser",
    "leash_controller.cli.proxy",
    "leash_launcher.run",
    "leash_launcher.spare",
    "typing",
]

import sys
from typing import NoReturn

from leash_launcher.run import run_command
from leash_launcher.spare import exec_spared
from leash_process import LeashError
from leash_process.reporter import exit_with_error
from leash_process.request import parse_request, split_options

from .cli import has_help_option
from .cli.parser import dispatch_command
from .cli.proxy import run_proxy

_EXIT_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = _move_subcommand_first(sys.argv[1:] if arguments is None else arguments)
    try:
        match arguments:
            case ["run" | "proxy" | "spare" as subcommand, *rest] if has_help_option(rest):
                arguments = [subcommand, "--help"]
            case ["run", *rest]:
                run_command(parse_request(rest))
            case ["proxy", *rest]:
                sys.exit(run_proxy(rest))
            case ["spare", *rest] if _has_command_operand(rest):
                exec_spared(rest)
        sys.exit(dispatch_command(arguments))
    except (LeashError, OSError) as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


def _move_subcommand_first(arguments: list[str]) -> list[str]:
    """`--state-dir` may precede the subcommand as well as follow it."""
    if arguments and arguments[0].startswith("--state-dir"):
        index = 1 if "=" in arguments[0] else 2
        return arguments[index : index + 1] + arguments[:index] + arguments[index + 1 :]
    return arguments


def _has_command_operand(arguments: list[str]) -> bool:
    """Tell `spare [--] CMD…` from `spare PID`. Without `--`, a single word is taken for a PID."""
    _, operands = split_options(arguments)
    has_marker = "--" in arguments or "--detach" in arguments
    return has_marker or (len(operands) > 1 and not operands[0].isdecimal())
