"""File helpers. A launch uses all but the last, so those need no import of `os`."""

__lazy_modules__ = ["pathlib", "tempfile"]

from pathlib import Path
from tempfile import TemporaryDirectory

from leash_process import system
from leash_process.system import syscalls


def path_exists(path: str) -> bool:
    return syscalls.access(path, syscalls.F_OK)


def find_executables(program: str) -> list[str]:
    """Return every match on this process's PATH, in order."""
    paths = system.list_executable_candidates(program, syscalls.environ.get(b"PATH"))
    return [p for p in paths if syscalls.access(p, syscalls.X_OK) and not path_exists(f"{p}/.")]


def read_if_exists(path: str) -> bytes:
    """On Windows, a plain `open` is refused while another process is replacing the file."""
    try:
        with open(path, "rb", buffering=0, opener=syscalls.open) as file:
            return file.read()
    except FileNotFoundError:
        return b""


def write_atomically(path: str, content: bytes) -> None:
    """The file is private to the user, and executable if `content` starts with `#!`."""
    directory = Path(path).parent
    directory.mkdir(0o700, exist_ok=True)
    with TemporaryDirectory(dir=directory, prefix=".draft-") as scratch_directory:
        draft = Path(scratch_directory, "file")
        draft.write_bytes(content)
        draft.chmod(0o700 if content.startswith(b"#!") else 0o600)
        syscalls.replace(str(draft), path)
