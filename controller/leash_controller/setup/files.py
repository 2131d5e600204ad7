"""Changes to the user's files, and the records from which they are undone."""

import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from leash_launcher.files import write_atomically
from leash_launcher.state_directory import StateDirectory
from leash_process import LeashError
from leash_process.request import hash_command

from ..results import Json


@dataclass
class FileChange:
    """The pending content of `path`. A text of None means that the file does not exist."""

    path: Path
    state_path: str
    diff: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.old_text = self.new_text = _read_text(self.path)
        name = hash_command([str(self.path)])[:12]
        self._record_path = Path(self.state_path, "setup", f"{name}.json")
        try:
            self.record: Json = {**json.loads(_read_text(self._record_path) or "{}")}
        except (ValueError, TypeError) as error:
            raise LeashError(f"{self._record_path} is corrupt ({error}); delete it") from None

    def write(self) -> None:
        """An interruption leaves at worst a record of a change that is not in the file."""
        if self.record:
            StateDirectory(self.state_path)  # creates it, and checks that it is private
            write_atomically(str(self._record_path), json.dumps(self.record).encode())
        target = self.path.resolve()  # a symbolic link stays one
        if self.new_text is None:
            target.unlink()
        else:
            old = target.stat() if target.exists() else None
            write_atomically(str(target), self.new_text.encode(errors="surrogateescape"))
            if old:
                target.chmod(old.st_mode)
                if old.st_uid != target.stat().st_uid:  # as under sudo
                    shutil.chown(target, old.st_uid, old.st_gid)
        if not self.record:
            self._record_path.unlink(missing_ok=True)


def write_changes(changes: list[FileChange]) -> None:
    for change in changes:
        if _read_text(change.path) != change.old_text:
            raise LeashError(f"{change.path} has changed since it was read; run setup again")
        if change.old_text is not None and not os.access(change.path, os.W_OK):
            raise LeashError(f"{change.path} is read-only, so no settings were changed")
        if change.old_text is not None and change.path.stat().st_nlink > 1:
            raise LeashError(f"{change.path} has a hard link, which replacing it would break")
    for change in changes:
        change.write()


def get_environment_path(variable: str, default: str | Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _read_text(path: Path) -> str | None:
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else None
