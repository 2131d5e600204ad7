"""Checks the limits that cgroups enforce. It runs in the guest, as the owner of each session.

Usage: check_limits.py MECHANISM [--all | --one]

MECHANISM is the expected `heldBy`. `--all` adds the checks that do not depend on it, and `--one`
runs only the first. A check may return a note to print. After each check, every cgroup that it
created must have been removed.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

PROGRAMS_DIRECTORY = Path(__file__).parents[2] / "tests/programs"
CONSUMER = f"python3 -IS {PROGRAMS_DIRECTORY}/resource_consumer.py"
EXPECTED_MECHANISM = sys.argv[1]
STATUS_SIGKILL = 128 + signal.SIGKILL
TIMEOUT_SECONDS = 300  # emulation is slow, and more so on a loaded host


class Session:
    def __init__(self, *options):
        agent = ["python3", "-IS", PROGRAMS_DIRECTORY / "shell_agent.py"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["acp-leash", "run", "--session=check", *options, "--", *agent]
        self.front = subprocess.Popen(command, text=True, **pipes)

    def run_command(self, command):
        """Have the agent run a shell line. Returns its exit status and output."""
        print(json.dumps(command), file=self.front.stdin, flush=True)
        response = self.front.stdout.readline()
        assert response, self.front.stderr.read()
        status, output = json.loads(response)
        return status, output.strip()

    def close(self):
        """Returns the wrapper's stderr, and the session's entry in `acp-leash log`."""
        stderr = self.front.communicate(timeout=TIMEOUT_SECONDS)[1]
        assert self.front.returncode == 0, stderr
        [entry] = json.loads(run_shell("acp-leash log check --json"))
        assert entry["limits"]["heldBy"] == EXPECTED_MECHANISM, entry
        return stderr, entry


def check_descendant_is_killed_at_memory_limit():
    session = Session("--max-memory=100M")
    assert session.run_command(f"{CONSUMER} memory 50") == (0, "50")
    # The swap device has room for the excess, so this also shows that swap counts.
    assert session.run_command(f"{CONSUMER} memory 200")[0] == STATUS_SIGKILL
    assert session.run_command("echo alive") == (0, "alive")
    stderr, entry = session.close()
    assert [hit["limit"] for hit in entry["hits"]] == ["memory"], entry
    assert "--max-memory 100 MiB was reached" in stderr, stderr
    return stderr.strip()


def check_adapter_killed_at_memory_limit_is_reported():
    command = f"acp-leash run --max-memory=50M -- {CONSUMER} memory 200"
    result = subprocess.run(command.split(), input="", capture_output=True, text=True)
    assert result.returncode == STATUS_SIGKILL and "--max-memory 50 MiB" in result.stderr, result


def check_memory_victims_are_unspared_then_spared():
    """The adapter is the largest process, and the spared job the second largest.

    Only the first kill is provoked: the kernel may kill again before a victim's memory is free.
    The rest of the order is checked by the kernel's formula.
    """
    program = f"""if True:
        import subprocess, time
        def start_job(prefix, megabytes):
            command = f"exec {{prefix}} {CONSUMER} memory {{megabytes}}"
            job = subprocess.Popen(command, shell=True, stdin=-1, stdout=-1)
            job.stdout.readline()
            return job
        def read_adjustment(pid):
            return int(open(f"/proc/{{pid}}/oom_score_adj").read())
        memory = [b"x" * 100 * 10**6]
        spared, unspared = start_job("acp-leash spare --", 50), start_job("", 20)
        pids = "self", spared.pid, unspared.pid
        def compute_badness(pid):
            resident_bytes = int(open(f"/proc/{{pid}}/statm").read().split()[1]) * 4096
            return resident_bytes + read_adjustment(pid) * 210_000
        while sorted(pids, key=compute_badness) != list(pids):
            time.sleep(0.1)
        while unspared.poll() is None:
            memory.append(b"x" * 10**6)
            time.sleep(0.5)
        print(unspared.poll())
    """
    command = ["acp-leash", "run", "--max-memory=210MB", "--", "python3", "-IS", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout) == (0, "-9\n"), result


def check_fork_fails_at_process_limit():
    session = Session("--max-processes=20")
    # The other two processes are the consumer and the adapter.
    assert session.run_command(f"exec {CONSUMER} forks 200") == (0, "18")
    stderr, entry = session.close()
    assert [hit["limit"] for hit in entry["hits"]] == ["processes"], entry
    assert "--max-processes 20 was reached" in stderr, stderr
    return stderr.strip()


def check_cpu_is_throttled_to_limit():
    session = Session("--max-cpus=0.2")
    core_fraction = float(session.run_command(f"{CONSUMER} cpu 4")[1])
    session.close()
    assert 0.15 < core_fraction < 0.25, core_fraction
    return f"{core_fraction:.3f} of a core"


def check_nested_session_cannot_exceed_outer_limit():
    session = Session("--max-memory=100M")
    nested_command = f"acp-leash run --max-memory=1G -- {CONSUMER} memory 200"
    assert session.run_command(nested_command)[0] == STATUS_SIGKILL
    session.close()


def check_spared_tmux_is_released_from_limits():
    session = Session("--max-memory=100M", "--max-processes=50")
    assert session.run_command("tmux new-session -d") == (0, "")
    assert "spared tmux" in session.close()[0]
    assert list_session_cgroups()
    run_shell(f"tmux run-shell '{CONSUMER} memory 150 </dev/null >~/allocated'")
    assert run_shell("cat ~/allocated") == "150"
    server_pid = run_shell("tmux display-message -p '#{pid}'")
    adjustment = run_shell(f"cat /proc/{server_pid}/oom_score_adj")
    assert adjustment == run_shell("cat /proc/self/oom_score_adj"), adjustment
    run_shell("tmux kill-server")


def check_killed_keeper_leaves_no_cgroup():
    session = Session("--max-processes=50")
    session.run_command("setsid -f sleep 600")
    [lease] = json.loads(run_shell("acp-leash ps --json"))
    os.kill(lease["keeperPid"], signal.SIGKILL)
    session.front.communicate(timeout=TIMEOUT_SECONDS)
    # In a delegated cgroup, the next launch with a limit removes the empty one.
    run_shell("acp-leash run --max-processes=5 -- true")


def check_session_without_limits_has_no_cgroup():
    own_cgroup = run_shell("cat /proc/self/cgroup")
    assert run_shell("acp-leash run -- cat /proc/self/cgroup") == own_cgroup


def check_doctor_reports_mechanism():
    """Its other checks have timeouts, which an emulated machine may exceed."""
    checks = json.loads(run_shell("acp-leash doctor --json || true"))["checks"]
    details = [check["detail"] for check in checks if "limit" in check["name"] and check["passed"]]
    assert len(details) == 2 and EXPECTED_MECHANISM in details[0], checks
    return "; ".join([details[0], *(c["detail"] for c in checks if c["passed"] is False)])


def measure_launch_overhead():
    def measure_seconds(options):
        start_time = time.monotonic()
        run_shell(f"acp-leash run {options} -- true")
        return time.monotonic() - start_time

    ratio = median(measure_seconds("--max-memory=1G") / measure_seconds("") for _ in range(3))
    return f"{ratio:.2f}x the time of a launch with no limit, under emulation"


def run_shell(command):
    return subprocess.check_output(command, shell=True, text=True, timeout=TIMEOUT_SECONDS).strip()


def list_session_cgroups():
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if "/acp-leash-" in path]


def report_hang(*_):
    """The traceback shows where the check waits, and this what every process waits for."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cmdline").read_bytes():
                fields = ((path / name).read_text()[:80] for name in ("stat", "wchan", "cgroup"))
                print(*map(str.strip, fields))
    raise TimeoutError(f"the check did not finish within {TIMEOUT_SECONDS} s")


signal.signal(signal.SIGALRM, report_hang)
ONE_TIME_CHECKS = (check_session_without_limits_has_no_cgroup, check_doctor_reports_mechanism)
for run_check in (
    check_descendant_is_killed_at_memory_limit,
    check_adapter_killed_at_memory_limit_is_reported,
    check_memory_victims_are_unspared_then_spared,
    check_fork_fails_at_process_limit,
    check_cpu_is_throttled_to_limit,
    check_nested_session_cannot_exceed_outer_limit,
    check_spared_tmux_is_released_from_limits,
    check_killed_keeper_leaves_no_cgroup,
    measure_launch_overhead,
    *(ONE_TIME_CHECKS if "--all" in sys.argv else ()),
):
    signal.alarm(TIMEOUT_SECONDS)
    note, deadline = run_check(), time.monotonic() + 30
    while remaining := list_session_cgroups():  # systemd removes an empty scope asynchronously
        assert time.monotonic() < deadline, remaining
        time.sleep(0.1)
    description = run_check.__name__.removeprefix("check_").replace("_", " ")
    print(f"  ok: {description}{f' ({note})' if note else ''}")
    if "--one" in sys.argv:
        break
