"""An editor's ten threads on a real agent: the bare adapter compared with `acp-leash proxy`."""

import json
import re
import shlex
import shutil
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from support.editor import Editor, build_proxy_command
from support.gateway import RpcError
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.namespaces import can_create_namespaces

from .isolation import call_in_namespaces
from .measure import (
    check_installed,
    format_ratio,
    measure_call_ms,
    poll_until,
    print_table,
    read_cpu_seconds,
    read_pss_mb,
    sample_medians,
    wait_until_childless,
)

AGENTS = {"Claude": CLAUDE, "Codex": CODEX}
MCP_PROGRAMS = ("mcp-server-filesystem", "mcp-server-memory")
THREAD_COUNT = 10
MEMORY_STAGES = {  # the number of threads in a turn, and the target
    "all active": (THREAD_COUNT, "≤ 1.1x"),
    "two active": (2, "≤ 0.65x"),
    "all idle": (0, "≤ 0.1x"),
}
IDLE_OPTIONS = ("--idle-timeout", 0.5)
MEMORY_SETTLE_SECONDS = 2
CLOSE_DEADLINE_SECONDS = 2
START_ROUND_COUNT = 7
RESUME_ROUND_COUNT = 5
MESSAGE_ROUND_COUNT = 1000
QUIET_WINDOW_SECONDS = 0.1
QUIET_CPU_SECONDS = 0.025  # in that window; the kernel counts in ticks of 0.01 s


def report_working_day(scratch_directory):
    if not can_create_namespaces():
        print("(`day` is skipped: creating private namespaces requires root)")
        return
    for name, agent in AGENTS.items():
        if check_installed([agent.program, "vite", *MCP_PROGRAMS]):
            rows = build_rows(partial(call_in_namespaces, scratch_directory), agent)
            header = ["", "bare", "`proxy`", "to bare", "target"]
            column_count = 5 if agent is CLAUDE else 4  # the targets are Claude's
            header, *rows = (row[:column_count] for row in (header, *rows))
            print_table(f"A working day with {name}", header, rows)


def build_rows(call, agent):
    """Each `call` has namespaces of its own. PSS needs that: two trees would share pages."""
    bare_mb, proxied_mb = (call(measure_memory, agent, is_proxied) for is_proxied in (False, True))
    for (stage, (_, target)), *pair in zip(MEMORY_STAGES.items(), bare_mb, proxied_mb, strict=True):
        yield [f"Memory, {stage}, MB", *pair, format_ratio(*reversed(pair)), target]
    new_ms, message_ms, leak_counts, leak_mb = call(measure_thread_lifecycle, agent)
    yield ["Processes left by closed threads", *leak_counts, "", "0"]
    yield ["Their memory, MB", *leak_mb, "", ""]
    yield build_time_row("Start to `initialize`", *call(measure_start, agent), "≤ +250")
    yield ["A new thread, ms", *new_ms, f"{new_ms[1] / new_ms[0] - 1:+.1%}", "≤ +5%"]
    yield build_time_row("A message, one way", *message_ms, "≤ +0.3", precision=2)
    for state, is_running in {"running": True, "stopped": False}.items():
        pair = call(measure_resume, agent, is_running)
        yield build_time_row(f"Resume and prompt, adapter {state}", *pair, "≤ +100")


def build_time_row(name, bare_ms, proxied_ms, target, precision=0):
    times = [f"{value:,.{precision}f}" for value in (bare_ms, proxied_ms)]
    return [f"{name}, ms", *times, f"{proxied_ms - bare_ms:+,.{precision}f}", target]


class Workspace(ExitStack):
    """The scripted model, and the editors and project directories of one agent."""

    def __init__(self, machine, agent, on_request=lambda request: None):
        super().__init__()
        self._machine, self._agent = machine, agent
        self._env = self.enter_context(serve_mock_model(machine.home, on_request=on_request))

    def start_editor(self, is_proxied, proxy_options=()):
        command = [shutil.which(self._agent.program)]
        command = build_proxy_command(command, *proxy_options) if is_proxied else command
        options = {"env": self._env, "cwd": self._machine.home, "stderr": subprocess.DEVNULL}
        editor = self.enter_context(
            Editor(command, grant_permission, start_new_session=True, **options)
        )
        editor.initialize()
        return editor

    def create_project(self, name):
        """Return the params that open a thread in a new directory, with the MCP servers."""
        (directory := self._machine.home / name).mkdir(parents=True)
        servers = [
            {"name": program, "command": shutil.which(program), "args": [str(directory)], "env": []}
            for program in MCP_PROGRAMS
        ]
        return {"cwd": str(directory), "mcpServers": servers}

    def count_mcp_servers(self):
        commands = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
        return sum(any(Path(word).name in MCP_PROGRAMS for word in argv[:2]) for argv in commands)

    def list_processes_in(self, name):
        """Return the processes whose working directory is in the project directory `name`."""
        directory, processes = self._machine.home / name, psutil.process_iter(["cwd"])
        return [
            each for each in processes if Path(each.info["cwd"] or "/").is_relative_to(directory)
        ]

    def wait_until_quiet(self):
        """Wait out the work that follows a response, so that it does not slow the next sample."""

        def is_quiet():
            processes = self._machine.list_processes()
            start_seconds = read_cpu_seconds(processes)
            time.sleep(QUIET_WINDOW_SECONDS)
            return abs(read_cpu_seconds(processes) - start_seconds) < QUIET_CPU_SECONDS

        with suppress(TimeoutError):  # twenty idle agents can exceed QUIET_CPU_SECONDS
            poll_until(is_quiet, timeout_seconds=2)

    def wait_until_suspended(self, session_id):
        def is_suspended():
            paths = Path(self._env["ACP_LEASH_STATE_DIR"]).glob("proxies/[0-9]*[0-9]")
            sessions = (x for path in paths for x in json.loads(path.read_bytes())["sessions"])
            return any((x["session_id"], x["state"]) == (session_id, "asleep") for x in sessions)

        poll_until(is_suspended)


def build_vite_command():
    """The paths are absolute, since Codex's login shell resets PATH."""
    vite = shlex.join(map(shutil.which, ("node", "vite")))
    return f"setsid -f nohup {vite} >vite.log 2>&1 </dev/null; sleep 0.1"


def grant_permission(request):
    """Claude asks before it starts a detached process."""
    option = next(x for x in request["params"]["options"] if x["kind"] == "allow_once")
    return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}


def measure_memory(machine, agent, is_proxied):
    """Return the PSS of all processes at each of MEMORY_STAGES, in MB."""
    reply_gates = defaultdict(threading.Event)  # by the index of a thread whose turn has begun

    def delay_reply(request):
        if request.get("tools") and (
            match := re.search(r"Thread (\d+) waits", json.dumps(request))
        ):
            reply_gates[int(match[1])].wait()

    with Workspace(machine, agent, delay_reply) as workspace:
        editor, prompt_ids, samples_mb = workspace.start_editor(is_proxied, IDLE_OPTIONS), [], []
        for index in range(THREAD_COUNT):
            session_id = editor.create_session(**workspace.create_project(str(index)))
            prompt_ids.append(editor.send_prompt(session_id, f"Thread {index} waits."))
        poll_until(lambda: len(reply_gates) == THREAD_COUNT)
        for active_count, _ in MEMORY_STAGES.values():
            while len(prompt_ids) > active_count:
                reply_gates[len(prompt_ids) - 1].set()
                editor.read_response(prompt_ids.pop())
            server_count = len(MCP_PROGRAMS) * (active_count if is_proxied else THREAD_COUNT)
            poll_until(lambda expected=server_count: workspace.count_mcp_servers() == expected)
            if is_proxied and not active_count:
                wait_until_childless(editor.process.pid)
            time.sleep(MEMORY_SETTLE_SECONDS)
            samples_mb.append(read_pss_mb(machine.list_processes()))
        return samples_mb


def sample_pair(round_count, sampler):
    """Return the medians of `sampler(is_proxied)`, bare and then proxied, in shuffled rounds."""
    samplers = {is_proxied: partial(sampler, is_proxied) for is_proxied in (False, True)}
    return [*sample_medians(round_count, samplers, shuffle=True).values()]


def measure_start(machine, agent):
    def measure_start_ms(is_proxied):
        start_time = time.perf_counter()
        with workspace.start_editor(is_proxied):
            elapsed_ms = (time.perf_counter() - start_time) * 1000
        workspace.wait_until_quiet()
        return elapsed_ms

    with Workspace(machine, agent) as workspace:
        return sample_pair(START_ROUND_COUNT, measure_start_ms)


def measure_thread_lifecycle(machine, agent):
    """Return four pairs: ms for a thread, ms for a message, leaked processes, and their MB."""
    directories = {False: {}, True: {}}  # by `is_proxied`, and then by session id

    def measure_new_thread_ms(is_proxied):
        params = workspace.create_project(f"{is_proxied}/{len(directories[is_proxied])}")
        start_time = time.perf_counter()
        directories[is_proxied][editors[is_proxied].create_session(**params)] = params["cwd"]
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        workspace.wait_until_quiet()
        return elapsed_ms

    def measure_message_ms(is_proxied):
        session_id = next(iter(directories[is_proxied]))
        return measure_call_ms(call_unknown_method, editors[is_proxied], session_id) / 2

    def measure_leaks(is_proxied):
        editor = editors[is_proxied]
        for session_id in directories[is_proxied]:
            editor.run_prompt(
                session_id, build_prompt(agent.build_shell_call(build_vite_command()))
            )
        logs = [Path(directory, "vite.log") for directory in directories[is_proxied].values()]
        poll_until(lambda: all("ready in" in log.read_text() for log in logs))
        time.sleep(1)  # a process that is under 0.6 s old at the close may be classified as a hook
        for request_id in [
            editor.send("session/close", sessionId=x) for x in directories[is_proxied]
        ]:
            editor.read_response(request_id)
        time.sleep(CLOSE_DEADLINE_SECONDS)
        processes = workspace.list_processes_in(str(is_proxied))
        return len(processes), read_pss_mb(processes)

    with Workspace(machine, agent) as workspace:
        editors = {is_proxied: workspace.start_editor(is_proxied) for is_proxied in directories}
        new_thread_ms = sample_pair(THREAD_COUNT - 1, measure_new_thread_ms)  # and one warm-up
        message_ms = sample_pair(MESSAGE_ROUND_COUNT, measure_message_ms)
        proxied_leaks, bare_leaks = measure_leaks(True), measure_leaks(False)
        return new_thread_ms, message_ms, *zip(bare_leaks, proxied_leaks, strict=True)


def call_unknown_method(editor, session_id):
    """The adapter answers with an error at once, so the time is that of the transport."""
    try:
        editor.call("_bench/unknown", sessionId=session_id)
    except RpcError as error:
        if error.code != -32601:
            raise


def measure_resume(machine, agent, is_adapter_running):
    """The bare side sends what the proxy would, and starts a stopped adapter itself."""

    def run_turn(editor, is_proxied):
        assert editor.run_prompt(session_ids[is_proxied], "Hello.").endswith("OK")

    def suspend_thread(is_proxied):
        editor = editors[is_proxied]
        if not is_proxied:
            editor.close_session(session_ids[False])
            if not is_adapter_running:
                editor.process.kill()
        elif is_adapter_running:
            workspace.wait_until_suspended(session_ids[True])
        else:
            wait_until_childless(editor.process.pid)
        workspace.wait_until_quiet()

    def resume_thread(is_proxied):
        if not is_proxied:
            if not is_adapter_running:
                editors[False] = workspace.start_editor(False)
            editors[False].call("session/resume", sessionId=session_ids[False], **projects[False])
        run_turn(editors[is_proxied], is_proxied)

    def measure_resume_ms(is_proxied):
        elapsed_ms = measure_call_ms(resume_thread, is_proxied)
        suspend_thread(is_proxied)
        return elapsed_ms

    with Workspace(machine, agent) as workspace:
        editors, projects, session_ids = {}, {}, {}
        for is_proxied in (False, True):
            editor = editors[is_proxied] = workspace.start_editor(is_proxied, IDLE_OPTIONS)
            if is_adapter_running:
                editor.create_session(machine.home)  # a thread with no turn is never suspended
            projects[is_proxied] = workspace.create_project(str(is_proxied))
            session_ids[is_proxied] = editor.create_session(**projects[is_proxied])
            run_turn(editor, is_proxied)
            suspend_thread(is_proxied)
        return sample_pair(RESUME_ROUND_COUNT, measure_resume_ms)
