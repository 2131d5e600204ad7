"""A subagent has its own ACP session: its text is not the parent's, and it can be cancelled."""

from support import build_agent_command
from support.gateway import Gateway
from support.sessions import SESSION_KEY, build_steps_prompt


def build_state_step(state):
    update = {"sessionUpdate": "subagent_update", "sessionId": "child", "state": {"state": state}}
    return ["report", update]


def test_subagent_is_told_apart_and_cancelled_alone(leash, get_received_params):
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "child's"}}
    notification = {"sessionId": "child", "update": chunk, "_meta": {"a": 1}}
    prompt = build_steps_prompt(
        build_state_step("running"),
        ["notify", "session/update", notification],
        ["say", "parent's"],
        ["answer"],
        ["await", "session/cancel"],
        build_state_step("idle"),
    )
    with Gateway(leash.state_directory) as gateway:
        options = {"clientCapabilities": {"subagents": {}}}
        handle = gateway.ensure_session(SESSION_KEY, build_agent_command(), **options)
        turn = gateway.call("runTurn", sessionKey=SESSION_KEY, text=prompt, meta={"b": 2})
        assert turn["text"] == "parent's"
        updates = [gateway.read_notification()["params"] for _ in range(3)]
        own_id = handle["acpSessionId"]
        expected = [(own_id, None), ("child", {"a": 1}), (own_id, None)]
        assert [(x["acpSessionId"], x.get("meta")) for x in updates] == expected

        query = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
        expected_hold = {"kind": "subagent", "reason": "subagent child is running"}
        assert expected_hold in gateway.call("sessions.status", **query)["holds"]
        cancel = {"sessionKey": SESSION_KEY, "acpSessionId": "child", "meta": {"c": 3}}
        assert gateway.call("cancelTurn", **cancel) == {"outcome": "cancelled"}
        assert expected_hold not in gateway.call("sessions.status", **query)["holds"]
    assert get_received_params("session/prompt")[0]["_meta"] == {"b": 2}
    assert get_received_params("session/cancel") == [{"sessionId": "child", "_meta": {"c": 3}}]


def test_cancelling_a_subagent_cancels_only_its_permission_request(leash):
    steps = [["call", "session/request_permission", {"sessionId": x}] for x in ("child", "other")]
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command())
        prompt = build_steps_prompt(*steps, ["answer"])
        gateway.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
        request = gateway.read_notification()
        gateway.call("cancelTurn", sessionKey=SESSION_KEY, acpSessionId="other")
        assert gateway.notifications == []
        gateway.call("cancelTurn", sessionKey=SESSION_KEY, acpSessionId="child")
        assert gateway.read_notification()["params"] == {"requestId": request["id"]}
        methods = [gateway.read_notification()["method"] for _ in range(2)]
        assert methods == ["sessionUpdate", "requestPermission"]
