"""ACP beyond turns: settings, authentication, capabilities, and forwarded requests."""

import asyncio
import json

import pytest
from acp import RequestError

from leash_controller import Controller
from support import build_agent_command
from support.gateway import Gateway
from support.sessions import (
    SESSION_KEY,
    build_steps_prompt,
    get_history_texts,
    raises_controller_error,
)

MOCK_AGENT = build_agent_command()
HTTP_MCP_SERVER = {"type": "http", "name": "docs", "url": "http://localhost/mcp", "headers": []}
READ_FILE_STEP = ["call", "fs/read_text_file", {"path": "/notes"}]
READ_FILE_CAPABILITY = {"fs": {"readTextFile": True}}


@pytest.fixture
async def controller():
    async with Controller() as controller:
        yield controller


async def get_agent_settings(controller):
    """Return "MODE MODEL FAST", as the mock agent reports them in a turn."""
    return (await controller.run_turn(SESSION_KEY, "settings")).text


async def test_settings_are_reapplied_to_each_new_adapter(events):
    async with Controller(on_event=events, idle_timeout=0.1) as controller:
        handle = await controller.ensure_session(
            SESSION_KEY, "a", MOCK_AGENT, mode="plan", config={"fast": True}
        )
        assert (handle.modes["currentModeId"], handle.agent_info["odd"]) == ("plan", 1)
        settings = await controller.set_config_option(SESSION_KEY, "model", "large")
        assert [option["currentValue"] for option in settings.config_options] == ["large", True]
        await events.read_until("asleep")
        assert await get_agent_settings(controller) == "plan large True"
        await controller.set_mode(SESSION_KEY, "code")
    async with Controller() as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, config={"fast": None})
        assert await get_agent_settings(controller) == "code large False"


async def test_turn_waits_for_settings_requested_before_it(controller):
    await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
    settings = {"mode": "plan", "config": {"model": "large"}}
    _, agent_settings = await asyncio.gather(
        controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **settings),
        get_agent_settings(controller),
    )
    assert agent_settings == "plan large False"


async def test_mode_is_not_reapplied_after_the_agent_changes_it(controller):
    await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, mode="plan")
    mode_update = ["report", {"sessionUpdate": "current_mode_update", "currentModeId": "code"}]
    await controller.run_turn(SESSION_KEY, build_steps_prompt(mode_update, ["answer"]))
    await controller.close_session(SESSION_KEY)
    handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
    assert handle.modes["currentModeId"] == "code"


async def test_rejected_mode_fails_the_start_and_is_not_stored(controller, leash):
    with raises_controller_error("agent_error", "No such mode"):
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, mode="unknown")
    assert [lease.state for lease in leash.list_leases()] == ["closed"]
    await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, mode="plan")
    with raises_controller_error("agent_error", "No such mode"):
        await controller.set_mode(SESSION_KEY, "unknown")
    await controller.close_session(SESSION_KEY)
    handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)
    assert handle.modes["currentModeId"] == "plan"


async def test_authentication_requires_an_advertised_method(controller):
    command = build_agent_command("login")
    with raises_controller_error("agent_error", "Log in") as caught:
        await controller.ensure_session(SESSION_KEY, "a", command)
    assert caught.value.data == {"how": "so", "authMethods": [{"id": "key", "name": "Key"}]}
    with raises_controller_error("unsupported", r"one of \['key'\], not 'unknown'"):
        await controller.ensure_session(SESSION_KEY, "a", command, auth_method="unknown")
    handle = await controller.ensure_session(SESSION_KEY, "a", command, auth_method="key")
    assert handle.auth_methods == caught.value.data["authMethods"]


async def test_unadvertised_capabilities_are_rejected(controller, get_received_params, tmp_path):
    options = {"mcp_servers": [HTTP_MCP_SERVER], "additional_directories": [tmp_path]}
    for name, value in options.items():
        with raises_controller_error("unsupported", "http MCP servers|additionalDirectories"):
            await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **{name: value})
    capable_agent = build_agent_command("http", "additionalDirectories")
    await controller.ensure_session(SESSION_KEY, "a", capable_agent, **options, meta={"a_b": 1})
    [params] = get_received_params("session/new")
    assert (params["additionalDirectories"], params["_meta"]) == ([str(tmp_path)], {"a_b": 1})
    image_block = {"type": "image", "mimeType": "image/png", "data": ""}
    with raises_controller_error("unsupported", "image"):
        await controller.run_turn(SESSION_KEY, prompt=[image_block])
    assert get_received_params("session/prompt") == []
    assert await get_history_texts(controller) == []


@pytest.mark.parametrize(
    ("options", "expected_values"),
    [
        ({}, ["secret", "public"]),
        ({"env": {"TOKEN": None}}, ["None", "public"]),
        ({"inherit_env": ["COLOUR", "ABSENT"]}, ["None", "public"]),
        ({"inherit_env": [], "env": {"COLOUR": "own"}}, ["None", "own"]),
    ],
    ids=["inherit-all", "unset-one", "inherit-listed", "inherit-none"],
)
async def test_environment_options_still_apply_after_suspension(
    monkeypatch, events, options, expected_values
):
    monkeypatch.setenv("TOKEN", "secret")
    monkeypatch.setenv("COLOUR", "public")
    async with Controller(idle_timeout=0, on_event=events) as controller:
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **options)
        await events.read_until("asleep")
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT)  # Omitted options persist.
        turns = [await controller.run_turn(SESSION_KEY, f"env {x}") for x in ("TOKEN", "COLOUR")]
        assert [turn.text.split()[0] for turn in turns] == expected_values


@pytest.mark.parametrize(
    ("name", "value"), [("cwd", "/"), ("env", {"X": "2"}), ("inherit_env", []), ("terminal", True)]
)
async def test_changed_option_conflicts_with_a_running_session(controller, tmp_path, name, value):
    options = {"cwd": tmp_path, "env": {"X": "1"}}
    handle = await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **options)
    with raises_controller_error("conflict", f"different {name}"):
        await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **options | {name: value})
    same_cwd = f"{tmp_path}/."
    assert await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, cwd=same_cwd) == handle


async def test_agent_request_forwards_all_but_reserved_methods(controller, get_received_params):
    handle = await controller.ensure_session(SESSION_KEY, "a", build_agent_command("list", "fork"))
    assert await controller.agent_request(SESSION_KEY, "_echo", {"a_b": None}) == [{"a_b": None}]
    assert await controller.agent_request(SESSION_KEY, "session/list") == {"sessions": []}
    assert get_received_params("session/list") == [{}]
    await controller.agent_request(SESSION_KEY, "session/fork", {"cwd": "/"})
    assert get_received_params("session/fork") == [{"sessionId": handle.acp_session_id, "cwd": "/"}]
    for method in ("session/prompt", "session/set_mode", "session/delete"):
        with raises_controller_error("invalid_params", "reserved for the controller"):
            await controller.agent_request(SESSION_KEY, method)


async def test_method_that_the_agent_does_not_offer_is_not_sent(controller, get_received_methods):
    command = build_agent_command("terminal-login")
    with raises_controller_error("unsupported", "not 'tui'"):
        await controller.ensure_session(SESSION_KEY, "a", command, auth_method="tui")
    await controller.ensure_session(SESSION_KEY, "a", command)
    with raises_controller_error("unsupported", "not 'tui'"):
        await controller.agent_request(SESSION_KEY, "authenticate", {"methodId": "tui"})
    for method in ("session/list", "session/fork", "session/set_title", "logout", "providers/list"):
        with raises_controller_error("unsupported", method):
            await controller.agent_request(SESSION_KEY, method)
    assert set(get_received_methods()) - {"EOF"} == {"initialize", "session/new"}


async def test_system_prompt_and_initial_config_are_in_each_setup_request(
    events, get_received_params
):
    options = {"system_prompt": "Be brief.", "config": {"model": "large", "fast": True}}
    async with Controller(on_event=events, idle_timeout=0) as controller:
        with raises_controller_error("unsupported", "systemPrompt"):
            await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **options)
        command = build_agent_command("systemPrompt", "options")
        await controller.ensure_session(SESSION_KEY, "a", command, **options)
        await events.read_until("asleep")
        assert await get_agent_settings(controller) == "code large True"
    expected_prompt = {"mode": "append", "content": [{"type": "text", "text": "Be brief."}]}
    for [params] in map(get_received_params, ("session/new", "session/load")):
        assert params["systemPrompt"] == expected_prompt
        assert [option["value"] for option in params["configOptions"]] == ["large", True]
    assert get_received_params("session/set_config_option") == []


async def test_client_request_handler_receives_only_advertised_and_extension_methods():
    received_methods = []

    async def handle_request(session_key, method, params):
        received_methods.append(method)
        if method == "_refused":
            raise RequestError(7, "No")
        return {"content": params["path"]} if method.startswith("fs/") else [session_key]

    async def run_call_step(step):
        """Return the result or the error that the agent received."""
        turn = await controller.run_turn(SESSION_KEY, build_steps_prompt(step, ["answer"]))
        return json.loads(turn.text)

    async with Controller(on_client_request=handle_request) as controller:
        await controller.ensure_session(
            SESSION_KEY, "a", MOCK_AGENT, client_capabilities=READ_FILE_CAPABILITY
        )
        assert await run_call_step(READ_FILE_STEP) == {"content": "/notes"}
        assert await run_call_step(["call", "_vendor", {}]) == [SESSION_KEY]
        assert (await run_call_step(["call", "_refused", {}]))["code"] == 7
        for method in ("fs/write_text_file", "terminal/create", "elicitation/create"):
            assert (await run_call_step(["call", method, {}]))["code"] == -32601
        prompt = build_steps_prompt(["notify", "_news", {}], ["answer"])
        await controller.run_turn(SESSION_KEY, prompt)
    assert received_methods == ["fs/read_text_file", "_vendor", "_refused", "_news"]


def test_serve_forwards_settings_and_requests_in_both_directions(leash):
    def call_session_method(method, /, **params):
        return gateway.call(method, sessionKey=SESSION_KEY, **params)

    with Gateway(leash.state_directory) as gateway:
        capabilities = READ_FILE_CAPABILITY | {"elicitation": {"form": {}}}
        handle = gateway.ensure_session(
            SESSION_KEY, MOCK_AGENT, clientCapabilities=capabilities, env={"HOME": None}
        )
        assert gateway.read_event("started")["leaseId"] == handle["leaseId"]
        assert call_session_method("setMode", modeId="plan")["modes"]["currentModeId"] == "plan"
        settings = call_session_method("setConfigOption", configId="fast", value=True)
        assert settings["configOptions"][1]["currentValue"] is True
        result = call_session_method("agentRequest", method="_echo", params={"a_b": 1})
        assert result == [{"a_b": 1}]

        prompt = build_steps_prompt(
            ["notify", "_news", [1]],
            READ_FILE_STEP,
            ["call", "elicitation/create", {}],
            ["answer", {"stopReason": "cancelled", "usage": {"totalTokens": 1}}],
        )
        turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
        assert gateway.read_notification() == {
            "jsonrpc": "2.0",
            "method": "clientRequest",
            "params": {"sessionKey": SESSION_KEY, "method": "_news", "params": [1]},
        }
        read_request = gateway.read_notification()
        assert read_request["params"]["params"]["path"] == "/notes"
        response = {"jsonrpc": "2.0", "id": read_request["id"], "result": {"content": "text"}}
        gateway.write(json.dumps(response).encode())
        assert gateway.read_notification()["method"] == "sessionUpdate"
        elicitation_request = gateway.read_notification()
        assert call_session_method("cancelTurn") == {"outcome": "cancelled"}
        assert gateway.read_notification()["params"] == {"requestId": elicitation_request["id"]}
        assert gateway.read_response(turn_id)["usage"] == {"totalTokens": 1}
