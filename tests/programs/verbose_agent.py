"""An ACP agent whose replies are much larger than its prompts.

The first block of a prompt is a JSON list of the arguments of `send_updates`.
"""

import json
import sys


def send_message(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False), flush=True)


def send_updates(kind, text, length, count):
    for index in range(count):
        if kind == "text":
            content = {"type": "text", "text": text * length}
            update = {"sessionUpdate": "agent_message_chunk", "content": content}
        else:
            update = {"sessionUpdate": "tool_call", "toolCallId": str(index)}
            update |= dict.fromkeys(("title", "kind"), text * length)
        send_message(method="session/update", params={"sessionId": "s", "update": update})


RESULTS = {
    "initialize": {
        "protocolVersion": 1,
        "agentCapabilities": {"promptCapabilities": {"image": True}},
    },
    "session/new": {"sessionId": "s"},
    "session/prompt": {"stopReason": "end_turn"},
}
sys.stdin.reconfigure(encoding="utf-8")
sys.stdout.reconfigure(encoding="utf-8")
for request in map(json.loads, sys.stdin):
    if request["method"] == "session/prompt":
        send_updates(*json.loads(request["params"]["prompt"][0]["text"]))
    if "id" in request:
        send_message(id=request["id"], result=RESULTS.get(request["method"], {}))
