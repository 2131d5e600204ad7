"""The sessions of a proxy in `ps`, and its status file."""

import json
import os
from itertools import pairwise

from leash_process import system
from support.processes import wait_until
from support.proxy_sessions import ProxyEditor

SESSION_COUNT = 100


def test_processes_are_grouped_and_text_is_escaped(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path)
    first_id, second_id = editor.create_session("/a\n\x1b[2J"), editor.create_session("/b")
    own = editor.start_detached_process(first_id)
    shared = editor.start_detached_process(first_id, ["env", "-u", "AGENT_THREAD_ID"])
    update = {"sessionUpdate": "session_info_update", "title": "Fix\r\x1b]0;\ud800"}
    editor.run_prompt(first_id, f"update {json.dumps(update)}")
    editor.send_prompt(second_id, "hold")
    first, second = editor.wait_for_states("idle", "running")

    assert (first["title"], first["cwd"]) == (update["title"], "/a\n\x1b[2J")
    assert (sorted(first["pids"]), second["pids"]) == (sorted([own.pid, shared.pid]), [shared.pid])
    assert first["idleSince"] and not first["holds"] and not second["idleSince"]
    lines = leash("ps").stdout.split("\n")
    assert all(line.isprintable() for line in lines)
    following = dict(pairwise(lines))
    [heading] = (line for line in lines if line.startswith(f"  session {first_id} idle "))
    assert heading.endswith(r'/a\n\x1b[2J "Fix\r\x1b]0;\ud800"')
    assert following[heading].startswith(f"    └─ {own.pid} ")
    hold_line = following[f"  session {second_id} running /b"]
    assert hold_line == f"    awake: {second['holds'][0]['reason']}"
    shared_heading = f"  any of 2 sessions: {', '.join(sorted([first_id, second_id]))}"
    assert following[shared_heading].startswith(f"    └─ {shared.pid} ")


def test_retained_process_is_listed_under_its_session_and_can_be_killed(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path, "--idle-timeout", 0.2)
    session_id = editor.create_session(tmp_path)
    job = editor.start_detached_process(session_id)
    editor.wait_for_stopped_adapter()
    editor.send_prompt(session_id, "hold")
    earlier, latest = editor.wait_for_states("running", "running")
    assert (earlier["pids"], latest["pids"]) == ([job.pid], [])

    assert leash.run_json("kill", str(job.pid))[0]["endedPids"] == [job.pid]
    assert job.wait_for_termination() and job.signals == ["SIGTERM"]
    assert editor.list_sessions() == [latest]


def test_many_sessions_are_summarized(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path)
    oldest_id = editor.create_session(tmp_path)
    job = editor.start_detached_process(oldest_id)
    editor.wait_for_states("idle")
    for _ in range(SESSION_COUNT - 1):
        editor.create_session(tmp_path)
    editor.wait_for_states(*["idle"] * SESSION_COUNT)
    text = leash("ps").stdout
    assert text.count("\n") < 30 and f"─ {job.pid} " in text
    assert (
        f"more sessions: {SESSION_COUNT - text.count('  session ')} idle; --all lists them" in text
    )
    assert leash("ps", "--all").stdout.count("  session ") == SESSION_COUNT


def test_stale_status_files_are_ignored_and_reaped(leash, tmp_path):
    editor = ProxyEditor(leash, tmp_path)
    editor.create_session(tmp_path)
    editor.wait_for_states("idle")
    [path] = leash.state_directory.glob("proxies/[0-9]*")
    status = json.loads(path.read_text())
    machine_id, boot_id, namespace = status["host"]
    live_name = "{}-{}".format(*system.get_identity(os.getpid()))
    foreign = status | {"host": [machine_id, boot_id, "pid:[1]"], "lease_id": "foreign"}
    contents = {
        live_name: status | {"host": [machine_id, "earlier boot", namespace]},
        "2-1": foreign,
        "2-2": foreign | {"host": ["other machine", "other boot", namespace]},
        "2-3": foreign,
        "2-4": foreign | {"sessions": [status["sessions"][0] | {"starts": {"a": None}}]},
        "2-5": [],
        "not-a-pid": status,
    }
    for name, content in contents.items():
        path.with_name(name).write_text(json.dumps(content))
    path.with_name("2-6").write_bytes(b'{"host": \xff')
    os.utime(path.with_name("2-3"), (0, 0))
    assert len(editor.list_sessions()) == 1
    leash.run_json("reap")
    assert {x.name for x in path.parent.glob("[!.]*")} == {path.name, "2-1", "2-2"}

    editor.process.kill()
    editor.process.wait()
    wait_until(lambda: not leash.run_json("ps"))
    leash.run_json("reap", "--dry-run")
    assert path.exists()
    leash.run_json("reap")
    assert not path.exists()
