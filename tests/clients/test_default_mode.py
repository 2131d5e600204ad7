"""With no `mode`, the real adapters ask for permission before they write a file."""

import json
from functools import partial

import pytest

from support import IN_PRIVATE_NAMESPACES
from support.gateway import Gateway
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.sessions import SESSION_KEY

pytestmark = [pytest.mark.needs(CLAUDE.program, CODEX.program), pytest.mark.private]
each_agent = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])


ASKING_MODE = {CLAUDE: "default", CODEX: "read-only"}
WRITING_MODE = {CLAUDE: "acceptEdits", CODEX: "agent-full-access"}


@pytest.fixture
def start_gateway(leash, tmp_path):
    """Both adapters have their default settings. The model runs only in the private namespace."""
    if not IN_PRIVATE_NAMESPACES:
        yield None
        return
    with serve_mock_model(tmp_path / "home", {"permissions": {}}) as env:
        del env["INITIAL_AGENT_MODE"]
        yield partial(Gateway, leash.state_directory, env=env, cwd=tmp_path)


def request_write(gateway, agent, path):
    """Run a turn that writes `path`, denying every permission request. Return their count."""
    if agent is CLAUDE:
        call = {"name": "Write", "input": {"file_path": str(path), "content": "text"}}
    else:
        patch = f"*** Begin Patch\n*** Add File: {path}\n+text\n*** End Patch"
        call = CODEX.build_shell_call(f"apply_patch <<'EOF'\n{patch}\nEOF")
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text=build_prompt(call))
    request_count = 0
    while "method" in (message := gateway.read()) or message["id"] != turn_id:
        if message.get("method") == "requestPermission":
            request_count += 1
            error = {"code": -32601, "message": "Method not found"}
            response = {"jsonrpc": "2.0", "id": message["id"], "error": error}
            gateway.write(json.dumps(response).encode())
    assert "result" in message, message
    return request_count


def assert_write_is_denied(gateway, agent, path):
    request_count = request_write(gateway, agent, path)
    assert (request_count, path.exists()) == (1, False)


def get_mode(handle):
    return handle["modes"]["currentModeId"]


@each_agent
def test_new_and_resumed_sessions_ask_before_writing(start_gateway, agent, tmp_path):
    with start_gateway("--idle-timeout", "1") as gateway:
        handle = gateway.ensure_session(SESSION_KEY, [agent.program])
        assert_write_is_denied(gateway, agent, tmp_path / "new")
        assert get_mode(handle) == ASKING_MODE[agent]
        gateway.read_event("asleep")
        assert_write_is_denied(gateway, agent, tmp_path / "resumed")


@each_agent
def test_chosen_mode_applies_until_it_is_cleared(start_gateway, agent, tmp_path):
    """The agent restores the permissive mode from its own transcript when it resumes."""
    with start_gateway() as gateway:
        gateway.ensure_session(SESSION_KEY, [agent.program], config={"mode": WRITING_MODE[agent]})
        assert request_write(gateway, agent, tmp_path / "allowed") == 0
        assert (tmp_path / "allowed").exists()
        gateway.call("closeSession", sessionKey=SESSION_KEY)
        assert get_mode(gateway.ensure_session(SESSION_KEY, [agent.program])) == WRITING_MODE[agent]
        gateway.call("closeSession", sessionKey=SESSION_KEY)
        handle = gateway.ensure_session(SESSION_KEY, [agent.program], config={"mode": None})
        assert handle["resumed"]
        assert_write_is_denied(gateway, agent, tmp_path / "resumed")


@pytest.mark.parametrize(("configured", "expected"), [("plan", "plan"), ("acceptEdits", "default")])
def test_mode_from_user_settings_is_only_tightened(start_gateway, tmp_path, configured, expected):
    settings = {"permissions": {"defaultMode": configured}}
    (tmp_path / "home/.claude/settings.json").write_text(json.dumps(settings))
    with start_gateway() as gateway:
        assert get_mode(gateway.ensure_session(SESSION_KEY, [CLAUDE.program])) == expected
