"""What keeps a session of the real Claude and Codex adapters awake, and what does not."""

import json
import os
import re
import shlex
import socket
import struct
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from support import build_agent_command, build_program_command
from support.gateway import Gateway, RpcError
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.processes import wait_until_readable
from support.sessions import OTHER_SESSION_KEY, SESSION_KEY

pytestmark = [
    pytest.mark.needs(CLAUDE.program, CODEX.program),
    pytest.mark.private,
    pytest.mark.timeout(240),
]
each_agent = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])

SELF_QUERY = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
MODEL_LATENCY_SECONDS = 3
CRON_TIMEOUT_SECONDS = 80
CRON_HOLD = {"kind": "schedule", "reason": "the agent has scheduled a prompt with CronCreate"}
VITE_PORT = 5173


@pytest.fixture
def start_gateway(leash, tmp_path):
    @contextmanager
    def start_gateway(*options, **model_options):
        options = ("--idle-timeout", "0.5", *options)
        with (
            serve_mock_model(tmp_path / "home", **model_options) as env,
            Gateway(leash.state_directory, *options, env=env, cwd=tmp_path) as gateway,
        ):
            yield gateway

    return start_gateway


def run_first_turn(gateway, agent, prompt, **params):
    """Both requests are sent at once, so that the idle timeout cannot expire between them."""
    params |= {"agentId": "a", "command": [agent.program], "mode": agent.shell_mode}
    ensure_id = gateway.send("ensureSession", sessionKey=SESSION_KEY, **params)
    turn_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text=prompt)
    gateway.read_response(ensure_id)
    return gateway.read_response(turn_id)["text"]


def get_holds(gateway, kind):
    return [x for x in gateway.call("sessions.status", **SELF_QUERY)["holds"] if x["kind"] == kind]


def get_last_message(gateway):
    return gateway.call("sessions.history", **SELF_QUERY)["messages"][-1]


def assert_outlasts_idle_timeout(gateway):
    """A session that becomes idle later than the one under test is suspended first."""
    gateway.ensure_session(OTHER_SESSION_KEY, build_agent_command())
    assert gateway.read_event("asleep")["sessionKey"] == OTHER_SESSION_KEY
    assert gateway.call("sessions.status", **SELF_QUERY)["turn"] == "busy"


def assert_is_not_evicted(gateway):
    """Requires `--max-sessions 2`. The other session takes the second slot with a turn."""
    gateway.send("runTurn", sessionKey=OTHER_SESSION_KEY, text="hold")
    gateway.read_event("started")
    with pytest.raises(RpcError) as caught:
        gateway.ensure_session("agent:a:acp:3", build_agent_command())
    assert caught.value.kind == "session_limit"
    gateway.call("closeSession", sessionKey=OTHER_SESSION_KEY)


def delay_follow_up(request):
    if "<task-notification>" in json.dumps(request.get("messages", [])[1:]):
        time.sleep(MODEL_LATENCY_SECONDS)


@each_agent
def test_waiting_task_holds_the_session_until_its_follow_up(start_gateway, process_monitor, agent):
    """Claude gives the task's result to its model; Codex only completes the tool call."""
    options = {"run_in_background": True} if agent is CLAUDE else {"yield_time_ms": 250}
    command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    follow_up_call = agent.build_shell_call("echo $((6*7))")
    prompt = build_prompt(agent.build_shell_call(command, **options), later=[follow_up_call])
    with start_gateway("--max-sessions", "2", on_request=delay_follow_up) as gateway:
        run_first_turn(gateway, agent, prompt)
        task = process_monitor.accept_process()
        assert_outlasts_idle_timeout(gateway)
        assert_is_not_evicted(gateway)
        hold, *_ = get_holds(gateway, "process")
        assert re.fullmatch(r".+ \(PID \d+\) is attached to the agent", hold["reason"])
        assert task.is_unsignalled()

        task.send_command("exit 0")
        assert gateway.read_event("asleep")["sessionKey"] == SESSION_KEY
        message = get_last_message(gateway)
        assert [call["status"] for call in message["toolCalls"]] == ["completed"]
        assert agent is CODEX or message["text"] == "DONE 42"


def test_task_that_ends_during_the_turn_gets_its_follow_up(start_gateway, process_monitor):
    """It ends during the turn's last model request, so no process is left when the turn ends."""

    def end_task(request):
        text = json.dumps(request["messages"])
        if "Command running in background" in text and "<task-notification>" not in text:
            task = process_monitor.accept_process()
            task.send_command("exit 0")
            task.wait_for_exit()
        delay_follow_up(request)

    command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    call = CLAUDE.build_shell_call(command, run_in_background=True)
    prompt = build_prompt(call, later=[CLAUDE.build_shell_call("echo $((6*7))")])
    with start_gateway(on_request=end_task) as gateway:
        run_first_turn(gateway, CLAUDE, prompt)
        gateway.read_event("asleep")
        assert get_last_message(gateway)["text"].endswith("DONE 42")


def test_scheduled_prompt_holds_the_session_until_it_has_run(start_gateway, tmp_path):
    """The job is due at the start of the next minute."""
    os.mkfifo(fifo_path := tmp_path / "fifo")
    scheduled_prompt = build_prompt(CLAUDE.build_shell_call(f"echo $((6*7)) | tee {fifo_path}"))
    job = {"cron": "* * * * *", "recurring": False, "prompt": scheduled_prompt}
    with open(fifo_path, "r+b", buffering=0) as fifo, start_gateway() as gateway:
        run_first_turn(gateway, CLAUDE, build_prompt({"name": "CronCreate", "input": job}))
        while CRON_HOLD not in gateway.read_event("busy")["holds"]:
            pass
        assert wait_until_readable(fifo, CRON_TIMEOUT_SECONDS)
        assert gateway.read_event("asleep")["reason"] == "idle timeout"
        assert get_last_message(gateway)["text"].endswith("DONE 42")


def test_deleting_a_scheduled_prompt_releases_its_hold(start_gateway):
    job = {"cron": f"7 3 1 {(time.gmtime().tm_mon + 1) % 12 + 1} *", "prompt": "hi"}
    with start_gateway("--max-sessions", "2") as gateway:
        text = run_first_turn(gateway, CLAUDE, build_prompt({"name": "CronCreate", "input": job}))
        assert_outlasts_idle_timeout(gateway)
        assert_is_not_evicted(gateway)
        assert get_holds(gateway, "schedule") == [CRON_HOLD]
        delete_call = {"name": "CronDelete", "input": {"id": re.search(r"job (\w+)", text)[1]}}
        gateway.run_turn(SESSION_KEY, build_prompt(delete_call))
        assert gateway.read_event("asleep")["sessionKey"] == SESSION_KEY


def test_subagent_holds_the_session_until_the_follow_up(start_gateway, process_monitor):
    command = shlex.join(process_monitor.build_tree_command("exit-on-term"))
    subagent = {"description": "wait", "prompt": build_prompt(CLAUDE.build_shell_call(command))}
    follow_up_call = CLAUDE.build_shell_call("echo $((6*7))")
    prompt = build_prompt({"name": "Agent", "input": subagent}, later=[follow_up_call])
    with start_gateway(on_request=delay_follow_up) as gateway:
        run_first_turn(gateway, CLAUDE, prompt, clientCapabilities={"subagents": {}})
        task = process_monitor.accept_process()
        [hold] = get_holds(gateway, "subagent")
        assert re.fullmatch(r"subagent \w+ is running", hold["reason"])
        task.send_command("exit 0")
        gateway.read_event("asleep")
        assert get_last_message(gateway)["text"] == "DONE 42"


def build_mcp_servers(directory):
    """Each server creates the file `directory / name` after its handshake."""

    def build_command(name):
        return build_program_command("mcp_server", directory / name)

    commands = {
        "direct": build_command("direct"),
        "shell": ["sh", "-c", f"{shlex.join(build_command('shell'))}; exit"],
        "npx": ["npx", "--offline", "--call", shlex.join(build_command("npx"))],
    }
    return [
        {"name": name, "command": program, "args": arguments, "env": []}
        for name, (program, *arguments) in commands.items()
    ]


def build_detached_call(agent, name, command, ready_condition="true"):
    """The call writes `name`.pid and `name`.log, and returns once `ready_condition` holds."""
    script = shlex.quote(f"echo $$ >{name}.pid; {command}")
    wait = f"until test -s {name}.pid && {ready_condition}; do sleep 0.05; done"
    options = {"yield_time_ms": 30_000} if agent is CODEX else {}
    detach = "setsid" if agent is CODEX else "nohup"  # Codex kills a finished call's process group
    start = f": >{name}.pid; {detach} sh -c {script} >{name}.log 2>&1"
    return agent.build_shell_call(f"{start} & {wait}", **options)


def build_vite_call(agent):
    set_path = f"PATH={shlex.quote(os.environ['PATH'])}"  # Codex's login shell resets PATH
    command = f"{set_path}; exec vite --host 127.0.0.1 --port {VITE_PORT} --strictPort"
    return build_detached_call(agent, "vite", command, "grep -q Local vite.log")


def fetch_page():
    """The connection is reset: one in TIME_WAIT is a recent client, which would spare vite."""
    with closing(HTTPConnection("127.0.0.1", VITE_PORT)) as connection:
        connection.request("GET", "/")
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return connection.getresponse().read().decode()


@each_agent
@pytest.mark.needs("vite", "npx")
def test_dev_server_survives_suspension_until_close_or_sigkill(
    start_gateway, process_monitor, tmp_path, agent
):
    """Neither the dev server, a busy loop nor a stdio MCP server keeps the session awake."""

    def open_process(name):
        return process_monitor.open_process(int((tmp_path / f"{name}.pid").read_text()))

    (tmp_path / "index.html").write_text("<p>served</p>")
    loop_command = "exec nice -n 19 sh -c 'while :; do :; done'"
    mcp_is_ready = "test -e direct -a -e shell -a -e npx"
    prompt = build_prompt(
        build_vite_call(agent), build_detached_call(agent, "loop", loop_command, mcp_is_ready)
    )
    with start_gateway() as gateway:
        run_first_turn(gateway, agent, prompt, mcpServers=build_mcp_servers(tmp_path))
        vite, busy_loop = open_process("vite"), open_process("loop")
        assert gateway.read_event("asleep")["reason"] == "idle timeout"
        assert not busy_loop.wait_for_exit(0)
        busy_loop.kill()
        assert "served" in fetch_page()
        assert gateway.run_turn(SESSION_KEY, "hi").endswith("OK")
        assert gateway.read_event("started")["resumed"]
        assert "served" in fetch_page()
        closed = gateway.call("closeSession", sessionKey=SESSION_KEY)
        assert vite.pid in closed["endedPids"]
        assert vite.wait_for_exit()

        gateway.events.clear()
        run_first_turn(gateway, agent, build_prompt(build_vite_call(agent)))
        vite = open_process("vite")
        gateway.read_event("asleep")
        assert "served" in fetch_page()
        gateway.process.kill()
        assert vite.wait_for_exit()
