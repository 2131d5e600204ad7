"""Real acpx and Node as owners, and the examples and commands that start their own sessions."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import LEASH, REPOSITORY_ROOT, TIMEOUT_SECONDS
from support.windows_processes import WINE, wait_until


@pytest.fixture(autouse=True)
def _add_leash_to_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(LEASH)};{os.environ['PATH']}")


def capture_output(*command, **options):
    options |= {"stdin": subprocess.DEVNULL, "encoding": "utf-8", "timeout": TIMEOUT_SECONDS * 4}
    return subprocess.check_output(command, **options).strip()


def open_leased_processes(leash):
    pids = [process["pid"] for row in leash.run_json("ps") for process in row["processes"]]
    return {pid: leash.process_monitor.open_process(pid) for pid in pids}


@pytest.mark.needs("acpx")
def test_acpx_reuses_the_adapter_and_close_terminates_its_tree(leash, tmp_path):
    def run_acpx(*arguments):
        command = shutil.which("acpx"), "--ttl", "60", "--format", "quiet", "toy", *arguments
        env = os.environ | {"USERPROFILE": str(tmp_path)}
        return capture_output(*command, env=env, cwd=tmp_path)

    manual = (REPOSITORY_ROOT / "docs/windows.md").read_text("utf-8")
    [config] = re.findall(r"```json\n(.*)\n", manual)
    (tmp_path / ".acpx").mkdir()
    (tmp_path / ".acpx/config.json").write_text(config)
    run_acpx("sessions", "new", "--name", "s")
    try:
        adapter_pid = run_acpx("prompt", "-s", "s", "pid")
        daemon_pids = run_acpx("prompt", "-s", "s", "daemons").split()
        assert run_acpx("prompt", "-s", "s", "pid") == adapter_pid and len(daemon_pids) == 3
        tree = open_leased_processes(leash)
    finally:
        run_acpx("sessions", "close", "s")
    assert {*map(int, (adapter_pid, *daemon_pids))} < tree.keys()
    assert all(process.wait_for_exit() for process in tree.values())
    assert wait_until(
        lambda: all(lease.has_ended for lease in leash.list_leases()) or not leash.run_json("reap")
    )


@pytest.mark.needs("node")
def test_node_example_completes_against_serve():
    text = capture_output("node", REPOSITORY_ROOT / "examples/gateway.mjs")
    assert "stream 3: 0 1 2 \n" in text and "ask: allow" in text
    first_pid, second_pid = re.findall(r"^pid: (\d+)", text, re.MULTILINE)
    assert first_pid == second_pid
    assert "cancel: cancelled cancelled" in text and "close: closed" in text


@pytest.mark.needs("node")
def test_killing_a_node_gateway_during_a_turn_terminates_its_trees(leash, process_monitor):
    command = ["node", REPOSITORY_ROOT / "examples/gateway.mjs", "--stay"]
    gateway = process_monitor.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    process_monitor.callback(gateway.kill)
    assert any(b"in mid-turn" in line for line in gateway.stdout)
    tree = open_leased_processes(leash)
    gateway.kill()
    assert len(tree) >= 6 and all(process.wait_for_exit() for process in tree.values())


def test_python_example_completes():
    text = capture_output(sys.executable, REPOSITORY_ROOT / "examples/session.py")
    assert "turn: end_turn allow" in text and text.endswith("closed and ended 3 daemons")


def test_demo_leaves_no_process():
    assert "Still running: nothing. The lease is closed" in capture_output(LEASH, "demo")


def test_doctor_passes_its_teardown_checks():
    """Wine does not enforce the memory limit, so there that check must fail."""
    report = json.loads(subprocess.run([LEASH, "doctor", "--json"], capture_output=True).stdout)
    failed_names = [check["name"] for check in report["checks"] if check["passed"] is False]
    assert failed_names == ["memory limit"] * WINE, report
    teardown = [check["passed"] for check in report["checks"] if check["name"] == "teardown"]
    assert report["backend"] == "windows" and len(teardown) >= 3 and all(teardown)
