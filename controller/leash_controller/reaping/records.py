"""Parsing acpx's session records, which have no lease. They are never written."""

import json
import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from leash_process import LeashError

SCHEMA = "acpx.session.v1"
MAX_RECORD_BYTES = 256 * 1024 * 1024

_REQUIRED_FIELD_TYPES = {"acp_session_id": str, "agent_command": str}
_OPTIONAL_FIELD_TYPES = {"agent_argv": list, "pid": int, "agent_started_at": str}
_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+""", re.DOTALL)
_QUOTED_PART = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)""", re.DOTALL)


class RecordError(LeashError):
    """The file is not a usable acpx record."""


@dataclass(frozen=True)
class AcpxRecord:
    path: Path
    acp_session_id: str | None
    """None if the conversation was reset."""
    argv: list[str]
    pid: int | None
    started_at_seconds: float | None
    """Since the epoch."""


def get_record_path(directory: str | os.PathLike[str], session_key: str) -> Path:
    return Path(directory, quote(session_key, safe="!*'()") + ".json")


def read_record(path: Path) -> AcpxRecord:
    """Raises RecordError."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_RECORD_BYTES:
            raise ValueError("there is no such file of up to 256 MiB")
        return _parse_record(path.resolve(), json.loads(path.read_bytes()))
    except json.JSONDecodeError as error:
        raise RecordError(f"{path} is truncated or not JSON: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise RecordError(f"{path} is not a usable acpx record: {error}") from None


def split_command(command: str) -> list[str]:
    """As acpx does: unlike in a shell, a backslash escapes any character inside double quotes."""
    if _WORD.sub("", command).strip():
        raise ValueError("agent_command has an unclosed quote")
    return [_QUOTED_PART.sub(_unquote_part, word) for word in _WORD.findall(command)]


def _parse_record(path: Path, data: object) -> AcpxRecord:
    if not isinstance(data, dict) or data.get("schema") != SCHEMA:
        raise ValueError(f"its schema is not {SCHEMA}")
    for name, expected_type in (_REQUIRED_FIELD_TYPES | _OPTIONAL_FIELD_TYPES).items():
        value = data.get(name)
        if type(value) is not expected_type and (
            name in _REQUIRED_FIELD_TYPES or value is not None
        ):
            raise ValueError(f"{name} is missing or has the wrong type")
    argv = data.get("agent_argv") or split_command(data["agent_command"])
    if not argv or not all(isinstance(argument, str) for argument in argv):
        raise ValueError("agent_command is empty, or agent_argv is not a list of strings")
    timestamp = data.get("agent_started_at")
    started_at_seconds = _parse_timestamp(timestamp) if timestamp else None
    is_reset = isinstance(state := data.get("acpx"), dict) and state.get("reset_on_next_ensure")
    session_id = None if is_reset else data["acp_session_id"]
    return AcpxRecord(path, session_id, argv, data.get("pid"), started_at_seconds)


def _parse_timestamp(text: str) -> float:
    if (parsed := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError("agent_started_at has no time zone")
    return parsed.timestamp()


def _unquote_part(match: re.Match[str]) -> str:
    single_quoted, double_quoted, escaped = match.groups("")
    return single_quoted + re.sub(r"(?s)\\(.)", r"\1", double_quoted) + escaped
