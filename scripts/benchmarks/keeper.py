"""The keeper's CPU time for one teardown, at two sizes of each load."""

import resource
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

from support import LEASH, TIMEOUT_SECONDS, build_program_command
from support.escape_matrix import start_owner
from support.processes import ProcessMonitor

from .measure import format_ratio, print_table, sample_medians

LOADS = {
    "outside clients of a server": ("clients", 500),
    "Unix sockets of a process": ("sockets", 1500),
    "nested SIGTERM handlers": ("handlers", 80),
}
"""The mode of `teardown_load.py`, and its count at 1x."""
# The spared `sleep` keeps the keeper alive, so that its CPU time can be read after the teardown.
ADAPTER_SCRIPT = """
sleep 600 >/dev/null 2>&1 &
echo $PPID $! >&2
setsid -f "$@" </dev/null >&2
exec cat
"""


def report_teardown_cpu_scaling(scratch_directory):
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    rows = []
    for name, (mode, base_count) in LOADS.items():
        counts = base_count, base_count * 10
        samplers = {count: partial(measure_keeper_cpu_ms, mode, count) for count in counts}
        base_ms, scaled_ms = sample_medians(3, samplers).values()
        rows.append([name, base_count, base_ms, scaled_ms, format_ratio(scaled_ms, base_ms)])
    print_table("Keeper's CPU time for a teardown", ["", "1x", "1x, ms", "10x, ms", "ratio"], rows)


def measure_keeper_cpu_ms(mode, count):
    """Return the keeper's CPU time from the owner's SIGKILL to the front's exit."""
    adapter_command = ["sh", "-c", ADAPTER_SCRIPT, "sh"]
    load_command = build_program_command("teardown_load", mode, count)
    command = [LEASH, "run", "--spare", "sleep", "--", *adapter_command, *load_command]
    with ProcessMonitor() as process_monitor:
        owner, front = start_owner(process_monitor, command, stderr=subprocess.PIPE)
        process_monitor.callback(owner.kill)
        keeper_pid, sleep_pid = map(int, owner.stderr.readline().split())
        load_pid, port = map(int, owner.stderr.readline().split())
        for pid in (keeper_pid, sleep_pid, load_pid):
            process_monitor.open_process(pid)  # killed when the monitor is closed
        if port:
            for _ in range(count):
                process_monitor.enter_context(socket.create_connection(("127.0.0.1", port)))
            owner.stderr.readline()
        time.sleep(1)  # a younger process could be spared as a hook
        initial_cpu_ms = read_cpu_ms(keeper_pid)
        owner.kill()
        assert front.wait_for_exit(TIMEOUT_SECONDS * 6)
        return read_cpu_ms(keeper_pid) - initial_cpu_ms


def read_cpu_ms(pid):
    """Return the CPU time of the main thread of `pid`, without that of its children."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e6
