"""Lets a test act as both the client and the agent, so that it decides the order of all events."""

import json
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from itertools import count

from . import TIMEOUT_SECONDS, build_program_command
from .editor import build_proxy_command
from .processes import ProcessHandle, wait_until_readable

INITIALIZE_PARAMS = {"protocolVersion": 1, "clientCapabilities": {"terminal": True}, "_meta": {}}
INITIALIZE_RESULT = {
    "protocolVersion": 1,
    "agentCapabilities": {
        "loadSession": True,
        "sessionCapabilities": {"close": {}, "resume": {}, "delete": {}},
    },
}
SESSION_PARAMS = {"cwd": "/", "mcpServers": []}
END_TURN = {"stopReason": "end_turn"}


class Peer:
    """One end of a JSON-RPC connection. Each `expect_` method asserts on the very next message."""

    def __init__(self, input_file, output_file):
        self.input_file, self.output_file = input_file, output_file
        self._buffer, self._request_ids = bytearray(), count()

    def write(self, data):
        self.output_file.write(data)
        self.output_file.flush()

    def read_line(self):
        """Return a line with its newline, or what is left at EOF."""
        searched_bytes = 0
        while (end := self._buffer.find(b"\n", searched_bytes) + 1) == 0:
            searched_bytes = len(self._buffer)
            assert wait_until_readable(self.input_file), f"no line within {TIMEOUT_SECONDS} s"
            if not (chunk := os.read(self.input_file.fileno(), 2**20)):
                end = searched_bytes
                break
            self._buffer += chunk
        line = bytes(self._buffer[:end])
        del self._buffer[:end]
        return line

    def read_message(self):
        return json.loads(self.read_line())

    def send_message(self, **fields):
        self.write(json.dumps(message := {"jsonrpc": "2.0", **fields}).encode() + b"\n")
        return message

    def send_request(self, method, /, **params):
        return self.send_message(id=next(self._request_ids), method=method, params=params)

    def send_notification(self, method, /, **params):
        return self.send_message(method=method, params=params)

    def send_prompt(self, session_id, text="hello"):
        prompt = [{"type": "text", "text": text}]
        return self.send_request("session/prompt", sessionId=session_id, prompt=prompt)

    def send_update(self, session_id, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        return self.send_notification("session/update", sessionId=session_id, update=update)

    def send_result(self, request, /, **result):
        return self.send_message(id=request["id"], result=result)

    def send_error(self, request, code, message):
        return self.send_message(id=request["id"], error={"code": code, "message": message})

    def expect_message(self, expected):
        message = self.read_message()
        assert message == expected, f"{message} is not {expected}"
        return message

    def expect_call(self, method, /, **params):
        """Return the next message, which must have `method` and at least these `params`."""
        message = self.read_message()
        assert message.get("method") == method, f"expected {method}, received {message}"
        assert message["params"] | params == message["params"], f"{message} lacks {params}"
        return message

    def expect_error(self, request):
        """Return the `error` of the next message, which must answer `request`."""
        message = self.read_message()
        assert message.get("id") == request["id"] and "error" in message, message
        return message["error"]

    def is_silent_for(self, seconds):
        return not (self._buffer or wait_until_readable(self.input_file, seconds))

    def expect_eof(self):
        line = self.read_line()
        assert line == b"", f"expected EOF, received {line[:200]}"


class RemoteAgent(Peer):
    """The streams of one `remote_agent.py` process. That process ignores EOF."""

    def __init__(self, connection, stack):
        pid, (stdin_fd, stdout_fd), *_ = socket.recv_fds(connection, 16, 2)
        files = open(stdin_fd, "rb"), open(stdout_fd, "wb")  # noqa: SIM115
        super().__init__(*map(stack.enter_context, files))
        self.process, self._connection = stack.enter_context(ProcessHandle(int(pid))), connection

    def exit(self, status=0):
        with suppress(ConnectionError):  # the proxy terminates an adapter that outlasts its EOF
            self._connection.send(b"%d" % status)
        self.input_file.close()
        self.output_file.close()
        assert self.process.wait_for_exit()


class Connection(ExitStack):
    """A `client`, and the latest `agent` that `acp-leash proxy OPTIONS` has started for it."""

    def __init__(self, *options, build_command=build_proxy_command, **popen_options):
        super().__init__()
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="agent", dir="/tmp"))
        self._server = self.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(address := f"{directory}/socket")
        self._server.listen()
        self._server.settimeout(TIMEOUT_SECONDS)
        command = build_command(build_program_command("remote_agent", address), *options)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = self.enter_context(subprocess.Popen(command, **pipes | popen_options))
        self.callback(self.process.kill)
        self.client = Peer(self.process.stdout, self.process.stdin)

    def accept_agent(self):
        self.agent = RemoteAgent(self.enter_context(self._server.accept()[0]), self)
        return self.agent

    def accept_restarted_agent(self, result=INITIALIZE_RESULT):
        """Accept the next adapter, and answer the `initialize` that the proxy repeats."""
        request = self.accept_agent().expect_call("initialize")
        assert request["params"] == INITIALIZE_PARAMS
        self.agent.send_result(request, **result)
        return self.agent

    def initialize(self, result=INITIALIZE_RESULT):
        """Also open the session "anchor". It has no turn, so it keeps the adapter running."""
        agent, client = self.accept_agent(), self.client
        first = agent.expect_message(client.send_request("initialize", **INITIALIZE_PARAMS))
        second = agent.expect_message(client.send_request("session/new", **SESSION_PARAMS))
        client.expect_message(agent.send_result(first, **result))
        client.expect_message(agent.send_result(second, sessionId="anchor"))

    def complete_request(self, request, /, **result):
        """Assert that the client's `request` is the agent's next message, and answer it."""
        self.agent.expect_message(request)
        self.client.expect_message(self.agent.send_result(request, **result))

    def create_session(self, session_id, **result):
        request = self.client.send_request("session/new", **SESSION_PARAMS)
        self.complete_request(request, sessionId=session_id, **result)

    def close_session(self, session_id):
        self.complete_request(self.client.send_request("session/close", sessionId=session_id))

    def run_turn(self, session_id):
        self.complete_request(self.client.send_prompt(session_id), **END_TURN)

    def answer_proxy(self, method, session_id, /, **result):
        """Answer the agent's next message, which is a request of the proxy's own."""
        self.agent.send_result(self.agent.expect_call(method, sessionId=session_id), **result)

    def synchronize(self):
        """Assert that neither peer has an unread message, and the proxy has read all of theirs."""
        self.complete_request(self.client.send_request("_test/ping"))
