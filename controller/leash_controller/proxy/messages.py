"""JSON-RPC messages that keep the bytes in which they arrived, so that they pass unchanged."""

import re
from collections.abc import AsyncIterator

from leash_process.reporter import print_warnings

from ..acp.fields import get_object, get_string
from ..acp.transport import (
    ErrorCode,
    LineTransport,
    MessageTooLargeError,
    decode_object,
    encode_json,
)
from ..errors import AgentError
from ..results import Json

type RequestId = int | float | str

CREATING_METHODS = ("session/new", "session/fork")
LOADING_METHODS = ("session/load", "session/resume")
OPENING_METHODS = (*CREATING_METHODS, *LOADING_METHODS)
CLOSING_METHODS = ("session/close", "session/delete", "nes/close")
_NESTED_VALUES = re.compile(rb"(?s)[\[{].*[\]}]")
_ID_MEMBER = re.compile(rb'"id"\s*:\s*(-?\d+|"[^"\\]*")')


class Message:
    """`fields` is empty if `line` is not a JSON object."""

    __slots__ = ("fields", "line", "method", "params", "request_id")

    def __init__(self, fields: Json, line: bytes | bytearray | None = None) -> None:
        self.fields, self.line = fields, encode_json(fields) if line is None else line
        self.method, self.params = get_string(fields, "method"), get_object(fields, "params")
        self.request_id = parse_request_id(fields.get("id"))

    @property
    def is_response(self) -> bool:
        return self.request_id is not None and not self.method

    @property
    def session_id(self) -> str:
        return get_string(self.params, "sessionId")

    @property
    def error(self) -> AgentError | None:
        if (error := self.fields.get("error")) is None:
            return None
        error = get_object(error)
        code = error.get("code", ErrorCode.INTERNAL_ERROR)
        return AgentError(code, get_string(error, "message"), error.get("data"))

    def replace_id(self, request_id: RequestId) -> Message:
        return self if request_id == self.request_id else Message(self.fields | {"id": request_id})

    def replace_param(self, name: str, value: object) -> Message:
        if self.params.get(name) == value:
            return self
        return Message(self.fields | {"params": self.params | {name: value}})


def parse_request_id(value: object) -> RequestId | None:
    return value if isinstance(value, int | float | str) else None


def build_message(**fields: object) -> Message:
    return Message({"jsonrpc": "2.0", **fields})


def build_error(request_id: RequestId | None, error: Exception) -> Message:
    """An error of the agent's keeps its code and data."""
    fields: Json = {"code": ErrorCode.INTERNAL_ERROR, "message": f"acp-leash: {error}"}
    if isinstance(error, AgentError):
        fields = {"code": error.code, "message": str(error), "data": error.data}
    return build_message(id=request_id, error=fields)


async def receive_messages(transport: LineTransport) -> AsyncIterator[Message]:
    """A response that is too large becomes an error response. Any other sender gets the error."""
    while True:
        try:
            if (line := await transport.read_line()) is None:
                return
            message = Message(decode_object(line), line)
        except MessageTooLargeError as error:
            print_warnings(f"refused: {error}")
            envelope = _NESTED_VALUES.sub(b"", error.excerpt.strip()[1:-1])
            member = _ID_MEMBER.search(envelope)
            request_id = decode_object(b"{%s}" % member[0]).get("id") if member else None
            message = build_error(request_id, error)
            if b'"method"' in envelope or request_id is None:
                transport.send_line(message.line)
                continue
        yield message
