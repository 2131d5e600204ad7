"""Verifies, cancels, closes and reaps ACP sessions, and decides who may see one."""

# `acp-leash run` imports this package on every launch, so no import may be eager.
__lazy_modules__ = [f"{__name__}.{n}" for n in ("controller", "errors", "results", "visibility")]

from .controller import Controller
from .errors import AgentError, ControllerError
from .results import Closed, Handle, Message, Page, SessionRow, SessionSettings, Status, Turn
from .visibility import A2APolicy, Access, Decision, Row, can_see_session_row

__all__ = [
    "A2APolicy",
    "Access",
    "AgentError",
    "Closed",
    "Controller",
    "ControllerError",
    "Decision",
    "Handle",
    "Message",
    "Page",
    "Row",
    "SessionRow",
    "SessionSettings",
    "Status",
    "Turn",
    "can_see_session_row",
]
