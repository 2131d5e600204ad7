"""Command latency by store size, session count and process table size."""

import os
import signal
import subprocess
from contextlib import ExitStack
from functools import partial
from statistics import median

from leash_launcher import State, launch
from support import LEASH
from support.leash import add_ended_leases
from support.processes import ProcessHandle

from .measure import format_ratio, measure_call_ms, print_table, sample_medians

LIVE_SESSION_COUNTS = (2, 20, 200)
ORPHANED_TREE_COUNTS = (20, 200)
ENDED_LEASE_COUNT = 10_000
UNRELATED_PROCESS_COUNT = 5000

# Each script prints a line when all its processes have started.
TREE_SCRIPT = "(sleep 300 & echo; wait) & wait"
IGNORE_SIGTERM_SCRIPT = f"trap '' TERM; {TREE_SCRIPT}"
FORK_SCRIPT = "for i in $(seq {count}); do sleep 300 & done; echo; wait"
ORPHAN_SCRIPT = "(for i in $(seq {count}); do sleep 300 & done); echo; exec sleep 300"
ARGUMENTS_BY_COMMAND = {"run": ["true"], "wrap": ["x", "true"], "ps": [], "reap": []}


def report_command_latency(scratch_directory):
    report_by_store_size(scratch_directory / "empty", scratch_directory / "full")
    report_by_session_count(scratch_directory / "live")


def report_by_store_size(empty_directory, full_directory):
    add_ended_leases(full_directory, ENDED_LEASE_COUNT)
    directories, rows = (empty_directory, full_directory), []
    for command, arguments in ARGUMENTS_BY_COMMAND.items():
        samplers = {d: partial(measure_command_ms, d, command, *arguments) for d in directories}
        empty_ms, full_ms = sample_medians(40, samplers).values()
        rows.append([f"`{command}`", empty_ms, full_ms, format_ratio(full_ms, empty_ms)])
    rows.append(["`ps --all`", *(measure_command_ms(d, "ps", "--all") for d in directories), "-"])
    header = ["", "empty", f"{ENDED_LEASE_COUNT:,} ended leases", "ratio"]
    print_table("Commands by store size, ms", header, rows)


def report_by_session_count(state_directory):
    columns, launches = [], []
    with State(state_directory) as state, ExitStack() as stack:
        for session_count in LIVE_SESSION_COUNTS:
            launches += [start_tree(stack, state) for _ in range(session_count - len(launches))]
            samplers = build_samplers(stack, state, launches[0], ARGUMENTS_BY_COMMAND)
            medians = sample_medians(9, samplers)
            columns.append(medians | {"doctor": measure_command_ms(state_directory, "doctor")})
    rows = [[f"`{command}`", *(column[command] for column in columns)] for command in columns[0]]
    print_table("Commands by live sessions, ms", ["", *LIVE_SESSION_COUNTS], rows)


def report_process_table_scaling(scratch_directory):
    """Runs with and without the unrelated processes alternate."""
    baseline_runs, loaded_runs = [], []
    with State(scratch_directory / "state") as state, ExitStack() as stack:
        launches = [start_tree(stack, state) for _ in range(2)]
        samplers = build_samplers(stack, state, launches[0], ["ps", "reap"])
        for _ in range(3):
            baseline_runs.append(sample_medians(7, samplers))
            with State(scratch_directory / "other") as other_state, ExitStack() as other_stack:
                script = FORK_SCRIPT.format(count=UNRELATED_PROCESS_COUNT)
                start_tree(other_stack, other_state, script)
                loaded_runs.append(sample_medians(7, samplers))
    rows = []
    for command in samplers:
        baseline_ms = median(run[command] for run in baseline_runs)
        loaded_ms = median(run[command] for run in loaded_runs)
        rows.append([f"`{command}`", baseline_ms, loaded_ms, format_ratio(loaded_ms, baseline_ms)])
    header = ["", "0", f"{UNRELATED_PROCESS_COUNT:,}", "ratio"]
    print_table("Commands by unrelated processes, ms", header, rows)


def report_unmanaged_latency(scratch_directory):
    """The other processes have no lease. An orphan costs more, since its environment is read."""
    scripts = {
        "none": "echo; exec sleep 300",
        "children of a shell": FORK_SCRIPT.format(count=UNRELATED_PROCESS_COUNT),
        "orphans": ORPHAN_SCRIPT.format(count=UNRELATED_PROCESS_COUNT),
    }
    sampler = partial(measure_command_ms, scratch_directory / "state", "ps", "--unmanaged")
    options, rows = {"stdout": subprocess.PIPE, "start_new_session": True}, []
    for name, script in scripts.items():
        with subprocess.Popen(["sh", "-c", script], **options) as shell:
            try:
                shell.stdout.readline()
                rows.append([name, sample_medians(7, {name: sampler})[name], os.getloadavg()[0]])
            finally:
                os.killpg(shell.pid, signal.SIGKILL)
    title = f"`ps --unmanaged` beside {UNRELATED_PROCESS_COUNT:,} other processes"
    print_table(title, ["other processes", "ms", "load average"], rows)


def report_reap_latency(scratch_directory):
    rows = []
    for tree_count in ORPHANED_TREE_COUNTS:
        with State(scratch_directory / "state") as state, ExitStack() as stack:
            launches = [start_tree(stack, state, IGNORE_SIGTERM_SCRIPT) for _ in range(tree_count)]
            for started in launches:
                kill_wrapper(started)
            elapsed_ms = measure_command_ms(state.path, "reap")
            assert all(lease.has_ended for lease in state.store.list_all_leases())
        rows.append([tree_count, elapsed_ms, format_ratio(elapsed_ms, 1000)])
    title = "Reaping orphaned trees of three processes that ignore SIGTERM"
    print_table(title, ["trees", "ms", "ratio to the grace period"], rows)


def build_samplers(stack, state, verified_launch, commands):
    """Return samplers for `commands`, for `verify`, and for `close` of a new tree."""
    measure_ms = partial(measure_command_ms, state.path)
    return {
        **{name: partial(measure_ms, name, *ARGUMENTS_BY_COMMAND[name]) for name in commands},
        "verify": partial(measure_ms, "verify", verified_launch.lease.lease_id),
        "close": lambda: measure_ms("close", start_tree(stack, state).lease.lease_id),
    }


def measure_command_ms(state_directory, command, *arguments):
    argv = [LEASH, command, "--state-dir", state_directory, *arguments]
    return measure_call_ms(subprocess.run, argv, stdout=subprocess.DEVNULL, check=True)


def start_tree(stack, state, script=TREE_SCRIPT):
    """Return the `Launch` of `script` once it is ready. `stack` closes it."""
    started = stack.enter_context(launch(state, ["sh", "-c", script]))
    started.process.stdout.readline()
    return started


def kill_wrapper(started):
    """Kill the front and the keeper so that neither can start a teardown."""
    front_pid, keeper_pid = started.process.pid, started.report.keeper.pid
    with ProcessHandle(front_pid) as front, ProcessHandle(keeper_pid) as keeper:
        front.stop()
        keeper.kill()
        front.kill()
