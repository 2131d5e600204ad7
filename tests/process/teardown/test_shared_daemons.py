"""Emacs, pm2 and ssh control masters are spared if work outside the session may depend on them."""

import asyncio

import pytest

from support import work_scenarios
from support.real_programs import Emacs, Pm2
from support.ssh import run_with_ssh_server

pytestmark = pytest.mark.private


@pytest.mark.needs("emacs")
def test_emacs_daemon_is_spared_with_unsaved_buffer(machine):
    assert work_scenarios.check_emacs_buffer(machine, machine.start_session)
    [lease] = machine.list_leases()
    assert "emacs" in {x["name"] for x in lease["processes"] if x["role"] == "spared"}


@pytest.mark.needs("emacs")
def test_batch_emacs_and_emacsclient_are_terminated(machine):
    emacs, session = Emacs(machine).start(machine), machine.start_session()
    emacs.insert_text("not yet saved")
    session.run("""emacs -Q --batch --eval '(progn (make-directory "ready") (sleep-for 99))' &""")
    session.run("emacsclient file &")  # blocks until the user finishes editing
    session.run("until [ -d ready ] && emacsclient -e '(buffer-list)' | grep file; do :; done")
    session.close()
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()
    assert "not yet saved" in emacs.read_buffer()


@pytest.mark.needs("pm2")
def test_pm2_is_spared_with_apps_of_user_and_other_session(machine):
    assert work_scenarios.check_pm2_apps(machine, machine.start_session)


@pytest.mark.needs("pm2")
def test_pm2_is_terminated_after_user_app_is_deleted(machine):
    pm2, session = Pm2(machine), machine.start_session()
    session.run("pm2 ls")
    app = pm2.start_app(machine, "user-app")
    session.close()
    assert not app.wait_for_exit(0)
    machine.run("pm2 delete user-app")
    assert session.wait_for_cleanup()


@pytest.mark.needs("pm2")
def test_pm2_with_only_agent_apps_is_terminated(machine):
    session = machine.start_session("--linger", "2")
    Pm2(machine).start_app(session, "agent-app")
    session.close()
    assert session.wait_for_cleanup()


@pytest.mark.needs("pm2")
def test_spare_option_matches_retitled_pm2_daemon(machine):
    session = machine.start_session("--spare", "pm2")
    app = Pm2(machine).start_app(session, "agent-app")
    session.close()
    assert not app.wait_for_exit(0)


@pytest.mark.needs("ssh")
@pytest.mark.parametrize(
    ("option", "is_master"),
    [("ControlMaster yes", True), ("controlmaster=auto", True), ("ControlMaster=no", False)],
)
def test_ssh_is_spared_only_as_control_master(machine, option, is_master):
    def run_scenario(port):
        ssh = f"ssh -F none -p {port} -S {machine.home}/master -o BatchMode=yes"
        ssh += " -o IdentityFile=none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        session = machine.start_session()
        session.run(f"{ssh} -o '{option}' -fN 127.0.0.1")
        session.close()
        assert session.get_survivor_names() == ({"ssh"} if is_master else set())
        if is_master:
            status, _ = machine.run_unchecked(f"{ssh} -o ProxyCommand=false 127.0.0.1 true")
            assert status == 7  # the test server's exit status, reachable only through the master
            machine.run(f"{ssh} -O exit 127.0.0.1")
        assert session.wait_for_cleanup()

    asyncio.run(run_with_ssh_server(run_scenario))
