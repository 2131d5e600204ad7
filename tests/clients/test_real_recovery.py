"""The controller keeps the conversations and queued turns of the real Claude and Codex adapters."""

import json
import shlex
from collections import defaultdict
from contextlib import suppress
from functools import partial

import pytest

from support import IN_PRIVATE_NAMESPACES
from support.gateway import Gateway, RpcError
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.sessions import SESSION_KEY

pytestmark = [
    pytest.mark.needs(CLAUDE.program, CODEX.program),
    pytest.mark.private,
    pytest.mark.timeout(240),
]
each_agent = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])

SELF_QUERY = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
FIRST_PROMPT = "Remember the number 8128."


@pytest.fixture
def model_requests():
    return []


@pytest.fixture
def start_gateway(leash, tmp_path, model_requests):
    """The model runs only in the private namespace."""
    if not IN_PRIVATE_NAMESPACES:
        yield None
        return
    with serve_mock_model(tmp_path / "home", on_request=model_requests.append) as env:
        yield partial(Gateway, leash.state_directory, env=env, cwd=tmp_path)


def get_model_input(model_requests, prompt):
    """Return, as JSON, the last request with `prompt`. Those without tools generate titles."""
    texts = [json.dumps(request) for request in model_requests if request.get("tools")]
    return [text for text in texts if prompt in text][-1]


def find_transcripts(tmp_path, handle):
    """Return the conversation's files, except archived ones: Codex's `session/delete` archives."""
    paths = (tmp_path / "home").rglob(f"*{handle['acpSessionId']}*.jsonl")
    return [path for path in paths if path.parent.name != "archived_sessions"]


def build_blocking_prompt(agent, process_monitor):
    """Its shell call connects to `process_monitor`, and runs until SIGTERM."""
    command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    options = {"yield_time_ms": 30_000} if agent is CODEX else {}
    return build_prompt(agent.build_shell_call(command, **options))


def list_processes(gateway, handle):
    return gateway.call("verifyOwnedTree", leaseId=handle["leaseId"])["processes"]


def queue_turns(gateway, *prompts):
    """Return their request ids once `serve` has accepted them."""
    request_ids = [gateway.send("runTurn", sessionKey=SESSION_KEY, text=x) for x in prompts]
    assert gateway.call("sessions.status", **SELF_QUERY)["turn"] == "running"
    return request_ids


@each_agent
def test_conversation_is_replaced_only_if_the_agent_has_lost_it(
    start_gateway, model_requests, tmp_path, agent
):
    broken_options = {
        CLAUDE: {"meta": {"claudeCode": {"options": {"extraArgs": {"missing-option": None}}}}},
        CODEX: {"env": {"MODEL_PROVIDER": "missing"}},
    }[agent]
    with start_gateway() as gateway:
        handle = gateway.ensure_session(SESSION_KEY, [agent.program])
        gateway.run_turn(SESSION_KEY, FIRST_PROMPT)
        gateway.call("closeSession", sessionKey=SESSION_KEY)
        with pytest.raises(RpcError) as caught:
            gateway.ensure_session(SESSION_KEY, [agent.program], **broken_options)
        assert "missing" in f"{caught.value} {caught.value.data}"
        assert gateway.ensure_session(SESSION_KEY, [agent.program])["resumed"]
        gateway.run_turn(SESSION_KEY, "second prompt")
        assert FIRST_PROMPT in get_model_input(model_requests, "second prompt")
        gateway.call("closeSession", sessionKey=SESSION_KEY)

        [transcript_path] = find_transcripts(tmp_path, handle)
        transcript_path.unlink()
        new_handle = gateway.ensure_session(SESSION_KEY, [agent.program])
        assert not new_handle["resumed"]
        assert new_handle["acpSessionId"] != handle["acpSessionId"]
        assert gateway.run_turn(SESSION_KEY, "third prompt").endswith("OK")


def test_queued_turns_and_a_build_survive_the_death_of_the_claude_backend(
    start_gateway, process_monitor, model_requests
):
    build_command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    build_call = CLAUDE.build_shell_call(f"setsid nohup {build_command} >/dev/null 2>&1 &")
    with start_gateway() as gateway:
        handle = gateway.ensure_session(SESSION_KEY, [CLAUDE.program])
        gateway.run_turn(SESSION_KEY, f"{FIRST_PROMPT}\n{build_prompt(build_call)}")
        build = process_monitor.accept_process()
        [running_id] = queue_turns(gateway, build_blocking_prompt(CLAUDE, process_monitor))
        process_monitor.accept_process()
        prompts = ["second prompt", "third prompt"]
        queued_ids = queue_turns(gateway, *prompts)
        for process in list_processes(gateway, handle):
            if process["name"] == "claude":
                with suppress(ProcessLookupError):
                    process_monitor.open_process(process["pid"]).kill()
        with pytest.raises(RpcError):
            gateway.read_response(running_id)
        assert [gateway.read_response(x)["stopReason"] for x in queued_ids] == ["end_turn"] * 2
        model_input = get_model_input(model_requests, prompts[-1])
        assert all(prompt in model_input for prompt in (FIRST_PROMPT, *prompts))
        assert build.is_unsignalled()


@each_agent
def test_queued_turn_resumes_the_conversation_of_a_stopped_adapter(
    start_gateway, process_monitor, model_requests, agent
):
    with start_gateway("--cancel-timeout", "0.5") as gateway:
        handle = gateway.ensure_session(SESSION_KEY, [agent.program], mode=agent.shell_mode)
        gateway.run_turn(SESSION_KEY, FIRST_PROMPT)
        gateway.events.clear()
        [hung_id] = queue_turns(gateway, build_blocking_prompt(agent, process_monitor))
        process_monitor.accept_process()
        adapter = process_monitor.open_process(handle["processGroupId"])
        adapter.stop()
        assert gateway.call("cancelTurn", sessionKey=SESSION_KEY) == {"outcome": "unconfirmed"}
        queued_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="second prompt")
        assert gateway.read_response(hung_id)["stopReason"] == "cancelled"
        assert gateway.read_response(queued_id)["stopReason"] == "end_turn"
        assert gateway.read_event("started")["acpSessionId"] == handle["acpSessionId"]
        assert FIRST_PROMPT in get_model_input(model_requests, "second prompt")
        assert adapter.wait_for_exit()


def take_updates(gateway, kind):
    """Remove the received notifications, and return the params of the updates of `kind`."""
    params = [x["params"] for x in gateway.notifications if x["method"] == "sessionUpdate"]
    gateway.notifications.clear()
    return [x for x in params if x["update"]["sessionUpdate"] == kind]


def build_subagent_prompt(prompt, run_in_background):
    subagent = {"description": "work", "prompt": prompt, "run_in_background": run_in_background}
    return build_prompt({"name": "Agent", "input": subagent})


def test_claude_subagent_has_its_own_text_and_can_be_cancelled(start_gateway, process_monitor):
    with start_gateway("--cancel-timeout", "20") as gateway:
        capabilities = {"subagents": {}}
        handle = gateway.ensure_session(
            SESSION_KEY, [CLAUDE.program], clientCapabilities=capabilities
        )
        reply = gateway.run_turn(SESSION_KEY, build_subagent_prompt("hi", run_in_background=False))
        texts = defaultdict(str)
        for chunk in take_updates(gateway, "agent_message_chunk"):
            texts[chunk["acpSessionId"]] += chunk["update"]["content"]["text"]
        assert texts.pop(handle["acpSessionId"]) == reply
        assert list(texts.values()) == ["OK"]
        assert gateway.call("sessions.history", **SELF_QUERY)["messages"][-1]["text"] == reply

        blocking_prompt = build_blocking_prompt(CLAUDE, process_monitor)
        gateway.run_turn(SESSION_KEY, build_subagent_prompt(blocking_prompt, True))
        tool_process = process_monitor.accept_process()
        subagent_id = take_updates(gateway, "subagent_update")[-1]["update"]["sessionId"]
        result = gateway.call("cancelTurn", sessionKey=SESSION_KEY, acpSessionId=subagent_id)
        assert result == {"outcome": "cancelled"}
        assert tool_process.wait_for_termination()
        assert (
            gateway.call("runTurn", sessionKey=SESSION_KEY, text="hi")["stopReason"] == "end_turn"
        )


@each_agent
def test_conversation_is_configured_adopted_and_discarded(
    start_gateway, model_requests, tmp_path, agent
):
    """The conversation is adopted by a controller that has another state directory."""
    system_prompt = "Always answer in Latin."
    model = {CLAUDE: "sonnet", CODEX: "gpt-5.5"}[agent]
    with start_gateway("--state-dir", str(tmp_path / "first")) as gateway:
        handle = gateway.ensure_session(
            SESSION_KEY, [agent.program], systemPrompt=system_prompt, config={"model": model}
        )
        gateway.run_turn(SESSION_KEY, FIRST_PROMPT)
        model_input = get_model_input(model_requests, FIRST_PROMPT)
        assert system_prompt in model_input
        assert model in json.loads(model_input)["model"]
        gateway.call("closeSession", sessionKey=SESSION_KEY)
    with start_gateway() as gateway:
        session_id = handle["acpSessionId"]
        adopted = gateway.ensure_session(SESSION_KEY, [agent.program], resumeSessionId=session_id)
        assert (adopted["acpSessionId"], adopted["resumed"]) == (session_id, True)
        gateway.run_turn(SESSION_KEY, "second prompt")
        assert FIRST_PROMPT in get_model_input(model_requests, "second prompt")
        assert find_transcripts(tmp_path, handle)
        closed = gateway.call("closeSession", sessionKey=SESSION_KEY, discardPersistentState=True)
        assert closed["agentCopyDeleted"] is True
        assert not find_transcripts(tmp_path, handle)
