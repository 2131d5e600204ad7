"""The process library that the wrapper, the launcher and the controller share.

Start-up time is nearly all imports, and an idle wrapper's memory is too. So the modules that run
before the adapter's `exec` import neither `os` nor `dataclasses`, and declare every other import
lazily. docs/architecture.md lists them.
"""

import time

LEASE_VARIABLE = "OPENCLAW_ACPX_LEASE_ID"
INSTANCE_VARIABLE = "OPENCLAW_GATEWAY_INSTANCE_ID"
SPARE_VARIABLE = "ACP_LEASH_SPARED"
LOCATION_VARIABLES = ("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "GNUPGHOME", "SSH_AUTH_SOCK")
"""They determine where a user's daemons have their sockets."""
SPARING_VARIABLES = (SPARE_VARIABLE, "TMUX", "STY", "ZELLIJ_SESSION_NAME", *LOCATION_VARIABLES)
"""The first four are set by `acp-leash spare`, and by terminal multiplexers in their windows."""

EXIT_FAILED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127

TICKS_PER_SECOND = 100
"""A tick is the unit of process start times and CPU times, on every system."""


class LeashError(Exception):
    """An operation failed. The message is one line for the user; `status` is the exit status."""

    def __init__(self, message: str, status: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.status = status


def escape_unprintable(text: str) -> str:
    """Escape the characters that could break a line or control a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def get_epoch_ms() -> int:
    return time.time_ns() // 1_000_000
