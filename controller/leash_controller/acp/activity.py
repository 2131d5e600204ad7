"""Decides whether a session may be suspended: only if nothing that it is doing would be lost."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from leash_process import LeashError, get_epoch_ms
from leash_process.model.process import Process
from leash_process.model.programs import describe_program

from ..concurrency import spawn_task, wait_with_timeout
from ..results import Hold, HoldKind, Json
from .fields import get_object, get_string
from .vendors import Schedule, starts_background_task, track_schedules, track_subagents

UPDATE_HOLD_SECONDS = 2.0
FOLLOW_UP_SECONDS = 10.0  # after a tool or a schedule, the agent is silent until its model answers
_QUIET_SECONDS = 0.1  # without an update, after which a replay or late text is considered complete
_REPLAY_TIMEOUT_SECONDS = 5
_STOPPED_AFTER_SECONDS = 0.25
_MIN_SCAN_INTERVAL_SECONDS = 0.15
_MAX_SCAN_INTERVAL_SECONDS = 4
_MAX_LISTED_IDS = 10
_CONTENT_UPDATE_PREFIXES = (
    *("agent_message", "agent_thought", "user_message"),
    *("tool_call", "plan", "subagent_update"),
)
_TURN_HOLD = Hold(HoldKind.TURN, "a turn is running or queued")
_UPDATE_HOLD = Hold(HoldKind.UPDATE, "the agent has just been working, and may continue")


def is_content_update(kind: str) -> bool:
    """True for the agent's work, such as a message or a tool call; False for session state."""
    return kind.startswith(_CONTENT_UPDATE_PREFIXES)


class ActivityMonitor:
    """Calls `on_change` when `list_holds` may have changed. It polls only while there are holds.

    `find_tool_processes(has_open_call)` returns each process that would end with the agent.
    """

    def __init__(
        self,
        find_tool_processes: Callable[[bool], Awaitable[list[Process]]],
        on_change: Callable[[], None],
    ) -> None:
        self.has_turn = False
        self.terminal_ids: set[str] = set()
        self.running_subagent_ids: set[str] = set()
        self._find_tool_processes, self.report_change = find_tool_processes, on_change
        self._request_holds: list[Hold] = []
        self._process_holds: list[Hold] = []
        self._schedules: dict[str, Schedule] = {}
        self._open_call_ids: set[str] = set()
        self._background_call_ids: set[str] = set()
        """The open tool calls that began between turns."""
        self._has_task_in_turn = False
        """A background task may end during the turn. The agent then follows up after the turn."""
        self._last_update_time = self._active_until_time = self._follow_up_deadline = 0.0
        self._scan_lock = asyncio.Lock()
        self._polling_task: asyncio.Task[None] | None = None

    def list_holds(self) -> list[Hold]:
        """Return why the session must stay awake. Call `refresh` before acting on an empty list."""
        return [_TURN_HOLD] if self.has_turn else self._list_background_holds()

    async def has_background_work(self) -> bool:
        """Whether anything but turns holds the session."""
        await self.refresh()
        return bool(self._list_background_holds())

    @property
    def is_agent_active(self) -> bool:
        """Whether it is working between turns, as far as its updates show."""
        return time.monotonic() < self._active_until_time

    @contextmanager
    def track_request(self, reason: str) -> Iterator[None]:
        """Hold the session during a request in either direction."""
        self._request_holds.append(hold := Hold(HoldKind.REQUEST, reason))
        try:
            yield
        finally:
            self._request_holds.remove(hold)
            self.report_change()

    def record_update_time(self) -> None:
        self._last_update_time = time.monotonic()

    def record_update(self, kind: str, update: Json, is_in_turn: bool) -> None:
        """`kind` is the update's `sessionUpdate`."""
        if is_tool_update := kind.startswith("tool_call"):
            call_id = get_string(update, "toolCallId")
            track_schedules(self._schedules, update)
            track_subagents(self.running_subagent_ids, update)
            if update.get("status") in ("completed", "failed"):
                self._open_call_ids.discard(call_id)
                self._background_call_ids.discard(call_id)
            elif kind == "tool_call":
                self._open_call_ids.add(call_id)
                self._background_call_ids.update([] if is_in_turn else [call_id])
        elif kind == "subagent_update" and "state" in update:
            subagent_id = get_string(update, "sessionId")
            self.running_subagent_ids.discard(subagent_id)
            if get_object(update, "state").get("state") in ("running", "requires_action"):
                self.running_subagent_ids.add(subagent_id)
        if is_in_turn:
            self._has_task_in_turn |= kind == "subagent_update" or (
                is_tool_update and starts_background_task(update)
            )
        else:
            self.record_background_work(is_tool_update or kind == "subagent_update")

    def record_background_work(self, expects_follow_up: bool = False) -> None:
        expects_follow_up |= bool(self._background_call_ids)
        self._extend_update_hold(FOLLOW_UP_SECONDS if expects_follow_up else UPDATE_HOLD_SECONDS)
        self._start_polling()
        self.report_change()

    async def refresh(self) -> None:
        """Scan the processes, and expire the schedules and tool calls that are over."""
        async with self._scan_lock:
            try:
                tools = await self._find_tool_processes(bool(self._open_call_ids))
                reasons = [
                    f"{describe_program(p)} (PID {p.pid}) is attached to the agent" for p in tools
                ]
            except (LeashError, OSError) as error:
                reasons = [f"the agent's processes cannot be read: {error}"]
        holds = [Hold(HoldKind.PROCESS, reason) for reason in reasons]
        if holds:
            self._start_polling()
        if self.has_turn:  # nothing expires: a schedule that is due waits for the turn's end
            self._process_holds = holds
            return
        now_ms = get_epoch_ms()
        schedules = {key: x for key, x in self._schedules.items() if x.last_run_ms > now_ms}
        if set(self._process_holds) - set(holds) or len(schedules) < len(self._schedules):
            self._extend_update_hold(FOLLOW_UP_SECONDS)
        self._process_holds, self._schedules = holds, schedules
        if schedules or self.is_agent_active:
            self._start_polling()
        if not (holds or self._request_holds or self.is_agent_active):
            self._open_call_ids.clear()
            self._background_call_ids.clear()
        self.report_change()

    def record_turn_start(self) -> None:
        self._has_task_in_turn = bool(self._process_holds or self.running_subagent_ids)
        self.reset_background_work()

    def record_turn_end(self) -> None:
        if self._has_task_in_turn:
            self._follow_up_deadline = time.monotonic() + FOLLOW_UP_SECONDS
        self._extend_update_hold(self._follow_up_deadline - time.monotonic())  # also an earlier one
        self._start_polling()

    def reset_background_work(self) -> None:
        """Stop polling, and forget the agent's work between turns."""
        if self._polling_task:
            self._polling_task.cancel()
        self._polling_task, self._active_until_time = None, 0
        self._background_call_ids.clear()

    def close(self) -> None:
        """For an agent that has exited. A `refresh` that is in progress may poll once more."""
        self.reset_background_work()
        self._process_holds = []
        for state in (self._schedules, self._open_call_ids, self.running_subagent_ids):
            state.clear()

    async def wait_for_replay(self) -> None:
        """An agent may still be replaying its history after it has answered `session/load`."""
        await wait_with_timeout(self.wait_for_quiescence(), _REPLAY_TIMEOUT_SECONDS)

    async def wait_for_quiescence(self, quiet_seconds: float = _QUIET_SECONDS) -> None:
        """Wait until `quiet_seconds` pass with no update, counting from now at the earliest."""
        remaining_seconds = quiet_seconds
        while remaining_seconds > 0:
            await asyncio.sleep(remaining_seconds)
            remaining_seconds = self._last_update_time + quiet_seconds - time.monotonic()

    async def wait_until_stopped(self) -> None:
        """Wait until a cancelled agent is quiescent, and its tool calls between turns are over."""
        await self.wait_for_quiescence(_STOPPED_AFTER_SECONDS)
        while self._background_call_ids:
            await self.wait_for_quiescence(_STOPPED_AFTER_SECONDS)

    async def wait_for_subagent(self, session_id: str) -> None:
        while session_id in self.running_subagent_ids:
            await asyncio.sleep(_STOPPED_AFTER_SECONDS)

    def _list_background_holds(self) -> list[Hold]:
        terminal_ids = islice(self.terminal_ids, _MAX_LISTED_IDS)
        subagent_ids = islice(self.running_subagent_ids, _MAX_LISTED_IDS)
        reasons = {
            HoldKind.TERMINAL: [f"terminal {x[:80]} is not released" for x in terminal_ids],
            HoldKind.SUBAGENT: [f"subagent {x[:80]} is running" for x in subagent_ids],
            HoldKind.SCHEDULE: [
                f"the agent has scheduled a prompt with {name}"
                for name in {schedule.tool_name for schedule in self._schedules.values()}
            ],
        }
        return [
            *dict.fromkeys(self._request_holds),
            *self._process_holds,
            *(Hold(kind, reason) for kind in reasons for reason in sorted(reasons[kind])),
            *([_UPDATE_HOLD] if self.is_agent_active else []),
        ]

    def _extend_update_hold(self, duration_seconds: float) -> None:
        self._active_until_time = max(self._active_until_time, time.monotonic() + duration_seconds)

    def _start_polling(self) -> None:
        if not self._polling_task:
            self._polling_task = spawn_task(self._poll_while_held())

    async def _poll_while_held(self) -> None:
        interval_seconds = _MIN_SCAN_INTERVAL_SECONDS
        while True:
            active_seconds = self._active_until_time - time.monotonic()
            await asyncio.sleep(
                active_seconds if 0 < active_seconds < interval_seconds else interval_seconds
            )
            was_active = self.is_agent_active  # if so, one more scan must follow its expiry
            await self.refresh()
            if not (was_active or self.is_agent_active or self._process_holds or self._schedules):
                break
            interval_seconds = min(2 * interval_seconds, _MAX_SCAN_INTERVAL_SECONDS)
        self._polling_task = None
