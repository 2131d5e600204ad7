"""A fast-starting ACP agent with configurable faults.

Its arguments are flags that select capabilities and faults. A prompt is a command; see
`handle_prompt`. The method of each received message is appended to the file $JOURNAL, and the whole
message to the file $TRAFFIC.
"""

import json
import os
import sys
import time

FLAGS = sys.argv[1:]
ENSURE_ASCII = "utf8" not in FLAGS
blocked_request_id = current_session_id = None
request_methods = {"ask": "session/request_permission"}  # by request id
settings = {"mode": "code", "model": "small", "fast": False}
logged_in = False
children = []


def send_message(**message):
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=ENSURE_ASCII) + "\n")


def send_update(update, session=None):
    send_message(
        method="session/update",
        params={"sessionId": session or current_session_id, "update": update},
    )


def send_text(text, session=None, **fields):
    content = {"type": "text", "text": text}
    send_update({"sessionUpdate": "agent_message_chunk", "content": content, **fields}, session)


def call_client(method, params):
    """Send a request to the client, and return the response."""
    request_methods[name := f"call {len(request_methods)}"] = method
    send_message(id=name, method=method, params={"sessionId": current_session_id} | params)
    return wait_for_message(lambda message: message.get("id") == name)


def wait_for_message(predicate):
    for message in read_messages():
        if predicate(message):
            return message
        handle_message(message)
    sys.exit()


def run_steps(request_id, steps):
    """Execute the prompt `do STEPS`, where STEPS is a JSON list."""
    for step in steps:
        match step:
            case ["say", text, *message_id]:
                send_text(text, **dict(zip(["messageId"], message_id, strict=False)))
            case ["report", update, *session]:
                send_update(update, *session)
            case ["notify", method, params]:
                send_message(method=method, params=params)
            case ["call", method, params]:
                response = call_client(method, params)
                send_text(json.dumps(response.get("result") or response.get("error")))
            case ["write", line]:
                sys.stdout.write(line.replace("ID", str(request_id)) + "\n")
            case ["answer", *result]:
                send_message(
                    id=request_id, result=result[0] if result else {"stopReason": "end_turn"}
                )
            case ["fail", code]:
                send_message(id=request_id, error={"code": code, "message": "No"})
            case ["await", method]:
                message = wait_for_message(lambda x, method=method: x.get("method") == method)
                request_id = message.get("id", request_id)
            case ["exit"]:
                sys.exit(1)
            case ["pause", seconds]:
                sys.stdout.flush()
                time.sleep(seconds)


def build_config_options():
    def describe_option(name):
        if isinstance(settings[name], bool):
            return {"type": "boolean"}
        return {"type": "select", "options": [{"value": x, "name": x} for x in ("small", "large")]}

    names = "model", "fast"
    return [{"id": x, "name": x, "currentValue": settings[x]} | describe_option(x) for x in names]


def build_session_state():
    modes = [{"id": name, "name": name} for name in ("code", "plan")]
    modes = {"currentModeId": settings["mode"], "availableModes": modes}
    return {"modes": modes, "configOptions": build_config_options()}


def request_permission(session):
    options = [
        {"optionId": "yes", "name": "Yes", "kind": "allow_once"},
        {"optionId": "no", "name": "No", "kind": "reject_once"},
    ]
    params = {"sessionId": session, "toolCall": {"toolCallId": "t"}, "options": options}
    send_message(id="ask", method="session/request_permission", params=params)


def handle_prompt(request_id, session, words):
    global blocked_request_id
    match words:
        case ["stream", count]:
            for number in range(int(count)):
                send_text(f"{number} ")
        case ["big", size, *letter]:
            send_text((letter[0] if letter else "x") * int(size))
        case ["twice", size]:
            send_text("x" * int(size))
            send_text("x" * int(size))
        case ["do", *steps]:
            return run_steps(request_id, json.loads(" ".join(steps)))
        case ["settings"]:
            send_text(" ".join(map(str, settings.values())))
        case ["hold"] | ["ask"]:
            blocked_request_id = request_id
            return send_text("holding") if words == ["hold"] else request_permission(session)
        case ["crash"]:
            print("simulated crash", file=sys.stderr, flush=True)
            os._exit(3)
        case ["fail"]:
            return send_message(
                id=request_id, error={"code": -32003, "message": "No", "data": {"a": 1}}
            )
        case ["late"]:
            return run_steps(
                request_id, [["say", "early"], ["answer"], ["pause", 0.02], ["say", "late"]]
            )
        case ["flood"]:
            sys.stderr.write("noise\n" * 10_000_000)
        case ["malformed"]:
            send_text("another session's", "other")
            sys.stdout.write("no newline")
            return send_message(
                id=request_id, result={"stopReason": "end_turn", "cost": float("nan")}
            )
        case ["stream-and-exit"]:  # exceeds the controller's buffer; the rest stays in the pipe
            import fcntl

            fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20)
            handle_prompt(request_id, session, ["stream", "1800"])
            sys.exit()
        case ["split"]:
            send_text("\ud83d")
            send_text("\ude00")
        case ["pid"]:
            send_text(str(os.getpid()))
        case ["env", name]:
            send_text(f"{os.environ.get(name)} in {os.getcwd()}")
        case ["popen", stdin, *command]:  # in the agent's own POSIX session
            import subprocess

            children.append(subprocess.Popen(command, stdin=getattr(subprocess, stdin, None)))
        case ["spawn", *command] if os.name == "nt":
            import subprocess

            null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(command, creationflags=subprocess.DETACHED_PROCESS, **null_streams)
        case ["spawn", *command]:
            null_streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
            os.posix_spawnp("setsid", ["setsid", *command], os.environ, file_actions=null_streams)
        case [_, *_]:
            send_text(" ".join(words))
    return send_message(id=request_id, result={"stopReason": "end_turn"})


def handle_message(message):
    global blocked_request_id, current_session_id, logged_in
    request_id, params = message.get("id"), message.get("params", {})
    current_session_id = params.get("sessionId", current_session_id)
    settings.update((x["configId"], x["value"]) for x in params.get("configOptions", ()))
    saved_ids = os.environ.get("SAVED_SESSIONS", "").split()
    match message.get("method"):
        case "initialize":
            optional_methods = ("resume", "close", "delete", "list", "fork", "status", "options")
            optional_methods += ("additionalDirectories", "systemPrompt")
            capabilities = {
                "loadSession": "noload" not in FLAGS,
                "sessionCapabilities": {name: {} for name in optional_methods if name in FLAGS},
                "promptCapabilities": {"image": "image" in FLAGS},
                "mcpCapabilities": {"http": "http" in FLAGS},
            }
            agent_details = {
                "agentCapabilities": capabilities,
                "agentInfo": {"name": os.environ.get("AGENT_NAME", "instant"), "odd": 1},
            }
            agent_details["authMethods"] = [{"id": "key", "name": "Key"}] * ("login" in FLAGS)
            if "terminal-login" in FLAGS:
                agent_details["authMethods"] = [{"id": "tui", "name": "TUI", "type": "terminal"}]
            send_message(
                id=request_id,
                result={"protocolVersion": 99 if "future" in FLAGS else 1} | agent_details,
            )
        case "authenticate":
            logged_in = True
            send_message(id=request_id, result={})
        case "session/new" | "session/load" if {"auth", "login"} & {*FLAGS} and not logged_in:
            send_message(
                id=request_id, error={"code": -32000, "message": "Log in", "data": {"how": "so"}}
            )
        case "session/new":
            send_message(
                id=request_id, result={"sessionId": os.urandom(8).hex()} | build_session_state()
            )
        case "session/resume" if "resume-fails" in FLAGS:
            send_message(id=request_id, error={"code": -32603, "message": "No"})
        case "session/load" if "load-hangs" in FLAGS:
            pass
        case "session/load" if "load-not-found" in FLAGS:
            send_message(id=request_id, error={"code": -32002, "message": "Resource not found"})
        case "session/load" if "LOAD_ERROR" in os.environ:
            send_message(id=request_id, error=json.loads(os.environ["LOAD_ERROR"]))
        case "session/load":
            send_text("replayed")
            send_message(id=request_id, result=build_session_state())
            run_steps(None, [["pause", 0.02], ["say", "replayed"]] * 3 * ("late-replay" in FLAGS))
        case "session/set_mode" if params["modeId"] not in ("code", "plan"):
            send_message(id=request_id, error={"code": -32602, "message": "No such mode"})
        case "session/set_mode":
            settings["mode"] = params["modeId"]
            send_message(id=request_id, result={})
        case "session/set_config_option" if "exit-on-option" in FLAGS:
            sys.exit(1)
        case "session/set_config_option":
            settings[params["configId"]] = params["value"]
            send_message(id=request_id, result={"configOptions": build_config_options()})
        case "session/list":  # one session on each page
            index = int(params.get("cursor", 0))
            page = {"sessions": [{"sessionId": x, "cwd": "/"} for x in saved_ids[index:][:1]]}
            page |= {"nextCursor": str(index + 1)} if saved_ids[index + 1 :] else {}
            send_message(id=request_id, result=page)
        case "session/status" if params["sessionId"] not in saved_ids:
            send_message(id=request_id, error={"code": -32002, "message": "Resource not found"})
        case "_popen":
            handle_prompt(request_id, None, ["popen", "PIPE", *params["command"]])
        case "_never":
            pass
        case "_echo":
            send_message(id=request_id, result=[params])
        case "_call":  # lets a test issue one agent-to-client request
            response = call_client(params["method"], params["params"])
            send_message(
                id=request_id, **{k: v for k, v in response.items() if k in ("result", "error")}
            )
        case "session/prompt":
            text = " ".join(block.get("text", "") for block in params["prompt"])
            handle_prompt(request_id, params["sessionId"], text.split())
        case "session/cancel":
            if blocked_request_id is not None and "ignore-cancel" not in FLAGS:
                send_message(id=blocked_request_id, result={"stopReason": "cancelled"})
                blocked_request_id = None
        case None if blocked_request_id is not None:
            outcome = message["result"]["outcome"]
            send_text(outcome.get("optionId", outcome["outcome"]))
            send_message(id=blocked_request_id, result={"stopReason": "end_turn"})
            blocked_request_id = None
        case _ if "method" in message and request_id is not None:
            send_message(id=request_id, result={})


def log_method(method):
    if "JOURNAL" in os.environ:
        with open(os.environ["JOURNAL"], "a") as method_log:
            print(method, file=method_log)


def read_messages():
    sys.stdout.flush()
    for line in sys.stdin:
        message = json.loads(line)
        log_method(message.get("method"))
        if "TRAFFIC" in os.environ:
            with open(os.environ["TRAFFIC"], "ab", buffering=0) as message_log:
                entry = [message.get("method") or request_methods.get(message["id"]), message]
                message_log.write(json.dumps(entry).encode() + b"\n")
        yield message
        sys.stdout.flush()


if "banner" in FLAGS:
    print("Welcome!\n[1, 2]\n{}")
if "ignore-term" in FLAGS:
    import signal

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.reconfigure(encoding="utf-8")
sys.stdout.reconfigure(encoding="utf-8")
for received in read_messages():
    handle_message(received)
log_method("EOF")
if "ignore-term" in FLAGS:
    time.sleep(120)
