"""The controller's exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import Any

from leash_launcher.store.database import StoreError
from leash_launcher.store.leases import KeyInUseError
from leash_process import LeashError


class ErrorKind(StrEnum):
    """docs/python.md describes each kind and its details."""

    INVALID_PARAMS = auto()
    UNSUPPORTED = auto()
    CONFLICT = auto()
    KEY_IN_USE = auto()
    NOT_RUNNING = auto()
    NOT_FOUND = auto()
    SESSION_LIMIT = auto()
    QUEUE_FULL = auto()
    OVERLOADED = auto()
    SPAWN_FAILED = auto()
    HANDSHAKE_TIMEOUT = auto()
    PROTOCOL_ERROR = auto()
    AGENT_EXITED = auto()
    AGENT_ERROR = auto()
    TURN_TIMEOUT = auto()
    INACTIVITY_TIMEOUT = auto()
    MESSAGE_TOO_LARGE = auto()
    STORE_FAILED = auto()
    BAD_RECORD = auto()


class ControllerError(LeashError):
    """`kind` and `details` are machine-readable; the keys of `details` are camelCase."""

    def __init__(self, kind: ErrorKind, message: str, **details: Any) -> None:
        super().__init__(message)
        self.kind = kind
        self.details = details


class AgentError(ControllerError):
    """A JSON-RPC error response from the agent, with its `code`, message and `data`."""

    def __init__(self, code: int, message: str, data: Any) -> None:
        super().__init__(ErrorKind.AGENT_ERROR, message)
        self.code = code
        self.data = data


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Re-raise the launcher's store exceptions as ControllerError."""
    try:
        yield
    except KeyInUseError as error:
        raise ControllerError(ErrorKind.KEY_IN_USE, str(error)) from None
    except StoreError as error:
        raise ControllerError(ErrorKind.STORE_FAILED, str(error)) from None
