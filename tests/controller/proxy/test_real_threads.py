"""The lifecycle of an editor's threads, with the real Claude and Codex adapters behind a proxy."""

import json
import os
import shlex
import signal
import time
from contextlib import suppress

import psutil
import pytest

from support import build_program_command
from support.gateway import RpcError
from support.mock_model import CLAUDE, CODEX, build_prompt
from support.processes import wait_until
from support.real_editor import select_option, start_editor
from support.real_programs import Redis

pytestmark = [
    pytest.mark.needs(CLAUDE.program, CODEX.program),
    pytest.mark.private,
    pytest.mark.timeout(300),
]
each_agent = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude", "codex"])

IDLE_SECONDS = 0.3
IDLE_OPTIONS = ("--idle-timeout", IDLE_SECONDS)
FIRST_PROMPT = "Remember the number 8128."
STRICT_MODES = {CLAUDE: "default", CODEX: "read-only"}  # each agent starts in a looser mode
MODELS = {CLAUDE: "sonnet", CODEX: "gpt-5.5"}
EPHEMERAL_METAS = {  # the agent does not save such a session
    CLAUDE: {"claudeCode": {"options": {"persistSession": False}}},
    CODEX: {"codex": {"ephemeral": True}},
}


def create_thread(editor, machine, mode=None, **params):
    session_id = editor.create_session(machine.home, **params)
    if mode:
        editor.call("session/set_mode", sessionId=session_id, modeId=mode)
    return session_id


def build_shell_prompt(agent, *commands):
    """Each call returns only when its command has exited."""
    options = {"yield_time_ms": 30_000} if agent is CODEX else {}
    return build_prompt(*(agent.build_shell_call(command, **options) for command in commands))


def build_write_prompt(agent, path):
    if agent is CODEX:
        return build_shell_prompt(agent, f"touch {path}")
    return build_prompt({"name": "Write", "input": {"file_path": str(path), "content": "text"}})


def read_text(path):
    return path.read_text() if path.exists() else ""


def is_adapter(process, agent):
    with suppress(psutil.NoSuchProcess):
        return any(x.endswith(f"/{agent.program}") for x in process.cmdline()[1:2])


def build_detached_command(command):
    return f"setsid -f {command} </dev/null >/dev/null 2>&1"


def build_monitored_command(process_monitor):
    return shlex.join(process_monitor.build_tree_command("exit-on-term"))


def start_detached_process(editor, agent, session_id, process_monitor, prefix=""):
    command = build_detached_command(f"{prefix} {build_monitored_command(process_monitor)}")
    editor.run_prompt(session_id, build_shell_prompt(agent, command))
    return process_monitor.accept_process()


def wait_until_only_proxy_runs(editor, machine):
    editor.wait_until(lambda: [x.pid for x in machine.list_processes()] == [editor.process.pid])


def assert_write_is_refused(editor, agent, session_id, path):
    """Claude asks, and the user declines. Codex's sandbox refuses."""
    editor.permission_kind, request_count = "reject_once", len(editor.list_permission_requests())
    reply = editor.run_prompt(session_id, build_write_prompt(agent, path))
    if agent is CLAUDE:
        [request] = editor.list_permission_requests()[request_count:]
        assert request["params"]["sessionId"] == session_id
    else:
        assert "Read-only file system" in reply
    assert not path.exists()
    editor.permission_kind = "allow_once"


@each_agent
@pytest.mark.needs("redis-server", "redis-cli")
def test_close_ends_only_processes_that_no_open_thread_may_own(machine, process_monitor, agent):
    def run_commands(session_id, *commands):
        return editor.run_prompt(session_id, build_shell_prompt(agent, *commands))

    def start_redis(session_id, port):
        """Redis overwrites its environment. A TCP probe would count as a recent client."""
        pid_path = machine.home / f"{port}.pid"
        command = f"redis-server --daemonize yes --port {port} --pidfile {pid_path}"
        run_commands(session_id, command)
        return machine.open_process(int(wait_until(lambda: read_text(pid_path))))

    def start_job(session_id, name, child_prefix):
        """The job starts its child when the returned function is called."""
        os.mkfifo(fifo_path := machine.home / name)
        child_command = f"{child_prefix} {build_monitored_command(process_monitor)}"
        script = shlex.quote(f"read line <{fifo_path}; {child_command}; exit")
        run_commands(session_id, build_detached_command(f"sh -c {script}"))

        def start_child():
            fifo_path.write_text("\n")
            return process_monitor.accept_process()

        return start_child

    with start_editor(machine, agent, "--linger", 2) as editor:
        editor.initialize()
        first = create_thread(editor, machine, agent.shell_mode)
        first_processes = [
            start_detached_process(editor, agent, first, process_monitor, "env -i"),
            start_redis(first, 7001),
        ]
        shared_redis = start_redis(first, 7002)
        start_first_child = start_job(first, "first-job", "env -i")
        os.mkfifo(machine.home / "manager")
        manager_script = shlex.quote(
            f"trap 'kill $!' TERM; read variable <manager; env $variable "
            f"{build_monitored_command(process_monitor)} & wait"
        )  # like pm2, it starts a program with its client's environment, and stops it at SIGTERM
        run_commands(first, build_detached_command(f"sh -c {manager_script}"))

        second = create_thread(editor, machine, agent.shell_mode)
        start_orphan = start_job(second, "orphan-job", "setsid -f env -i")
        start_second_child = start_job(second, "second-job", "")
        first_processes += [
            start_detached_process(editor, agent, first, process_monitor),
            start_first_child(),
        ]
        second_processes = [
            start_detached_process(editor, agent, second, process_monitor),
            start_detached_process(editor, agent, second, process_monitor, "env -i"),
            start_orphan(),
        ]
        run_commands(second, f"env | grep -m 1 ={second}$ >manager")
        second_processes.append(process_monitor.accept_process())
        second_redis = start_redis(second, 7003)
        shared_cli = Redis(machine, 7002).cli
        run_commands(second, build_detached_command(f"{shared_cli} subscribe channel"))
        wait_until(lambda: machine.run(f"{shared_cli} pubsub channels") == "channel")

        editor.close_session(first)
        second_processes.append(start_second_child())
        assert all(process.wait_for_exit() for process in first_processes)
        assert not shared_redis.wait_for_exit(4)  # twice the linger time
        assert "PONG" in run_commands(second, f"{shared_cli} ping")
        assert all(process.is_unsignalled() for process in second_processes)
        assert not second_redis.wait_for_exit(0)

        editor.close_session(second)
        assert all(x.wait_for_exit() for x in (*second_processes, second_redis, shared_redis))
        assert editor.run_prompt(create_thread(editor, machine), "hi").endswith("OK")


@each_agent
def test_idle_threads_hold_no_process_and_resume_with_their_settings(machine, agent):
    ready_path = machine.home / "mcp-ready"
    program, *arguments = build_program_command("mcp_server", ready_path)
    mcp_server = {"name": "idle", "command": program, "args": arguments, "env": []}
    with start_editor(machine, agent, *IDLE_OPTIONS) as editor:
        editor.initialize()
        strict = create_thread(editor, machine, STRICT_MODES[agent], mcpServers=[mcp_server])
        model = {"configId": "model", "value": MODELS[agent]}
        editor.call("session/set_config_option", sessionId=strict, **model)
        editor.wait_until(ready_path.exists)
        editor.run_prompt(strict, FIRST_PROMPT)
        loose = create_thread(editor, machine)
        editor.run_prompt(loose, "/init")  # a slash command that starts a conversation
        wait_until_only_proxy_runs(editor, machine)
        ready_path.unlink()

        start_index = len(editor.messages)
        assert_write_is_refused(editor, agent, strict, machine.home / "refused")
        model_request = editor.get_model_request("/refused")
        assert FIRST_PROMPT in json.dumps(model_request)
        assert MODELS[agent] in model_request["model"]
        # The prompts keep it awake, or a suspension could interrupt the MCP server's handshake.
        editor.wait_until(lambda: ready_path.exists() or not editor.run_prompt(strict, "hello"))
        assert ready_path.exists()
        assert FIRST_PROMPT not in json.dumps(
            [x for x in editor.list_updates(strict, start_index) if "content" in x]
        )

        editor.permission_kind = "reject_once"
        editor.run_prompt(loose, build_write_prompt(agent, machine.home / "written"))
        assert (machine.home / "written").exists()
        assert FIRST_PROMPT not in json.dumps(editor.get_model_request("/written"))


@each_agent
@pytest.mark.needs("vite", "curl")
def test_work_survives_the_timeout_that_suspends_an_idle_thread(machine, process_monitor, agent):
    def request_permission(name):
        """Return the thread, its prompt's id, and its permission request, which is unanswered."""
        session_id = create_thread(editor, machine, STRICT_MODES[agent])
        options = {"sandbox_permissions": "require_escalated"} if agent is CODEX else {}
        call = agent.build_shell_call(f"touch {name}", **options)
        editor.permission_kind, index = None, len(editor.list_permission_requests())
        prompt_id = editor.send_prompt(session_id, build_prompt(call))
        [request] = editor.wait_until(lambda: editor.list_permission_requests()[index:])
        editor.permission_kind = "allow_once"
        return session_id, prompt_id, request

    def grant_permission(name, prompt_id, request):
        editor.respond(request, select_option(request, "allow_once"))
        assert editor.read_response(prompt_id)["stopReason"] == "end_turn"
        assert (machine.home / name).exists()

    with start_editor(machine, agent, *IDLE_OPTIONS) as editor:
        editor.initialize()
        neighbour, *neighbour_prompt = request_permission("neighbour")  # awake before all the work
        asking, *asking_prompt = request_permission("asking")
        unused = create_thread(editor, machine)
        unsaved = create_thread(editor, machine)
        editor.run_prompt(unsaved, "/context" if agent is CLAUDE else "/status")
        ephemeral = create_thread(editor, machine, _meta=EPHEMERAL_METAS[agent])
        editor.run_prompt(ephemeral, FIRST_PROMPT)

        serving = create_thread(editor, machine, agent.shell_mode)
        (machine.home / "index.html").write_text("<p>served</p>")
        set_path = f"PATH={shlex.quote(os.environ['PATH'])}"  # Codex's login shell resets PATH
        vite = build_detached_command(f"env {set_path} vite --host 127.0.0.1 --port 5173")
        editor.run_prompt(serving, build_shell_prompt(agent, vite))

        waiting = create_thread(editor, machine, agent.shell_mode)
        options = {"run_in_background": True} if agent is CLAUDE else {"yield_time_ms": 250}
        task_call = agent.build_shell_call(build_monitored_command(process_monitor), **options)
        follow_up_call = agent.build_shell_call("echo $((6*7))")
        editor.run_prompt(waiting, build_prompt(task_call, later=[follow_up_call]))
        task = process_monitor.accept_process()
        expected_states = {asking: "running", waiting: "busy"}

        if agent is CLAUDE:  # Codex cannot schedule a prompt
            scheduling = create_thread(editor, machine, agent.shell_mode)
            job = {"cron": f"7 3 1 {(time.gmtime().tm_mon + 1) % 12 + 1} *", "prompt": "job-8128"}
            editor.run_prompt(scheduling, build_prompt({"name": "CronCreate", "input": job}))
            expected_states[scheduling] = "busy"

        grant_permission("neighbour", *neighbour_prompt)
        editor.wait_until_suspended(neighbour, serving)
        assert {key: editor.get_state(key) for key in expected_states} == expected_states

        grant_permission("asking", *asking_prompt)
        for session_id in (unused, unsaved, neighbour):
            assert editor.run_prompt(session_id, "hi").endswith("OK")
        saved_ids = {x["sessionId"] for x in editor.call("session/list")["sessions"]}
        assert {unused, unsaved} <= saved_ids  # so the editor can load them after a restart
        editor.run_prompt(ephemeral, "Second prompt.")
        assert FIRST_PROMPT in json.dumps(editor.get_model_request("Second prompt."))
        editor.wait_until(lambda: "served" in machine.run_unchecked("curl -s 127.0.0.1:5173")[1])
        if agent is CLAUDE:
            list_prompt = build_prompt({"name": "CronList", "input": {}})
            assert job["prompt"] in editor.run_prompt(scheduling, list_prompt)
        assert task.is_unsignalled()
        start_index = len(editor.messages)
        task.send_command("exit 0")
        expected_text = "DONE 42" if agent is CLAUDE else '"status": "completed"'
        editor.wait_until(
            lambda: expected_text in json.dumps(editor.list_updates(waiting, start_index))
        )


@each_agent
@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["proxy", "group"])
def test_threads_survive_the_adapter_and_nothing_survives_the_proxy(
    machine, process_monitor, agent, send_signal
):
    blocking_prompt = build_shell_prompt(agent, build_monitored_command(process_monitor))

    def start_blocking_turn(session_id):
        prompt_id = editor.send_prompt(session_id, blocking_prompt)
        if agent is CLAUDE:  # reading the request grants it
            index = len(editor.list_permission_requests())
            editor.wait_until(lambda: editor.list_permission_requests()[index:])
        return prompt_id, process_monitor.accept_process()

    with start_editor(machine, agent, start_new_session=True) as editor:
        editor.initialize()
        unused = create_thread(editor, machine, STRICT_MODES[agent])
        working = create_thread(editor, machine, agent.shell_mode)
        editor.run_prompt(working, FIRST_PROMPT)
        daemon = start_detached_process(editor, agent, working, process_monitor)
        prompt_id, tool = start_blocking_turn(working)

        [adapter] = [x for x in machine.list_processes() if is_adapter(x, agent)]
        adapter.kill()
        with pytest.raises(RpcError, match="the agent exited with status 137"):
            editor.read_response(prompt_id)
        assert_write_is_refused(editor, agent, unused, machine.home / "refused")
        assert daemon.is_unsignalled()
        start_detached_process(editor, agent, working, process_monitor, "env -i")
        assert FIRST_PROMPT in json.dumps(editor.get_model_request("env -i"))

        start_blocking_turn(working)
        send_signal(editor.process.pid, signal.SIGKILL)
        assert tool.wait_for_exit()
        wait_until(lambda: not machine.list_processes())


@each_agent
def test_prompt_or_cancel_that_races_a_suspension_is_delivered_once(machine, agent):
    """The delays aim before, into and after the suspension. Every order must give this result."""
    prompts = {f"Racing prompt {n}.": IDLE_SECONDS + x for n, x in enumerate((-0.01, 0.02, 0.1))}
    blocking_prompt = build_shell_prompt(agent, "sleep 1000")
    with start_editor(machine, agent, *IDLE_OPTIONS) as editor:
        editor.initialize()
        session_id = create_thread(editor, machine, agent.shell_mode)
        editor.run_prompt(session_id, FIRST_PROMPT)
        for prompt, delay_seconds in prompts.items():
            time.sleep(delay_seconds)
            assert editor.run_prompt(session_id, prompt).count("OK") == 1

        time.sleep(IDLE_SECONDS)
        editor.notify("session/cancel", sessionId=session_id)  # it must not cancel the next prompt
        assert editor.run_prompt(session_id, "Last prompt.").endswith("OK")
        model_request = editor.get_model_request("Last prompt.")
        conversation = json.dumps(model_request.get("messages") or model_request["input"])
        assert [conversation.count(prompt) for prompt in prompts] == [1] * len(prompts)

        for wait in (
            lambda: time.sleep(IDLE_SECONDS),
            lambda: editor.wait_until_suspended(session_id),
        ):
            wait()
            prompt_id = editor.send_prompt(session_id, blocking_prompt)
            editor.notify("session/cancel", sessionId=session_id)
            assert editor.read_response(prompt_id)["stopReason"] == "cancelled"
        response_ids = [x["id"] for x in editor.messages if "method" not in x]
        assert response_ids == list(range(1, prompt_id + 1))


def test_session_end_hooks_complete_although_the_adapter_stops(machine):
    """The first thread's hook is still running when the second thread is suspended."""
    log_path = machine.home / "hooks.log"
    command = f"echo begin >>{log_path}; sleep 4; echo end >>{log_path}"
    hooks = {"SessionEnd": [{"hooks": [{"type": "command", "command": command, "timeout": 60}]}]}
    with start_editor(machine, CLAUDE, *IDLE_OPTIONS, claude_settings={"hooks": hooks}) as editor:
        editor.initialize()
        first, second = create_thread(editor, machine), create_thread(editor, machine)
        editor.run_prompt(first, "hi")
        editor.wait_until(log_path.exists)
        time.sleep(0.6)  # a teardown takes any process of the last 0.5 s for a hook
        editor.run_prompt(second, "hi")
        # Each call postpones the stop, until the second hook has started.
        editor.wait_until(
            lambda: editor.call("session/list") and log_path.read_text().count("begin") == 2
        )
        wait_until_only_proxy_runs(editor, machine)
        assert sorted(log_path.read_text().split()) == ["begin", "begin", "end", "end"]
