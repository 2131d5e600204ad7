"""Each peer receives the same bytes through the proxy as without it."""

__lazy_modules__ = ["acp.meta"]

import json
import os
import re
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from acp.meta import AGENT_METHODS, CLIENT_METHODS, PROTOCOL_METHODS

from support.editor import Editor, build_proxy_command
from support.gateway import RpcError
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.remote_agent import END_TURN, INITIALIZE_RESULT, SESSION_PARAMS

MIB = 2**20
CLIENT, AGENT = "client", "agent"
ODD_VALUES = (
    b'[1.0, 1E400, -0, 123456789012345678901234567890, 0.10000000000000000001, NaN, -Infinity, "'
    + "\u2028\u2029é😀".encode()
    + b'\xff\xc3 \\ud800 \\u00e9 \\/", {"a": 1, "a": 2}]'
)
NON_MESSAGES = [
    *(b"", b" \t", b"\r", b"Listening on stdio", b"\x00\xff\x1b[0m", b'{"jsonrpc": "2.0", "id"'),
    *(b"null", b"42", b'"text"', b"{}", b"[]", b"[" * 100_000),
    b'[{"jsonrpc":"2.0","id":900,"method":"session/list"},{"jsonrpc":"2.0","method":"_a"}]',
    b'{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}',
    b'{"jsonrpc":"2.0","id":"never requested","result":{}}',
    b'{"id":[1],"method":7,"params":"text"}',
    b'{"method":"session/update","params":{"sessionId":["a"],"update":7}}',
    b'{"method":"session/update","params":{"sessionId":"one","update":{"sessionUpdate":{}}}}',
    b'{"method":"$/cancel_request","params":{"requestId":{}}}',
    b'\xef\xbb\xbf{"jsonrpc":"2.0","method":"_after/bom"}',
]


class Script:
    """`steps` has each line and its sender. No line is encoded as the proxy would encode it."""

    def __init__(self):
        self.steps, self.methods = [], set()

    def add_message(self, sender, **fields):
        self.methods.add((sender, fields.get("method")))
        members = json.dumps(dict(reversed(fields.items())), separators=(" ,\t", " : "))[1:-1]
        line = b' {"x-unknown":%s, %s,"jsonrpc":"2.0"} \r\n' % (ODD_VALUES, members.encode())
        self.steps.append((sender, line))

    def add_call(self, sender, method, params=None, /, **result):
        request_id = len(self.steps)
        self.add_message(sender, id=request_id, method=method, params=params)
        self.add_message(AGENT if sender == CLIENT else CLIENT, id=request_id, result=result)

    def add_update(self, session_id, kind, /, **fields):
        params = {"sessionId": session_id, "update": {"sessionUpdate": kind, **fields}}
        self.add_message(AGENT, method="session/update", params=params)


def build_script():
    script, one = Script(), {"sessionId": "one", "_meta": {"vendor": [None]}}
    add_message, add_call = script.add_message, script.add_call
    script.steps.append((AGENT, b"A banner, before any request\n"))
    add_call(CLIENT, "initialize", {"protocolVersion": 1}, **INITIALIZE_RESULT)
    add_message(CLIENT, id=0, method="session/new", params=SESSION_PARAMS)
    add_message(AGENT, id=0, error={"code": -32000, "message": "Authentication required"})
    add_call(CLIENT, "authenticate", {"methodId": "key"})
    for method in ("auth/status_update", "quota/status_update"):
        add_message(AGENT, method=method, params={})
    for method in ("auth/status", "quota/status", "session/list", "session/options", "_vendor/a"):
        add_call(CLIENT, method)
    for method in ("providers/list", "providers/set", "providers/disable"):
        add_call(CLIENT, method, {"providerId": "a"})
    add_message(CLIENT, id=0, method="session/new", params=SESSION_PARAMS)
    script.add_update("one", "available_commands_update", availableCommands=[])
    add_message(AGENT, id=0, result=one)
    add_call(CLIENT, "session/set_mode", one | {"modeId": "plan"})
    add_call(CLIENT, "session/set_config_option", one | {"configId": "a", "value": True})

    add_message(CLIENT, id=1, method="session/prompt", params=one | {"prompt": []})
    add_message(CLIENT, id="1", method="session/status", params=one)
    for kind in ("agent_message_chunk", "tool_call", "plan", "session_info_update", "_unknown"):
        script.add_update("one", kind, title="a", toolCallId="call")
    add_message(AGENT, id="1", result=None)
    for request_id in (1, "1", 2**70, -1.5, ""):  # all are pending at once
        add_message(AGENT, id=request_id, method="session/request_permission", params=one)
    add_message(AGENT, method="$/cancel_request", params={"requestId": "1"})
    for request_id in ("", -1.5, 2**70, "1", 1):
        add_message(CLIENT, id=request_id, result={"outcome": {"outcome": "cancelled"}})
    for method in ("fs/read_text_file", "fs/write_text_file", "elicitation/create", "_vendor/b"):
        add_call(AGENT, method, one | {"path": "/a"})
    add_message(AGENT, method="elicitation/complete", params={"elicitationId": "a"})
    add_call(AGENT, "terminal/create", one, terminalId="t")
    for name in ("output", "wait_for_exit", "kill", "release"):
        add_call(AGENT, f"terminal/{name}", one | {"terminalId": "t"})
    script.add_update("one", "subagent_update", sessionId="child", state={"state": "running"})
    script.add_update("child", "agent_message_chunk")
    add_call(AGENT, "session/request_permission", {"sessionId": "child"})
    add_message(CLIENT, method="session/cancel", params={"sessionId": "child"})
    for sender in (CLIENT, AGENT):
        add_call(sender, "mcp/message", {"connectionId": "a"})
        add_message(sender, method="_vendor/notification", params=[1, 2])
        script.steps += [(sender, line + b"\n") for line in NON_MESSAGES]
    add_message(CLIENT, method="$/cancel_request", params={"requestId": 1})
    add_message(CLIENT, method="session/cancel", params=one)
    add_message(AGENT, id=1, result={"stopReason": "cancelled"})

    add_call(CLIENT, "session/fork", one | SESSION_PARAMS, sessionId="fork")
    add_call(CLIENT, "session/prompt", {"sessionId": "fork", "prompt": []}, **END_TURN)
    for name in ("set_title", "close", "archive", "unarchive", "resume", "close"):
        add_call(CLIENT, f"session/{name}", one)
    script.add_update("one", "usage_update")
    add_message(CLIENT, id=0, method="session/load", params=one | SESSION_PARAMS)
    script.add_update("one", "user_message_chunk")
    add_message(AGENT, id=0, result=None)
    for session_id in ("one", "fork", "unknown"):
        add_call(CLIENT, "session/delete", {"sessionId": session_id})
    add_message(CLIENT, id=0, method="session/prompt", params=one)
    add_message(AGENT, id=0, error={"code": "x", "message": None, "data": [1]})
    add_call(CLIENT, "logout", {})
    return script


def get_peers(link, sender):
    """Return the sender and the receiver."""
    return (link.client, link.agent) if sender == CLIENT else (link.agent, link.client)


def test_script_has_every_method_of_the_sdk():
    expected = {(CLIENT, x) for x in (AGENT_METHODS | PROTOCOL_METHODS).values()}
    expected |= {(AGENT, x) for x in (CLIENT_METHODS | PROTOCOL_METHODS).values()}
    assert expected <= build_script().methods


@pytest.mark.parametrize("build_command", [list, build_proxy_command], ids=["bare", "proxied"])
def test_each_peer_receives_exactly_the_bytes_that_the_other_sent(connect, build_command):
    link = connect(build_command=build_command)
    link.accept_agent()
    with ThreadPoolExecutor() as executor:  # a line may be larger than the pipe
        for sender_name, line in build_script().steps:
            sender, receiver = get_peers(link, sender_name)
            received = executor.submit(receiver.read_line)
            sender.write(line)
            assert received.result() == line
    link.process.stdin.close()
    link.agent.expect_eof()
    link.agent.exit(3)
    link.client.expect_eof()
    assert link.process.wait() == 3


def test_protocol_version_2_is_negotiated_down(connect):
    link = connect()
    request = link.client.send_request("initialize", protocolVersion=2, info={"name": "a"})
    request["params"]["protocolVersion"] = 1
    link.accept_agent()
    link.complete_request(request, **INITIALIZE_RESULT)


def test_response_with_a_5000_digit_number_completes_its_request(connect):
    """Python's `int` refuses more than 4300 digits."""
    (link := connect()).initialize()
    load = link.agent.expect_message(link.client.send_request("session/load", sessionId="one"))
    link.agent.write(line := b'{"id":%d,"result":{"_meta":%s}}\n' % (load["id"], b"7" * 5000))
    assert link.client.read_line() == line
    link.run_turn("one")


@pytest.mark.slow
@pytest.mark.parametrize("sender_name", [CLIENT, AGENT])
@pytest.mark.parametrize("limit", ["64 MiB", "2,000,000 JSON values"])
def test_line_over_the_limit_is_refused_and_the_connection_continues(connect, sender_name, limit):
    (link := connect()).initialize()
    sender, receiver = get_peers(link, sender_name)
    value = b'"%s"' % (b"x" * 64 * MIB) if "MiB" in limit else b"[%s0]" % (b"0," * 2_000_000)
    params = b'{"id":99,"method":"nested","value":%s}' % value

    sender.write(b'{"jsonrpc":"2.0","method":"_large","params":%s,"id":"a"}\n' % params)
    assert limit in sender.expect_error({"id": "a"})["message"]
    sender.write(b'{"jsonrpc":"2.0","method":"_large","params":%s}\n' % params)
    assert limit in sender.expect_error({"id": None})["message"]
    request = sender.expect_message(receiver.send_request("_large"))
    sender.write(b'{"jsonrpc":"2.0","id":%d,"result":%s}\n' % (request["id"], params))
    assert limit in receiver.expect_error(request)["message"]
    link.run_turn("anchor")


@pytest.mark.slow
def test_line_of_exactly_the_limit_passes(connect):
    (link := connect()).initialize()
    link.agent.write(line := b'{"method":"_large","params":["'.ljust(64 * MIB - 3, b"x") + b'"]}\n')
    is_unchanged = link.client.read_line() == line  # pytest would take minutes to show a diff
    assert is_unchanged


def write_until_blocked(peer, line, max_bytes):
    """Return the number of lines written. `line` must fit in PIPE_BUF, so that none is split."""
    os.set_blocking(fd := peer.output_file.fileno(), False)
    line_count = 0
    while line_count * len(line) < max_bytes and select.select([], [fd], [], 0.5)[1]:
        with suppress(BlockingIOError):
            line_count += os.write(fd, line) // len(line)
    os.set_blocking(fd, True)
    return line_count


@pytest.mark.parametrize(
    "sender_name, is_queued", [(CLIENT, False), (CLIENT, True), (AGENT, False)]
)
def test_slow_reader_blocks_the_writer_in_bounded_memory(connect, sender_name, is_queued):
    """If `is_queued`, the lines wait in the proxy, behind a second load of one session."""
    (link := connect()).initialize()
    sender, receiver = get_peers(link, sender_name)
    load = link.agent.expect_message(link.client.send_request("session/load", sessionId="loading"))
    second_load = link.client.send_request("session/load", sessionId="loading")
    session_id = b"loading" if is_queued else b"anchor"
    line = (b'{"method":"_note","params":{"sessionId":"%s"}}' % session_id).ljust(511) + b"\n"
    proxy = psutil.Process(link.process.pid)
    initial_bytes = proxy.memory_info().rss
    line_count = write_until_blocked(sender, line, 8 * MIB)
    assert 0 < line_count * len(line) < 8 * MIB
    assert proxy.memory_info().rss - initial_bytes < 48 * MIB
    if is_queued:
        link.agent.send_result(load)
        link.agent.expect_message(second_load)
    assert all(receiver.read_line() == line for _ in range(line_count))
    receiver.expect_message(sender.send_notification("_last"))


def record_conversation(command, agent, machine, env):
    """Return the responses, and the calls of the turns, without ids and times."""

    def allow_tool(request):
        option = next(x for x in request["params"]["options"] if x["kind"] == "allow_once")
        return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}

    with Editor(command, allow_tool, env=env, cwd=machine.home) as editor:
        editor.initialize()
        session_id = editor.create_session(machine.home)
        editor.call("session/set_mode", sessionId=session_id, modeId=agent.shell_mode)
        reply = editor.run_prompt(session_id, build_prompt(agent.build_shell_call("touch a")))
        assert "DONE" in reply
        with pytest.raises(RpcError):
            editor.call("_unknown/method", sessionId=session_id)
        editor.close_session(session_id)
        editor.process.stdin.close()
        assert editor.process.wait() == 0
    return [normalize_message(x) for x in editor.messages if not is_asynchronous(x)]


def is_asynchronous(message):
    """The adapters send these from timers, so their position differs between two bare runs."""
    kind = message.get("params", {}).get("update", {}).get("sessionUpdate")
    is_status = message.get("method", "").endswith("/status_update")
    return is_status or kind in ("available_commands_update", "session_info_update")


def normalize_message(message):
    text = re.sub(r"[\da-f]{8}[\da-f-]{4,}", "ID", json.dumps(message))
    return re.sub(r'(Chunk ID: |Wall time: |(?:Ms|At|_ms)": )[\w.]+', r"\1", text)


@pytest.mark.private
@pytest.mark.parametrize(
    "agent",
    [pytest.param(x, marks=pytest.mark.needs(x.program), id=x.program) for x in (CLAUDE, CODEX)],
)
def test_real_adapter_sends_the_same_messages_bare_and_proxied(machine, agent):
    with serve_mock_model(machine.home, {"permissions": {}}) as env:
        bare, proxied = [
            record_conversation(command, agent, machine, env)
            for command in ([agent.program], build_proxy_command([agent.program]))
        ]
    assert proxied == bare
