"""A launch request, and its command-line form."""

import sys

from . import INSTANCE_VARIABLE, LEASE_VARIABLE, LeashError
from .model.policy import POLICY_OPTIONS, Policy, parse_policy
from .native import compute_sha256

LEASE_FLAG = "--openclaw-acpx-lease-id"
INSTANCE_FLAG = "--openclaw-gateway-instance-id"
LAUNCHER_FLAG = "--from-acp-leash-launcher"

RUN_OPTIONS = POLICY_OPTIONS | {"--session": ("KEY", "a name by which to find and close it")}
"""The options of `run` and `wrap` besides `--state-dir`, each with its metavar and help text."""
LAUNCHER_OPTIONS = (*POLICY_OPTIONS, LEASE_FLAG, INSTANCE_FLAG, "--owner", "--report-fd")


class LaunchRequest:
    """What the wrapper is to run, and under which lease. The launcher fills in the ids."""

    def __init__(self, command: list[str], policy: Policy | None = None) -> None:
        self.command = command
        self.policy = policy or Policy()
        self.session_key = ""
        self.state_directory = ""
        self.lease_id = ""
        self.instance_id = ""
        self.owner_pid: int | None = None
        """None means the front's parent; 0 means that the owner is in another PID namespace."""
        self.report_fds: list[int] = []
        """The lease file and the pipes to which the wrapper writes its report."""
        self.wrapper_path = ""
        self.is_from_launcher = False
        """The owner is a caller of `launch`, which never signals the front's descendants."""

    def add_ids(self, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Return a copy of `environment` with the lease id and the instance id set."""
        ids = (LEASE_VARIABLE, self.lease_id), (INSTANCE_VARIABLE, self.instance_id)
        return environment | {k.encode(): v.encode(errors="surrogateescape") for k, v in ids}

    def format_arguments(self, report_fds: list[int]) -> list[str]:
        """Return the arguments with which the launcher starts a generated wrapper."""
        return [
            *(LAUNCHER_FLAG, LEASE_FLAG, self.lease_id, INSTANCE_FLAG, self.instance_id),
            *self.policy.format_options(),
            f"--owner={self.owner_pid or 0}",
            *(f"--report-fd={fd}" for fd in report_fds),
            *("--", *self.command),
        ]


def parse_request(
    arguments: list[str], allowed_options: tuple[str, ...] = (*RUN_OPTIONS, "--state-dir")
) -> LaunchRequest:
    """Parse `[OPTION VALUE | OPTION=VALUE]… [--] COMMAND…`. The command is not validated."""
    options, command = split_options(arguments)
    for option, value in options:
        if option not in allowed_options:
            raise LeashError(f"unknown option {option!r}; the adapter's command goes after --")
        validate_option_value(option, value)
    request, last_values = LaunchRequest(command, parse_policy(options)), dict(options)
    request.session_key = last_values.get("--session", "")
    request.state_directory = last_values.get("--state-dir", "")
    request.lease_id = last_values.get(LEASE_FLAG, "")
    request.instance_id = last_values.get(INSTANCE_FLAG, "")
    request.report_fds = [_parse_integer(k, v) for k, v in options if k == "--report-fd"]
    if "--owner" in last_values:
        request.owner_pid = _parse_integer("--owner", last_values["--owner"])
    return request


def split_options(arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the leading options with their values, and the command that follows them."""
    options: list[tuple[str, str]] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--" or not argument.startswith("-"):
            return options, [*remaining] if argument == "--" else [argument, *remaining]
        option, equals, value = argument.partition("=")
        options.append((option, value if equals else next(remaining, "")))
    return options, []


def validate_option_value(option: str, value: str) -> str:
    if not value or "\0" in value:
        raise LeashError(f"{option} needs a value")
    return value


def validate_command(command: list[str]) -> None:
    if not command or not command[0]:
        raise LeashError("no adapter command was given")
    try:
        encoded = "".join(command).encode(errors="surrogateescape")
    except UnicodeError:
        raise LeashError("the adapter's command contains an unpaired surrogate") from None
    if b"\0" in encoded:
        raise LeashError("the adapter's command contains a NUL character")


def hash_command(command: list[str]) -> str:
    """Return the SHA-256 of the NUL-joined arguments, which is independent of shell quoting."""
    data = "\0".join(command).encode(sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
    return compute_sha256(data)


def _parse_integer(option: str, value: str) -> int:
    if not (value.isdecimal() and len(value) < 10):
        raise LeashError(f"{option} takes a non-negative integer, not {value!r}")
    return int(value)
