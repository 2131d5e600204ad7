"""Converts an argv to the executable and the single command line that CreateProcess takes."""

import os
from subprocess import list2cmdline

from ... import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, LeashError

_BATCH_EXTENSIONS = (".bat", ".cmd")
_EXTENSIONS = (".com", ".exe", *_BATCH_EXTENSIONS)
_UNQUOTABLE_CHARACTERS = '"%\r\n'


def list_executable_candidates(program: str, search_path: bytes | None) -> list[str]:
    """Return the paths that PowerShell would try. `search_path` is the value of PATH.

    The working directory is not searched, since a checkout could put a program there.
    """
    configured = os.environ.get("PATHEXT", "").lower().split(";")
    extensions = [each for each in configured if each in _EXTENSIONS] or _EXTENSIONS
    has_extension = program.lower().endswith(_EXTENSIONS)
    names = [program] if has_extension else [program + each for each in extensions]
    if os.path.dirname(program):
        return names
    directories = filter(None, os.fsdecode(search_path or b"").replace('"', "").split(";"))
    return [os.path.join(directory, name) for directory in directories for name in names]


def resolve_command(command: list[str]) -> tuple[str, str]:
    """Return the executable's path and the command line. Raises LeashError."""
    program, *arguments = command
    candidates = list_executable_candidates(program, os.fsencode(os.environ.get("PATH", "")))
    path = next(filter(os.path.isfile, candidates), None)
    if path is None and os.path.dirname(program) and os.path.exists(program):
        reason = f"its extension is none of {', '.join(_EXTENSIONS)}"
        raise LeashError(f"{program}: cannot be executed: {reason}", EXIT_NOT_EXECUTABLE)
    if path is None:
        raise LeashError(f"{program}: not found; check the command and PATH", EXIT_NOT_FOUND)
    if not (path := os.path.abspath(path)).lower().endswith(_BATCH_EXTENSIONS):
        return path, list2cmdline([path, *arguments])
    quoted = " ".join(_quote_batch_argument(path, argument) for argument in (path, *arguments))
    shell_path = os.path.expandvars(r"%SystemRoot%\System32\cmd.exe")
    return shell_path, f'cmd.exe /d /v:off /s /c "{quoted}"'


def _quote_batch_argument(batch_path: str, argument: str) -> str:
    """cmd.exe parses the line first. Inside quotes it interprets only _UNQUOTABLE_CHARACTERS."""
    for character in _UNQUOTABLE_CHARACTERS:
        if character in argument:
            raise LeashError(
                f"{batch_path} is a batch file, and the {character!r} in {argument!r} cannot be "
                "quoted for cmd.exe; name the program that the file runs",
                EXIT_NOT_EXECUTABLE,
            )
    if argument and all(c.isalnum() or c in "-_.:/\\@+" for c in argument):
        return argument
    backslash_count = len(argument) - len(argument.rstrip("\\"))  # they would escape the quote
    return '"' + argument + "\\" * backslash_count + '"'
