"""Without a cgroup, the keeper enforces limits by polling, and reports each process it kills."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

from leash_launcher import LeashError, State, launch
from support import LEASH, PYTHON, TIMEOUT_SECONDS, build_program_command
from support.leash import has_error_line
from support.processes import wait_until
from support.users import mount_tmpfs, set_up_unprivileged_user


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_memory_limit_kills_only_largest_process(
    leash_per_backend, process_monitor, start_session, build_consumer_command
):
    leash = leash_per_backend
    unrelated = leash.start_unrelated_process()
    session = start_session(leash, "--max-memory", "100MB", "--grace=0.1")
    session.run(f"setsid -f {shlex.join(process_monitor.build_tree_command('small:ignore-term'))}")
    small_process = process_monitor.accept_process()
    assert session.run(f"exec {build_consumer_command('memory', 150)}")[0] == -signal.SIGKILL
    warning = session.read_warning()
    assert re.match(r"acp-leash: --max-memory 100 MB was reached: killed python.* MB$", warning)
    assert session.run("echo alive") == (0, "alive\n")
    assert small_process.is_unsignalled() and unrelated.is_unsignalled()

    for _ in ("lease file", "archived row"):
        [entry] = leash.run_json("log")
        assert entry["limits"]["maxMemory"] == 10**8
        assert entry["limits"]["heldBy"] == "the keeper's watch"
        assert [f"acp-leash: {hit['message']}\n" for hit in entry["hits"]] == [warning]
        assert warning.removeprefix("acp-leash: ") in leash("log").stdout
        leash.run_json("close", "key")
        leash.run_json("reap")


@pytest.mark.linux_only("needs a subreaper or the tag")
def test_memory_limit_applies_to_sum_including_daemons(
    leash, start_session, build_consumer_command, tmp_path
):
    session = start_session(leash, "--max-memory", "150MB")
    daemon_command = f"setsid -f env -i {build_consumer_command('memory', 100)}"
    session.start_job(daemon_command, tmp_path / "output")
    session.run(f"{build_consumer_command('memory', 70)} &")
    assert re.search(r"which had 10\d\.\d MB", session.read_warning())


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_memory_victims_are_unspared_then_spared_then_adapter(leash, build_consumer_command):
    """Each is larger than the victim before it, and the adapter alone exceeds the limit."""
    fifo_path = leash.state_directory.with_name("ready.fifo")
    os.mkfifo(fifo_path)
    jobs = build_consumer_command("memory", 10), build_consumer_command("memory", 30)
    script = f"{jobs[0]} >{fifo_path} & echo $!; read _ <{fifo_path}; "
    script += f"{LEASH} spare -- {jobs[1]} >{fifo_path}2 & echo $!; read _ <{fifo_path}2; "
    script += f"echo $$; exec {build_consumer_command('memory', 200)} >/dev/null"
    os.mkfifo(f"{fifo_path}2")
    leash.process_monitor.callback(leash, "close", "--spared", "key")
    result = leash("run", "--session=key", "--max-memory=100MB", "--", "sh", "-c", script)
    assert result.returncode == 128 + signal.SIGKILL
    assert re.findall(r"reached: killed \S+ \(PID (\d+)", result.stderr) == result.stdout.split()


@pytest.mark.linux_only("needs /proc or Linux utilities", runs_on_model=True)
def test_adapter_survives_helpers_that_are_each_smaller(leash, build_consumer_command):
    program = f"""if True:
        import subprocess
        memory = b"x" * 100 * 10**6
        command = {"exec " + build_consumer_command("memory", 35)!r}
        helper = subprocess.run(command, shell=True, stdout=subprocess.DEVNULL)
        print(helper.returncode)
    """
    result = leash("run", "--max-memory=130MB", "--", PYTHON, "-IS", "-c", program)
    assert (result.returncode, result.stdout) == (0, f"{-signal.SIGKILL}\n")


@pytest.mark.private
@pytest.mark.linux_only("needs a setuid program")
def test_failed_kill_is_reported_as_failed(tmp_path):
    as_user = set_up_unprivileged_user(tmp_path)
    mount_tmpfs(tmp_path / "bin", "suid")
    os.chmod(setpriv := shutil.copy(shutil.which("setpriv"), tmp_path / "bin"), 0o4755)
    consumer = shlex.join(build_program_command("resource_consumer", "memory", 80))
    script = f"exec 3<&0; {setpriv} --reuid 0 {consumer} <&3 >/dev/null & wait"
    command = [LEASH, "run", "--max-memory=40MB", "--", "sh", "-c", script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    front = subprocess.Popen(command, bufsize=0, **pipes, **as_user)
    assert b"--max-memory 40 MB was reached: could not kill python" in front.stderr.readline()
    assert front.communicate(timeout=TIMEOUT_SECONDS) == (b"", b"") and front.returncode == 0


def test_adapter_over_memory_limit_is_killed():
    command = build_program_command("resource_consumer", "memory", 99)
    with State() as state, launch(state, command, max_memory="50M") as started:
        assert started.process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGKILL
        assert [hit.resource for hit in started.close().report.limit_hits.values()] == ["memory"]


@pytest.mark.parametrize("kind", ["shared", "mapped"])
@pytest.mark.linux_only("needs the proportional set size")
def test_shared_and_file_backed_pages_do_not_trigger_memory_limit(
    leash, start_session, build_consumer_command, tmp_path, kind
):
    """The sum of RSS exceeds the limit. The final consumer proves that the keeper has polled."""
    (sparse_file := tmp_path / "sparse").touch()
    os.truncate(sparse_file, 300 * 10**6)
    arguments = (40, 9) if kind == "shared" else (sparse_file,)
    session = start_session(leash, "--max-memory", "200MB")
    session.start_job(build_consumer_command(kind, *arguments), tmp_path / "output")
    [before] = leash.run_json("ps")
    assert sum(process["rssBytes"] for process in before["processes"]) > 300e6
    status, _ = session.run(f"sleep 0.7; exec {build_consumer_command('memory', 200)}")
    assert status == -signal.SIGKILL
    [after] = leash.run_json("ps")
    assert len(after["hits"]) == 1
    assert {p["pid"] for p in after["processes"]} == {p["pid"] for p in before["processes"]}


def test_process_limit_kills_newest_and_not_parent_that_stops_forking(
    leash_per_backend, process_monitor, start_session, build_consumer_command
):
    session = start_session(leash_per_backend, "--max-processes", "10")
    session.run(f"{shlex.join(process_monitor.build_tree_command('old:ignore-term'))} &")
    old_process = process_monitor.accept_process()
    session.run(f"{build_consumer_command('forks', 8)} &")
    assert "--max-processes 10 was reached: killed python" in session.read_warning()
    [lease] = leash_per_backend.run_json("ps")
    assert len(lease["processes"]) == 2 + 10  # the front and the keeper do not count
    assert old_process.is_unsignalled() and "kept making" not in str(lease["hits"])


def test_process_limit_kills_parent_that_keeps_forking(
    leash, start_session, build_consumer_command
):
    session = start_session(leash, "--max-processes", "10")
    fork_command = build_consumer_command("forks", 1000, 0.01)
    assert session.run(f"exec {fork_command}") == (-signal.SIGKILL, "")
    while "which kept making them" not in session.read_warning():
        pass
    assert session.run("echo alive") == (0, "alive\n")


def test_process_limit_counts_threads(leash, start_session, build_consumer_command):
    session = start_session(leash, "--max-processes", "10")
    assert session.run(f"exec {build_consumer_command('threads', 30)}")[0] == -signal.SIGKILL
    assert "--max-processes 10" in session.read_warning()


def test_limits_are_removed_from_spared_processes_after_close(
    leash, start_session, build_consumer_command, tmp_path
):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    count_path = tmp_path / "fork-count"
    fork_command = build_consumer_command("forks", 20, 0.05)
    script = f"echo ready; read _ <{fifo_path}; exec {fork_command} >{count_path}"
    session = start_session(leash, "--max-processes", "5")
    leash.process_monitor.callback(leash, "close", "--spared", "key")
    session.start_job(f"{LEASH} spare -- sh -c {shlex.quote(script)}", tmp_path / "output")
    leash.run_json("close", "key")
    fifo_path.write_text("\n")
    assert wait_until(lambda: count_path.exists() and count_path.read_text()) == "20\n"
    [lease] = leash.run_json("ps")
    assert [process["role"] for process in lease["processes"]].count("spared") == 21


def test_unenforceable_limit_is_rejected_before_adapter_starts(leash_per_backend, tmp_path):
    marker_path, message = tmp_path / "started", "--max-cpus cannot be enforced here"
    result = leash_per_backend("run", "--max-cpus", "0.5", "--", "touch", marker_path)
    assert has_error_line(result, 125, message)
    with State() as state, pytest.raises(LeashError, match=message):
        launch(state, ["touch", str(marker_path)], max_cpus=0.5)
    assert not marker_path.exists() and leash_per_backend.run_json("ps") == []


def test_generated_wrapper_enforces_its_limits(leash, build_consumer_command):
    wrapper_path = leash("wrap", "limited", "--max-memory=40M", "--", "sh", "-c").stdout.strip()
    command = [wrapper_path, f"exec {build_consumer_command('memory', 80)}"]
    result = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 128 + signal.SIGKILL
    assert b"--max-memory 40 MiB was reached" in result.stderr


@pytest.mark.linux_only("tests Linux-specific behaviour")
def test_limit_modules_are_imported_only_with_a_limit(leash, build_consumer_command):
    def list_imported_limit_modules(*arguments):
        result = leash("run", *arguments, env=leash.env | {"PYTHONPROFILEIMPORTTIME": "1"})
        pattern = r"leash_process\S*\.(monitor|limits|usage|meter|cgroup)\b"
        return set(re.findall(pattern, result.stderr))

    assert list_imported_limit_modules("true") == set()
    script = f"exec {build_consumer_command('memory', 80)}"  # runs until a poll kills it
    imported = list_imported_limit_modules("--max-memory=40M", "sh", "-c", script)
    assert imported == {"monitor", "limits", "usage", "meter", "cgroup"}


def test_doctor_verifies_memory_limit_and_skips_cpu_limit(leash):
    result = leash.run_doctor()
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert checks["memory limit"]["passed"] and "watch" in checks["memory limit"]["detail"]
    assert checks["CPU limit"]["passed"] is None
