"""A per-user daemon is spared with the user's state, unless each session would start another."""

import json
import os
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from support.mock_model import CLAUDE, build_prompt, serve_mock_model
from support.processes import wait_until
from support.users import UNPRIVILEGED_UID, set_up_unprivileged_user

pytestmark = pytest.mark.private
CREDENTIAL = r"printf 'protocol=https\nhost=example.invalid\n%b' "


def switch_to_unprivileged_user(machine, tmp_path):
    (directory := tmp_path / "user").mkdir()
    options = set_up_unprivileged_user(directory)
    ids = {name: options[name] for name in ("user", "group", "extra_groups")}
    machine.start = partial(machine.start, **ids)
    machine.env["ACP_LEASH_STATE_DIR"] = str(machine.home / "state")
    for path in (machine.home, machine.env["TMPDIR"]):
        os.chown(path, UNPRIVILEGED_UID, UNPRIVILEGED_UID)


def close_and_expect_survivor(session, name):
    session.close()
    assert session.get_survivor_names() == {name}
    # A daemon that has just started could also be spared temporarily, as a job at work.
    [fate] = [x for x in session.get_log_entry()["fates"] if x["fate"] == "spared"]
    assert "fixed socket" in fate["reason"]


@pytest.mark.needs("watchman")
def test_watchman_keeps_user_trigger(machine):
    session = machine.start_session()
    session.run("mkdir project; watchman watch project")
    machine.run("watchman -- trigger project user-trigger '*.txt' -- touch ../triggered")
    close_and_expect_survivor(session, "watchman")
    (machine.home / "project/new.txt").touch()
    wait_until((machine.home / "triggered").exists)
    machine.run("watchman shutdown-server")
    assert session.wait_for_cleanup()


@pytest.mark.needs("gpg-connect-agent")
@pytest.mark.parametrize("home_name", [".gnupg", "keys-2027"])
def test_gpg_agent_keeps_user_passphrase(machine, home_name):
    (machine.home / home_name).mkdir(0o700)
    if home_name != ".gnupg":
        machine.env["GNUPGHOME"] = str(machine.home / home_name)
    session = machine.start_session()
    session.run("gpg-connect-agent /bye")
    gpg = "gpg --batch --pinentry-mode loopback"
    machine.run(f"{gpg} --passphrase secret --quick-generate-key user ed25519")
    machine.run(f"echo text | {gpg} --passphrase secret --clear-sign")
    close_and_expect_survivor(session, "gpg-agent")
    machine.run(f"echo text | {gpg} --clear-sign")  # only the agent has the passphrase
    machine.run("gpgconf --kill gpg-agent")
    assert session.wait_for_cleanup()


@pytest.mark.needs("git")
def test_git_credential_cache_keeps_user_credential(machine):
    session = machine.start_session()
    session.run(rf"{CREDENTIAL} 'username=agent\npassword=one\n' | git credential-cache store")
    machine.run(rf"{CREDENTIAL} 'username=user\npassword=two\n' | git credential-cache store")
    close_and_expect_survivor(session, "git")
    assert "password=two" in machine.run(
        rf"{CREDENTIAL} 'username=user\n' | git credential-cache get"
    )
    machine.run("git credential-cache exit")
    assert session.wait_for_cleanup()


@pytest.mark.needs("ssh-agent")
@pytest.mark.parametrize("is_privileged", [True, False], ids=["root", "unprivileged"])
def test_only_ssh_agent_on_fixed_socket_is_spared(machine, tmp_path, is_privileged):
    machine.run("ssh-keygen -q -t ed25519 -N '' -C user-key -f key")
    if not is_privileged:
        switch_to_unprivileged_user(machine, tmp_path)
        os.chown(machine.home / "key", UNPRIVILEGED_UID, UNPRIVILEGED_UID)
    session = machine.start_session()
    pid = session.run("eval $(ssh-agent -a ~/agent.sock) >/dev/null; echo $SSH_AGENT_PID")
    session.run("eval $(ssh-agent); ssh-agent -a $(mktemp -u); ssh-agent -a ~/agent.$$")
    assert is_privileged or machine.run_unchecked(f"ls /proc/{pid}/fd")[0]
    machine.run("SSH_AUTH_SOCK=~/agent.sock ssh-add key")
    session.close()
    fates = [x for x in session.get_log_entry()["fates"] if x["name"] == "ssh-agent"]
    assert sorted((x["fate"], x["pid"] == int(pid)) for x in fates) == [
        *[("ended", False)] * 3,
        ("spared", True),
    ]
    assert "user-key" in machine.run("SSH_AUTH_SOCK=~/agent.sock ssh-add -l")
    machine.run(f"SSH_AGENT_PID={pid} ssh-agent -k")
    assert session.wait_for_cleanup()


@pytest.mark.needs("ssh-agent")
def test_ssh_agents_that_would_accumulate_are_terminated(machine):
    sessions = [machine.start_session("--linger", "1") for _ in range(2)]
    for session in sessions:
        session.run("rm -f ~/agent.sock; ssh-agent -a ~/agent.sock")
        session.run("cd $(mktemp -d); ssh-agent -a relative.sock")
        session.close()
        assert "spared ssh-agent" in session.read_stderr()
        assert "ended ssh-agent" in session.read_stderr()
    assert sessions[0].wait_for_cleanup() and not sessions[1].keeper.wait_for_exit(2)


@pytest.mark.needs("watchman", "gpg-connect-agent", "git")
def test_daemons_in_temporary_directories_are_terminated(machine):
    session = machine.start_session("--linger=1")  # a new watchman has just written its log
    session.run("TMPDIR=$(mktemp -d) watchman version")
    session.run("cd $(mktemp -d); watchman -U $PWD/s --pidfile $PWD/p --statefile $PWD/f version")
    session.run("GNUPGHOME=$(mktemp -d) gpg-connect-agent /bye")
    session.run("export HOME=$(mktemp -d); mkdir -m 700 ~/.gnupg; gpg-connect-agent /bye")
    store_command = "git credential-cache --socket $(mktemp -d)/socket store"
    session.run(rf"{CREDENTIAL} 'username=agent\npassword=one\n' | {store_command}")
    session.close()
    assert session.wait_for_cleanup()
    names = sorted(x["name"] for x in session.get_log_entry()["fates"] if x["fate"] == "ended")
    assert names == ["git", "gpg-agent", "gpg-agent", "watchman", "watchman"]


@pytest.mark.needs(CLAUDE.program)
def test_claude_background_service_completes_task(machine):
    packages = Path(shutil.which(CLAUDE.program)).parents[1] / "@anthropic-ai"
    (machine.home / "bin/claude").symlink_to(next(packages.glob("claude-agent-sdk-*/claude")))
    (project := machine.home / "project").mkdir()
    config = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": ["dummy"]},
        "projects": {str(project): {"hasTrustDialogAccepted": True}},
    }
    (machine.home / ".claude.json").write_text(json.dumps(config))
    os.mkfifo(project / "fifo")
    prompt = build_prompt(CLAUDE.build_shell_call("cat fifo >result"))
    with serve_mock_model(machine.home) as env:
        machine.env = env | machine.env
        output = machine.run(f"cd project; acp-leash run -- claude --bg {shlex.quote(prompt)}")
        assert "it is Claude's background service" in output
        machine.run("echo done >project/fifo")
        wait_until(lambda: (project / "result").read_text() == "done\n")
        [lease] = machine.list_leases()
        machine.run(f"acp-leash close --spared {lease['leaseId']}")
        assert wait_until(lambda: not machine.list_processes())
