"""The overhead of resource limits, and the latency of enforcing them by polling."""

import os
import shlex
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from leash_launcher import State, launch
from support import LEASH, build_program_command
from support.machine import RUN_PREFIX

from .measure import format_ratio, print_table, sample_medians
from .wrappers import measure_first_byte_ms

HIGH_LIMITS = {"max_memory": "8G", "max_processes": 1000}
HIGH_LIMITS_PREFIX = [LEASH, "run", "--max-memory=8G", "--max-processes=1000", "--"]
TREE_COMMANDS = {
    "20 single-threaded processes": ["sh", "-c", "for i in $(seq 19); do sleep 300 & done; wait"],
    "20 processes, 5 of them with 11 threads": [
        *("sh", "-c", 'exec 3<&0; for i in $(seq 5); do "$@" <&3 & done; eval "$0"'),
        "for i in $(seq 14); do sleep 300 & done; wait",
        *build_program_command("resource_consumer", "threads", 10),
    ],
}
VIOLATIONS = {
    "memory": ({"max_memory": "50MB"}, ["memory", 60]),
    "processes": ({"max_processes": 10}, ["forks", 20]),
}
"""A limit, and the arguments that make `resource_consumer.py` exceed it."""


def report_limit_overhead(scratch_directory):
    with State() as state, launch(state, ["true"], **HIGH_LIMITS) as started:
        prefixes = {"no limit": RUN_PREFIX, started.report.limit_enforcer: HIGH_LIMITS_PREFIX}
    samplers = {name: partial(measure_first_byte_ms, prefix) for name, prefix in prefixes.items()}
    start_ms = sample_medians(60, samplers)
    rows = [[name, ms, format_ratio(ms, start_ms["no limit"])] for name, ms in start_ms.items()]
    print_table("Start through `run`", ["", "ms", "ratio"], rows)

    os.environ["XDG_RUNTIME_DIR"] = str(
        scratch_directory
    )  # no systemd manager, so the keeper polls
    rows = [[name, f"{usage:.2%}"] for name, usage in measure_keeper_cpu_usage().items()]
    print_table("CPU usage of the limit monitor", ["tree", "of one core"], rows)
    rows = []
    for name, (limits, arguments) in VIOLATIONS.items():
        latencies_ms = [measure_kill_latency_ms(limits, arguments, n * 0.03) for n in range(10)]
        rows.append([name, median(latencies_ms), max(latencies_ms)])
    print_table("From exceeding a limit to the kill, ms", ["limit", "median", "maximum"], rows)


def measure_keeper_cpu_usage(duration_seconds=6):
    """Return the keeper's fraction of one core for each of TREE_COMMANDS."""
    with State() as state, ExitStack() as stack:
        keeper_pids = {
            name: stack.enter_context(launch(state, command, **HIGH_LIMITS)).report.keeper.pid
            for name, command in TREE_COMMANDS.items()
        }
        time.sleep(1)  # for the trees to start
        initial_seconds = {pid: read_cpu_seconds(pid) for pid in keeper_pids.values()}
        time.sleep(duration_seconds)
        return {
            name: (read_cpu_seconds(pid) - initial_seconds[pid]) / duration_seconds
            for name, pid in keeper_pids.items()
        }


def read_cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def measure_kill_latency_ms(limits, consumer_arguments, phase_seconds):
    """Return an upper bound, which includes the consumer's start-up.

    `phase_seconds` offsets the consumer's start within the monitor's 0.3 s poll interval.
    """
    consumer_command = shlex.join(build_program_command("resource_consumer", *consumer_arguments))
    command = ["sh", "-c", f"read _; {consumer_command}; read _"]
    with State() as state, launch(state, command, stderr=subprocess.PIPE, **limits) as started:
        time.sleep(0.3 + phase_seconds)
        start_time = time.perf_counter()
        os.write(started.process.stdin.fileno(), b"\n")
        started.process.stderr.readline()
        return (time.perf_counter() - start_time) * 1000
