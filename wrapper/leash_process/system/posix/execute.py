"""Executing a command with the environment and signal state that the wrapper's caller gave it."""

__lazy_modules__ = ["ctypes", "leash_process.system.portable.processes"]

import ctypes
import errno
import posix
import sys

from ... import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, LeashError
from ...native import signal

if sys.platform == "darwin":
    from ..portable.processes import read_environment
else:
    from ..linux.procfs import read_file


def get_caller_environment() -> dict[bytes, bytes]:
    """Return the environment without the LC_CTYPE that Python sets in the C locale (PEP 538)."""
    environment = {name: value for name, value in posix.environ.items() if name}
    if sys.platform == "darwin":
        if initial := read_environment(posix.getpid()):
            for name in ("LC_CTYPE", "__CF_USER_TEXT_ENCODING"):  # CoreFoundation sets the latter
                if name in initial:
                    environment[name.encode()] = initial[name].encode(errors="surrogateescape")
                else:
                    environment.pop(name.encode(), None)
            return environment
    if environment.get(b"LC_CTYPE") not in (b"C.UTF-8", b"C.utf8", b"UTF-8"):
        return environment
    if sys.platform == "linux" and posix.access("/proc/self/environ", posix.R_OK):
        _, found, rest = (b"\0" + read_file("/proc/self/environ")).partition(b"\0LC_CTYPE=")
        if found:
            return environment | {b"LC_CTYPE": rest.partition(b"\0")[0]}
    elif not _was_locale_coerced():
        return environment
    del environment[b"LC_CTYPE"]
    return environment


def list_executable_candidates(program: str, search_path: bytes | None) -> list[str]:
    """Return the paths that `execvp` would try. `search_path` is the value of PATH."""
    if "/" in program:
        return [program]
    search_path = b"/bin:/usr/bin" if search_path is None else search_path
    directories = search_path.decode(sys.getfilesystemencoding(), "surrogateescape").split(":")
    return [f"{directory or '.'}/{program}" for directory in directories]


def exec_command(command: list[str], environment: dict[bytes, bytes]) -> LeashError:
    """Replace this process, as `execvpe` does. If that fails, the error is returned."""
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these at start-up
        signal.signal(signal_number, signal.SIG_DFL)
    program = command[0]
    failure = LeashError(f"{program}: not found; check the command and PATH", EXIT_NOT_FOUND)
    for path in list_executable_candidates(program, environment.get(b"PATH")):
        try:
            posix.execve(path, command, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # a script with no #! line
                posix.execve("/bin/sh", ["/bin/sh", path, *command[1:]], environment)
            if posix.access(path, posix.F_OK):
                lacks_interpreter = isinstance(error, FileNotFoundError)
                reason = "its interpreter was not found" if lacks_interpreter else error.strerror
                failure = LeashError(f"{path}: cannot be executed: {reason}", EXIT_NOT_EXECUTABLE)
    return failure


def restore_default_sigpipe() -> None:
    """Have this process die silently when its stdout has no reader."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def _was_locale_coerced() -> bool:
    ctypes.pythonapi.PyConfig_Get.restype = ctypes.py_object
    return bool(ctypes.pythonapi.PyConfig_Get(b"coerce_c_locale"))
