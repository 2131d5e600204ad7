"""`ps --unmanaged`. Each `private` test sees only its own processes."""

import json
import shutil
import subprocess

import pytest

from support import LEASH, REPOSITORY_ROOT, build_program_command
from support.editor import Editor
from support.leash import has_error_line
from support.machine import Machine, Session
from support.mock_model import CLAUDE, CODEX, build_prompt, serve_mock_model
from support.processes import wait_until
from support.real_editor import select_option
from support.real_programs import start_display

STREAM_OPTIONS = ("--input-format=stream-json", "--output-format=stream-json")
BACKENDS = ("linux", "portable")
DIRECT_COMMANDS = {  # a pattern for the executable, and arguments with which it waits for input
    "claude": ("@anthropic-ai/*/claude", "-p", "--verbose", *STREAM_OPTIONS),
    "codex": (".bin/codex", "app-server"),
}


def list_trees(machine, backend="linux"):
    return json.loads(machine.run(f"ACP_LEASH_BACKEND={backend} acp-leash ps --unmanaged --json"))


def get_names(tree):
    return [process["name"] for process in tree["processes"]]


def start_sleeper(machine, name, template):
    """Run the shell command `template`, in which `{}` is a process called `name`."""
    machine.start(template.format(machine.build_sleep_command(name)))
    return machine.wait_for_process(name)


def allow_once(request):
    return select_option(request, "allow_once")


def test_ps_without_leases_points_to_unmanaged(leash):
    assert "acp-leash ps --unmanaged" in leash("ps").stdout
    assert has_error_line(leash("ps", "--unmanaged", "--all"), 125, "--all", "--unmanaged")


@pytest.mark.private
@pytest.mark.linux_only("the model has no tag")
@pytest.mark.parametrize("backend", BACKENDS)
def test_deleted_state_directory(leash, backend):
    leash.env["ACP_LEASH_BACKEND"] = backend
    kinds = ("daemon", "daemon-no-env", "daemon-retitled") if backend == "linux" else ("daemon",)
    tree = leash.start_tree(*kinds)
    member_pids = {member.pid for member in tree.members}
    assert leash("ps", "--unmanaged").stdout == "No unmanaged agents or leftovers.\n"
    shutil.rmtree(leash.state_directory)

    def list_pids():
        rows = leash.run_json("ps", "--unmanaged")
        assert [row["kind"] for row in rows] == ["lease"]
        return {process["pid"] for process in rows[0]["processes"]}

    assert list_pids() == member_pids | {tree.front.pid, tree.keeper.pid}
    tree.kill_owner_and_wrapper()
    assert list_pids() == member_pids and tree.is_unsignalled()


@pytest.mark.private
def test_lease_without_a_wrapper_is_left_to_reap(leash, tmp_path):
    tree = leash.start_tree("daemon")
    tree.kill_owner_and_wrapper()
    assert leash.run_json("ps", "--unmanaged") == []
    assert leash.run_json("ps", "--unmanaged", "--state-dir", tmp_path / "other") == []


@pytest.mark.private
@pytest.mark.linux_only("it starts Linux programs")
def test_output_has_no_argument_and_escapes_the_session_id(tmp_path):
    with Machine(tmp_path) as machine:
        machine.env |= {"TOKEN": "secret", "CLAUDE_CODE_SESSION_ID": "id\x1b[2J"}
        machine.run("cp /bin/sh bin/codex; mkfifo fifo; sh -c 'read x <fifo' secret &")
        machine.start(["codex", "-c", "read x <fifo", "secret"])
        wait_until(lambda: len(list_trees(machine)) == 2)
        text = machine.run("acp-leash ps --unmanaged")
        assert "runs codex" in text and r"has CLAUDE_CODE_SESSION_ID=id\x1b[2J" in text
        assert "secret" not in text + json.dumps(list_trees(machine))


@pytest.mark.private
@pytest.mark.linux_only("it starts Linux programs")
def test_caller_is_omitted_from_the_agent_that_runs_it(tmp_path):
    with Machine(tmp_path) as machine:
        *interpreter, script = build_program_command("shell_agent")
        session = Session(machine, [*interpreter, shutil.copy(script, machine.home / "claude")])
        [tree] = json.loads(session.run(f"{LEASH} ps --unmanaged --json | cat"))
        assert [process["pid"] for process in tree["processes"]] == [session.front.pid]


@pytest.mark.private
@pytest.mark.needs("tmux", "vi", "Xvfb", "socat")
def test_user_processes_are_not_listed(machine):
    machine.run("touch claude codex")
    for command in ("vi claude", "tail -f codex", "sh -s claude"):
        machine.open_terminal(command)
    # An editor that was already running is passed the variables, and starts a terminal with them.
    start_sleeper(machine, "passed", "CODEX_THREAD_ID=1 OPENCLAW_ACPX_LEASE_ID=2 setsid {}; :")
    start_display(machine)
    machine.env["CLAUDE_CODE_SESSION_ID"] = "session"
    start_sleeper(machine, "window", "tmux new-session -d {}")
    start_sleeper(machine, "job", "tmux new-window 'setsid -f {}; sh'")
    display_socket = f"/tmp/.X11-unix/X{machine.env['DISPLAY'][1:]}"
    start_sleeper(machine, "gui", f"setsid -f socat UNIX:{display_socket} 'EXEC:{{}},nofork'")
    start_sleeper(machine, "leak", "setsid -f {}")
    for backend in BACKENDS:
        wait_until(lambda b=backend: [*map(get_names, list_trees(machine, b))] == [["leak"]])

    start_sleeper(machine, "claude", "tmux new-window {}")
    assert sorted(map(get_names, list_trees(machine))) == [["claude"], ["leak"]]


@pytest.mark.private
@pytest.mark.needs("tmux")
def test_leftover_of_an_agent_in_the_users_tmux_is_listed(machine):
    start_sleeper(machine, "leak", "tmux new-session -d 'CODEX_THREAD_ID=1 setsid -f {}; sh'")
    assert wait_until(lambda: [*map(get_names, list_trees(machine))]) == [["leak"]]


@pytest.mark.private
@pytest.mark.needs(CLAUDE.program, CODEX.program)
@pytest.mark.parametrize(
    ("agent", "program"), [(CLAUDE, "claude"), (CODEX, "codex")], ids=["claude", "codex"]
)
def test_real_agent_and_its_leftover(machine, agent, program):
    call = agent.build_shell_call(f"setsid -f {machine.build_sleep_command('leak')} >&- 2>&-")
    with serve_mock_model(machine.home) as env:
        with Editor([agent.program], allow_once, env=env, cwd=machine.home) as editor:
            editor.initialize()
            session_id = editor.create_session(machine.home)
            editor.run_prompt(session_id, build_prompt(call))
            leak = machine.wait_for_process("leak")
            for backend in BACKENDS:
                [tree] = [x for x in list_trees(machine, backend) if x["kind"] == "agent"]
                assert tree["evidence"] == f"runs {agent.program}" and program in get_names(tree)
                assert tree["processes"][0]["pid"] == editor.process.pid
        wait_until(lambda: [*map(get_names, list_trees(machine))] == [["leak"]])
        [tree] = list_trees(machine)
        assert (tree["sessionId"], tree["processes"][0]["pid"]) == (session_id, leak.pid)

        pattern, *arguments = DIRECT_COMMANDS[program]
        executable = next((REPOSITORY_ROOT / ".tools/node_modules").glob(pattern))
        direct = machine.start([executable, *arguments], env=env, stdin=subprocess.PIPE)
        machine.callback(direct.kill)
        [tree] = wait_until(lambda: [x for x in list_trees(machine) if x["kind"] == "agent"])
        assert (tree["evidence"], tree["processes"][0]["pid"]) == (f"runs {program}", direct.pid)
