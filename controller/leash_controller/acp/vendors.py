"""What must be known about particular agents."""

import math
from dataclasses import dataclass

from leash_process import get_epoch_ms

from ..results import Json
from .fields import get_object, get_string


@dataclass(frozen=True, kw_only=True)
class Vendor:
    asking_mode: str = ""
    """The mode that requests permission before it writes a file."""
    permissive_modes: tuple[str, ...] = ()
    """They write without a request. An unlisted mode may be stricter, and is never left."""
    resumes_lost_sessions: bool = False
    """Its resume succeeds even if the conversation's file is gone; the next request fails."""
    lists_all_sessions: bool = True
    isolates_tools: bool = False
    """It starts each tool in a new POSIX session, and no MCP server."""
    ephemeral_meta: tuple[tuple[str, ...], object] | None = None
    """The path in the `_meta` of `session/new`, and the value, with which nothing is saved."""
    routing_auth_methods: tuple[str, ...] = ("gateway", "gateway-bedrock")
    """They choose the model's endpoint, in memory. A new adapter does not ask for them."""
    programs: tuple[str, ...] = ()
    """Its executables and npm packages, besides the adapter's package."""
    session_variable: str = ""
    """In the environment of each tool command, with the session id as its value."""


VENDORS = {  # by `agentInfo.name`
    "@agentclientprotocol/claude-agent-acp": Vendor(
        asking_mode="default",
        permissive_modes=("acceptEdits", "auto", "bypassPermissions"),
        ephemeral_meta=(("claudeCode", "options", "persistSession"), False),
        programs=("claude-agent-acp", "claude-code-acp", "claude", "@anthropic-ai/claude-code"),
        session_variable="CLAUDE_CODE_SESSION_ID",
        isolates_tools=True,
    ),
    "@agentclientprotocol/codex-acp": Vendor(
        asking_mode="read-only",
        permissive_modes=("workspace-write", "agent", "agent-full-access"),
        ephemeral_meta=(("codex", "ephemeral"), True),
        programs=("codex-acp", "codex", "@openai/codex"),
        session_variable="CODEX_THREAD_ID",
        resumes_lost_sessions=True,
        isolates_tools=True,
        lists_all_sessions=False,  # it omits those of `codex exec`, for example
    ),
}


@dataclass(frozen=True)
class Schedule:
    """A prompt that an agent will send to itself, but only while it runs."""

    tool_name: str
    job_id: object = None
    last_run_ms: float = math.inf
    """In epoch milliseconds."""


def starts_background_task(update: Json) -> bool:
    return "backgroundTaskId" in get_object(update, "_meta", "claudeCode", "toolResponse")


def track_subagents(running_ids: set[str], update: Json) -> None:
    """To a client without the `subagents` capability, Codex reports them only in its tool calls."""
    for subagent_id, state in get_object(update, "rawInput", "agentsStates").items():
        running_ids.discard(subagent_id)
        if get_object(state).get("status") in ("pendingInit", "running"):
            running_ids.add(subagent_id)


def track_schedules(schedules: dict[str, Schedule], update: Json) -> None:
    """Apply a tool call's `update` to `schedules`, whose keys are tool call ids."""
    call_id, meta = get_string(update, "toolCallId"), get_object(update, "_meta", "claudeCode")
    match name := get_string(meta, "toolName"), meta.get("toolResponse"):
        case "CronCreate", {"id": job_id, "recurring": False, "nextFireAt": int(time_ms)}:
            schedules[call_id] = Schedule(name, job_id, time_ms)
        case "CronCreate", {"id": job_id, "maxAgeMs": int(age_ms)} if age_ms:
            schedules[call_id] = Schedule(name, job_id, get_epoch_ms() + age_ms)
        case "CronCreate", {"id": job_id}:
            schedules[call_id] = Schedule(name, job_id)
        case "ScheduleWakeup", {"stopped": True}:
            stopped_ids = [key for key, each in schedules.items() if each.tool_name == name]
            schedules |= dict.fromkeys([call_id, *stopped_ids], Schedule(name, last_run_ms=0))
        case "ScheduleWakeup", {"scheduledFor": int(time_ms)}:
            schedules[call_id] = Schedule(name, last_run_ms=time_ms)
        case "CronDelete", {"id": job_id}:
            for key in [key for key, each in schedules.items() if each.job_id == job_id]:
                del schedules[key]
        case "CronCreate" | "ScheduleWakeup", _ if update.get("status") == "completed":
            schedules.setdefault(call_id, Schedule(name))  # its response was not understood
