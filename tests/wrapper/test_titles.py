"""`pkill python` matches neither the wrapper nor `serve`, and a retitled front still verifies."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePosixPath

import psutil
import pytest

from leash_launcher import State, launch
from support import LEASH, build_agent_command
from support.gateway import Gateway
from support.processes import wait_until

pytestmark = pytest.mark.linux_only("only Linux has process titles")

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
LEASE_FLAGS = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]


def matches_python(pid):
    """Whether `pgrep python` or `pgrep -f python` would list it."""
    process = psutil.Process(pid)
    return any("python" in text for text in (process.name(), *process.cmdline()))


def has_closed_stdin(pid):
    with suppress(FileNotFoundError):
        return os.readlink(f"/proc/{pid}/fd/0") == os.devnull


@pytest.fixture
def start_front(leash, process_monitor):
    def start_front(entry_point):
        """Return the front's `Popen` and its lease, once it is running."""
        prefix = {
            "run": [LEASH, "run", "--"],
            "module": [sys.executable, "-m", "leash_controller", "run", "--"],
            "wrap": [leash("wrap", "gemini", "--", "env", check=True).stdout.strip()],
        }[entry_point]
        command = [*prefix, *build_agent_command()]
        front = process_monitor.enter_context(subprocess.Popen(command, **PIPES))
        [lease] = wait_until(lambda: [x for x in leash.list_leases() if x.report.has_started])
        wait_until(lambda: not matches_python(front.pid))
        return front, lease

    return start_front


@pytest.mark.parametrize("entry_point", ["run", "wrap"])
def test_only_the_adapter_matches_python(leash, start_front, entry_point):
    front, lease = start_front(entry_point)
    entry = leash.run_json("verify", lease.lease_id)
    assert [p["role"] for p in entry["processes"] if matches_python(p["pid"])] == ["adapter"]
    assert all(check["passed"] for check in entry["evidence"])
    # acpx signals the PID in its record only if this holds.
    base_names = [PurePosixPath(argument).name for argument in psutil.Process(front.pid).cmdline()]
    assert PurePosixPath(front.args[0]).name in base_names


def test_serve_and_its_wrappers_do_not_match_python(leash):
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session("agent:a:acp:1", build_agent_command())
        [entry] = leash.run_json("ps")
        assert not matches_python(gateway.process.pid)
        assert entry["verdict"] == "running"
        assert [p["role"] for p in entry["processes"] if matches_python(p["pid"])] == ["adapter"]


@pytest.mark.parametrize("field", ["command_hash", "wrapper_path"])
def test_title_does_not_verify_for_another_command_or_wrapper(leash, field):
    with State() as state, launch(state, build_agent_command()) as started:
        wait_until(lambda: not matches_python(started.process.pid))
        lease = started.lease
        assert leash.run_json("verify", lease.lease_id)["verdict"] == "running"
        leash.edit_lease(lease.lease_id, **{field: getattr(lease, field) + "0"})
        assert leash.run_json("verify", lease.lease_id, status=1)["verdict"] == "unproven"


@pytest.mark.parametrize("entry_point", ["run", "module", "wrap"])
def test_record_must_have_the_command_of_the_retitled_front(
    leash, start_front, tmp_path, entry_point
):
    front, lease = start_front(entry_point)

    def close_record(argv, status):
        record = {
            "schema": "acpx.session.v1",
            "acpx_record_id": "r",
            "acp_session_id": "s",
            "agent_command": "unused",
            "agent_argv": argv,
            "cwd": "/",
            "pid": front.pid,
            "agent_started_at": datetime.fromtimestamp(lease.started_at / 1000, UTC).isoformat(),
        }
        (path := tmp_path / "record.json").write_text(json.dumps(record))
        return leash.run_json("close", "--record", path, status=status)[0]

    for argv in ([*front.args, "other"], ["other", *front.args[-3:]]):
        assert "record's command" in close_record(argv, status=1)["reason"]
    assert close_record(front.args, status=0)["leaseId"] == lease.lease_id


def test_front_keeps_its_command_line_if_the_caller_holds_the_lease(leash):
    executable = leash("wrap", "a", "--", "sh", "-c", "echo; exec cat", check=True).stdout.strip()
    with subprocess.Popen([executable, *LEASE_FLAGS], **PIPES) as front:
        front.stdout.readline()
        # Closing stdin is the last step of the front's start-up.
        wait_until(lambda: has_closed_stdin(front.pid))
        assert psutil.Process(front.pid).cmdline()[2:] == front.args
