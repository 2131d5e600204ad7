"""A blocking ACP client that drives one adapter, with many sessions, as an editor does."""

import json
import subprocess

from . import LEASH
from .gateway import Gateway


def build_proxy_command(adapter_command, *options):
    return [LEASH, "proxy", *map(str, options), "--", *adapter_command]


class Editor(Gateway):
    """`messages` has all that it has read. `notifications` has the agent's unanswered calls.

    `on_request` returns the result for a request of the agent's, or None to leave it unanswered.
    """

    def __init__(self, command, on_request=lambda message: None, **popen_options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._connect(subprocess.Popen(command, **pipes | popen_options))
        self.messages, self._on_request = [], on_request

    def initialize(self, **capabilities):
        return self.call("initialize", protocolVersion=1, clientCapabilities=capabilities)

    def create_session(self, cwd, **params):
        return self.call("session/new", **{"cwd": str(cwd), "mcpServers": []} | params)["sessionId"]

    def send_prompt(self, session_id, text):
        prompt = [{"type": "text", "text": text}]
        return self.send("session/prompt", sessionId=session_id, prompt=prompt)

    def run_prompt(self, session_id, text):
        """Return the text of the reply."""
        start_index = len(self.messages)
        self.read_response(self.send_prompt(session_id, text))
        updates = self.list_updates(session_id, start_index)
        chunks = (x for x in updates if x["sessionUpdate"] == "agent_message_chunk")
        return "".join(chunk["content"]["text"] for chunk in chunks)

    def close_session(self, session_id):
        return self.call("session/close", sessionId=session_id)

    def notify(self, method, /, **params):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode())

    def respond(self, request, result):
        self.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode())

    def list_updates(self, session_id, start_index=0):
        updates = (x for x in self.messages[start_index:] if x.get("method") == "session/update")
        return [x["params"]["update"] for x in updates if x["params"]["sessionId"] == session_id]

    def _dispatch_message(self, message):
        self.messages.append(message)
        is_request = "method" in message and "id" in message
        if is_request and (result := self._on_request(message)) is not None:
            self.respond(message, result)
        else:
            super()._dispatch_message(message)
