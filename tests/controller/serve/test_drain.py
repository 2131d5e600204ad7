"""`drain_timeout` is how long running turns may take at shutdown."""

import asyncio
import json
import signal

import pytest

from leash_controller import Controller
from support import TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway, RpcError
from support.processes import wait_until
from support.sessions import SESSION_KEY, build_steps_prompt, start_blocking_turn

MOCK_AGENT = build_agent_command()


@pytest.fixture
def gateway(leash):
    with Gateway(leash.state_directory, "--drain-timeout", "3600") as gateway:
        gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
        yield gateway


def send_sigterm(gateway):
    """Return once `serve` refuses new work."""

    def is_refused():
        try:
            return not gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
        except RpcError as error:
            return error.kind == "not_running"

    gateway.process.send_signal(signal.SIGTERM)
    wait_until(is_refused)


@pytest.mark.posix_only("sends or handles signals")
def test_turn_completes_after_sigterm(gateway):
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="ask")
    request = gateway.read_notification()
    send_sigterm(gateway)
    result = {"outcome": {"outcome": "selected", "optionId": "yes"}}
    gateway.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode())
    assert gateway.read_response(turn_id) == {"stopReason": "end_turn", "text": "yes"}
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0


def test_turn_completes_after_eof(gateway):
    prompt = build_steps_prompt(["pause", 2.5], ["answer"])  # longer than the default
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
    gateway.process.stdin.close()
    assert gateway.read_response(turn_id)["stopReason"] == "end_turn"
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.posix_only("sends or handles signals")
@pytest.mark.parametrize("interruption", ["second signal", "stdout closed"])
def test_drain_is_interrupted(gateway, interruption):
    gateway.send("runTurn", sessionKey=SESSION_KEY, text="hold")
    gateway.read_notification()
    send_sigterm(gateway)
    if interruption == "second signal":
        gateway.process.send_signal(signal.SIGTERM)
    else:
        gateway.process.stdout.close()
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0


async def test_controller_waits_for_accepted_turns_until_the_timeout(updates):
    async with Controller(drain_timeout=3600) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        prompts = build_steps_prompt(["pause", 0.2], ["answer"]), "queued"
        turns = asyncio.gather(*(controller.run_turn(SESSION_KEY, x) for x in prompts))
        await asyncio.sleep(0)
    assert [turn.stop_reason for turn in await turns] == ["end_turn"] * 2
    async with Controller(on_update=updates, drain_timeout=0.1) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
        turn = await start_blocking_turn(controller, updates)
    assert (await turn).stop_reason == "cancelled"
