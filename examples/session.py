"""Run one session with the toy agent through the Python API."""

import asyncio
import sys

from leash_controller import Controller

SESSION_KEY = "agent:toy:acp:example"
AGENT_COMMAND = [sys.executable, "-m", "leash_controller", "agent"]


def print_update(session_key, update):
    print("update:", update["content"]["text"])


def allow_request(session_key, request):
    option = next(option for option in request["options"] if option["kind"] == "allow_once")
    return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}


async def main():
    async with Controller(on_update=print_update, on_permission=allow_request) as controller:
        handle = await controller.ensure_session(SESSION_KEY, "toy", AGENT_COMMAND)
        print("lease:", handle.lease_id)
        for prompt in ("stream 3", "ask", "daemons"):
            turn = await controller.run_turn(SESSION_KEY, prompt)
            print("turn:", turn.stop_reason, turn.text)
        closed = await controller.close_session(SESSION_KEY, discard_persistent_state=True)
        print(closed.state, "and ended", len(closed.ended_pids), "daemons")


asyncio.run(main())
