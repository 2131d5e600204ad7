"""Each accepted prompt runs once or fails for a reason, and is stored, in any interleaving.

A scenario makes calls on real agents and records them. The checks then compare the record with
what the agents received and with the history. They hold for every schedule, so under any load.
"""

import asyncio
import itertools
import json
import math
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from leash_controller import Access, Controller, ControllerError
from leash_controller.concurrency import wait_with_timeout
from leash_launcher import State
from support import TIMEOUT_SECONDS, build_agent_command
from support.processes import wait_until
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY, build_steps_prompt

pytestmark = pytest.mark.posix_only("starts about a hundred agents, which is too slow under Wine")

ERROR_CODES = {"lose_session": -32002, "fail": -32603}
PROMPT_STEPS = {
    "answer": [["answer"]],
    "answer_and_exit": [["answer"], ["exit"]],
    "crash": [["exit"]],
    "await_cancel": [["await", "session/cancel"], ["answer", {"stopReason": "cancelled"}]],
    "ignore_cancel": [],
    **{name: [["fail", code]] for name, code in ERROR_CODES.items()},
}
TIMEOUT_KINDS = "turn_timeout", "inactivity_timeout"
TURN_TIMEOUT_SECONDS = 0.15
POLL_INTERVAL_SECONDS = 0.003

actions = st.sampled_from(
    [*PROMPT_STEPS, *["answer", "cancel", "ensure"] * 2, "cancel_caller", "close"]
)
keys = st.sampled_from([SESSION_KEY] * 5 + [OTHER_SESSION_KEY])
# What follows an action: nothing, a delay in seconds, or a condition of `Scenario.wait_after_step`.
waits = st.sampled_from(
    [None, None, None, 0, 0.002, 0.05, "received", "crashed", "one_done", "all_done"]
)
boundary_waits = st.sampled_from(["all_done", "all_done", None])
step_lists = st.builds(
    lambda first_wait, steps, last_wait: [
        ("ensure", SESSION_KEY, first_wait),
        *steps,
        ("answer", SESSION_KEY, last_wait),
    ],
    boundary_waits,
    st.lists(st.tuples(actions, keys, waits), min_size=6, max_size=12),
    boundary_waits,
)
controller_options = st.builds(
    lambda options, timeout_kind: options | dict.fromkeys(timeout_kind, TURN_TIMEOUT_SECONDS),
    st.fixed_dictionaries(
        {
            "cancel_timeout": st.sampled_from([0.05, 0]),
            "idle_timeout": st.sampled_from([None, 0, 0.02]),
            "max_sessions": st.sampled_from([None, 1]),
        }
    ),
    st.sampled_from([(), (), *zip(TIMEOUT_KINDS)]),
)
agent_flags = st.sampled_from([("resume", "close"), ()])
logical_clock = itertools.count()  # advances at each start and end of a call or a wait


@dataclass(eq=False)
class Call:
    """`start` and `end` are values of `logical_clock`. `start` also identifies a prompt."""

    action: str
    key: str
    start: int = field(default_factory=logical_clock.__next__)
    end: float = math.inf
    outcome: object = None
    """The result or the ControllerError. None if the caller was cancelled."""
    is_refused: bool = False
    is_received: bool = False
    duration_seconds: float = field(default=0, repr=False)
    task: asyncio.Task | None = field(default=None, repr=False)

    @property
    def text(self):
        return build_steps_prompt(["say", str(self.start)], *PROMPT_STEPS[self.action])

    @property
    def status(self):
        """A prompt's stop reason or error kind, or None if its caller was cancelled."""
        is_error = isinstance(self.outcome, ControllerError)
        return self.outcome.kind if is_error else self.outcome and self.outcome.stop_reason

    def is_pending_at(self, instant):
        return self.start < instant < self.end


class Scenario:
    """Makes the calls, and records them in `calls`."""

    def __init__(self, directory, options, flags):
        self.directory, self.options, self.calls = directory, options, []
        self.command = build_agent_command(*flags, directory)  # `directory` marks its processes
        self.controller = Controller(directory / "state", **options)
        self._cancelled_hangs, self._followed_hangs = set(), set()

    async def run_steps(self, steps):
        """Calls that are pending after the last step are ended by the controller's exit."""
        async with asyncio.timeout(3 * TIMEOUT_SECONDS):
            async with self.controller:
                for action, key, wait in steps:
                    self.start_action(action, key)
                    if wait is not None:
                        next(logical_clock)
                        await self.wait_after_step(wait, key)
                        next(logical_clock)
                tasks = [call.task for call in self.calls]
                self.calls += [Call("close", key) for key in (SESSION_KEY, OTHER_SESSION_KEY)]
            await asyncio.wait(tasks)
        for task in tasks:
            assert task.cancelled() or not task.exception()

    def start_action(self, action, key):
        match action:
            case "ensure":
                env = {"TRAFFIC": str(self.get_traffic_path(key))}
                self.start_call(
                    Call(action, key),
                    self.controller.ensure_session(key, "a", self.command, env=env),
                )
            case "cancel":
                self.start_call(Call(action, key), self.controller.cancel_turn(key))
            case "close":
                self.start_call(Call(action, key), self.controller.close_session(key))
            case "cancel_caller":
                for prompt in self.list_pending_prompts(key)[-1:]:
                    prompt.task.cancel()
            case _ if self.start_prompt(action, key).is_refused:
                self.start_action("ensure", key)
                self.start_prompt(action, key)

    def start_prompt(self, action, key):
        prompt = Call(action, key)
        self.start_call(prompt, self.controller.run_turn(key, prompt.text))
        prompt.is_refused = prompt.task.done()
        return prompt

    def start_call(self, call, coroutine):
        async def record_outcome():
            start_time = time.monotonic()
            try:
                call.outcome = await coroutine
            except ControllerError as error:
                call.outcome = error
            call.end, call.duration_seconds = next(logical_clock), time.monotonic() - start_time

        self.calls.append(call)
        call.task = asyncio.create_task(record_outcome(), eager_start=True)

    async def wait_after_step(self, wait, key):
        pending = self.list_pending_prompts(key)
        match wait:
            case int() | float():
                await asyncio.sleep(wait)
            case "received" if pending:
                await self.run_until(lambda: pending[-1].is_received or pending[-1].task.done())
            case "crashed" if pending and pending[0].action == "crash":
                # No public event precedes the session's own handling of the exit.
                session = self.controller._pool.sessions.get(key)
                if session and session.agent_session:
                    await wait_with_timeout(session.agent_session.tree.terminating.wait(), 1)
            case "one_done" if pending:
                await self.run_until(pending[0].task.done)
            case "all_done":
                await self.run_until(lambda: all(call.task.done() for call in self.calls))

    async def run_until(self, predicate):
        while not predicate():
            for key in (SESSION_KEY, OTHER_SESSION_KEY):
                self.end_hung_turn(key)
            tasks = [call.task for call in self.calls if not call.task.done()]
            await asyncio.wait(
                tasks, timeout=POLL_INTERVAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for key in (SESSION_KEY, OTHER_SESSION_KEY):
                self.read_received_prompts(key)

    def end_hung_turn(self, key):
        """Do the minimum that must end a hung turn: one cancel, and one turn that waits for it."""
        pending = self.list_pending_prompts(key)
        if not (pending and pending[0].is_received) or self.options.keys() & TIMEOUT_KINDS:
            return
        prompt = pending[0]
        if prompt.action.endswith("_cancel") and prompt not in self._cancelled_hangs:
            self._cancelled_hangs.add(prompt)
            self.start_action("cancel", key)
        is_last = pending == [prompt]
        if prompt.action == "ignore_cancel" and is_last and prompt not in self._followed_hangs:
            self._followed_hangs.add(prompt)
            self.start_prompt("answer", key)

    def list_calls(self, key, *actions):
        return [call for call in self.calls if call.key == key and call.action in actions]

    def has_call_during(self, call, action):
        return any(call.is_pending_at(x.start) for x in self.list_calls(call.key, action))

    def list_pending_prompts(self, key):
        prompts = self.list_calls(key, *PROMPT_STEPS)
        return [x for x in prompts if not (x.task.done() or x.task.cancelling())]

    def get_traffic_path(self, key):
        return self.directory / f"traffic{key[-1]}"

    def read_received_prompts(self, key):
        """Set `is_received`. Return a (Call, ACP session id) pair for each prompt received."""
        (path := self.get_traffic_path(key)).touch()
        prompts = {prompt.text: prompt for prompt in self.list_calls(key, *PROMPT_STEPS)}
        received = []
        for method, message in map(json.loads, path.read_bytes().split(b"\n")[:-1]):
            if method == "session/prompt":
                prompt = prompts[message["params"]["prompt"][0]["text"]]
                prompt.is_received = True
                received.append((prompt, message["params"]["sessionId"]))
        return received

    def may_be_closed(self, key, instant):
        """Whether no successful ensure began between the last close or exit and `instant`."""
        ends = [-1]
        for call in self.list_calls(key, "close", "crash", "answer_and_exit"):
            if call.start < instant and (call.action == "close" or call.is_received):
                is_unobserved = call.action != "close" and call.status != "agent_exited"
                ends.append(math.inf if is_unobserved else call.end)
        return not any(
            max(ends) < call.start < instant
            for call in self.list_calls(key, "ensure")
            if not isinstance(call.outcome, ControllerError)
        )


def check_delivery(scenario, key):
    received = scenario.read_received_prompts(key)
    starts = [prompt.start for prompt, _ in received]
    assert starts == sorted(set(starts)), "a prompt was sent twice, or out of order"
    handles = [call.outcome for call in scenario.list_calls(key, "ensure")]
    session_ids = {x.acp_session_id for x in handles if not isinstance(x, ControllerError)}
    assert len(session_ids | {session_id for _, session_id in received}) <= 1


def check_outcomes(scenario, key):
    """A cancel or an exit explains at most one prompt's outcome."""
    unused_cancels, has_unused_exit = scenario.list_calls(key, "cancel"), False
    for prompt in (prompts := scenario.list_calls(key, *PROMPT_STEPS)):
        outcome, message = prompt.outcome, str(prompt.outcome)
        is_closed = scenario.has_call_during(prompt, "close")
        received_action = prompt.action if prompt.is_received else None
        match prompt.status:
            case _ if prompt.is_refused:
                assert prompt.status == "not_running" and "ensure the session" in message, prompt
                assert scenario.may_be_closed(key, prompt.start), prompt
                assert not prompt.is_received, prompt
            case "end_turn":
                assert received_action in ("answer", "answer_and_exit"), prompt
                assert outcome.text == str(prompt.start), prompt
            case "cancelled" if not (is_closed and received_action == "await_cancel"):
                cancels = [x for x in unused_cancels if prompt.is_pending_at(x.start)]
                assert cancels, prompt
                unused_cancels.remove(cancels[0])
            case "agent_error":
                assert outcome.code == ERROR_CODES.get(received_action), prompt
            case "agent_exited":  # a prompt may be written to an adapter that is about to exit
                assert received_action == "crash" or (has_unused_exit and not received_action), (
                    prompt
                )
                assert "the agent exited" in message, prompt
                has_unused_exit = False
            case "not_running":
                assert is_closed and "was closed" in message, prompt
            case "session_limit":
                assert scenario.options["max_sessions"] and not prompt.is_received, prompt
                assert any(x.key != key and x.start < prompt.end for x in scenario.calls), prompt
                # A session keeps its slot for a turn that waits, unless that turn is cancelled.
                was_waiting = any(x.is_received and x.start + 1 == prompt.start for x in prompts)
                assert not was_waiting or scenario.has_call_during(prompt, "cancel"), prompt
            case "turn_timeout" | "inactivity_timeout" as kind:
                assert prompt.duration_seconds >= scenario.options[kind] and kind in message, prompt
            case status:
                assert status in ("cancelled", None), prompt
        if received_action:
            has_unused_exit = received_action == "answer_and_exit"


def check_other_calls(scenario, key):
    for call in scenario.list_calls(key, "ensure", "cancel", "close"):
        if isinstance(call.outcome, ControllerError):
            is_closed = call.status == "not_running" and scenario.has_call_during(call, "close")
            assert call.action == "ensure" and (is_closed or call.status == "session_limit"), call


def check_history(scenario, key, messages):
    requests, replies = messages[::2], messages[1::2]
    assert [message.role for message in messages] == ["user", "agent"] * len(requests)
    stored = {request.text: reply for request, reply in zip(requests, replies, strict=True)}
    prompts = [x for x in scenario.list_calls(key, *PROMPT_STEPS) if not x.is_refused]
    assert [x.text for x in requests] == [x.text for x in prompts if x.text in stored]
    for prompt in prompts:
        if not (reply := stored.get(prompt.text)):
            assert not prompt.is_received, prompt
            if prompt.status:  # the session's first start must have failed
                assert prompt.status in ("not_running", "session_limit"), prompt
                assert scenario.may_be_closed(key, prompt.start), prompt
        elif prompt.status in ("end_turn", "cancelled"):
            assert (reply.stop_reason, reply.text) == (prompt.status, prompt.outcome.text), prompt
        elif prompt.status in (None, *TIMEOUT_KINDS):  # the agent may still have answered
            assert reply.stop_reason in ("cancelled", "error", "end_turn"), prompt
            assert prompt.is_received or reply.stop_reason != "end_turn", prompt
        else:
            assert reply.stop_reason == "error", prompt


def check_cleanup(scenario):
    def list_processes():
        processes = psutil.process_iter(["cmdline"])
        return [x for x in processes if scenario.command[-1] in (x.info["cmdline"] or ())]

    with State(scenario.directory / "state") as state:
        assert not [lease for lease in state.store.list_all_leases() if lease.is_active]
    wait_until(lambda: not list_processes())


async def read_history(scenario, key):
    async with Controller(scenario.directory / "state") as controller:
        try:
            return await controller.sessions_history(key, Access(key))
        except ControllerError as error:
            assert error.kind == "not_found"  # the session has never started
            return []


def check_scenario(directory, options, flags, steps):
    """Return the scenario's calls."""
    scenario = Scenario(directory, options, flags)
    try:
        asyncio.run(scenario.run_steps(steps))
        check_cleanup(scenario)
        for key in (SESSION_KEY, OTHER_SESSION_KEY):
            check_delivery(scenario, key)
            check_outcomes(scenario, key)
            check_other_calls(scenario, key)
            check_history(scenario, key, asyncio.run(read_history(scenario, key)))
    except Exception as error:
        error.add_note("\n".join(map(repr, scenario.calls)))
        raise
    return scenario.calls


def build_example(*steps, **options):
    """Each step is `ACTION` or `ACTION WAIT`. A leading `other ` selects OTHER_SESSION_KEY."""

    def parse_step(step):
        action, _, wait = step.removeprefix("other ").partition(" ")
        return action, OTHER_SESSION_KEY if step.startswith("other ") else SESSION_KEY, wait or None

    options = {"cancel_timeout": 0.05, "max_sessions": None} | options
    return example(options, ("resume",), [*map(parse_step, ("ensure all_done", *steps))])


@pytest.mark.timeout(600)
def test_each_accepted_prompt_runs_once_or_fails_for_a_reason(tmp_path_factory, caplog):
    status_counts = Counter()

    # Shrinking needs reproducible failures, and a race is not.
    @settings(
        max_examples=16,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(controller_options, agent_flags, step_lists)
    @build_example("crash", "lose_session", "fail", "ignore_cancel", "answer all_done")
    @build_example("ignore_cancel", "answer all_done", turn_timeout=TURN_TIMEOUT_SECONDS)
    @build_example("crash", "answer crashed", "ensure", "answer all_done")
    @build_example("lose_session all_done", "ensure", "answer", "cancel", "answer", "close")
    @build_example("await_cancel received", "answer", "close", "answer all_done")
    @build_example("lose_session", "answer one_done", "other ensure all_done", max_sessions=1)
    def check_example(options, flags, steps):
        caplog.clear()
        calls = check_scenario(tmp_path_factory.mktemp("scenario"), options, flags, steps)
        assert not [record for record in caplog.records if record.levelname == "ERROR"]
        status_counts.update(x.status for x in calls if x.action in PROMPT_STEPS)

    check_example()
    assert status_counts.keys() >= {
        *("end_turn", "cancelled", "agent_error", "agent_exited", "not_running", "turn_timeout")
    }
