"""Suspension, resume and adapter stop, with the test deciding the order of the messages."""

import pytest

from support import TIMEOUT_SECONDS
from support.remote_agent import END_TURN, INITIALIZE_RESULT, SESSION_PARAMS

IDLE_OPTIONS = ("--idle-timeout", 0.05)
AUTH_REQUIRED = (-32000, "Authentication required")


def describe_settings(mode="auto", model="small"):
    modes = [{"id": name, "name": name} for name in ("auto", "plan")]
    return {
        "modes": {"currentModeId": mode, "availableModes": modes},
        "configOptions": [{"id": "model", "type": "select", "currentValue": model}],
    }


def begin_suspension(link, **settings):
    """Return the proxy's unanswered `session/close` of the new session "one"."""
    link.create_session("one", **settings)
    link.run_turn("one")
    return link.agent.expect_call("session/close", sessionId="one")


def suspend_session(link, **settings):
    link.agent.send_result(begin_suspension(link, **settings))
    link.synchronize()


def begin_stop(link):
    """Suspend "one", and return the agent once it has received EOF."""
    suspend_session(link)
    link.close_session("anchor")
    link.agent.expect_eof()
    return link.agent


@pytest.fixture
def link(connect):
    link = connect(*IDLE_OPTIONS)
    link.initialize()
    return link


def test_resume_restores_servers_model_and_mode_before_the_prompt(link):
    client, agent = link.client, link.agent
    server = {"name": "files", "command": "/bin/mcp", "args": [], "env": []}
    params = {"cwd": "/a", "mcpServers": [server], "additionalDirectories": ["/b"], "_meta": {}}
    request = client.send_request("session/new", **params)
    link.complete_request(request, sessionId="one", **describe_settings())
    link.complete_request(client.send_request("session/set_mode", sessionId="one", modeId="plan"))
    option = {"sessionId": "one", "configId": "model", "value": "large"}
    options = describe_settings(model="large")["configOptions"]
    request = client.send_request("session/set_config_option", **option)
    link.complete_request(request, configOptions=options)
    link.run_turn("one")

    for _ in range(2):
        link.answer_proxy("session/close", "one")
        prompt = client.send_prompt("one")
        resume = agent.expect_call("session/resume")
        assert resume["params"] == params | {"sessionId": "one"}
        agent.send_update("one", "current_mode_update", currentModeId="auto")
        agent.send_result(resume, **describe_settings())
        set_option = agent.expect_call("session/set_config_option", **option)
        agent.send_result(set_option, configOptions=options)
        set_mode = agent.expect_call("session/set_mode", modeId="plan")
        link.synchronize()  # the prompt is still queued, and the client has seen nothing
        agent.send_result(set_mode)
        link.complete_request(prompt, **END_TURN)


def test_resume_restores_a_mode_that_the_agent_chose(link):
    link.create_session("one", **describe_settings())
    link.client.expect_message(
        link.agent.send_update("one", "current_mode_update", currentModeId="plan")
    )
    link.run_turn("one")
    link.answer_proxy("session/close", "one")
    prompt = link.client.send_prompt("one")
    link.answer_proxy("session/resume", "one", **describe_settings())
    link.agent.send_result(link.agent.expect_call("session/set_mode", modeId="plan"))
    link.complete_request(prompt, **END_TURN)


@pytest.mark.parametrize("code", [-32603, -32601])
def test_failed_restore_never_delivers_the_prompt(link, code):
    client, agent = link.client, link.agent
    suspend_session(link, **describe_settings("plan"))
    refused_prompt = client.send_prompt("one", "refused")
    link.answer_proxy("session/resume", "one", **describe_settings())
    agent.send_error(agent.expect_call("session/set_mode"), code, "no such mode")
    link.answer_proxy("session/close", "one")
    assert "no such mode" in client.expect_error(refused_prompt)["message"]

    prompt = client.send_prompt("one")
    link.answer_proxy("session/resume", "one", **describe_settings())
    agent.send_result(agent.expect_call("session/set_mode", modeId="plan"))
    link.complete_request(prompt, **END_TURN)


def test_load_of_a_suspended_session_fails_with_its_restore(link):
    """A load need not report the mode, so the client would still show the stricter one."""
    client, agent = link.client, link.agent
    suspend_session(link, **describe_settings("plan"))
    load = client.send_request("session/load", sessionId="one", **SESSION_PARAMS)
    link.answer_proxy("session/resume", "one", **describe_settings())
    agent.send_error(agent.expect_call("session/set_mode"), -32603, "busy")
    link.answer_proxy("session/close", "one")
    assert client.expect_error(load)["message"] == "busy"

    client.send_prompt("one")
    link.answer_proxy("session/resume", "one", **describe_settings())
    agent.expect_call("session/set_mode", modeId="plan")


def test_lost_conversation_is_an_error_and_not_a_new_session(link):
    suspend_session(link)
    prompt = link.client.send_prompt("one")
    for method in ("session/resume", "session/load", "session/close"):
        link.agent.send_error(link.agent.expect_call(method), -32002, "Resource not found: one")
    assert "no session one" in link.client.expect_error(prompt)["message"]
    link.synchronize()


def test_load_only_agent_shows_no_replay(connect):
    capabilities = {"loadSession": True, "sessionCapabilities": {"close": {}}}
    link = connect(*IDLE_OPTIONS)
    link.initialize(INITIALIZE_RESULT | {"agentCapabilities": capabilities})
    suspend_session(link)
    prompt = link.client.send_prompt("one")
    load = link.agent.expect_call("session/load", sessionId="one")
    for kind in ("user_message_chunk", "agent_message_chunk", "tool_call"):
        link.agent.send_update("one", kind, content={"type": "text", "text": "replayed"})
    link.agent.send_result(load)
    link.agent.expect_message(prompt)
    link.client.expect_message(link.agent.send_update("one", "agent_message_chunk"))


def test_refused_suspension_leaves_the_session_awake(link):
    close = begin_suspension(link)
    prompt = link.client.send_prompt("one")
    link.synchronize()
    link.agent.send_error(close, -32603, "busy")
    link.agent.expect_message(prompt)
    link.client.expect_message(link.agent.send_update("one", "agent_message_chunk"))


def test_prompt_and_cancels_that_race_a_suspension_arrive_once_and_in_order(link):
    client, agent = link.client, link.agent
    close = begin_suspension(link)
    prompt = client.send_prompt("one")
    cancel = client.send_notification("session/cancel", sessionId="one")
    link.synchronize()
    agent.send_result(close)
    resume = agent.expect_call("session/resume")
    cancel_request = client.send_notification("$/cancel_request", requestId=prompt["id"])
    link.synchronize()
    agent.send_result(resume)
    for expected in (prompt, cancel, cancel_request):
        agent.expect_message(expected)
    link.synchronize()
    client.expect_message(agent.send_result(prompt, stopReason="cancelled"))


def test_cancel_before_a_prompt_does_not_wake_the_session_or_cancel_the_prompt(link):
    close = begin_suspension(link)
    link.client.send_notification("session/cancel", sessionId="one")
    link.synchronize()
    link.agent.send_result(close)
    link.synchronize()
    prompt = link.client.send_prompt("one")
    link.answer_proxy("session/resume", "one")
    link.agent.expect_message(prompt)
    link.synchronize()


def test_close_that_races_a_suspension_reaches_the_agent_once(link):
    proxy_close = begin_suspension(link)
    close = link.client.send_request("session/close", sessionId="one")
    link.synchronize()
    link.agent.send_result(proxy_close)
    link.client.expect_message({"jsonrpc": "2.0", "id": close["id"], "result": {}})
    link.agent.expect_message(link.client.send_prompt("one"))  # with no resume: it is closed


def test_close_that_races_a_resume_follows_the_prompt(link):
    suspend_session(link)
    prompt = link.client.send_prompt("one")
    resume = link.agent.expect_call("session/resume")
    close = link.client.send_request("session/close", sessionId="one")
    link.synchronize()
    link.agent.send_result(resume)
    link.agent.expect_message(prompt)
    link.complete_request(close)
    link.client.expect_message(link.agent.send_result(prompt, stopReason="cancelled"))


def test_load_that_races_a_suspension_replays_once(link):
    close = begin_suspension(link)
    load = link.client.send_request("session/load", sessionId="one", **SESSION_PARAMS)
    link.synchronize()
    link.agent.send_result(close)
    link.answer_proxy("session/resume", "one")
    link.agent.expect_message(load)
    link.client.expect_message(link.agent.send_update("one", "user_message_chunk"))
    link.client.expect_message(link.agent.send_result(load))


def test_loads_of_one_session_are_serialized_and_others_proceed(connect):
    (link := connect()).initialize()
    client, agent = link.client, link.agent
    methods = ("session/load", "session/resume", "session/load")
    requests = [client.send_request(x, sessionId="one", **SESSION_PARAMS) for x in methods]
    agent.expect_message(requests[0])
    link.complete_request(client.send_request("session/load", sessionId="two", **SESSION_PARAMS))
    agent.expect_message(client.send_notification("$/cancel_request", requestId=requests[0]["id"]))
    client.expect_message(agent.send_error(requests[0], -32800, "cancelled"))
    agent.expect_message(requests[1])
    link.synchronize()
    client.expect_message(agent.send_result(requests[1]))
    link.complete_request(requests[2])


@pytest.mark.parametrize("options", [(), ("--session", "key")])
def test_prompt_and_cancel_that_race_a_stop_reach_the_next_adapter(connect, options):
    (link := connect(*IDLE_OPTIONS, *options)).initialize()
    old_agent = begin_stop(link)
    prompt = link.client.send_prompt("one")
    cancel = link.client.send_notification("session/cancel", sessionId="one")
    link.accept_restarted_agent()
    link.answer_proxy("session/resume", "one")
    link.agent.expect_message(prompt)
    link.agent.expect_message(cancel)
    old_agent.process.kill()
    link.client.expect_message(link.agent.send_result(prompt, stopReason="cancelled"))


def test_cancel_and_close_do_not_start_a_stopped_adapter(link):
    begin_stop(link).exit()
    link.client.send_notification("session/cancel", sessionId="one")
    link.client.send_notification("$/cancel_request", requestId=0)
    close = link.client.send_request("session/close", sessionId="one")
    link.client.expect_message({"jsonrpc": "2.0", "id": close["id"], "result": {}})
    link.process.stdin.close()
    link.client.expect_eof()
    assert link.process.wait() == 0


def test_delete_starts_a_stopped_adapter_without_a_resume(link):
    begin_stop(link).exit()
    delete = link.client.send_request("session/delete", sessionId="one")
    link.accept_restarted_agent()
    link.complete_request(delete)


def test_calls_that_wait_for_an_adapter_keep_their_order(link):
    begin_stop(link).exit()
    client = link.client
    calls = [client.send_request("session/list"), client.send_notification("_test/note")]
    calls.append(client.send_request("logout"))
    calls.append(client.send_notification("$/cancel_request", requestId=calls[0]["id"]))
    agent = link.accept_restarted_agent()
    assert [agent.read_message() for _ in calls] == calls


def test_prompt_before_eof_wakes_the_session_and_is_answered(link):
    begin_stop(link).exit()
    prompt = link.client.send_prompt("one")
    link.process.stdin.close()
    link.accept_restarted_agent()
    link.answer_proxy("session/resume", "one")
    link.complete_request(prompt, **END_TURN)
    link.agent.expect_eof()
    link.agent.exit(4)
    assert link.process.wait() == 4


@pytest.mark.parametrize("is_required", [False, True])
def test_login_is_repeated_only_if_the_agent_asks(link, is_required):
    link.complete_request(link.client.send_request("authenticate", methodId="key"))
    begin_stop(link).exit()
    prompt = link.client.send_prompt("one")
    agent = link.accept_restarted_agent()
    if is_required:
        agent.send_error(agent.expect_call("session/resume"), *AUTH_REQUIRED)
        agent.send_result(agent.expect_call("authenticate", methodId="key"))
    link.answer_proxy("session/resume", "one")
    link.complete_request(prompt, **END_TURN)


def test_concurrent_requests_share_one_login_and_its_failure_is_reported(link):
    link.complete_request(link.client.send_request("authenticate", methodId="key"))
    begin_stop(link).exit()
    requests = [link.client.send_request("session/new", **SESSION_PARAMS) for _ in range(2)]
    agent = link.accept_restarted_agent()
    refusals = [agent.send_error(x, *AUTH_REQUIRED) for x in [*map(agent.expect_message, requests)]]
    login = agent.expect_call("authenticate")
    link.synchronize()
    agent.send_error(login, -32603, "expired")
    assert [link.client.read_message() for _ in refusals] == refusals


def test_login_is_not_repeated_after_logout(link):
    link.complete_request(link.client.send_request("authenticate", methodId="key"))
    link.complete_request(link.client.send_request("logout"))
    begin_stop(link).exit()
    request = link.client.send_request("session/new", **SESSION_PARAMS)
    link.accept_restarted_agent().expect_message(request)
    link.client.expect_message(link.agent.send_error(request, *AUTH_REQUIRED))


def test_provider_settings_are_repeated_before_any_request(link):
    client = link.client
    for method, provider_id, url in [
        *(("providers/set", "a", "old"), ("providers/set", "b", "other")),
        *(("providers/disable", "a", ""), ("providers/set", "a", "new")),
    ]:
        link.complete_request(client.send_request(method, providerId=provider_id, baseUrl=url))
    refused = link.agent.expect_message(client.send_request("providers/set", providerId="c"))
    client.expect_message(link.agent.send_error(refused, -32602, "unknown provider"))
    begin_stop(link).exit()
    request = client.send_request("session/list")
    agent = link.accept_restarted_agent()
    agent.send_result(agent.expect_call("providers/set", providerId="b", baseUrl="other"))
    agent.send_result(agent.expect_call("providers/disable", providerId="a"))
    agent.send_result(agent.expect_call("providers/set", providerId="a", baseUrl="new"))
    link.complete_request(request, sessions=[])


def test_adapter_that_refuses_the_provider_gets_no_prompt(link):
    link.complete_request(link.client.send_request("providers/set", providerId="a"))
    begin_stop(link).exit()
    prompt = link.client.send_prompt("one")
    agent = link.accept_restarted_agent()
    agent.send_error(agent.expect_call("providers/set"), -32602, "unknown provider")
    assert link.client.expect_error(prompt)["message"] == "unknown provider"
    agent.expect_eof()


def assert_only_another_session_is_suspended(link):
    """Two idle timeouts of the new session "clock" pass, and the agent receives nothing else."""
    link.create_session("clock")
    link.run_turn("clock")
    link.answer_proxy("session/close", "clock")
    prompt = link.client.send_prompt("clock")
    link.answer_proxy("session/resume", "clock")
    link.complete_request(prompt, **END_TURN)
    link.answer_proxy("session/close", "clock")
    link.synchronize()


def begin_turn(link, session_id):
    link.create_session(session_id)
    return link.agent.expect_message(link.client.send_prompt(session_id))


def test_each_hold_outlasts_the_idle_timeout(link):
    client, agent = link.client, link.agent
    names = ("turn", "request", "permission", "terminal", "subagent", "schedule")
    prompts = {name: begin_turn(link, name) for name in names}
    agent.expect_message(client.send_request("_test/slow", sessionId="request"))
    client.expect_message(agent.send_request("session/request_permission", sessionId="permission"))
    create = client.expect_message(agent.send_request("terminal/create", sessionId="terminal"))
    agent.expect_message(client.send_result(create, terminalId="t"))
    state = {"sessionId": "of-subagent", "state": {"state": "running"}}
    client.expect_message(agent.send_update("subagent", "subagent_update", **state))
    meta = {"claudeCode": {"toolName": "CronCreate", "toolResponse": {"id": "job"}}}
    client.expect_message(agent.send_update("schedule", "tool_call_update", _meta=meta))
    link.create_session("parent")
    client.expect_message(agent.send_update("parent", "subagent_update", sessionId="child"))
    client.expect_message(agent.send_request("session/request_permission", sessionId="child"))
    link.run_turn("parent")
    for name in names[1:]:
        client.expect_message(agent.send_result(prompts[name], **END_TURN))
    assert_only_another_session_is_suspended(link)


def test_session_is_suspended_once_its_holds_end(link):
    client, agent = link.client, link.agent
    prompt = begin_turn(link, "one")
    create = client.expect_message(agent.send_request("terminal/create", sessionId="one"))
    agent.expect_message(client.send_result(create, terminalId="t"))
    client.expect_message(agent.send_result(prompt, **END_TURN))
    release = agent.send_request("terminal/release", sessionId="one", terminalId="t")
    agent.expect_message(client.send_result(client.expect_message(release)))
    agent.expect_call("session/close", sessionId="one")


@pytest.mark.parametrize("text, reason", [("/help", "end_turn"), ("hello", "cancelled")])
def test_session_that_the_agent_may_not_have_saved_stays_awake(link, text, reason):
    link.create_session("one")
    link.complete_request(link.client.send_prompt("one", text), stopReason=reason)
    assert_only_another_session_is_suspended(link)


def test_slash_command_that_reaches_the_model_allows_a_suspension(link):
    link.create_session("one")
    prompt = link.agent.expect_message(link.client.send_prompt("one", "/review"))
    link.client.expect_message(link.agent.send_update("one", "usage_update"))
    link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
    link.agent.expect_call("session/close", sessionId="one")


def test_request_that_names_no_session_holds_every_session(link):
    prompt = begin_turn(link, "one")
    request = link.client.expect_message(link.agent.send_request("elicitation/create"))
    link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
    assert link.agent.is_silent_for(0.3)
    link.agent.expect_message(link.client.send_result(request))
    link.agent.expect_call("session/close", sessionId="one")


def test_fork_does_not_change_the_settings_of_its_parent(link):
    link.create_session("one", **describe_settings("plan", "large"))
    request = link.client.send_request("session/fork", sessionId="one", **SESSION_PARAMS)
    link.complete_request(request, sessionId="two", **describe_settings())
    link.run_turn("one")
    link.answer_proxy("session/close", "one")
    link.client.send_prompt("one")
    link.answer_proxy("session/resume", "one", **describe_settings())
    link.agent.expect_call("session/set_config_option", configId="model", value="large")


def test_eof_is_forwarded_although_a_load_is_unanswered(link):
    load = link.client.send_request("session/load", sessionId="one", **SESSION_PARAMS)
    close = link.client.send_request("session/close", sessionId="one")
    link.process.stdin.close()
    link.agent.expect_message(load)
    link.agent.expect_message(close)
    link.agent.expect_eof()


def test_session_that_the_agent_has_lost_counts_as_suspended(link):
    link.agent.send_error(begin_suspension(link), -32002, "Session not found")
    link.synchronize()
    link.client.send_prompt("one")
    link.agent.expect_call("session/resume", sessionId="one")


def test_request_from_before_a_close_does_not_hold_the_reopened_session(link):
    link.create_session("one")
    link.client.expect_message(link.agent.send_request("fs/read_text_file", sessionId="one"))
    link.close_session("one")
    link.complete_request(link.client.send_request("session/load", sessionId="one", cwd="/"))
    link.agent.expect_call("session/close", sessionId="one")


def test_eof_before_the_response_to_initialize_still_ends_the_proxy(connect):
    link = connect()
    request = link.client.send_request("initialize", protocolVersion=1)
    link.process.stdin.close()
    link.accept_agent().expect_message(request)
    link.agent.expect_eof()
    link.client.expect_message(link.agent.send_result(request, **INITIALIZE_RESULT))
    link.agent.exit(7)
    assert link.process.wait(TIMEOUT_SECONDS) == 7


def test_model_of_set_model_is_restored_before_the_options_and_the_mode(link):
    client, settings = link.client, describe_settings("plan")
    settings["configOptions"][0]["category"] = "model"
    settings["configOptions"].append({"id": "effort", "currentValue": "low"})
    link.create_session("one", **settings)
    link.complete_request(
        client.send_request("session/set_model", sessionId="one", modelId="large")
    )
    link.run_turn("one")
    link.answer_proxy("session/close", "one")
    prompt = client.send_prompt("one")
    link.answer_proxy("session/resume", "one", **settings)
    for method, params in (
        ("session/set_model", {"modelId": "large"}),
        ("session/set_config_option", {"configId": "effort", "value": "low"}),
        ("session/set_mode", {"modeId": "plan"}),
    ):
        link.agent.send_result(link.agent.expect_call(method, **params))
    link.agent.expect_message(prompt)


def test_prompt_from_before_a_close_does_not_hold_the_reopened_session(link):
    link.create_session("one")
    link.agent.expect_message(link.client.send_prompt("one"))
    link.close_session("one")
    load = link.agent.expect_message(link.client.send_request("session/load", sessionId="one"))
    second_prompt = link.agent.expect_message(link.client.send_prompt("one"))
    link.agent.send_result(load)
    link.agent.send_result(second_prompt, **END_TURN)
    link.agent.expect_call("session/close", sessionId="one")


def test_subagent_that_only_tool_calls_report_holds_its_session(link):
    def report_status(status):
        raw_input = {"agentsStates": {"child": {"status": status}}}
        update = link.agent.send_update("one", "tool_call_update", rawInput=raw_input)
        link.client.expect_message(update)

    prompt = begin_turn(link, "one")
    report_status("running")
    link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
    assert_only_another_session_is_suspended(link)
    prompt = link.agent.expect_message(link.client.send_prompt("one"))
    report_status("completed")
    link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
    link.agent.expect_call("session/close", sessionId="one")
