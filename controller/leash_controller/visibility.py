"""Session visibility: a pure function of the session's row and the requester's access."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

type Visibility = Literal["self", "tree", "agent", "all"]

_SESSION_KEY = re.compile(r"agent:([a-z0-9][a-z0-9_-]{0,63}):(\S.*)")
_INCOGNITO = re.compile(r"(dashboard|subagent|internal-session-effects):incognito-", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    key: str
    agent_id: str | None = None
    owner_session_key: str | None = None
    spawned_by: str | None = None
    parent_session_key: str | None = None


@dataclass(frozen=True)
class A2APolicy:
    """Which agents may see each other's sessions. An empty `allow` allows all."""

    enabled: bool = False
    allow: tuple[str, ...] = ()


@dataclass(frozen=True)
class Access:
    requester_session_key: str
    visibility: Visibility = "tree"
    a2a_policy: A2APolicy = A2APolicy()
    sandboxed: bool = False

    def __post_init__(self) -> None:
        if self.visibility not in ("self", "tree", "agent", "all"):
            raise ValueError(
                f"visibility must be self, tree, agent or all, not {self.visibility!r}"
            )

    @property
    def effective_visibility(self) -> Visibility:
        """`visibility`, restricted to at most `tree` if the requester is sandboxed."""
        return "tree" if self.sandboxed and self.visibility != "self" else self.visibility


@dataclass(frozen=True)
class Decision:
    allowed: bool
    reason: str


def can_see_session_row(row: Row, access: Access) -> Decision:
    requester, policy = access.requester_session_key, access.a2a_policy
    visibility = access.effective_visibility
    key, requester_agent = _SESSION_KEY.fullmatch(row.key), parse_agent_id(requester)
    if not key or not requester_agent:
        return Decision(False, "target_agent_ownership_unavailable")
    if _INCOGNITO.match(key[2]):
        return Decision(False, "incognito_session")
    if row.key == requester:
        return Decision(True, "self")
    owners = row.owner_session_key, row.spawned_by, row.parent_session_key
    if visibility != "self" and requester in owners:
        return Decision(True, "owned")
    target_agent = row.agent_id or key[1]
    if target_agent == requester_agent:
        if visibility in ("self", "tree"):
            return Decision(False, f"{visibility}_visibility_restricted")
        return Decision(True, "same_agent")
    if visibility != "all":
        return Decision(False, "cross_agent_visibility_restricted")
    if not policy.enabled:
        return Decision(False, "agent_to_agent_disabled")
    if not (_allows_agent(policy, requester_agent) and _allows_agent(policy, target_agent)):
        return Decision(False, "agent_to_agent_not_allowed")
    return Decision(True, "agent_to_agent")


def parse_agent_id(session_key: str) -> str | None:
    """Return the id in `agent:<id>:<rest>`, or None if the key is malformed."""
    key = _SESSION_KEY.fullmatch(session_key)
    return key[1] if key else None


def _allows_agent(policy: A2APolicy, agent_id: str) -> bool:
    matches = (_matches_pattern(pattern.strip(), agent_id) for pattern in policy.allow)
    return not policy.allow or any(matches)


def _matches_pattern(pattern: str, agent_id: str) -> bool:
    """`*` is the only wildcard. A pattern that contains it is case-insensitive."""
    if "*" not in pattern:
        return pattern == agent_id
    return fnmatchcase(agent_id.lower(), re.sub(r"[?[]", r"[\g<0>]", pattern.lower()))
