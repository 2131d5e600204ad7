"""Which processes end when a session closes, and when the proxy does."""

import json
import os
import shlex
import signal
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from leash_process.model.disposition import SIGNALLED_KINDS
from support import PYTHON, TIMEOUT_SECONDS, build_program_command
from support.editor import Editor, build_proxy_command
from support.gateway import RpcError
from support.processes import read_status_field, wait_until

pytestmark = pytest.mark.linux_only("a detached process needs a subreaper to stay in the tree")
IDLE_OPTIONS = ("--idle-timeout", 0.05)


class Workspace(ExitStack):
    """Runs a proxy of `threads_agent.py`."""

    def __init__(self, directory, process_monitor):
        super().__init__()
        self.directory, self.monitor = directory, process_monitor

    def start_proxy(self, *options, prefix=(), **popen_options):
        agent_command = build_program_command("threads_agent", self.directory)
        command = [*prefix, *build_proxy_command(agent_command, "--linger", 2, *options)]
        self.editor = self.enter_context(Editor(command, **popen_options))
        self.editor.initialize()
        return self.editor

    def create_session(self):
        return self.editor.create_session(self.directory)

    def start_detached(self, session_id, command):
        script = f"setsid -f {shlex.join(command)} >/dev/null 2>&1; echo started"
        assert self.editor.run_prompt(session_id, f"sh {script}") == "started"

    def start_daemon(self, session_id, action="exit-on-term"):
        """Return a `MonitoredProcess`. `action` is its response to SIGTERM."""
        self.start_detached(session_id, self.monitor.build_tree_command(f"daemon:{action}"))
        return self.monitor.accept_process()

    def open_adapter(self, session_id):
        return self.monitor.open_process(int(self.editor.run_prompt(session_id, "pid")))

    def wait_for_state(self, session_id, state):
        def has_state():
            paths = (self.directory.parent / "state/proxies").glob("[0-9]*")
            sessions = [x for path in paths for x in json.loads(path.read_text())["sessions"]]
            return any((x["session_id"], x["state"]) == (session_id, state) for x in sessions)

        wait_until(has_state)


@pytest.fixture
def workspace(tmp_path, process_monitor):
    (directory := tmp_path / "agent").mkdir()
    with Workspace(directory, process_monitor) as workspace:
        yield workspace


def has_ended_with_one_sigterm(process):
    return process.wait_for_termination() and process.signals == ["SIGTERM"]


@pytest.mark.parametrize("method", ["session/close", "session/delete"])
def test_closing_an_awake_session_ends_only_its_processes(workspace, method):
    editor = workspace.start_proxy()
    first, second = workspace.create_session(), workspace.create_session()
    closed, other = workspace.start_daemon(first), workspace.start_daemon(second)
    editor.call(method, sessionId=first)
    assert has_ended_with_one_sigterm(closed)
    assert editor.run_prompt(second, "hello") == "hello" and other.is_unsignalled()


@pytest.mark.parametrize("method", ["session/close", "session/delete"])
def test_closing_a_suspended_session_ends_only_its_processes(workspace, method):
    editor = workspace.start_proxy(*IDLE_OPTIONS)
    first, second, _with_no_turn = [workspace.create_session() for _ in range(3)]
    closed, other = workspace.start_daemon(first), workspace.start_daemon(second)
    workspace.wait_for_state(first, "asleep")
    assert closed.is_unsignalled()
    editor.call(method, sessionId=first)
    assert has_ended_with_one_sigterm(closed) and other.is_unsignalled()


@pytest.mark.parametrize("method", ["session/close", "session/delete"])
def test_close_ends_what_several_earlier_adapters_retained(workspace, leash, method):
    editor = workspace.start_proxy(*IDLE_OPTIONS)
    first, second = workspace.create_session(), workspace.create_session()
    closed, others = [], []
    for _ in range(2):
        closed.append(workspace.start_daemon(first))
        others.append(workspace.start_daemon(second))
        wait_until(lambda: all(lease.has_ended for lease in leash.list_leases()))
    assert all(process.is_unsignalled() for process in closed + others)
    editor.call(method, sessionId=first)
    assert all(map(has_ended_with_one_sigterm, closed))
    assert all(process.is_unsignalled() for process in others)
    editor.process.stdin.close()
    assert all(map(has_ended_with_one_sigterm, others))
    assert editor.process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize("event", ["none", "stop", "death", "EOF", "SIGTERM", "SIGKILL"])
def test_sigterm_handler_gets_one_sigterm_whatever_happens_meanwhile(workspace, leash, event):
    editor = workspace.start_proxy(*IDLE_OPTIONS if event == "stop" else ())
    session_id, other_id = workspace.create_session(), workspace.create_session()
    daemon = workspace.start_daemon(session_id, "ignore-term")
    adapter = workspace.open_adapter(session_id)
    editor.close_session(session_id)
    assert daemon.read_message() == "SIGTERM"
    # The signal is recorded just after it is sent.
    wait_until(
        lambda: any(x.report.select_identities(*SIGNALLED_KINDS) for x in leash.list_leases())
    )
    match event:
        case "stop":
            editor.close_session(other_id)
        case "death":
            adapter.kill()
        case "EOF":
            editor.process.stdin.close()
        case "SIGTERM" | "SIGKILL":
            editor.process.send_signal(signal.Signals[event])
    assert daemon.wait_for_termination() and daemon.signals == []


def test_session_that_closes_during_a_teardown_gets_its_own_grace_period(workspace):
    editor = workspace.start_proxy("--linger", 10)
    session_ids = [workspace.create_session() for _ in range(4)]
    daemons = [workspace.start_daemon(x, "ignore-term") for x in session_ids]
    for session_id, daemon in zip(session_ids, daemons, strict=True):
        editor.close_session(session_id)
        assert daemon.read_message() == "SIGTERM"


def test_job_at_work_finishes_after_its_session_closes(workspace, tmp_path):
    code = f"""if True:
        import os
        with open({str(tmp_path / "output")!r}, "wb", buffering=0) as output:
            while not os.path.exists({str(tmp_path / "finish")!r}):
                os.pwrite(output.fileno(), bytes(4096), 0)
                __import__("time").sleep(0.005)
            os.pwrite(output.fileno(), b"saved", 0)"""
    editor = workspace.start_proxy("--linger", 10)
    session_id = workspace.create_session()
    workspace.start_detached(session_id, [PYTHON, "-IS", "-c", code])
    wait_until(lambda: (tmp_path / "output").exists() and (tmp_path / "output").stat().st_size)
    leak = workspace.start_daemon(session_id)
    editor.close_session(session_id)
    assert has_ended_with_one_sigterm(leak)
    (tmp_path / "finish").touch()
    wait_until(lambda: (tmp_path / "output").read_bytes().startswith(b"saved"))


def test_server_outlives_its_session_while_another_session_uses_it(workspace, tmp_path):
    """Each program execs into a monitored process, which inherits its sockets."""
    prelude = f"""if True:
        import os, socket, sys
        own, address = socket.socket(socket.AF_UNIX), {workspace.monitor.address + "2"!r}
        own.set_inheritable(True)\n"""
    serve = "own.bind(address); own.listen(); peer = own.accept()[0]; peer.set_inheritable(True)"
    editor = workspace.start_proxy()
    first, second = workspace.create_session(), workspace.create_session()
    for session_id, name, code in (
        (first, "server", serve),
        (second, "client", "own.connect(address)"),
    ):
        code = f"{prelude}{code}; os.execv(sys.argv[1], sys.argv[1:])"
        command = workspace.monitor.build_tree_command(f"{name}:exit-on-term")
        workspace.start_detached(session_id, [PYTHON, "-IS", "-c", code, *command])
        wait_until(lambda: is_listening(workspace.monitor.address + "2"))
    accepted = [workspace.monitor.accept_process() for _ in range(2)]
    client, server = sorted(accepted, key=lambda process: process.name)
    leak = workspace.start_daemon(first)
    editor.close_session(first)
    assert has_ended_with_one_sigterm(leak)
    assert not server.wait_for_termination(2.5) and server.is_unsignalled()
    editor.close_session(second)
    assert has_ended_with_one_sigterm(client) and has_ended_with_one_sigterm(server)


def is_listening(path):
    with open("/proc/net/unix") as table:
        return any(x.split()[3] == "00010000" and x.split()[-1] == path for x in table)


def test_reopened_session_keeps_its_new_processes_until_the_next_close(workspace):
    editor = workspace.start_proxy()
    session_id = workspace.create_session()
    old = workspace.start_daemon(session_id, "ignore-term")
    editor.close_session(session_id)
    assert old.read_message() == "SIGTERM"
    editor.call("session/load", sessionId=session_id, cwd="/", mcpServers=[])
    new = workspace.start_daemon(session_id)
    other_id = workspace.create_session()
    leak = workspace.start_daemon(other_id)
    editor.close_session(other_id)
    assert has_ended_with_one_sigterm(leak) and old.wait_for_termination()
    assert new.is_unsignalled()
    editor.close_session(session_id)
    assert has_ended_with_one_sigterm(new)


def test_loading_a_subagent_does_not_end_its_parents_processes(workspace):
    editor, subagent_id = workspace.start_proxy(), "subagent-of-the-first"
    parent_id, other_id = workspace.create_session(), workspace.create_session()
    update = {"sessionUpdate": "subagent_update", "sessionId": subagent_id}
    editor.run_prompt(parent_id, f"update {json.dumps(update)}")
    command = workspace.monitor.build_tree_command("daemon:exit-on-term")
    workspace.start_detached(parent_id, ["env", f"AGENT_THREAD_ID={subagent_id}", *command])
    daemon, leak = workspace.monitor.accept_process(), workspace.start_daemon(other_id)
    with pytest.raises(RpcError):
        editor.call("session/load", sessionId=subagent_id, cwd="/", mcpServers=[])
    editor.close_session(other_id)
    assert has_ended_with_one_sigterm(leak) and daemon.is_unsignalled()
    editor.close_session(parent_id)
    assert has_ended_with_one_sigterm(daemon)


def test_attached_tool_holds_only_its_own_session(workspace):
    editor = workspace.start_proxy(*IDLE_OPTIONS)
    held, other = workspace.create_session(), workspace.create_session()
    command = shlex.join(workspace.monitor.build_tree_command("tool:exit-on-term"))
    editor.run_prompt(held, f"start echo started; exec {command}")
    tool = workspace.monitor.accept_process()
    editor.call("session/load", sessionId=held, cwd="/", mcpServers=[])  # it keeps the hold
    editor.run_prompt(other, "hello")
    workspace.wait_for_state(other, "asleep")
    workspace.wait_for_state(held, "busy")
    assert tool.is_unsignalled()


def test_processes_and_conversation_survive_the_adapters_death(workspace):
    editor = workspace.start_proxy()
    session_id = workspace.create_session()
    editor.call("session/set_mode", sessionId=session_id, modeId="plan")
    daemon = workspace.start_daemon(session_id)
    workspace.open_adapter(session_id).kill()
    workspace.wait_for_state(session_id, "asleep")
    state = json.loads(editor.run_prompt(session_id, "state"))
    assert (state["mode"], state["history"][1:]) == ("plan", ["pid", "state"])
    assert daemon.is_unsignalled()
    editor.close_session(session_id)
    assert has_ended_with_one_sigterm(daemon)


@pytest.mark.parametrize(
    "event", ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL", "group", "owner", "reader", "close"]
)
def test_nothing_is_left_of_any_adapter_when_the_proxy_ends(workspace, leash, event):
    owner_prefix = ("sh", "-c", '"$@"; :', "sh") if event == "owner" else ()
    editor = workspace.start_proxy(prefix=owner_prefix, start_new_session=True)
    session_id = workspace.create_session()
    daemons = [workspace.start_daemon(session_id)]
    workspace.open_adapter(session_id).kill()
    workspace.wait_for_state(session_id, "asleep")
    daemons.append(workspace.start_daemon(session_id))
    adapter = workspace.open_adapter(session_id)
    match event:
        case "group":
            os.killpg(editor.process.pid, signal.SIGKILL)
        case "owner":  # the test keeps both pipes open
            editor.process.kill()
        case "reader":
            editor.process.stdout.close()
            editor.process.stdin.close()
        case "close":
            [lease] = [x for x in leash.list_leases() if not x.has_ended]
            assert leash("close", lease.lease_id).returncode == 0
        case _:
            editor.process.send_signal(signal.Signals[event])
    assert all(map(has_ended_with_one_sigterm, daemons)) and adapter.wait_for_exit()
    if event != "reader":
        with pytest.raises(EOFError):
            editor.read()
    editor.process.wait(TIMEOUT_SECONDS)
    wait_until(lambda: leash.run_json("ps") == [])


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_idle_proxy_makes_no_wakeups(workspace, leash, is_stopped):
    editor = workspace.start_proxy(*IDLE_OPTIONS if is_stopped else ())
    session_id = workspace.create_session()
    workspace.start_daemon(session_id)
    workspace.wait_for_state(session_id, "asleep" if is_stopped else "idle")
    wait_until(lambda: leash.list_leases()[-1].has_ended == is_stopped)

    def count_switches():
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread has exited
            ids = [x.id for x in psutil.Process(editor.process.pid).threads()]
            return [read_status_field(x, "voluntary_ctxt_switches") for x in ids]

    def has_slept_throughout():
        counts = count_switches()
        time.sleep(4.5)  # longer than the longest polling interval
        return counts and counts == count_switches()

    assert any(has_slept_throughout() for _ in range(8))
