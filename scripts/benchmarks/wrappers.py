"""The wrapper compared with its peers: leaks, start-up time, memory and teardown time."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import psutil

from support import LEASH, PYTHON, REPOSITORY_ROOT
from support.escape_matrix import DESCENDANT_KINDS, TEARDOWN_TRIGGERS, run_escape_case, start_owner
from support.machine import RUN_PREFIX
from support.processes import ProcessMonitor

from .measure import (
    check_installed,
    format_ratio,
    measure_wakeups_per_second,
    print_table,
    sample_medians,
)

TEARDOWN_TIMEOUT_SECONDS = 2.5
ESCAPE_TIMEOUT_SECONDS = 14  # most descendants have a SIGTERM handler, which gets 10 s
NODE_WRAPPER = "minimal Node wrapper"
PEERS = {
    NODE_WRAPPER: ["node", str(REPOSITORY_ROOT / "scripts/support/node_wrapper.cjs")],
    "tini -sg": ["tini", "-s", "-g", "--"],
    "tini -sg -p SIGKILL": ["tini", "-s", "-g", "-p", "SIGKILL", "--"],
    "dumb-init": ["dumb-init"],
    "bubblewrap": ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--die-with-parent"],
}
"""Command prefixes by name."""
PORTABLE_PREFIX = ["env", "ACP_LEASH_BACKEND=portable", *RUN_PREFIX]
EXEC_SCRIPT = "import posix, sys; posix.execv(sys.argv[1], sys.argv[1:])"
FORK_SCRIPT = f"""import _ctypes, posix, select
for _ in range(3):
    if posix.fork():
        posix._exit(posix.wait()[1])
{EXEC_SCRIPT}"""
LOWER_BOUNDS = {
    "lower bound: `python -IS`, exec only": [PYTHON, "-ISc", EXEC_SCRIPT],
    "lower bound: with two imports and three forks": [PYTHON, "-ISc", FORK_SCRIPT],
}


def select_installed_peers():
    return {name: prefix for name, prefix in PEERS.items() if check_installed(prefix[:1])}


def report_escape_matrix(scratch_directory):
    prefixes = {"acp-leash": RUN_PREFIX, "acp-leash, portable": PORTABLE_PREFIX}
    rows = []
    for name, prefix in (prefixes | select_installed_peers()).items():
        counts = count_terminated_kinds(prefix)
        rows.append([name, *counts, sum(counts)])
    title = f"Escape matrix: descendant kinds terminated, of {len(DESCENDANT_KINDS)}"
    print_table(title, ["", *TEARDOWN_TRIGGERS, "total"], rows)


def count_terminated_kinds(prefix):
    """Return the count for each of TEARDOWN_TRIGGERS."""
    run_case = partial(run_escape_case, prefix, timeout_seconds=ESCAPE_TIMEOUT_SECONDS)
    with ThreadPoolExecutor(3 * len(DESCENDANT_KINDS)) as pool:  # most of the time is waiting
        rows = [
            [pool.submit(run_case, kind, trigger) for kind in DESCENDANT_KINDS]
            for trigger in TEARDOWN_TRIGGERS
        ]
    return [sum(future.result() for future in row) for row in rows]


def report_overhead(scratch_directory):
    wrapper_path = subprocess.check_output([LEASH, "wrap", "bench", "true"], text=True).strip()
    generated_prefix = [wrapper_path, "--openclaw-run-configured"]
    lease_flags = ["--openclaw-acpx-lease-id", "L", "--openclaw-gateway-instance-id", "G"]
    prefixes = {
        "acp-leash, lease flags": generated_prefix + lease_flags,
        "acp-leash, `wrap`": generated_prefix,
        "acp-leash, `run`": RUN_PREFIX,
        "acp-leash, portable `run`": PORTABLE_PREFIX,
        **select_installed_peers(),
    }
    timed_prefixes = {"no wrapper": [], **LOWER_BOUNDS, **prefixes}
    samplers = {name: partial(measure_first_byte_ms, p) for name, p in timed_prefixes.items()}
    start_ms = sample_medians(300, samplers, shuffle=True)
    added_ms = {name: value - start_ms["no wrapper"] for name, value in start_ms.items()}
    memory_mb, wakeup_rates = {}, {}
    for name, prefix in prefixes.items():
        memory_mb[name], wakeup_rates[name] = measure_idle_usage(prefix)
    rows = [
        [
            name,
            *format_with_node_ratio(added_ms, name),
            *format_with_node_ratio(memory_mb, name),
            measure_teardown_ms(prefix) or "never",
            f"{wakeup_rates[name]:.0f}",
        ]
        for name, prefix in prefixes.items()
    ]
    rows += [[name, *format_with_node_ratio(added_ms, name), *"----"] for name in LOWER_BOUNDS]
    header = ["", "added start, ms", "of Node", "PSS, MB", "of Node"]
    print_table("Cost", [*header, "teardown after owner's SIGKILL, ms", "idle wake-ups/s"], rows)


def format_with_node_ratio(values, name):
    """Return two cells: `values[name]`, and its ratio to the Node wrapper's value."""
    baseline = values.get(NODE_WRAPPER)
    return values[name], format_ratio(values[name], baseline) if baseline else "-"


def measure_first_byte_ms(prefix):
    start_time = time.perf_counter()
    with subprocess.Popen([*prefix, "/bin/echo"], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"\n"
        return (time.perf_counter() - start_time) * 1000


def measure_idle_usage(prefix, session_count=10):
    """Return the wrapper's PSS in MB and its wake-ups per second, both per session."""
    with ProcessMonitor() as process_monitor:
        command = [*prefix, *process_monitor.build_tree_command("exit-on-term")]
        wrapper_pids = set()
        for _ in range(session_count):
            _, front = start_owner(process_monitor, command)
            adapter = psutil.Process(process_monitor.accept_process().pid)
            wrapper_pids |= {front.pid, adapter.ppid()}
        wakeup_rate = measure_wakeups_per_second(wrapper_pids)
        pss_bytes = sum(psutil.Process(pid).memory_full_info().pss for pid in wrapper_pids)
    return pss_bytes / session_count / 1e6, wakeup_rate / session_count


def measure_teardown_ms(prefix, round_count=15):
    """Return the median time from the owner's SIGKILL to the exit of a shell and two children.

    EOF on a FIFO that all three hold marks their exit. Returns None if the wrapper leaks them.
    """
    samples_ms = []
    for _ in range(round_count):
        with ProcessMonitor() as process_monitor:
            os.mkfifo(fifo_path := f"{process_monitor.address}.fifo")
            script = f"exec 2>{fifo_path}; sleep 3 & sleep 3 & echo >&2; wait"
            command = [*prefix, "sh", "-c", script]
            owner, _ = start_owner(process_monitor, command, stderr=subprocess.DEVNULL)
            with open(fifo_path, "rb", buffering=0) as fifo:
                fifo.read(1)
                time.sleep(0.6)  # the wrapper becomes idle, and the children too old to be hooks
                start_time = time.perf_counter()
                owner.kill()
                fifo.read()
                samples_ms.append((time.perf_counter() - start_time) * 1000)
        if samples_ms[-1] > TEARDOWN_TIMEOUT_SECONDS * 1000:
            return None
    return median(samples_ms)
