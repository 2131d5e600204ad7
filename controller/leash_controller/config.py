"""The caller's configuration: for a whole controller, and for one session."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .results import Json, Update
from .visibility import Row

type Listener[T] = Callable[[str, T], Awaitable[None] | None]
type PermissionHandler = Callable[[str, Json], Awaitable[Json] | Json]
type RequestHandler = Callable[[str, str, Any], Any]


@dataclass(frozen=True)
class Handlers:
    """The caller's callbacks. Each takes the session key first, and may be async."""

    on_update: Listener[Update] | None = None
    on_event: Listener[Json] | None = None
    on_permission: PermissionHandler | None = None
    on_client_request: RequestHandler | None = None
    on_client_notification: RequestHandler | None = None


@dataclass(frozen=True)
class Timeouts:
    handshake_seconds: float
    cancel_seconds: float
    close_seconds: float
    turn_seconds: float | None
    inactivity_seconds: float | None
    idle_seconds: float | None


@dataclass(frozen=True)
class SessionConfig:
    """The options that are fixed while an adapter runs. Never stored: they may contain secrets."""

    row: Row
    command: Sequence[str]
    cwd: str = field(default_factory=os.getcwd)
    env: Mapping[str, str | None] = field(default_factory=dict)
    inherit_env: frozenset[str] | None = None
    mcp_servers: Sequence[Json] = field(default_factory=list)
    additional_directories: Sequence[str] = field(default_factory=list)
    auth_method: str | None = None
    system_prompt: Json | None = None
    meta: Json | None = None
    terminal: bool = False
    client_capabilities: Json = field(default_factory=dict)
    max_memory: int | None = None
    max_processes: int | None = None
    max_cpus: float | None = None

    def get_limits(self) -> Json:
        """Return the resource limits as keyword arguments for `launch`."""
        return {name: value for name, value in vars(self).items() if name.startswith("max_")}

    def build_session_params(self) -> Json:
        optional = {
            "additionalDirectories": self.additional_directories,
            "systemPrompt": self.system_prompt,
            "_meta": self.meta,
        }
        required = {"cwd": self.cwd, "mcpServers": self.mcp_servers}
        return required | {name: value for name, value in optional.items() if value}

    def build_environment(self) -> dict[str, str]:
        names = os.environ if self.inherit_env is None else self.inherit_env
        merged = {name: os.environ.get(name) for name in names} | dict(self.env)
        return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    """The mode and config options that the caller chose. Stored, and applied to each adapter."""

    mode: str | None = None
    config: Mapping[str, str | bool | None] = field(default_factory=dict)

    def __or__(self, newer: Settings) -> Settings:
        """Merge. An option whose value in `newer` is None is removed."""
        config = {**self.config, **newer.config}
        return Settings(newer.mode or self.mode, {k: v for k, v in config.items() if v is not None})
