"""The JSON-RPC interface of `serve`: its methods, invalid input, backpressure and shutdown."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leash_controller.acp.transport import MAX_MESSAGE_BYTES
from support import TIMEOUT_SECONDS, build_agent_command
from support.gateway import Gateway, RpcError
from support.processes import read_status_field, wait_until, wait_until_readable
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY
from support.strategies import json_values

MOCK_AGENT = build_agent_command()
OWNER_KEY = "agent:b:main"
ACCESS = {"requesterSessionKey": OWNER_KEY}


@pytest.fixture
def gateway(leash):
    """A Gateway with one session, whose handle is `gateway.handle`."""
    with Gateway(leash.state_directory, "--grace", "0.1", stderr=subprocess.PIPE) as gateway:
        gateway.handle = gateway.ensure_session(SESSION_KEY, MOCK_AGENT, spawnedBy=OWNER_KEY)
        yield gateway


def format_request(method, params, request_id=7):
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def parse_messages_by_id(output):
    return {message.get("id"): message for message in map(json.loads, output.splitlines())}


def assert_adapter_is_unchanged(gateway):
    assert gateway.run_turn(SESSION_KEY, "pid") == str(gateway.handle["processGroupId"])


def test_methods_return_their_documented_results(gateway):
    handle = gateway.handle
    assert handle.keys() == {
        *("sessionKey", "leaseId", "acpSessionId", "rootPid", "processGroupId", "resumed"),
        *("agentInfo", "agentCapabilities", "authMethods", "modes", "configOptions"),
    }
    turn = gateway.call("sessions.send", sessionKey=SESSION_KEY, text="hi", **ACCESS)
    assert turn == {"stopReason": "end_turn", "text": "hi"}
    assert gateway.read_notification()["params"]["sessionKey"] == SESSION_KEY

    row = {"key": "agent:b:cron:1", "parentSessionKey": OWNER_KEY, "label": 1}
    row = gateway.call("registerSession", row=row)
    assert (row["agentId"], row["ownerSessionKey"]) == ("b", OWNER_KEY)
    assert row["sessionKey"] == row["key"]
    decision = gateway.call("canSeeSessionRow", row=row, **ACCESS)
    assert decision == {"allowed": True, "reason": "owned"}

    full_access = {"visibility": "all", "a2aPolicy": {"enabled": True, "allow": ["*"]}}
    page = gateway.call("sessions.list", requesterSessionKey="agent:c:main", limit=1, **full_access)
    assert page["sessions"][0]["leaseId"] == handle["leaseId"]
    last_page = gateway.call("sessions.list", cursor=page["nextCursor"], **ACCESS)
    assert last_page == {"sessions": [row], "nextCursor": None}
    messages = gateway.call("sessions.history", sessionKey=SESSION_KEY, **ACCESS)["messages"]
    assert [(x["role"], x["text"]) for x in messages] == [("user", "hi"), ("agent", "hi")]
    status = gateway.call("sessions.status", sessionKey=SESSION_KEY, **ACCESS)
    assert status["spawnedBy"] == OWNER_KEY
    assert (status["lease"]["state"], status["turn"]) == ("open", "idle")

    tree = gateway.call("verifyOwnedTree", leaseId=handle["leaseId"])
    assert tree["rootPid"] == handle["rootPid"]
    assert [outcome["action"] for outcome in gateway.call("reapStartupOrphans")] == ["skipped"]
    assert gateway.call("cancelTurn", sessionKey=SESSION_KEY) == {"outcome": "idle"}
    assert gateway.call("closeSession", sessionKey=SESSION_KEY, reason="bye")["state"] == "closed"
    assert gateway.call("verifyOwnedTree", leaseId=handle["leaseId"]) is None
    _, stderr = gateway.process.communicate(timeout=TIMEOUT_SECONDS)
    assert f"{SESSION_KEY}: closing: bye" in stderr.decode()


def test_permission_is_denied_if_the_gateway_has_no_handler(gateway):
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="ask")
    request = gateway.read_notification()
    assert request["method"] == "requestPermission"
    assert request["params"]["sessionKey"] == SESSION_KEY
    error = {"code": -32601, "message": "Method not found"}
    gateway.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}).encode())
    assert gateway.read_response(turn_id)["text"] == "no"


def test_invalid_requests_return_errors_and_preserve_the_session(gateway):
    invalid_params = [
        ("runTurn", [SESSION_KEY]),
        ("runTurn", {"sessionKey": SESSION_KEY, "text": 1}),
        ("closeSession", {"sessionKey": SESSION_KEY, "discardPersistentState": "no"}),
        ("sessions.list", ACCESS | {"sandbox": True}),
        ("sessions.list", ACCESS | {"visibility": "most"}),
        ("sessions.list", ACCESS | {"a2aPolicy": {"enabled": True, "alow": ["x"]}}),
    ]
    for line, expected_code, expected_id in [
        (b"{not json", -32700, None),
        (b"\xff", -32700, None),
        (b"[" * 100_000, -32700, None),
        (b"[]", -32600, None),
        (b'{"id": 7, "method": "cancelTurn"}', -32600, 7),
        (b'{"jsonrpc": "2.0", "id": 7, "method": 1}', -32600, 7),
        (b"x" * (MAX_MESSAGE_BYTES + 1), -32600, None),
        (format_request("__aexit__", {}).encode(), -32601, 7),
        *((format_request(*call).encode(), -32602, 7) for call in invalid_params),
    ]:
        gateway.write(line)
        response = gateway.read()
        assert (response["error"]["code"], response["id"]) == (expected_code, expected_id), line[
            :80
        ]
    with pytest.raises(RpcError, match=r"^sessionKey: "):
        gateway.call("cancelTurn")
    assert_adapter_is_unchanged(gateway)


@pytest.mark.slow
def test_fuzzed_requests_cause_no_internal_error(gateway):
    methods = "runTurn cancelTurn closeSession verifyOwnedTree registerSession canSeeSessionRow"
    methods += " reapStartupOrphans sessions.list sessions.history sessions.send sessions.status"
    methods += " setMode setConfigOption agentRequest"
    param_names = "sessionKey requesterSessionKey text prompt row key limit cursor before a2aPolicy"
    param_names += " leaseId self modeId configId value method params cascade"
    nested_keys = st.sampled_from(["key", "agentId", "allow"])
    param_values = json_values | st.dictionaries(nested_keys, json_values)
    target = {"sessionKey": OTHER_SESSION_KEY}

    @settings(max_examples=1000)
    @given(
        st.sampled_from(methods.split()),
        st.sampled_from([{}, ACCESS, target, ACCESS | target]),
        st.dictionaries(st.sampled_from(param_names.split()), param_values, max_size=2),
        st.binary(max_size=20).filter(lambda line: b"\n" not in line),
    )
    def check_request(method, valid_params, random_params, random_line):
        gateway.write(random_line)
        gateway.write(format_request(method, valid_params | random_params).encode())
        responses = [gateway.read() for _ in range(1 + bool(random_line.strip()))]
        assert all(response.get("error", {}).get("code") != -32603 for response in responses)

    check_request()
    assert_adapter_is_unchanged(gateway)


@pytest.mark.slow
def test_response_over_the_size_limit_becomes_an_error(gateway):
    # Each of the two chunks is within the limit, but the result contains both.
    with pytest.raises(RpcError, match="64 MiB"):
        gateway.run_turn(SESSION_KEY, f"twice {MAX_MESSAGE_BYTES // 2}")
    assert_adapter_is_unchanged(gateway)


@pytest.mark.slow
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
@pytest.mark.posix_only("needs /proc")
def test_unread_output_applies_backpressure_to_the_agent(gateway):
    adapter_pid = gateway.handle["processGroupId"]

    def get_written_bytes():
        return int(Path(f"/proc/{adapter_pid}/io").read_text().split()[3])

    def is_pipeline_blocked():
        sampled_pids = [adapter_pid, gateway.process.pid] * 50
        return all(read_status_field(pid, "State")[0] == "S" for pid in sampled_pids)

    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="stream 100000")
    wait_until(lambda: get_written_bytes() > 10**5 and is_pipeline_blocked())
    assert get_written_bytes() < 2 * 10**6  # The whole stream is 17 MB.
    assert gateway.read_response(turn_id)["text"].endswith(" 99999 ")
    assert len(gateway.notifications) == 100_000


@pytest.mark.parametrize(
    "trigger",
    [
        "EOF",
        pytest.param("SIGTERM", marks=pytest.mark.posix_only("sends a signal")),
        pytest.param("SIGINT", marks=pytest.mark.posix_only("sends a signal")),
    ],
)
def test_shutdown_closes_all_sessions(gateway, process_monitor, leash, trigger):
    daemon_command = process_monitor.build_tree_command("ignore-term")
    gateway.run_turn(SESSION_KEY, " ".join(["spawn", *daemon_command]))
    daemon = process_monitor.accept_process()
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="hold")
    gateway.read_notification()
    if trigger == "EOF":
        gateway.process.stdin.close()
    else:
        gateway.process.send_signal(signal.Signals[trigger])
    assert gateway.read_response(turn_id)["stopReason"] == "cancelled"
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0
    assert daemon.wait_for_termination(0)
    assert leash.run_json("ps") == []


def test_request_file_may_have_a_bom_crlf_and_blank_lines(leash, tmp_path):
    lines = format_request("reapStartupOrphans", {}, 1), format_request("sessions.list", ACCESS, 2)
    path = tmp_path / "requests"
    path.write_text("\r\n\r\n".join(lines), "utf-8-sig")
    with open(path) as request_file:
        responses = parse_messages_by_id(leash("serve", stdin=request_file).stdout)
    assert responses.keys() == {1, 2}
    assert all("result" in response for response in responses.values())


@pytest.mark.posix_only("Wine may need over 2 s to start a session after EOF")
def test_turn_sent_just_before_eof_completes(leash):
    ensure_params = {"sessionKey": SESSION_KEY, "agentId": "a", "command": MOCK_AGENT}
    ensure_line = format_request("ensureSession", ensure_params, "ensure")
    turn_line = format_request("runTurn", {"sessionKey": SESSION_KEY, "text": "hi"}, "turn")
    responses = parse_messages_by_id(leash("serve", input=f"{ensure_line}\n{turn_line}\n").stdout)
    assert responses["turn"]["result"] == {"stopReason": "end_turn", "text": "hi"}


def test_eof_is_handled_while_stdout_is_full(gateway, process_monitor):
    front = process_monitor.open_process(gateway.handle["rootPid"])
    gateway.send("runTurn", sessionKey=SESSION_KEY, text="big 3000000")
    assert wait_until_readable(gateway.process.stdout)
    gateway.send("cancelTurn", sessionKey=SESSION_KEY)
    gateway.process.stdin.close()
    assert front.wait_for_exit()
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0
