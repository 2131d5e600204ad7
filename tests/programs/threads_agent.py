"""Usage: threads_agent.py DIRECTORY

A fast-starting ACP agent with many sessions. Like the real ones, it saves a session in DIRECTORY at
its first turn, forgets the mode at a resume, and gives its tools the session's id. Each received
message is appended to DIRECTORY/traffic. A prompt is a command; see `run_turn`.
"""

import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path

DIRECTORY = Path(sys.argv[1])
MODES = [{"id": name, "name": name} for name in ("auto", "ask", "plan")]
sessions, output_lock = {}, threading.Lock()


class RpcError(Exception):
    pass


class Session:
    def __init__(self, session_id, params, history):
        self.id, self.params, self.history = session_id, params, history
        self.mode, self.model, self.cancelled = "auto", "small", threading.Event()
        sessions[session_id] = self

    def describe_settings(self):
        choices = [{"value": name, "name": name} for name in ("small", "large")]
        model = {"id": "model", "name": "Model", "type": "select", "options": choices}
        return {
            "modes": {"currentModeId": self.mode, "availableModes": MODES},
            "configOptions": [model | {"currentValue": self.model}],
        }

    def send_update(self, **update):
        send_message(method="session/update", params={"sessionId": self.id, "update": update})

    def send_text(self, text):
        content = {"type": "text", "text": str(text)}
        self.send_update(sessionUpdate="agent_message_chunk", content=content)


def send_message(**message):
    with output_lock:
        sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        sys.stdout.buffer.flush()


def run_turn(session, text):
    session.history.append(text)
    (draft := DIRECTORY / f"draft-{uuid.uuid4()}").write_text(json.dumps(session.history))
    draft.replace(DIRECTORY / session.id)
    match text.split(" ", 1):
        case ["sh" | "start" as command, script]:  # replies with the first line of its output
            environment = os.environ | {"AGENT_THREAD_ID": session.id}
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
            shell = subprocess.Popen(
                script, shell=True, env=environment, start_new_session=True, **options
            )
            with shell.stdout:
                first_line = shell.stdout.readline().strip()
            (reaper := threading.Thread(target=shell.wait, daemon=True)).start()
            if command == "sh":  # `start` leaves it running, attached to the agent
                reaper.join()
            session.send_text(first_line)
        case ["update", update]:
            session.send_update(**json.loads(update))
        case ["stream", chunk_count]:
            for index in range(int(chunk_count)):
                session.send_text(f"{index} ")
        case ["hold"]:
            session.send_text("holding")
            session.cancelled.wait()
        case ["state"]:
            names = "id", "mode", "model", "history", "params"
            session.send_text(json.dumps({name: getattr(session, name) for name in names}))
        case ["pid"]:
            session.send_text(os.getpid())
        case ["exit", status]:
            print("exiting, as asked", file=sys.stderr, flush=True)
            os._exit(int(status))
        case _:
            session.send_text(text)
    return {"stopReason": "cancelled" if session.cancelled.is_set() else "end_turn"}


def handle_request(method, params):
    session_id = params.get("sessionId", "")
    session = sessions.get(session_id)
    match method:
        case "initialize":
            offered = {name: {} for name in ("close", "resume", "delete")}
            capabilities = {"loadSession": True, "sessionCapabilities": offered}
            return {"protocolVersion": 1, "agentCapabilities": capabilities}
        case "session/new":
            session = Session(str(uuid.uuid4()), params, [])
            return {"sessionId": session.id, **session.describe_settings()}
        case "session/load" | "session/resume" if session or (DIRECTORY / session_id).is_file():
            if not session:
                history = json.loads((DIRECTORY / session_id).read_text())
                session = Session(session_id, params, history)
            for text in session.history if method == "session/load" else ():
                session.send_text(text)
            return session.describe_settings()
        case "session/delete":
            sessions.pop(session_id, None)
            return (DIRECTORY / session_id).unlink(missing_ok=True) or {}
        case _ if not session_id:
            return {"method": method, "params": params}
        case _ if not session:
            raise RpcError(-32002, f"Resource not found: {session_id}")
        case "session/close":
            return sessions.pop(session_id).cancelled.set() or {}
        case "session/prompt":
            return run_turn(session, params["prompt"][0]["text"])
        case "session/set_mode":
            session.mode = params["modeId"]
            return {}
        case "session/set_config_option":
            session.model = params["value"]
            return {"configOptions": session.describe_settings()["configOptions"]}
    raise RpcError(-32601, "Method not found")


def answer_request(request):
    try:
        result = handle_request(request["method"], request.get("params") or {})
        send_message(id=request["id"], result=result)
    except RpcError as error:
        send_message(
            id=request["id"], error=dict(zip(("code", "message"), error.args, strict=True))
        )


with open(DIRECTORY / "traffic", "ab", buffering=0) as traffic:
    for line in sys.stdin.buffer:
        traffic.write(line)
        message = json.loads(line)
        target = sessions.get((message.get("params") or {}).get("sessionId"))
        if "id" in message:
            if target and message["method"] == "session/prompt":
                target.cancelled.clear()
            threading.Thread(target=answer_request, args=[message], daemon=True).start()
        elif target and message["method"] == "session/cancel":
            target.cancelled.set()
os._exit(0)
