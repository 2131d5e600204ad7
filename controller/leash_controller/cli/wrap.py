"""`acp-leash wrap`."""

import os
import shutil

from leash_launcher import State
from leash_launcher.generated.runtime import wrap_command
from leash_launcher.state_directory import validate_session_key
from leash_process import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, LeashError
from leash_process.request import parse_request, split_options, validate_command


def split_wrap_name(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return NAME, which may be anywhere among the options, and the arguments without it."""
    _, operands = split_options(arguments)
    leading = arguments[: len(arguments) - len(operands)]
    if not operands or "--" in leading:
        return None, arguments
    return operands[0], leading + operands[1:]


def run_wrap(name: str | None, run_arguments: list[str]) -> int:
    request = parse_request(run_arguments)
    if name is None:
        raise LeashError("wrap needs a NAME before --")
    if os.path.basename(name) != name or name[:1] in ("", ".") or not name.isprintable():
        raise LeashError(f"NAME must be a plain file name, with no slash, not {name!r}")
    validate_command(request.command)
    program = request.command[0]
    if not shutil.which(program):
        if os.path.dirname(program) and os.path.exists(program):
            raise LeashError(f"{program}: cannot be executed", EXIT_NOT_EXECUTABLE)
        raise LeashError(f"{program}: not found; check the command and PATH", EXIT_NOT_FOUND)
    validate_session_key(request.session_key or name)
    if os.path.dirname(program):
        request.command[0] = os.path.abspath(program)
    with State(request.state_directory) as state:
        path = wrap_command(state, name, request)
    os.write(1, os.fsencode(path) + b"\n")
    return 0
