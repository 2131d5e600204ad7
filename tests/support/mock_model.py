"""A mock model API on loopback, which makes real agents execute real tool calls.

Each `CALL {json}` line of the prompt is one tool call. After the last call the model replies "DONE"
and the tool results. `LATER {json}` calls are made when Claude Code reports that a background task
has finished. The reply to a prompt without calls is "OK".

    with serve_mock_model(tmp_path / "home") as env:  # in a `private` test
        prompt = build_prompt(CLAUDE.build_shell_call("echo hi"))
"""

import fcntl
import json
import os
import re
import socket
import struct
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import IN_PRIVATE_NAMESPACES


@dataclass(frozen=True)
class RealAgent:
    program: str
    shell_tool: str
    command_field: str
    shell_mode: str  # the session mode in which shell calls need no permission request

    def build_shell_call(self, command, **options):
        """Return a shell tool call. Claude accepts `run_in_background=True` in `options`."""
        return {"name": self.shell_tool, "input": {self.command_field: command, **options}}


CLAUDE = RealAgent("claude-agent-acp", "Bash", "command", "default")
CODEX = RealAgent("codex-acp", "exec_command", "cmd", "agent-full-access")

_CODEX_CONFIG = """\
model = "scripted"
model_provider = "scripted"

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "SCRIPTED_MODEL_KEY"
"""


def build_prompt(*calls, later=()):
    lines = [f"CALL {json.dumps(call)}" for call in calls]
    return "\n".join(["Do this.", *lines, *(f"LATER {json.dumps(call)}" for call in later), ""])


@contextmanager
def serve_mock_model(home, claude_settings=None, on_request=lambda request: None):
    """Serve the model, and yield the complete environment for both agents.

    Their configuration is written to `home`. By default it allows shell commands without a
    permission request in a session whose mode is the agent's `shell_mode`. The model calls
    `on_request` with each request's body, on that request's thread, before it responds.
    """
    bring_up_loopback()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.on_request = on_request
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"permissions": {"allow": ["Bash"]}} | (claude_settings or {})
        for path, text in {
            home / ".claude/settings.json": json.dumps(settings),
            home / ".codex/config.toml": _CODEX_CONFIG.format(url=url),
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield build_clean_environment(home) | {
                "ANTHROPIC_BASE_URL": url,
                "ANTHROPIC_API_KEY": "dummy",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "SCRIPTED_MODEL_KEY": "dummy",
                "INITIAL_AGENT_MODE": "agent-full-access",  # read by codex-acp
            }
        finally:
            server.shutdown()


def build_clean_environment(home):
    """Return an environment that inherits only PATH and ACP_LEASH_STATE_DIR."""
    inherited = {name: os.environ[name] for name in ("PATH", "ACP_LEASH_STATE_DIR")}
    return inherited | {"HOME": str(home), "SHELL": "/bin/bash", "LANG": "C.UTF-8"}


def bring_up_loopback():
    """Enable `lo`, which is down in a new network namespace."""
    assert IN_PRIVATE_NAMESPACES, "bring_up_loopback requires the `private` marker"
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def _choose_next_output(events):
    """Return the next tool call or the final text, given the (kind, text) `events` so far."""
    calls, results, later = [], [], []
    for kind, text in events:
        if kind == "result":
            results.append(text)
        elif kind == "answer":
            calls, results = [], []
        elif "<task-notification>" in text and later:
            calls, results, later = later, [], []
        elif new_calls := _parse_calls("CALL", text):
            calls, results, later = new_calls, [], later + _parse_calls("LATER", text)
    if len(results) < len(calls):
        return calls[len(results)]
    return "DONE " + " | ".join(results) if calls else "OK"


def _parse_calls(keyword, text):
    return [json.loads(call) for call in re.findall(rf"^{keyword} (\{{.*\}})$", text, re.M)]


def _extract_text(content):
    if isinstance(content, str):
        return content
    return "\n".join(block.get("text", "") for block in content or [])


def _generate_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


def _parse_anthropic_events(messages):
    for message in messages:
        blocks = message["content"]
        if isinstance(blocks, str):
            blocks = [{"type": "text", "text": blocks}]
        if message["role"] == "assistant":
            if all(block["type"] != "tool_use" for block in blocks):
                yield "answer", ""
            continue
        for block in blocks:
            if block["type"] == "tool_result":
                yield "result", _extract_text(block.get("content"))
            elif block["type"] == "text":
                yield "user", block["text"]


def _build_anthropic_response(request):
    message = {
        "id": _generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": 100, "output_tokens": 1},
    }
    if not request.get("stream"):
        return message | {"content": [{"type": "text", "text": "OK"}], "stop_reason": "end_turn"}
    is_auxiliary = not request.get("tools")  # for example, title generation
    output = (
        "OK" if is_auxiliary else _choose_next_output(_parse_anthropic_events(request["messages"]))
    )
    if isinstance(output, str):
        block, stop_reason = {"type": "text", "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": output}
    else:
        block = {
            "type": "tool_use",
            "id": _generate_id("toolu"),
            "name": output["name"],
            "input": {},
        }
        delta = {"type": "input_json_delta", "partial_json": json.dumps(output["input"])}
        stop_reason = "tool_use"
    usage = {"output_tokens": 20}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def _parse_openai_events(items):
    for item in items:
        if item.get("type", "").endswith("_output"):
            yield "result", _extract_text(item.get("output"))
        elif item.get("role") == "user":
            yield "user", _extract_text(item["content"])
        elif item.get("role") == "assistant":
            yield "answer", ""


def _build_openai_response(request):
    output, response = (
        _choose_next_output(_parse_openai_events(request["input"])),
        {"id": _generate_id("resp")},
    )
    stream = [{"type": "response.created", "response": response}]
    if isinstance(output, str):
        item = {"type": "message", "id": _generate_id("msg"), "role": "assistant", "content": []}
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        stream.append({"type": "response.output_item.added", "output_index": 0, "item": item})
        stream.append({"type": "response.output_text.delta", "delta": output, **position})
        item = item | {"content": [{"type": "output_text", "text": output}]}
    else:
        item = {"type": "function_call", "id": _generate_id("fc"), "call_id": _generate_id("call")}
        item |= {"name": output["name"], "arguments": json.dumps(output["input"])}
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    return [
        *stream,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]


_ROUTES = {"/v1/messages": _build_anthropic_response, "/v1/responses": _build_openai_response}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.on_request(request)
        route = _ROUTES.get(self.path.partition("?")[0])
        self._send_body(route(request) if route else {"input_tokens": 100})

    def do_GET(self):
        self._send_body({})

    def do_HEAD(self):
        self._send_body({})

    def _send_body(self, payload):
        kind, body = "application/json", json.dumps(payload)
        if isinstance(payload, list):
            kind = "text/event-stream"
            body = "".join(f"event: {x['type']}\ndata: {json.dumps(x)}\n\n" for x in payload)
        with suppress(ConnectionError):  # tests kill agents during requests
            self.send_response(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
