"""Validation of the controller's arguments, for both the Python API and `serve`."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import wraps
from typing import Annotated, Any, cast

import pydantic.dataclasses  # noqa: F401 - or pydantic imports it on first use, after start-up
from pydantic import AfterValidator, ConfigDict, Field, ValidationError, validate_call

from leash_launcher.state_directory import validate_session_key
from leash_process import LeashError
from leash_process.model.policy import Policy
from leash_process.request import validate_command

from .errors import ControllerError, ErrorKind
from .visibility import Row

# No coercion: "3" is not a number, and a string is not an argv. Validators are built on first use.
STRICT_CONFIG = ConfigDict(strict=True, arbitrary_types_allowed=True, defer_build=True)


@contextmanager
def raise_as_invalid_params(error_type: type[Exception] = ValidationError) -> Iterator[None]:
    """Re-raise `error_type` as an `invalid_params` error with a one-line message."""
    try:
        yield
    except error_type as error:
        message = str(error)
        if isinstance(error, ValidationError):
            message = "; ".join(
                f"{'.'.join(map(str, detail['loc']))[:200]}: {detail['msg']}"
                for detail in error.errors()[:5]
            )
        raise ControllerError(ErrorKind.INVALID_PARAMS, message) from None


_validate_key = raise_as_invalid_params(LeashError)(validate_session_key)


@raise_as_invalid_params(LeashError)
def _validate_command(command: Sequence[str]) -> Sequence[str]:
    validate_command(list(command))
    return command


def _make_limit_validator(name: str) -> AfterValidator:
    """The validator normalises the limit to a number, so that `2G` equals `2048M`."""

    @raise_as_invalid_params(LeashError)
    def parse_limit(value: Any) -> object:
        return getattr(Policy(**{f"max_{name}": value}).limits, name)

    return AfterValidator(parse_limit)


def _validate_directory(path: str | os.PathLike[str]) -> str:
    if not os.path.isdir(directory := os.path.abspath(path)):
        raise ValueError(f"{directory!r} is not a directory")
    return directory


type Path = str | os.PathLike[str]
type Directory = Annotated[Path, AfterValidator(_validate_directory)]
type VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
type Key = Annotated[str, AfterValidator(_validate_key)]
type Command = Annotated[Sequence[str], AfterValidator(_validate_command)]
type Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
type Count = Annotated[int, Field(ge=1, le=100_000)]
type MaxMemory = Annotated[int | str, _make_limit_validator("memory")]
type MaxProcesses = Annotated[int, _make_limit_validator("processes")]
type MaxCpus = Annotated[float, _make_limit_validator("cpus")]
type SequenceNumber = Annotated[int, Field(ge=1, lt=2**62)]


def validate_row(row: Row) -> Row:
    for value in (row.key, *filter(None, astuple(row)[1:5])):
        _validate_key(value)
    return row


def validate_arguments[F: Callable[..., Any]](method: F) -> F:
    """Decorate `method` to raise `invalid_params` if its arguments violate its annotations."""
    validated = validate_call(config=STRICT_CONFIG)(method)
    if not inspect.iscoroutinefunction(method):
        return raise_as_invalid_params()(validated)

    @wraps(method)
    async def call_validated(*args: Any, **kwargs: Any) -> Any:
        with raise_as_invalid_params():
            return await validated(*args, **kwargs)

    return cast(F, call_validated)
