"""Measures whether groups of processes are at work, from one sample to the next."""

import stat
import time
from dataclasses import dataclass

from .. import TICKS_PER_SECOND, system
from ..model.activity import Activity
from ..model.identity import Identity
from ..model.policy import Policy
from ..model.process import Process

_BUSY_CPU_FRACTION, _COMPUTING_CPU_FRACTION = 0.1, 0.02  # of one processor
_BUSY_WRITE_RATE = 16_384  # bytes per second, which no log reaches
_SAMPLES_PER_LINGER = 10


@dataclass(frozen=True)
class _Sample:
    """The counters of one process, and the activity of its group."""

    ticks: int = 0
    cpu_ticks: int = 0
    own_cpu_ticks: int = 0
    written_bytes: int = 0
    stored_bytes: int = 0
    activity: Activity = Activity()  # noqa: RUF009 (it is frozen)


class ActivityMonitor:
    def __init__(self, policy: Policy) -> None:
        self.interval_seconds = policy.linger_seconds / _SAMPLES_PER_LINGER
        """A group is sampled at most this often. In between, its last result is repeated."""
        self._samples: dict[Identity, _Sample] = {}

    def measure_groups(self, groups: list[list[Process]]) -> list[Activity]:
        """Processes that are in none of `groups` are forgotten."""
        previous, self._samples = self._samples, {}
        results = []
        for group in groups:
            samples = {p: previous.get(p.identity, _Sample()) for p in group}
            last = max(samples.values(), key=lambda sample: sample.ticks, default=_Sample())
            if system.get_ticks() - last.ticks > self.interval_seconds * TICKS_PER_SECOND:
                results.append(self._sample_group(samples, last))
            else:
                self._samples |= {process.identity: samples[process] for process in group}
                results.append(last.activity)
        return results

    def _sample_group(self, previous: dict[Process, _Sample], last: _Sample) -> Activity:
        """`last` is the newest of `previous`. Its time is 0 if the group is new."""
        now_ticks = system.get_ticks()
        counters = {p: system.processes.read_counters(p.pid) for p in previous}
        cpu_fraction = own_cpu_fraction = write_rate = stored_bytes = 0.0
        for process, before in previous.items():
            start_ticks = before.ticks or min(process.start_ticks, now_ticks - TICKS_PER_SECOND)
            elapsed_ticks = now_ticks - start_ticks
            cpu_fraction += (process.cpu_ticks - before.cpu_ticks) / elapsed_ticks
            own_cpu_fraction += (process.own_cpu_ticks - before.own_cpu_ticks) / elapsed_ticks
            written_bytes = counters[process].written_bytes - before.written_bytes
            write_rate += written_bytes * TICKS_PER_SECOND / elapsed_ticks
            stored_bytes += counters[process].stored_bytes - before.stored_bytes
        is_runnable = any(each.is_runnable for each in counters.values())
        modified_ticks = _read_modification_ticks([*previous], now_ticks)
        write_times = [last.activity.last_write_ticks]
        write_times += modified_ticks if write_rate > 0 else []  # others may share the files
        write_times += [now_ticks] if stored_bytes > 0 and last.ticks else []
        is_starved = is_runnable and last.activity.is_runnable
        is_busy = is_starved or cpu_fraction >= _BUSY_CPU_FRACTION or write_rate >= _BUSY_WRITE_RATE
        activity = Activity(
            is_first_sample=not last.ticks,
            is_runnable=is_runnable,
            is_busy=is_busy,
            is_computing=own_cpu_fraction >= _COMPUTING_CPU_FRACTION,
            has_output=last.activity.has_output or bool(modified_ticks) or stored_bytes > 0,
            last_write_ticks=max(write_times),
        )
        for process, each in counters.items():
            values = process.cpu_ticks, process.own_cpu_ticks, each.written_bytes, each.stored_bytes
            self._samples[process.identity] = _Sample(now_ticks, *values, activity)
        return activity


def _read_modification_ticks(processes: list[Process], now_ticks: int) -> list[int]:
    """Of the regular files that they have open for writing, except deleted ones."""
    files = (file for process in processes for file in (process.open_files or {}).values())
    ticks = []
    for path in {file.target for file in files if file.is_writable and file.target[:1] == "/"}:
        try:
            status = system.syscalls.stat(path)
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode):
            age_seconds = max(0, time.time() - status.st_mtime)
            ticks.append(now_ticks - round(age_seconds * TICKS_PER_SECOND))
    return ticks
