"""The entry point of a generated script, and its command line."""

__lazy_modules__ = ["leash_process.config"]

import sys

from leash_process import LeashError, system
from leash_process.config import apply_config
from leash_process.reporter import exit_with_error
from leash_process.request import (
    INSTANCE_FLAG,
    LAUNCHER_FLAG,
    LAUNCHER_OPTIONS,
    LEASE_FLAG,
    LaunchRequest,
    parse_request,
    validate_command,
    validate_option_value,
)

from .front import run_front

CONFIGURED_FLAG = "--openclaw-run-configured"


def run_if_leased(arguments: list[str], preset: list[str], state_path: str) -> LaunchRequest:
    """Become the front if the caller holds a lease. Otherwise return the request."""
    try:
        request = parse_wrapper_arguments(arguments, preset)
        if request.lease_id and not request.is_from_launcher:
            request.policy = apply_config(request.policy, state_path)
    except LeashError as error:
        exit_with_error(error)
    if request.lease_id:
        request.wrapper_path = sys.argv[0]
        request.report_fds = list(map(system.open_inherited_descriptor, request.report_fds))
        run_front(request)
    return request


def parse_wrapper_arguments(arguments: list[str], preset: list[str]) -> LaunchRequest:
    """Parse the launcher's form, or OpenClaw's: adapter arguments with the lease flags anywhere.

    `preset` is the options and the command that `acp-leash wrap` wrote into the script.
    """
    if arguments[:1] == [LAUNCHER_FLAG]:
        request = parse_request(arguments[1:], LAUNCHER_OPTIONS)
        request.is_from_launcher = True
    else:
        request = parse_request(preset)
        others, remaining = [], iter(arguments)
        for argument in remaining:
            if argument == LEASE_FLAG:
                request.lease_id = validate_option_value(argument, next(remaining, ""))
            elif argument == INSTANCE_FLAG:
                request.instance_id = validate_option_value(argument, next(remaining, ""))
            else:
                others.append(argument)
        is_replaced = others[:1] == [CONFIGURED_FLAG]
        request.command = others[1:] if is_replaced else request.command + others
    if bool(request.lease_id) != bool(request.instance_id):
        raise LeashError(f"give both {LEASE_FLAG} and {INSTANCE_FLAG}, or neither")
    validate_command(request.command)
    return request
