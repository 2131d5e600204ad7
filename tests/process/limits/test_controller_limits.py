"""A Gateway sets a session's limits through `serve`, and receives an event for each hit."""

import shlex

import pytest

from support import build_agent_command
from support.gateway import Gateway, RpcError
from support.sessions import SESSION_KEY


@pytest.fixture
def gateway(leash):
    with Gateway(leash.state_directory) as gateway:
        yield gateway


def test_limit_hit_emits_event_and_session_continues(gateway, build_consumer_command):
    consumer_command = build_consumer_command("memory", 120)
    command = ["sh", "-c", f"{consumer_command} >&2 & exec {shlex.join(build_agent_command())}"]
    handle = gateway.ensure_session(SESSION_KEY, command, maxMemory="80MB", maxProcesses=50)
    event = gateway.read_event("limit")
    assert (event["sessionKey"], event["limit"]) == (SESSION_KEY, "memory")
    assert event["message"].startswith("--max-memory 80 MB was reached: killed python")
    assert gateway.run_turn(SESSION_KEY, "hello")
    lease = gateway.call("verifyOwnedTree", leaseId=handle["leaseId"])
    assert [hit["at"] for hit in lease["hits"]] == [event["at"]]
    assert lease["limits"]["maxProcesses"] == 50

    reused_handle = gateway.ensure_session(SESSION_KEY, command, maxMemory=80_000_000)
    assert reused_handle["leaseId"] == handle["leaseId"]
    with pytest.raises(RpcError, match="a different max_memory"):
        gateway.ensure_session(SESSION_KEY, command, maxMemory="1G")


def test_terminal_inherits_session_limits(gateway, build_consumer_command):
    gateway.ensure_session(SESSION_KEY, build_agent_command(), terminal=True, maxProcesses=10)
    command = build_consumer_command("forks", 20)
    request = {"method": "terminal/create", "params": {"command": command}}
    gateway.call("agentRequest", sessionKey=SESSION_KEY, method="_call", params=request)
    assert gateway.read_event("limit")["limit"] == "processes"


@pytest.mark.parametrize(
    ("params", "expected_kind"),
    [
        ({"maxMemory": "lots"}, "invalid_params"),
        ({"maxProcesses": 0}, "invalid_params"),
        ({"maxCpus": "1"}, "invalid_params"),
        ({"maxCpus": 1}, "spawn_failed"),
    ],
    ids=["malformed size", "zero count", "wrong type", "unenforceable"],
)
def test_invalid_limit_is_rejected_and_leaves_no_open_lease(gateway, leash, params, expected_kind):
    with pytest.raises(RpcError) as raised:
        gateway.ensure_session(SESSION_KEY, build_agent_command(), **params)
    assert raised.value.kind == expected_kind and leash.run_json("ps") == []
