"""What the client sees when the shared adapter dies."""

import subprocess

from support.remote_agent import END_TURN, SESSION_PARAMS


def start_with_session(connect, *options, **popen_options):
    link = connect(*options, **popen_options)
    link.initialize()
    link.create_session("one")
    link.run_turn("one")
    return link


def kill_adapter(link):
    """Return once the proxy has noticed."""
    request = link.agent.expect_message(link.client.send_request("session/list"))
    link.agent.process.kill()
    return link.client.expect_error(request)


def resume_with_prompt(link):
    prompt = link.client.send_prompt("one")
    link.accept_restarted_agent()
    link.answer_proxy("session/resume", "one")
    return link.agent.expect_message(prompt)


def test_pending_requests_get_errors_after_the_last_output_and_are_not_repeated(connect):
    link = start_with_session(connect)
    client, agent = link.client, link.agent
    requests = [client.send_prompt("one"), client.send_request("session/new", **SESSION_PARAMS)]
    assert [agent.read_message() for _ in requests] == requests
    update = agent.send_update("one", "agent_message_chunk")
    agent.exit(7)
    client.expect_message(update)
    for request in requests:
        assert client.expect_error(request)["message"].endswith("exited with status 7")
    resume_with_prompt(link)
    link.synchronize()


def test_line_that_the_death_truncates_does_not_corrupt_the_error(connect):
    link = start_with_session(connect)
    prompt = link.agent.expect_message(link.client.send_prompt("one"))
    link.agent.write(b'{"jsonrpc": "2.0", "method": "session/upd')
    link.agent.exit(1)
    assert link.client.read_line() == b'{"jsonrpc": "2.0", "method": "session/upd\n'
    link.client.expect_error(prompt)


def test_late_permission_never_answers_the_next_adapters_request_with_the_same_id(connect):
    link = start_with_session(connect)
    client = link.client
    old = client.expect_message(
        link.agent.send_request("session/request_permission", sessionId="one")
    )
    kill_adapter(link)
    client.expect_call("$/cancel_request", requestId=old["id"])
    resume_with_prompt(link)
    new = link.agent.send_request("session/request_permission", sessionId="one")
    shown = client.expect_call("session/request_permission")
    assert new["id"] == old["id"] != shown["id"]

    client.send_result(old, outcome="allow")
    link.synchronize()
    link.agent.send_notification("$/cancel_request", requestId=new["id"])
    client.expect_call("$/cancel_request", requestId=shown["id"])
    answer = client.send_result(shown, outcome="reject")
    link.agent.expect_message(answer | {"id": new["id"]})


def test_terminals_of_a_dead_adapter_are_released(connect):
    link = start_with_session(connect)
    client, agent = link.client, link.agent
    first, second = [
        client.expect_message(agent.send_request("terminal/create", sessionId="one")) for _ in "12"
    ]
    agent.expect_message(client.send_result(first, terminalId="early"))
    kill_adapter(link)
    client.expect_call("$/cancel_request", requestId=second["id"])
    releases = [client.expect_call("terminal/release", sessionId="one", terminalId="early")]
    client.send_result(second, terminalId="late")
    releases.append(client.expect_call("terminal/release", sessionId="one", terminalId="late"))
    resume_with_prompt(link)
    for release in releases:
        client.send_result(release)
    link.synchronize()


def test_subagent_of_a_dead_adapter_does_not_hold_the_session(connect):
    (link := connect("--idle-timeout", 0.05)).initialize()
    link.create_session("one")
    state = {"sessionId": "subagent", "state": {"state": "running"}}
    link.client.expect_message(link.agent.send_update("one", "subagent_update", **state))
    kill_adapter(link)
    prompt = resume_with_prompt(link)
    link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
    link.agent.expect_call("session/close", sessionId="one")


def test_session_with_no_turn_is_created_again_and_keeps_its_id_and_mode(connect):
    (link := connect()).initialize()
    client = link.client
    link.complete_request(
        client.send_request("session/set_mode", sessionId="anchor", modeId="plan")
    )
    kill_adapter(link)
    prompt = client.send_prompt("anchor")
    agent = link.accept_restarted_agent()
    for method in ("session/resume", "session/load"):
        agent.send_error(agent.expect_call(method), -32002, "Resource not found: anchor")
    create = agent.expect_call("session/new", **SESSION_PARAMS)
    agent.send_update("second", "available_commands_update")
    agent.send_result(create, sessionId="second")
    agent.send_result(agent.expect_call("session/set_mode", sessionId="second", modeId="plan"))
    agent.expect_call("session/prompt", sessionId="second")
    agent.send_request("fs/read_text_file", sessionId="second")
    while (message := client.read_message())["method"] != "fs/read_text_file":
        pass  # an update that precedes the response cannot be attributed
    assert message["params"] == {"sessionId": "anchor"}
    client.expect_message(agent.send_result(prompt, **END_TURN))
    client.send_request("session/close", sessionId="anchor")
    agent.expect_call("session/close", sessionId="second")


def test_prompt_survives_a_death_during_the_suspension(connect):
    link = start_with_session(connect, "--idle-timeout", 0.05)
    link.agent.expect_call("session/close")
    prompt = link.client.send_prompt("one")
    link.synchronize()
    link.agent.exit(1)
    link.accept_restarted_agent()
    link.answer_proxy("session/resume", "one")
    link.complete_request(prompt, **END_TURN)


def test_death_during_a_resume_keeps_the_session(connect):
    link = start_with_session(connect)
    kill_adapter(link)
    prompt = link.client.send_prompt("one")
    link.accept_restarted_agent().expect_call("session/resume")
    link.agent.exit(2)
    assert "status 2" in link.client.expect_error(prompt)["message"]
    resume_with_prompt(link)


def test_adapter_that_keeps_dying_ends_the_proxy_with_its_status(connect):
    link = start_with_session(connect, stderr=subprocess.PIPE)
    kill_adapter(link)
    for status in (8, 9):
        prompt = link.client.send_prompt("one")
        link.accept_agent().exit(status)
        assert f"status {status}" in link.client.expect_error(prompt)["message"]
    link.client.expect_eof()
    assert link.process.wait() == 9
    assert b"failed 3 times in a row" in link.process.stderr.read()


def test_completed_turn_resets_the_death_count(connect):
    link = start_with_session(connect)
    for _ in range(3):
        kill_adapter(link)
        prompt = resume_with_prompt(link)
        link.client.expect_message(link.agent.send_result(prompt, **END_TURN))
