"""`close --record` for an agent that npm started. npm replaces its own argv with a title."""

import json
import os
import shlex
import subprocess
from datetime import UTC, datetime

import pytest

pytestmark = pytest.mark.needs("npx")


@pytest.fixture
def start_with_npm(tmp_path, process_monitor):
    """Return a function that runs an npm command line in a project with the package `@test/toy`."""
    package = tmp_path / "node_modules/@test/toy"
    package.mkdir(parents=True)
    (tmp_path / "package.json").write_text("{}")
    manifest = {"name": "@test/toy", "version": "1.0.0", "bin": {"toy": "toy"}}
    (package / "package.json").write_text(json.dumps(manifest))
    command = shlex.join(process_monitor.build_tree_command("adapter:exit-on-term"))
    (package / "toy").write_text(f"#!/bin/sh\nexec {command}\n")
    (package / "toy").chmod(0o755)
    (tmp_path / "node_modules/.bin").mkdir()
    (tmp_path / "node_modules/.bin/toy").symlink_to(package / "toy")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "npm_config_offline": "true",
        "npm_config_update_notifier": "false",
    }

    def start_with_npm(command_line):
        npm = subprocess.Popen(command_line.split(), cwd=tmp_path, env=environment)
        started_at = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        process_monitor.callback(npm.wait)
        process_monitor.callback(npm.kill)
        record = {"schema": "acpx.session.v1", "acp_session_id": "id", "pid": npm.pid}
        return npm, process_monitor.accept_process(), record | {"agent_started_at": started_at}

    return start_with_npm


def close_record(leash, record, command_line, status):
    path = leash.state_directory.with_name("record.json")
    path.write_text(json.dumps(record | {"agent_command": command_line}))
    [outcome] = leash.run_json("close", "--record", path, status=status)
    return outcome


@pytest.mark.parametrize(
    ("live_command", "recorded_command"),
    [
        ("npx toy", None),
        ("npx -y @test/toy@^1.0.0 --acp value", None),
        ("npx -y --package=@test/toy@^1.0.0 -- toy --acp", None),
        ("npx --yes -p @test/toy toy", None),
        ("npm exec --yes -- toy --acp", None),
        # How acpx starts a built-in agent, and how it records that.
        ("npm exec --yes --package=@test/toy@^1.0.0 -- toy", "npx -y @test/toy@^1.0.0"),
    ],
)
def test_agent_of_npm_is_verified_and_closed(
    leash_per_backend, start_with_npm, live_command, recorded_command
):
    npm, agent, record = start_with_npm(live_command)
    outcome = close_record(leash_per_backend, record, recorded_command or live_command, status=0)
    assert outcome["action"] == "ended" and {npm.pid, agent.pid} <= set(outcome["endedPids"])
    assert agent.wait_for_termination() and npm.poll() is not None


def test_record_of_another_command_is_refused(leash, start_with_npm):
    npm, agent, record = start_with_npm("npx -y toy --acp")
    for recorded_command in (
        "npx -y other --acp",
        "npx -y toy",
        "npx -y toy --acp --more",
        "npx -y @test/toy@^1.0.0",
        "npx --cache toy --acp",
        "npx --package toy --acp",
        "npx -y",
        "npm run toy --acp",
        "bunx toy --acp",
        "toy --acp",
    ):
        outcome = close_record(leash, record, recorded_command, status=1)
        assert "does not run the record's command" in outcome["reason"], recorded_command
    assert agent.is_unsignalled() and npm.poll() is None


def test_lease_flag_in_the_title_still_requires_the_wrapper_root(leash, start_with_npm):
    command_line = "npx toy --openclaw-acpx-lease-id id"
    _, agent, record = start_with_npm(command_line)
    outcome = close_record(leash, record, command_line, status=1)
    assert "generated wrapper from outside" in outcome["reason"] and agent.is_unsignalled()
