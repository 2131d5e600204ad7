"""The tag: a number that every process of a tree inherits, through `env -i` and new titles.

Its three lowest bits are the role of the process. The other bits identify the tree.
"""

MEMBER, USER_SPARED, RULE_SPARED, KEEPER, KEEPER_IN_TEARDOWN, KEEPER_FINISHED = range(6)
"""Roles. `acp-leash spare` sets USER_SPARED; a teardown sets RULE_SPARED on what it spares."""
_ROLE_MASK = 7
_PREFIX = 0x2A << 56


def create_tag(random_bytes: bytes) -> int:
    return strip_role(_PREFIX | int.from_bytes(random_bytes[:7]))


def is_tag(number: int) -> bool:
    return number >> 56 == _PREFIX >> 56


def strip_role(tag: int) -> int:
    return tag & ~_ROLE_MASK


def get_role(tag: int) -> int:
    return tag & _ROLE_MASK
