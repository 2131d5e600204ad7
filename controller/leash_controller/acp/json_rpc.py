"""Validated JSON-RPC messages on a `LineTransport`."""

import re
from typing import Any

from ..results import Json
from .sdk import RequestError
from .transport import DECODER, ErrorCode, LineTransport, encode_message, limit_value_count

_ID_TYPES = (int, float, str, type(None))
_OBJECT_START = re.compile(r'\{\s*"')


class InvalidMessageError(RequestError):
    """A line is not a JSON-RPC message. `request_id` is the id for the error response."""

    def __init__(self, code: ErrorCode, message: str, request_id: object = None) -> None:
        super().__init__(code, message)
        self.request_id = request_id


class JsonRpcTransport(LineTransport):
    """`lenient` repairs malformed messages."""

    def __init__(self, read_fd: int, write_fd: int, lenient: bool = False) -> None:
        super().__init__(read_fd, write_fd)
        self.last_received_bytes = 0
        self._decode = _decode_leniently if lenient else _decode_strictly

    async def receive_message(self) -> Json | None:
        """Return the next message, or None at EOF.

        Raises InvalidMessageError or MessageTooLargeError after consuming the offending line.
        """
        while (line := await self.read_line()) is not None:
            if line and not line.isspace():
                self.last_received_bytes = len(line)
                try:
                    return _validate_message(self._decode(line))
                except (ValueError, RecursionError) as error:
                    raise InvalidMessageError(ErrorCode.PARSE_ERROR, f"not JSON: {error}") from None
        return None

    def send_message(self, message: Json) -> None:
        """Buffer `message`. Raises as `encode_message` does, or ConnectionError if closed."""
        if self._is_write_closed:
            raise ConnectionError("the JSON-RPC output is closed")
        self.send_line(encode_message(message))

    def send_error(self, request_id: object, error: RequestError) -> None:
        self.send_message({"jsonrpc": "2.0", "id": request_id, "error": error.to_error_obj()})


def _decode_strictly(line: bytearray) -> Any:
    return DECODER.decode(limit_value_count(line.decode().removeprefix("\ufeff")))


def _decode_leniently(line: bytearray) -> Any:
    """An agent does not resend a malformed line, and it may be the response that a turn awaits."""
    text = line.decode(errors="replace")
    if not text.startswith('{"') and (start := _OBJECT_START.search(text)):  # after other output
        text = text[start.start() :]
    message, _ = DECODER.raw_decode(limit_value_count(text))
    if not isinstance(message, dict):
        return message
    if "method" in message:
        if "params" in message:
            message.setdefault("jsonrpc", "2.0")
        return message
    if not message.keys() & {"jsonrpc", "result", "error"} or "id" not in message:
        return message
    request_id = message["id"]
    if isinstance(request_id, str | float) and re.fullmatch(r"\d{1,15}(\.0)?", str(request_id)):
        request_id = int(float(request_id))  # the controller's request ids are integers
    response = {"jsonrpc": "2.0", "id": request_id}
    if error := message.get("error"):
        return response | {"error": error if isinstance(error, dict) else {"message": str(error)}}
    return response | {"result": message.get("result")}


def _validate_message(message: Any) -> Json:
    if not isinstance(message, dict) or type(message.get("id")) not in _ID_TYPES:
        reason = "a message must be one object, and its id a string or a number"
        raise InvalidMessageError(ErrorCode.INVALID_REQUEST, reason)
    if "method" in message:
        is_valid = isinstance(message["method"], str)
    else:
        has_outcome = "result" in message or isinstance(message.get("error"), dict)
        is_valid = has_outcome and "id" in message
    if not is_valid or message.get("jsonrpc") != "2.0":
        reason = 'a message needs "jsonrpc": "2.0" and a method, or an id and a result or error'
        request_id = message.get("id") if "method" in message else None
        raise InvalidMessageError(ErrorCode.INVALID_REQUEST, reason, request_id)
    return message
