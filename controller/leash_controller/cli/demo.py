"""`acp-leash demo`: an agent leaves daemons, its owner is killed, and we look at what is left."""

import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from typing import Any

from leash_launcher import State
from leash_wrapper import LeashError, system
from leash_wrapper.model.table import Process

from ..reaping import reaper
from ..reaping.costs import Costs
from ..reaping.verify import Verdict
from . import display

_KEY = "agent:toy:acp:demo"
_OURSELVES = [sys.executable, "-m", "leash_controller"]


def main(options: Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="acp-leash-demo-") as folder, State(folder) as state:
        serve = [*_OURSELVES, "serve", "--state-dir", folder, "--log-level", "warning"]
        with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            print(f"1. An owner (acp-leash serve, PID {owner.pid}) starts the toy agent.")
            _call(owner, "ensureSession", agentId="toy", command=[*_OURSELVES, "agent"])
            print("2. The agent leaves three daemons, each in a session of its own. Two ignore")
            print("   SIGTERM, and one of those has cleared its environment.")
            _call(owner, "runTurn", text="daemons")
            _call(owner, "runTurn", text="hold")
            print("3. In the middle of its next turn, `acp-leash ps` shows:\n")
            [(lease, verdict)] = judged = reaper.inspect(state, state.store.unended())
            print("".join(f"   {text}\n" for text in display.leases_text(judged, Costs(judged))))
            print("4. The owner gets SIGKILL, so it cleans up nothing.")
            owner.kill()
            left = _watch(verdict, lease.grace + 4)
        lease = state.store.get(lease.lease_id) or lease
        print(f"5. Still running: {len(left) or 'nothing'}.", end=" ")
        print(f"The lease is {lease.state}: {lease.report.cause}.")
    return 1 if left else 0


def _call(owner: subprocess.Popen[bytes], method: str, **params: Any) -> None:
    """Send a request, and wait for its answer or for the agent to say that it is holding."""
    assert owner.stdin and owner.stdout
    request = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": method,
        "params": {"sessionKey": _KEY, **params},
    }
    owner.stdin.write(json.dumps(request).encode() + b"\n")
    owner.stdin.flush()
    for message in map(json.loads, owner.stdout):
        if "error" in message:
            raise LeashError(message["error"]["message"])
        if "result" in message or params.get("text") == "hold":
            return
    raise LeashError("acp-leash serve ended early")


def _watch(verdict: Verdict, seconds: float) -> list[Process]:
    view, start = system.processes(), time.monotonic()
    left = verdict.wrapper + verdict.tree.ours
    while left and (elapsed := time.monotonic() - start) < seconds:
        for process in list(left):
            now = view.read(process.pid)
            if not now or now.identity != process.identity or now.state == "dead":
                print(f"   {elapsed * 1000:5.0f} ms  {display.label(process, verdict)} has gone")
                left.remove(process)
        time.sleep(0.001)
    return left
