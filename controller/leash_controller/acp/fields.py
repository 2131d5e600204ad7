"""Lenient accessors for JSON from an agent. A value of the wrong type counts as missing."""

from ..results import Json


def get_object(parent: object, *path: str) -> Json:
    for name in path:
        parent = parent.get(name) if isinstance(parent, dict) else None
    return parent if isinstance(parent, dict) else {}


def get_objects(parent: Json, name: str) -> list[Json]:
    items = parent.get(name)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def get_string(parent: Json, name: str) -> str:
    value = parent.get(name)
    return value if isinstance(value, str) else ""


def get_text(content_block: Json) -> str:
    return get_string(content_block, "text") if content_block.get("type") == "text" else ""


def has_capability(capabilities: Json, *path: str) -> bool:
    """ACP declares some capabilities with `true`, and others with an object that may be empty."""
    return get_object(capabilities, *path[:-1]).get(path[-1]) not in (None, False)
