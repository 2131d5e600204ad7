"""A blocking JSON-RPC client of `acp-leash serve`."""

import json
import os
import subprocess

from . import LEASH, TIMEOUT_SECONDS
from .processes import wait_until_readable


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code, self.data = error["code"], error.get("data")
        self.kind = (self.data or {}).get("kind")


class Gateway:
    read_timeout_seconds = TIMEOUT_SECONDS * 3

    def __init__(self, state_directory, *options, **popen_options):
        command = [LEASH, "serve", "--state-dir", str(state_directory), *options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._connect(subprocess.Popen(command, **pipes | popen_options))

    def _connect(self, process):
        self.process = process
        self.notifications, self.events = [], []
        self._responses, self._lines, self._buffer, self._last_id = {}, [], bytearray(), 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.__exit__(None, None, None)

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def read(self):
        while not self._lines:
            if not wait_until_readable(self.process.stdout, self.read_timeout_seconds):
                raise TimeoutError(f"the server wrote nothing for {self.read_timeout_seconds} s")
            chunk = os.read(self.process.stdout.fileno(), 2**20)
            if not chunk:
                raise EOFError("the server closed its stdout")
            self._buffer += chunk
            if b"\n" in chunk:
                self._buffer, *self._lines = reversed(self._buffer.split(b"\n"))
        return json.loads(self._lines.pop())

    def send(self, method, /, **params):
        """Send a request without waiting for the response, and return its id."""
        self._last_id += 1
        request = {"jsonrpc": "2.0", "id": self._last_id, "method": method, "params": params}
        self.write(json.dumps(request).encode())
        return self._last_id

    def has_response(self, request_id):
        """Among the messages that have been read so far."""
        return request_id in self._responses

    def read_response(self, request_id):
        """Return the result of request `request_id`, or raise `RpcError`."""
        while request_id not in self._responses:
            self._dispatch_message(self.read())
        response = self._responses.pop(request_id)
        if "error" in response:
            raise RpcError(response["error"])
        return response["result"]

    def read_notification(self):
        """Return the next notification or request from `serve`, other than `sessionEvent`."""
        while not self.notifications:
            self._dispatch_message(self.read())
        return self.notifications.pop(0)

    def read_event(self, name):
        """Return the next `sessionEvent` called `name`, discarding earlier events."""
        while True:
            while not self.events:
                self._dispatch_message(self.read())
            if (event := self.events.pop(0))["event"] == name:
                return event

    def call(self, method, /, **params):
        return self.read_response(self.send(method, **params))

    def ensure_session(self, session_key, command, **params):
        return self.call(
            "ensureSession", sessionKey=session_key, agentId="a", command=command, **params
        )

    def run_turn(self, session_key, text):
        return self.call("runTurn", sessionKey=session_key, text=text)["text"]

    def _dispatch_message(self, message):
        if message.get("method") == "sessionEvent":
            self.events.append(message["params"])
        elif "method" in message:
            self.notifications.append(message)
        else:
            self._responses[message["id"]] = message
