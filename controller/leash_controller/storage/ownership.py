"""Ownership of a session key. History must never gain a reader, so only a discard transfers it."""

from dataclasses import replace

from ..errors import ControllerError, ErrorKind
from ..results import SessionRow
from ..visibility import Row, parse_agent_id

OWNER_FIELDS = ("owner_session_key", "spawned_by", "parent_session_key")


def get_owners(row: Row) -> list[str]:
    """Return the owners' keys. The first becomes `owner_session_key` when the row is stored."""
    return [key for name in OWNER_FIELDS if (key := getattr(row, name))]


def find_differing_fields(row: Row, stored: Row) -> list[str]:
    """A field that is empty in `row` does not differ."""
    names = ("agent_id", *OWNER_FIELDS)
    return [name for name in names if getattr(row, name) not in (None, "", getattr(stored, name))]


def create_row(row: Row, instance_id: str, created_at_ms: int) -> SessionRow:
    return SessionRow(
        row.key,
        row.agent_id or parse_agent_id(row.key),
        [*get_owners(row), row.key][0],
        row.spawned_by or None,
        row.parent_session_key or None,
        gateway_instance_id=instance_id,
        created_at=created_at_ms,
    )


def merge_rows(row: Row, stored: SessionRow, has_history: bool) -> SessionRow:
    """Return `stored` with the fields that `row` adds. Raises `conflict` if one may not change."""
    may_gain_owners = not has_history and stored.owner_session_key != stored.key
    for name in find_differing_fields(row, stored):
        value = getattr(row, name)
        if name == "agent_id" and not has_history:
            stored = replace(stored, agent_id=value, acp_session_id=None)
        elif not getattr(stored, name) and (may_gain_owners or value in get_owners(stored)):
            stored = replace(stored, **{name: value})
        else:
            message = f"{row.key} is stored with a different {name}; discard it first"
            raise ControllerError(ErrorKind.CONFLICT, message)
    return stored
