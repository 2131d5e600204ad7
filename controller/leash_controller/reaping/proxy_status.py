"""The file in which a running proxy describes its sessions: `proxies/PID-TICKS`, in JSON."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leash_launcher import State
from leash_launcher.files import read_if_exists, write_atomically
from leash_launcher.store.leases import RETENTION_MS
from leash_process import get_epoch_ms, system
from leash_process.model.identity import Host, Identity


@dataclass(frozen=True, kw_only=True)
class SessionStatus:
    session_id: str
    agent_session_ids: list[str]
    """With those of its subagents."""
    title: str
    cwd: str
    state: str
    idle_since_ms: int | None
    holds: list[dict[str, str]]
    starts: dict[str, Identity]
    """By lease id: the session may own any newer process of that lease."""


@dataclass(frozen=True)
class ProxyStatus:
    host: Host
    lease_id: str
    """Of its latest adapter, which may have stopped."""
    sessions: list[SessionStatus]


def write_status(state_path: str, proxy: Identity, status: ProxyStatus) -> None:
    write_atomically(str(_get_path(state_path, proxy)), json.dumps(status, default=vars).encode())


def remove_status(state_path: str, proxy: Identity) -> None:
    with suppress(OSError):
        _get_path(state_path, proxy).unlink()


def read_statuses(state: State) -> list[ProxyStatus]:
    """Return those of the proxies that are running on this host."""
    statuses = (_read_status(state, path) for path in Path(state.path).glob("proxies/*"))
    return [status for status in statuses if status and state.host.can_verify(status.host)]


def remove_stale_statuses(state: State) -> None:
    """The exit of another host's proxy cannot be observed, so its file expires as a lease does."""
    for path in Path(state.path).glob("proxies/*"):
        with suppress(OSError):  # a draft of `write_atomically` is a directory, and so remains
            is_old = path.stat().st_mtime * 1000 < get_epoch_ms() - RETENTION_MS
            status = _read_status(state, path)
            if not status or (is_old and not state.host.can_verify(status.host)):
                path.unlink()


def _read_status(state: State, path: Path) -> ProxyStatus | None:
    """Return None if the file is corrupt, or if its proxy is known to have exited."""
    with suppress(OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        values = json.loads(read_if_exists(str(path)))
        host, proxy = Host(*map(str, values["host"])), Identity(*map(int, path.name.split("-")))
        is_alive = host.boot_id == state.host.boot_id and system.is_alive(proxy)
        if is_alive or not state.host.can_verify(host):
            sessions = [*map(_parse_session, values["sessions"])]
            return ProxyStatus(host, str(values["lease_id"]), sessions)
    return None


def _parse_session(values: Any) -> SessionStatus:
    return SessionStatus(
        **{name: str(values[name]) for name in ("session_id", "title", "cwd", "state")},
        agent_session_ids=[*map(str, values["agent_session_ids"])],
        idle_since_ms=int(values["idle_since_ms"] or 0) or None,
        holds=[{key: str(hold[key]) for key in ("kind", "reason")} for hold in values["holds"]],
        starts={key: Identity(*map(int, start)) for key, start in dict(values["starts"]).items()},
    )


def _get_path(state_path: str, proxy: Identity) -> Path:
    return Path(state_path, "proxies", f"{proxy.pid}-{proxy.start_ticks}")
