"""The proxy, `kill` and the sessions in `ps`, on Linux, macOS and Windows."""

import json

import pytest

from support import TIMEOUT_SECONDS, build_program_command, processes
from support.leash import has_error_line
from support.proxy_sessions import ProxyEditor


def test_close_ends_only_that_sessions_process_and_eof_ends_the_rest(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path)
    session_ids = [editor.create_session(tmp_path) for _ in range(2)]
    first, second = map(editor.start_detached_process, session_ids)
    sessions = editor.wait_for_states("idle", "idle")
    assert [session["sessionId"] for session in sessions] == session_ids
    assert [session["pids"] for session in sessions] == [[first.pid], [second.pid]]

    editor.close_session(session_ids[0])
    assert first.wait_for_termination()
    assert editor.run_prompt(session_ids[1], "hello") == "hello"
    assert second.is_unsignalled()

    editor.process.stdin.close()
    assert editor.process.wait(TIMEOUT_SECONDS) == 0
    assert second.wait_for_termination()
    assert not list(leash.state_directory.glob("proxies/*"))


def test_suspended_session_is_listed_and_resumes_on_a_new_adapter(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path, "--idle-timeout", 0.2)
    session_id = editor.create_session(tmp_path)
    editor.call("session/set_mode", sessionId=session_id, modeId="plan")
    editor.run_prompt(session_id, "hello")
    editor.wait_for_stopped_adapter()
    [session] = editor.wait_for_states("asleep")
    assert (session["sessionId"], session["cwd"]) == (session_id, str(tmp_path))
    assert f"session {session_id} asleep" in leash("ps").stdout

    state = json.loads(editor.run_prompt(session_id, "state"))
    assert (state["mode"], state["history"]) == ("plan", ["hello", "state"])
    assert len(leash.list_leases()) > 1


def test_kill_ends_one_process_and_refuses_the_adapter(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path)
    session_id = editor.create_session(tmp_path)
    job, sibling = map(editor.start_detached_process, [session_id] * 2)
    assert leash.run_json("kill", str(job.pid))[0]["endedPids"] == [job.pid]
    assert job.wait_for_termination() and sibling.is_unsignalled()

    adapter_pid = editor.run_prompt(session_id, "pid")
    assert has_error_line(leash("kill", adapter_pid), 1, "is the adapter", "acp-leash close")
    assert editor.run_prompt(session_id, "pid") == adapter_pid


@pytest.mark.skipif(getattr(processes, "WINE", False), reason="Wine reports no socket's owner")
def test_kill_ends_the_listener_on_a_port(leash, tmp_path, process_monitor):
    editor = ProxyEditor(leash, tmp_path)
    command = build_program_command("port_server", "127.0.0.1", 0)
    pid, port = editor.start_background_command(editor.create_session(tmp_path), command).split()
    server = process_monitor.open_process(int(pid))
    assert f"port_server.py (PID {pid}, :{port})" in leash("kill", f":{port}").stdout
    assert server.wait_for_exit()
