"""Maps the JSON-RPC methods of `serve` to Controller methods, and converts params and results."""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from leash_launcher.lease import to_camel_case
from leash_process import LeashError

from ..acp.sdk import RequestError
from ..acp.transport import ErrorCode
from ..concurrency import call_handler
from ..controller import Controller
from ..errors import AgentError, ControllerError, ErrorKind
from ..results import Json, Message, Page, SessionRow, Status, Turn
from ..validation import STRICT_CONFIG, raise_as_invalid_params
from ..visibility import Access, Row, can_see_session_row
from .truncation import truncate_page

_CONTROLLER_ERROR_CODE = 1  # `data.kind` identifies the error


class MethodDispatcher:
    def __init__(self, controller: Controller) -> None:
        # For each method: the function, whose signature defines the params, and its serializer.
        self._methods: dict[str, tuple[Callable[..., Any], Callable[[Any], Any]]] = {
            "ensureSession": (controller.ensure_session, _dump_dataclass),
            "runTurn": (controller.run_turn, _dump_turn),
            "setMode": (controller.set_mode, _dump_dataclass),
            "setConfigOption": (controller.set_config_option, _dump_dataclass),
            "agentRequest": (controller.agent_request, lambda result: result),
            "cancelTurn": (controller.cancel_turn, lambda outcome: {"outcome": outcome}),
            "closeSession": (controller.close_session, _dump_dataclass),
            "reapStartupOrphans": (
                controller.reap_startup_orphans,
                lambda outcomes: [outcome.as_json() for outcome in outcomes],
            ),
            "verifyOwnedTree": (controller.verify_owned_tree, lambda lease: lease),
            "registerSession": (controller.register_session, _dump_row),
            "canSeeSessionRow": (can_see_session_row, _dump_dataclass),
            "sessions.list": (controller.sessions_list, _dump_page),
            "sessions.history": (controller.sessions_history, _dump_history),
            "sessions.send": (controller.sessions_send, _dump_turn),
            "sessions.status": (controller.sessions_status, _dump_status),
        }

    async def call_method(self, method: str, params: Any) -> Any:
        """Return the JSON result, or raise RequestError."""
        if method not in self._methods:
            raise RequestError(ErrorCode.METHOD_NOT_FOUND, f"unknown method {method[:80]!r}")
        function, dump_result = self._methods[method]
        try:
            with raise_as_invalid_params():
                arguments = _build_arguments(function, {} if params is None else params)
                # Validating against a function's adapter also calls the function.
                result = await call_handler(_get_adapter(function).validate_python, arguments)
            return dump_result(result)
        except (LeashError, OSError) as error:
            raise to_rpc_error(error) from None


def to_rpc_error(error: Exception) -> RequestError:
    if isinstance(error, AgentError):
        return RequestError(error.code, str(error), error.data)
    if isinstance(error, ControllerError):
        is_invalid = error.kind == ErrorKind.INVALID_PARAMS
        code = ErrorCode.INVALID_PARAMS if is_invalid else _CONTROLLER_ERROR_CODE
        return RequestError(code, str(error), {"kind": error.kind, **error.details})
    return RequestError(_CONTROLLER_ERROR_CODE, str(error), {"kind": "failed"})


@cache
def _get_adapter(target: Any, extra: Any = "forbid") -> TypeAdapter[Any]:
    """`target` is a function or a dataclass; pydantic configures the latter only within a union."""
    config = STRICT_CONFIG | ConfigDict(alias_generator=to_camel_case, extra=extra)
    return TypeAdapter(target | None if isinstance(target, type) else target, config=config)


def _build_arguments(function: Callable[..., Any], params: Any) -> Json:
    """Drop null params, parse `row`, and collect the top-level Access fields into `access`."""
    if not isinstance(params, dict) or "access" in params:
        message = "params must be an object of the method's fields"
        raise ControllerError(ErrorKind.INVALID_PARAMS, message)
    arguments = {name: value for name, value in params.items() if value is not None}
    if isinstance(row := arguments.get("row"), dict):
        row |= {"key": row.get("key") or row.get("sessionKey")}
        arguments["row"] = _get_adapter(Row, "ignore").validate_json(json.dumps(row))
    if "access" in function.__annotations__:
        names = arguments.keys() & {to_camel_case(field.name) for field in fields(Access)}
        access = {name: arguments.pop(name) for name in names}
        arguments["access"] = _get_adapter(Access).validate_json(json.dumps(access))
    return arguments


def _dump_dataclass(result: object) -> Json:
    adapter = _get_adapter(type(result))  # type: ignore[arg-type]
    dumped: Json = adapter.dump_python(result, by_alias=True)
    return dumped


def _dump_turn(turn: Turn) -> Json:
    return {name: value for name, value in _dump_dataclass(turn).items() if value is not None}


def _dump_row(row: SessionRow) -> Json:
    """A row has its key under both `key` and `sessionKey`."""
    return {"sessionKey": row.key} | _dump_dataclass(row)


def _dump_page(page: Page) -> Json:
    return {"sessions": [*map(_dump_row, page.sessions)], "nextCursor": page.next_cursor}


def _dump_history(messages: list[Message]) -> Json:
    return {"messages": truncate_page([*map(_dump_dataclass, messages)])}


def _dump_status(status: Status) -> Json:
    lease = status.lease and status.lease.as_json()
    holds = [*map(_dump_dataclass, status.holds)]
    return _dump_row(status.row) | {"lease": lease, "turn": status.turn, "holds": holds}
