"""The controller with the real Claude and Codex adapters, on the scripted model."""

import os
from contextlib import suppress

import pytest

from support.gateway import Gateway, RpcError
from support.model import CLAUDE, CODEX, script, scripted_model
from support.witness import pids, until

pytestmark = [pytest.mark.needs("claude-agent-acp", "codex-acp"), pytest.mark.private]
KEY = "agent:a:acp:real"
MINE = {"sessionKey": KEY, "requesterSessionKey": KEY}


@pytest.fixture
def serve(leash, tmp_path):
    """Starts a Gateway. The model is served only in the test's private namespace."""
    if "ACP_LEASH_TEST_NAMESPACE" not in os.environ:
        yield None
        return
    with scripted_model(tmp_path / "home") as env:
        yield lambda *options: Gateway(leash.folder, *options, env=env, cwd=tmp_path)


def chosen(handle):
    options = {option["id"]: option["currentValue"] for option in handle["configOptions"]}
    return handle["modes"]["currentModeId"], options["model"]


def test_codex_logs_in_with_an_api_key(serve, tmp_path):
    config = tmp_path / "home/.codex/config.toml"
    own_key = 'env_key = "SCRIPTED_MODEL_KEY"'
    config.write_text(config.read_text().replace(own_key, "requires_openai_auth = true"))
    with serve() as gateway:
        with pytest.raises(RpcError) as caught:
            gateway.ensure(KEY, [CODEX.program])
        assert "api-key" in [method["id"] for method in caught.value.data["authMethods"]]
        gateway.ensure(KEY, [CODEX.program], authMethod="api-key", env={"OPENAI_API_KEY": "dummy"})
        turn = gateway.call("runTurn", sessionKey=KEY, text=script(CODEX.shell("echo $((6*7))")))
        assert "42" in turn["text"] and turn["usage"]["totalTokens"]
        [call] = gateway.call("sessions.history", **MINE)["messages"][1]["toolCalls"]
        assert (call["kind"], call["status"]) == ("execute", "completed")


@pytest.mark.parametrize(
    ("real", "mode"), [(CLAUDE, "plan"), (CODEX, "read-only")], ids=["claude", "codex"]
)
def test_mode_and_model_hold_after_a_sleep_and_a_restart(serve, real, mode):
    with serve("--idle-timeout", "0.5") as gateway:
        before, handle = pids(), gateway.ensure(KEY, [real.program], mode=mode)
        [models] = [x["options"] for x in handle["configOptions"] if x["id"] == "model"]
        model = next(x["value"] for x in reversed(models) if x["value"] != chosen(handle)[1])
        gateway.call("setConfigOption", sessionKey=KEY, configId="model", value=model)
        assert gateway.turn(KEY, "hi").endswith("OK")
        gateway.event("asleep")
        assert until(lambda: pids() <= before)
        assert gateway.turn(KEY, "hi").endswith("OK") and gateway.event("started")["resumed"]
        assert chosen(gateway.ensure(KEY, [real.program])) == (mode, model)
    with serve() as gateway:
        again = gateway.ensure(KEY, [real.program])
        assert (again["acpSessionId"], chosen(again)) == (handle["acpSessionId"], (mode, model))


def test_claudes_work_between_turns_is_busy_and_is_cancelled(serve, witness, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    background = CLAUDE.shell(f"cat {go}", run_in_background=True)
    with serve() as gateway:
        gateway.ensure(KEY, [CLAUDE.program])
        gateway.turn(
            KEY, script(background, later=[CLAUDE.shell(" ".join(witness.family("polite")))])
        )
        go.write_text("done")
        work = witness.meet()
        assert gateway.call("sessions.status", **MINE)["turn"] == "busy"
        assert gateway.call("cancelTurn", sessionKey=KEY) == {"outcome": "cancelled"}
        assert work.dies()
        until(lambda: gateway.call("sessions.status", **MINE)["turn"] == "idle")


@pytest.mark.parametrize("background", [False, True])
def test_claude_heals_after_its_inner_process_is_killed(serve, witness, background):
    """Its adapter gives one error or another, by what the session has been through."""
    with serve() as gateway:
        first = gateway.ensure(KEY, [CLAUDE.program], mode="acceptEdits")
        gateway.turn(KEY, script(CLAUDE.shell("true", run_in_background=background)))
        for process in gateway.call("verifyOwnedTree", leaseId=first["leaseId"])["processes"]:
            if process["name"] == "claude":
                with suppress(ProcessLookupError):
                    witness.pin(process["pid"]).kill()
        with pytest.raises(RpcError):
            gateway.turn(KEY, "hi")
        again = gateway.ensure(KEY, [CLAUDE.program])
        assert (again["acpSessionId"], chosen(again)[0]) == (first["acpSessionId"], "acceptEdits")
        assert gateway.turn(KEY, "hi") == "OK"


@pytest.mark.parametrize("real", [CLAUDE, CODEX], ids=["claude", "codex"])
def test_killed_in_mid_turn_it_finds_the_prompt_and_resumes(serve, witness, real):
    prompt = script(real.shell(" ".join(witness.family("polite"))))
    with serve() as gateway:
        mode = "agent-full-access" if real is CODEX else None  # its sandbox blocks the socket
        first = gateway.ensure(KEY, [real.program], mode=mode)
        gateway.turn(KEY, "hi")
        gateway.send("runTurn", sessionKey=KEY, text=prompt)
        work = witness.meet()
    assert work.dies()
    with serve() as gateway:
        asked, answer = gateway.call("sessions.history", **MINE)["messages"][2:]
        assert (asked["text"], answer["stopReason"]) == (prompt, "interrupted")
        again = gateway.ensure(KEY, [real.program])
        assert again["resumed"] and again["acpSessionId"] == first["acpSessionId"]
        assert (
            gateway.call("runTurn", sessionKey=KEY, text=script(real.shell("true")))["stopReason"]
            == "end_turn"
        )


def test_those_that_fall_asleep_hold_no_process(serve):
    """Each takes a second, so SLEEPERS=50 is not the default. Three are awake at a time."""
    count = int(os.environ.get("SLEEPERS", 5))
    with serve("--idle-timeout", "0") as gateway:
        gateway.call("reapStartupOrphans")
        before, asleep = pids(), set()
        for number in range(count):
            gateway.ensure(f"agent:a:acp:{number}", [CLAUDE.program])
            if number >= 2:
                asleep.add(gateway.event("asleep")["sessionKey"])
        asleep |= {gateway.event("asleep")["sessionKey"] for _ in range(2)}
        assert len(asleep) == count and until(lambda: pids() <= before)
        assert gateway.turn("agent:a:acp:0", "hi") == "OK"


def test_discard_deletes_claudes_own_transcript(serve, tmp_path):
    def kept():
        return [x for x in (tmp_path / "home").rglob("*.jsonl") if "confidential" in x.read_text()]

    with serve() as gateway:
        gateway.ensure(KEY, [CLAUDE.program])
        gateway.turn(KEY, "confidential")
        assert until(kept)
        gateway.call("closeSession", sessionKey=KEY, discardPersistentState=True)
        assert not kept()
