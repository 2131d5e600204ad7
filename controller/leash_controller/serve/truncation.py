"""Shortens a history message that does not fit in one response. The store keeps all of it."""

from ..acp.transport import MAX_MESSAGE_BYTES, encode_json
from ..results import Json

_MAX_VALUE_BYTES = MAX_MESSAGE_BYTES - 1000  # the rest is for the keys and the JSON-RPC envelope


def truncate_page(messages: list[Json]) -> list[Json]:
    """Halve the largest field of an oversized message until it fits, and set `truncated`.

    Only a page of one message can be oversized: `read_page` limits the size of any other.
    """
    if len(messages) != 1:
        return messages
    [message] = messages
    sizes = {name: len(encode_json(value)) for name, value in message.items()}
    while sum(sizes.values()) > _MAX_VALUE_BYTES:
        value = message[name := max(sizes, key=sizes.__getitem__)]
        message = message | {name: value[: len(value) // 2], "truncated": True}
        sizes[name] = len(encode_json(message[name]))
    return [message]
