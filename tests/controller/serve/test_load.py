"""`serve` stays responsive, in bounded memory, under load, memory limits and a locked database."""

import json
import sqlite3
from contextlib import closing

import pytest

from leash_controller.sessions.turns import MAX_QUEUED_TURNS
from support import build_agent_command
from support.gateway import Gateway, RpcError
from support.processes import read_status_field
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.posix_only("needs /proc or resource limits")

MOCK_AGENT = build_agent_command()
SELF_QUERY = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
SERVE_OPTIONS = "--grace", "0.1", "--close-timeout", "0.1"


@pytest.fixture
def gateway(leash):
    with Gateway(leash.state_directory, *SERVE_OPTIONS) as gateway:
        yield gateway


def read_memory_kib(gateway, field):
    return int(read_status_field(gateway.process.pid, field).split()[0])


def read_outcomes(gateway, request_ids):
    """Return, for each request, "done" or the kind of its error."""

    def read_outcome(request_id):
        try:
            return gateway.read_response(request_id) and "done"
        except RpcError as error:
            return error.kind

    return [read_outcome(request_id) for request_id in request_ids]


def send_ensure_requests(gateway, count):
    """Send `ensureSession` for the keys "0", "1", ... without waiting; return the request ids."""
    return [
        gateway.send("ensureSession", sessionKey=str(index), agentId="a", command=MOCK_AGENT)
        for index in range(count)
    ]


def send_turn_requests(gateway, count):
    return [gateway.send("runTurn", sessionKey=SESSION_KEY, text="hi") for _ in range(count)]


def test_message_size_is_measured_in_utf8_bytes(gateway):
    gateway.ensure_session(SESSION_KEY, build_agent_command("utf8"))
    text = gateway.run_turn(SESSION_KEY, "big 11500000 я")
    messages = gateway.call("sessions.history", **SELF_QUERY)["messages"]
    assert text == "я" * 11_500_000 == messages[-1]["text"]


def test_line_separators_and_unpaired_surrogates_are_escaped(gateway):
    gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
    prompt = r'do [["say", "\u2028\u2029\ud83d"], ["answer"]]'
    gateway.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
    line = next(line for line in gateway.process.stdout if b"stopReason" in line)
    assert line.isascii()
    assert json.loads(line)["result"]["text"] == "\u2028\u2029\ud83d"


@pytest.mark.slow
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_large_history_is_paginated_in_bounded_memory(gateway):
    gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
    for _ in range(150):
        gateway.run_turn(SESSION_KEY, "big 1000000")
        gateway.notifications.clear()
    text_lengths, before = [], None
    while page := gateway.call("sessions.history", before=before, **SELF_QUERY)["messages"]:
        text_lengths[:0] = [len(message["text"]) for message in page]
        before = page[0]["seq"]
    assert text_lengths == [11, 1_000_000] * 150
    assert read_memory_kib(gateway, "VmHWM") < 250_000


@pytest.mark.slow
@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_turns_beyond_the_queue_limit_are_rejected_in_bounded_memory(gateway):
    gateway.ensure_session(SESSION_KEY, MOCK_AGENT)
    gateway.send("runTurn", sessionKey=SESSION_KEY, text="hold")
    queued_ids = send_turn_requests(gateway, MAX_QUEUED_TURNS - 1)
    for _ in range(60):
        assert set(read_outcomes(gateway, send_turn_requests(gateway, 500))) == {"queue_full"}
    assert read_memory_kib(gateway, "VmHWM") < 150_000
    gateway.call("cancelTurn", sessionKey=SESSION_KEY)
    assert set(read_outcomes(gateway, queued_ids)) == {"done"}


def test_30_concurrent_ensures_fit_in_1_gib_of_address_space(gateway):
    resource.prlimit(gateway.process.pid, resource.RLIMIT_AS, (2**30, 2**30))
    assert set(read_outcomes(gateway, send_ensure_requests(gateway, 30))) == {"done"}


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_thread_creation_failure_rejects_ensures_but_not_close(leash, process_monitor):
    def set_large_stack_limit():  # glibc uses RLIMIT_STACK as the stack size of each thread.
        resource.setrlimit(resource.RLIMIT_STACK, (2**28, resource.RLIM_INFINITY))

    def limit_address_space(size_bytes):
        limits = size_bytes, resource.RLIM_INFINITY
        resource.prlimit(gateway.process.pid, resource.RLIMIT_AS, limits)

    gateway = Gateway(leash.state_directory, *SERVE_OPTIONS, preexec_fn=set_large_stack_limit)
    with gateway:
        handle = gateway.ensure_session(SESSION_KEY, build_agent_command("ignore-term"))
        front = process_monitor.open_process(handle["rootPid"])
        limit_address_space(read_memory_kib(gateway, "VmSize") * 1024 + 2**26)
        outcomes = read_outcomes(gateway, send_ensure_requests(gateway, 30))
        assert "overloaded" in outcomes and set(outcomes) <= {"done", "overloaded"}
        assert gateway.call("closeSession", sessionKey=SESSION_KEY)["state"] == "closed"
        assert front.wait_for_exit()
        assert len(leash.run_json("ps")) == outcomes.count("done")
        limit_address_space(resource.RLIM_INFINITY)
        assert set(read_outcomes(gateway, send_ensure_requests(gateway, 30))) == {"done"}


def test_validation_errors_use_the_parameter_names_of_the_request(gateway):
    with pytest.raises(RpcError, match=r"^env\.OUTER_AGENT\b"):
        gateway.ensure_session(SESSION_KEY, MOCK_AGENT, env={"OUTER_AGENT": 1})
    with pytest.raises(RpcError, match=r"^_meta: "):
        gateway.ensure_session(SESSION_KEY, MOCK_AGENT, _meta={})


def test_close_is_not_blocked_by_a_locked_database(gateway, leash, process_monitor):
    """Both databases stay locked until every close returns; the blocked calls then succeed."""
    command, owner_key = build_agent_command("ignore-term"), "agent:a:main"
    handles = [
        gateway.ensure_session(key, command, spawnedBy=owner_key)
        for key in (SESSION_KEY, OTHER_SESSION_KEY)
    ]
    fronts = [process_monitor.open_process(handle["rootPid"]) for handle in handles]
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="hold")
    gateway.read_notification()
    connection = sqlite3.connect(leash.state_directory / "sessions.db", isolation_level=None)
    with closing(connection):
        connection.execute("ATTACH ? AS leases", [str(leash.state_directory / "leases.db")])
        connection.execute("BEGIN IMMEDIATE")
        ensure_ids = send_ensure_requests(gateway, 6)
        assert gateway.call("closeSession", sessionKey=SESSION_KEY)["state"] == "closed"
        gateway.call("closeSession", sessionKey="5")
        result = gateway.call("closeSession", sessionKey=owner_key, cascade=True)
        assert len(result["children"]) == 2
        assert all(front.wait_for_exit() for front in fronts)
    assert read_outcomes(gateway, [*ensure_ids, turn_id]) == ["done"] * 5 + ["not_running", "done"]
    messages = gateway.call("sessions.history", **SELF_QUERY)["messages"]
    assert messages[1]["stopReason"] == "cancelled"
