"""A multiplexer that the user may use is spared with their jobs; a private one is terminated."""

import pytest

from support import work_scenarios
from support.machine import TEARDOWN_TRIGGERS
from support.processes import wait_until
from support.real_programs import Nginx, Redis, attach_terminal, type_command

pytestmark = [pytest.mark.needs("tmux"), pytest.mark.private]

# The intermediate shell exits, so only the job's environment associates it with the window.
NOHUP_TEMPLATE = "setsid sh -c 'nohup {} >/dev/null 2>&1 &'"


def start_leaked_daemon(machine, session, command_prefix=""):
    session.run(f"{command_prefix} setsid -f {machine.build_sleep_command('leak')}")
    return machine.wait_for_process("leak")


def start_user_job(machine, terminal, template=NOHUP_TEMPLATE):
    type_command(machine, terminal, template.format(machine.build_sleep_command("user-job")))
    return machine.wait_for_process("user-job")


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
def test_private_tmux_is_terminated_with_its_jobs(machine, trigger):
    session = machine.start_session()
    detached_command = f"setsid -f {machine.build_sleep_command('detached')}"
    session.run(f"tmux -L team-1 new-session -d {machine.build_sleep_command('helper')}")
    session.run(f"tmux -L team-1 new-session -d '{detached_command}; cat'")
    machine.wait_for_process("helper")
    machine.wait_for_process("detached")
    session.trigger_teardown(trigger)
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()


@pytest.mark.parametrize(
    ("socket_option", "session_count", "is_spared"),
    [("", 1, True), ("-L agents", 2, True), ("-L agents", 1, False)],
    ids=["default socket", "named socket, two sessions", "named socket, one session"],
)
def test_never_attached_tmux_is_spared_only_if_shared(
    machine, socket_option, session_count, is_spared
):
    session = machine.start_session()
    for _ in range(session_count):
        session.run(f"tmux {socket_option} new-session -d {machine.build_sleep_command('window')}")
    machine.wait_for_process("window")
    start_leaked_daemon(machine, session)
    session.close()
    assert session.get_survivor_names() == ({"tmux: server", "window"} if is_spared else set())
    machine.run_unchecked(f"tmux {socket_option} kill-server")
    assert session.wait_for_cleanup()


@pytest.mark.parametrize("trigger", ["closed", "reaped"])
def test_previously_attached_private_tmux_is_spared_with_user_job(machine, trigger):
    session = machine.start_session()
    session.run("tmux -L team-1 new-session -d sh")
    terminal = attach_terminal(machine, "tmux -L team-1 attach")
    job, daemon = start_user_job(machine, terminal), start_leaked_daemon(machine, session)
    terminal.send("\x02d")
    terminal.expect("detached")
    session.trigger_teardown(trigger)
    assert not job.wait_for_exit(0) and daemon.wait_for_exit(0)
    machine.run("tmux -L team-1 has-session")


def test_user_daemon_with_empty_environment_is_spared(machine):
    assert work_scenarios.check_tmux_job(machine, machine.start_session)


@pytest.mark.needs("su")
def test_user_daemon_started_through_su_is_spared(machine):
    session = machine.start_session()
    session.run("tmux new-session -d sh")
    terminal = attach_terminal(machine, "tmux attach")
    job = start_user_job(machine, terminal, "su - nobody -s /bin/sh -c 'setsid -f {}'")
    session.close()
    assert not job.wait_for_exit(0)


def test_user_job_is_spared_after_default_tmux_server_exits(machine):
    session = machine.start_session()
    session.run("tmux new-session -d sh")
    server = machine.wait_for_process("tmux: server")
    terminal = attach_terminal(machine, "tmux attach")
    job, daemon = start_user_job(machine, terminal), start_leaked_daemon(machine, session)
    terminal.send("exit\r")
    terminal.expect("exited")
    assert server.wait_for_exit()
    session.close()
    assert not job.wait_for_exit(0) and daemon.wait_for_exit(0)
    job.kill()
    assert session.wait_for_cleanup()


@pytest.mark.needs("redis-server", "nginx")
@pytest.mark.parametrize("trigger", ["closed", "reaped"])
def test_daemons_without_environment_are_terminated_beside_never_attached_tmux(machine, trigger):
    session = machine.start_session("--linger", "1")
    session.run(f"tmux new-session -d {machine.build_sleep_command('window')}")
    Redis(machine).start(session)
    Nginx(machine).start(session)
    start_leaked_daemon(machine, session, "env -i")
    session.trigger_teardown(trigger)
    wait_until(lambda: session.get_survivor_names() == {"tmux: server", "window"})


@pytest.mark.needs("redis-server")
@pytest.mark.parametrize("trigger", ["closed", "reaped"])
def test_tmux_variable_inherited_from_owner_spares_nothing(machine, trigger):
    machine.run("tmux new-session -d sh")
    terminal = attach_terminal(machine, "tmux attach")
    type_command(machine, terminal, "env -0 >window.env")
    entries = (machine.home / "window.env").read_text().split("\0")[:-1]
    window_env = dict(entry.split("=", 1) for entry in entries)
    assert window_env["TMUX"]
    session = machine.start_session("--linger", "1", env=window_env)
    Redis(machine).start(session)
    start_leaked_daemon(machine, session)
    session.run(f"env -i setsid -f {machine.build_sleep_command('no-env')}")
    session.run(f"tmux -L team-1 new-session -d {machine.build_sleep_command('helper')}")
    machine.wait_for_process("no-env")
    machine.wait_for_process("helper")
    session.trigger_teardown(trigger)
    assert session.wait_for_cleanup()
    type_command(machine, terminal, "true")


def test_close_from_inside_spared_tmux_succeeds_while_keeper_is_stopped(machine):
    session = machine.start_session()
    session.run("tmux new-session -d sh")
    terminal = attach_terminal(machine, "tmux attach")
    daemon = start_leaked_daemon(machine, session)
    session.keeper.stop()
    type_command(machine, terminal, f"acp-leash close {session.lease_id}; echo $? >status")
    assert (machine.home / "status").read_text() == "0\n" and daemon.wait_for_exit(0)
    assert session.front.wait_for_exit() and session.send_command("read stdout") == ""
    type_command(machine, terminal, "true")
    machine.run("tmux kill-server")
    assert session.wait_for_cleanup()


@pytest.mark.needs("screen")
@pytest.mark.parametrize(("name_option", "is_spared"), [("", True), ("-S team-1", False)])
def test_never_attached_screen_is_spared_only_if_unnamed(machine, name_option, is_spared):
    session = machine.start_session()
    session.run(f"screen {name_option} -dm {machine.build_sleep_command('window')}")
    machine.wait_for_process("window")
    start_leaked_daemon(machine, session)
    session.close()
    assert session.get_survivor_names() == ({"screen", "window"} if is_spared else set())


@pytest.mark.needs("screen")
@pytest.mark.parametrize("has_detached", [False, True], ids=["attached", "detached"])
def test_named_screen_is_spared_with_user_job_once_attached(machine, has_detached):
    session = machine.start_session()
    session.run("screen -S team-1 -dm sh")
    wait_until(lambda: "Detached" in machine.run_unchecked("screen -ls")[1])
    terminal = attach_terminal(machine, "screen -r team-1")
    job, daemon = start_user_job(machine, terminal), start_leaked_daemon(machine, session)
    if has_detached:
        terminal.send("\x01d")
        terminal.expect("detached")
    session.close()
    assert not job.wait_for_exit(0) and daemon.wait_for_exit(0)
    assert "screen" in session.get_survivor_names()


@pytest.mark.needs("zellij")
@pytest.mark.parametrize("trigger", ["closed", "reaped"])
def test_zellij_is_spared_with_user_job(machine, trigger):
    (config := machine.home / ".config/zellij/config.kdl").parent.mkdir(parents=True)
    config.write_text('default_shell "sh"\nshow_startup_tips false\nshow_release_notes false\n')
    session = machine.start_session()
    session.run("zellij attach --create-background work")
    terminal = attach_terminal(machine, "zellij attach work")
    job, daemon = start_user_job(machine, terminal), start_leaked_daemon(machine, session)
    session.trigger_teardown(trigger)
    assert not job.wait_for_exit(0) and daemon.wait_for_exit(0)
    type_command(machine, terminal, "true")
