"""Keeps a proxy's status file, which `ps` reads, up to date."""

import asyncio
from contextlib import suppress

from leash_process import system

from ..reaping.proxy_status import ProxyStatus, SessionStatus, remove_status, write_status
from ..results import TurnStatus
from .lifecycle import Lifecycle
from .session import Session
from .supervisor import Supervisor
from .sweeper import Sweeper

_MIN_WRITE_DELAY_SECONDS = 0.25
_WRITE_DELAY_SECONDS_PER_SESSION = 0.001  # a write takes about 0.02 ms for each


async def maintain_status_file(
    state_path: str,
    changed: asyncio.Event,
    lifecycle: Lifecycle,
    sweeper: Sweeper,
    supervisor: Supervisor,
) -> None:
    """Write the file shortly after `changed` is set. Cancellation removes it."""
    proxy, host, written = system.get_identity(system.getpid()), system.get_host(), None
    try:
        while True:
            await changed.wait()
            delay_seconds = len(lifecycle.open_sessions) * _WRITE_DELAY_SECONDS_PER_SESSION
            await asyncio.sleep(max(delay_seconds, _MIN_WRITE_DELAY_SECONDS))
            changed.clear()
            lease_id = supervisor.adapter.tree.lease.lease_id
            status = ProxyStatus(host, lease_id, _describe_sessions(lifecycle, sweeper))
            if status != written:
                with suppress(OSError):  # a full disk must not stop the sessions
                    write_status(state_path, proxy, status)
                    written = status
    finally:
        remove_status(state_path, proxy)


def _describe_sessions(lifecycle: Lifecycle, sweeper: Sweeper) -> list[SessionStatus]:
    """The open sessions, and the closed ones that may still own a process."""
    closed = (s for starts in sweeper.starts.values() for s in starts if not s.is_open)
    sessions = lifecycle.open_sessions | dict.fromkeys(closed)
    agent_ids: dict[Session, list[str]] = {}
    for agent_id, session in sweeper.sessions_by_agent_id.items():
        agent_ids.setdefault(session, []).append(agent_id)
    return [_describe_session(s, agent_ids[s], sweeper) for s in sessions if s in agent_ids]


def _describe_session(session: Session, agent_ids: list[str], sweeper: Sweeper) -> SessionStatus:
    holds = session.activity.list_holds() if session.is_awake else []
    state = TurnStatus.BUSY if holds else TurnStatus.IDLE if session.is_awake else TurnStatus.ASLEEP
    state = TurnStatus.RUNNING if session.activity.has_turn else state
    leases = sweeper.starts.items()
    return SessionStatus(
        session_id=session.session_id,
        agent_session_ids=agent_ids,
        title=session.title,
        cwd=session.cwd,
        state=state if session.is_open else "closed",
        idle_since_ms=session.idle_since_ms,
        holds=[{"kind": hold.kind, "reason": hold.reason} for hold in holds],
        starts={key: starts[session] for key, starts in leases if session in starts},
    )
