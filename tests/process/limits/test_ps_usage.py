"""`ps` reports the memory, CPU time, ports and owner of each lease."""

import json
import os
import re
import shlex
import signal
import subprocess

import pexpect
import pytest

from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.processes import wait_until, wait_until_readable

SERVER_SCRIPT = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
while time.process_time() < 0.3:
    pass
print(server.getsockname()[1], flush=True)
server.accept()
"""


def test_server_is_listed_with_package_port_and_cpu_time_but_no_arguments(
    leash_per_backend, start_session, tmp_path
):
    leash = leash_per_backend
    (script := tmp_path / "node_modules/@scope/server/dist/index.py").parent.mkdir(parents=True)
    script.write_text(SERVER_SCRIPT)
    command = shlex.join([PYTHON, "-IS", str(script), "--token", "secret-value"])
    port = int(start_session(leash).start_job(command, tmp_path / "output"))
    [lease], text = leash.run_json("ps"), leash("ps").stdout
    [server] = [p for p in lease["processes"] if p["program"].endswith(" @scope/server")]
    assert server["ports"] == lease["ports"] == [port] and server["cpuSeconds"] >= 0.25
    assert re.search(rf"{server['pid']} python\S* @scope/server [\d.]+ MB 0\.\ds :{port}\n", text)
    assert "pytest" in lease["ownerProgram"] and lease["ownerProgram"] in text
    assert "secret-value" not in text + json.dumps(lease)


@pytest.mark.linux_only("needs the proportional set size")
def test_identical_processes_are_grouped_and_shared_pages_count_once(
    leash_per_backend, start_session, build_consumer_command, tmp_path
):
    leash = leash_per_backend
    start_session(leash).start_job(build_consumer_command("shared", 50, 40), tmp_path / "output")
    [lease], lines = leash.run_json("ps"), leash("ps").stdout.splitlines()
    assert sum(process["rssBytes"] for process in lease["processes"]) > 2e9
    assert 50e6 < lease["pssBytes"] < 150e6
    assert len(lines) < 10 and any("resource_consumer.py x40 " in line for line in lines)
    assert lines[-1].startswith(f"Total: 1 lease, {len(lease['processes'])} processes, ")


@pytest.mark.linux_only("needs a subreaper")
def test_cpu_time_of_reaped_orphan_counts_for_lease_and_not_keeper(leash, start_session, tmp_path):
    script = "import os, time\nwhile time.process_time() < 1: pass\nprint(os.getpid())"
    command = shlex.join(["setsid", "-f", PYTHON, "-IS", "-c", script])
    pid = int(start_session(leash).start_job(command, tmp_path / "output"))
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    [lease], text = leash.run_json("ps"), leash("ps").stdout
    [keeper] = [process for process in lease["processes"] if process["role"] == "keeper"]
    assert keeper["cpuSeconds"] < 0.5 and lease["cpuSeconds"] >= 0.98
    assert re.search(r"acp-leash [\d.]+ MB (0\.[0-4]s )?\[keeper\]", text)
    assert re.search(r"CPU [1-9]\.\ds$", text)


@pytest.mark.linux_only("needs the proportional set size")
def test_memory_that_the_limit_counts_is_shown_beside_total(
    leash, start_session, build_consumer_command, tmp_path
):
    (sparse_file := tmp_path / "sparse").touch()
    os.truncate(sparse_file, 200 * 10**6)
    session = start_session(leash, "--max-memory=100MB")
    session.start_job(build_consumer_command("mapped", sparse_file), tmp_path / "mapped")
    session.start_job(build_consumer_command("memory", 50), tmp_path / "allocated")
    [lease], text = leash.run_json("ps"), leash("ps").stdout
    assert 50e6 < lease["chargedBytes"] < 100e6 < 250e6 < lease["pssBytes"]
    assert re.search(r"--max-memory 100 MB, held by .*; \d\d\.\d MB counted\n", text)
    assert re.search(r"Total: .* \d{3}\.\d MB \(\d\d\.\d MB as --max-memory counts\)", text)


def test_total_counts_processes_of_nested_leases_once(leash):
    leash.start_tree("exit-on-term", command_prefix=leash.build_prefix())
    pids = {process["pid"] for lease in leash.run_json("ps") for process in lease["processes"]}
    assert f"Total: 2 leases, {len(pids)} processes" in leash("ps").stdout


def test_owner_program_is_null_after_owner_dies(leash):
    leash.start_tree("exit-on-term").kill_owner_and_wrapper()
    assert [lease["ownerProgram"] for lease in leash.run_json("ps")] == [None]


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_watch_redraws_terminal_until_sigint(leash):
    command = f"env --default-signal {LEASH} ps --watch"
    terminal = pexpect.spawn(command, env=leash.env, timeout=TIMEOUT_SECONDS)
    leash.process_monitor.callback(terminal.close, force=True)
    terminal.expect_exact("\x1b[2JNo open leases.")
    leash.start_tree("exit-on-term")
    terminal.expect(r"\ds \d+%")
    terminal.sendintr()
    assert terminal.wait() == 128 + signal.SIGINT


def test_watch_json_terminates_with_sigpipe_when_reader_closes(process_monitor):
    command = [LEASH, "ps", "--watch", "--json"]
    process = process_monitor.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    process_monitor.callback(process.kill)
    assert wait_until_readable(process.stdout.fileno()) and process.stdout.readline() == b"[]\n"
    process.stdout.close()
    assert process.wait(TIMEOUT_SECONDS) == -signal.SIGPIPE
