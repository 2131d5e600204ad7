"""Sampling, and Markdown output. A sampler is a function that returns one measurement."""

import random
import shutil
import time
from contextlib import suppress
from itertools import zip_longest
from statistics import median

import psutil

from support.processes import read_status_field


def measure_call_ms(function, *arguments, **options):
    start_time = time.perf_counter()
    function(*arguments, **options)
    return (time.perf_counter() - start_time) * 1000


def sample_medians(round_count, samplers, shuffle=False):
    """Return the median of each of `samplers`, by name, excluding one extra warm-up round.

    Every round calls every sampler, so that changes in system load affect them equally.
    """
    samples, generator = {name: [] for name in samplers}, random.Random(0)
    for _ in range(round_count + 1):
        for name in generator.sample(list(samplers), len(samplers)) if shuffle else samplers:
            samples[name].append(samplers[name]())
    return {name: median(values[1:]) for name, values in samples.items()}


def measure_wakeups_per_second(pids, duration_seconds=2):
    def count_context_switches():
        return sum(int(read_status_field(pid, "voluntary_ctxt_switches")) for pid in pids)

    time.sleep(0.5)  # for the processes to become idle
    initial_count = count_context_switches()
    time.sleep(duration_seconds)
    return (count_context_switches() - initial_count) / duration_seconds


def read_pss_mb(processes):
    return _sum_readings(processes, lambda process: process.memory_full_info().pss) / 1e6


def read_cpu_seconds(processes):
    """Return the user and system time of `processes`, without that of their children."""
    return _sum_readings(processes, lambda process: sum(process.cpu_times()[:2]))


def _sum_readings(processes, read_value):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += read_value(process)
    return total


def poll_until(predicate, timeout_seconds=120):
    """Like `wait_until`, for a `predicate` that is expensive, or stays false for a minute."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate} stayed false for {timeout_seconds} s")
        time.sleep(0.1)


def wait_until_childless(pid):
    poll_until(lambda: not psutil.Process(pid).children())


def check_installed(programs):
    """Return whether all `programs` are on PATH, and print a note for each that is not."""
    missing = [name for name in programs if not shutil.which(name)]
    for name in missing:
        print(f"({name} is not installed)")
    return not missing


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    header, *rows = (
        [f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in (header, *rows)
    )
    widths = [max(3, *map(len, column)) for column in zip_longest(header, *rows, fillvalue="")]
    for row in (header, ["-" * width for width in widths], *rows):
        print(f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |", flush=True)


def format_ratio(value, baseline):
    ratio = value / baseline
    return f"{ratio:.2g}x" if ratio < 0.1 else f"{ratio:.2f}x"
