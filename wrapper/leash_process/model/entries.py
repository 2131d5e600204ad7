"""The text format of lease files and report pipes: one `KEY VALUE` entry on each line."""

__lazy_modules__ = ["collections.abc"]

import codecs
from collections.abc import Mapping

from .. import escape_unprintable


def format_entries(entries: Mapping[str, object]) -> str:
    """Each value is written as `str` gives it. An entry whose value is None is omitted."""
    return "".join(f"{k} {escape(str(v))}\n" for k, v in entries.items() if v is not None)


def split_entries(text: str) -> list[tuple[str, str]]:
    """Return each key with its escaped value. A last line with no newline is ignored."""
    return [line.partition(" ")[::2] for line in text.split("\n")[:-1]]


def escape(text: str) -> str:
    return escape_unprintable(text.replace("\\", "\\\\"))


def unescape(text: str) -> str:
    """Raises ValueError for an invalid escape sequence."""
    if "\\" not in text:
        return text
    # `bytes.decode` would import the codec from the standard library's directory.
    return codecs.unicode_escape_decode(text.encode("latin-1", "backslashreplace"))[0]


def parse_integer(text: str) -> int:
    """Raises ValueError for a value that SQLite could not store."""
    if abs(value := int(text)) >= 2**62:
        raise ValueError(text)
    return value


def parse_boolean(text: str) -> bool:
    return text != "False"
