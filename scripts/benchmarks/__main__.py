import argparse
import os
import platform
import shlex
import tempfile
from pathlib import Path
from unittest.mock import patch

from . import commands, keeper, limits, sessions, threads, work, working_day, wrappers

PARTS = {
    "day": working_day.report_working_day,
    "threads": threads.report_thread_scaling,
    "matrix": wrappers.report_escape_matrix,
    "work": work.report_preserved_work,
    "cost": wrappers.report_overhead,
    "keeper": keeper.report_teardown_cpu_scaling,
    "limits": limits.report_limit_overhead,
    "commands": commands.report_command_latency,
    "crowd": commands.report_process_table_scaling,
    "unmanaged": commands.report_unmanaged_latency,
    "reap": commands.report_reap_latency,
    "controller": sessions.report_acpx_comparison,
    "methods": sessions.report_method_latency,
    "list": sessions.report_list_scaling,
}
"""Each function takes a scratch directory, and prints Markdown tables."""

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument(
    "parts", nargs="*", choices=PARTS, metavar="PART", help="any of: %(choices)s (default: all)"
)
parser.add_argument(
    "--peer", action="append", default=[], metavar="PREFIX", help="another wrapper's command prefix"
)
options = parser.parse_args()
wrappers.PEERS |= {prefix: shlex.split(prefix) for prefix in options.peer}

print(f"{os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}")
for part in options.parts or PARTS:
    with (
        tempfile.TemporaryDirectory(prefix="bench") as scratch_directory,
        patch.dict(os.environ, ACP_LEASH_STATE_DIR=f"{scratch_directory}/state"),
    ):
        PARTS[part](Path(scratch_directory))
