"""The front's process title: `acp-leash front LEASE_DIGEST-ARGUMENTS_DIGEST/PROGRAM`.

It replaces a command line that `pkill -f python` matches, and keeps what is verified about that.
A lease is compared with the first digest, and an acpx record with the rest. Before acpx signals
its agent, it compares the base name of each argument with that of the program that it started.
"""

from . import system
from .request import hash_command

_PREFIX = "acp-leash front "
_DIGEST_LENGTH = 8


def format_title_start(lease_id: str, wrapper_path: str, command_hash: str) -> str:
    return _PREFIX + hash_command([lease_id, wrapper_path, command_hash])[:_DIGEST_LENGTH]


def format_title_end(argv: list[str]) -> str:
    """`argv` is the front's command line, without the interpreter."""
    return f"-{hash_command(argv[1:])[:_DIGEST_LENGTH]}/{system.get_basename(argv[0])}"


def is_title_of_command(title: str, argv: list[str]) -> bool:
    """Whether `title` is that of a front which was started as `argv`, under any lease.

    `argv` may start with `python` or `python -m`.
    """
    ends = (format_title_end(argv[index:]) for index in range(min(3, len(argv))))
    return title.startswith(_PREFIX) and title[len(_PREFIX) + _DIGEST_LENGTH :] in ends
