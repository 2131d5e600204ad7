"""The keeper's limit monitor.

It reports the hits of the limits that the kernel enforces, and enforces the others by polling.
"""

__lazy_modules__ = ["leash_process.system.contract"]

import time
from dataclasses import replace

from .. import LeashError, get_epoch_ms, system
from ..model.events import LimitReached
from ..model.identity import Identity
from ..model.keeper_event import KeeperEvent
from ..model.limits import LimitHit, Limits, Resource, format_size
from ..model.process import Process, get_identities
from ..reporter import Reporter, print_warnings
from ..request import LaunchRequest
from ..system.contract import KeeperProcess
from . import victims
from .member_cache import MemberCache

_POLL_INTERVAL_SECONDS = 0.3
_POLL_INTERVAL_AFTER_KILL_SECONDS = 0.02
_MAX_DUTY_CYCLE = 0.2
_KILL_BIAS_MAX_AGE_SECONDS = 2.0
_THROTTLE_SECONDS = 5.0  # between reports of refusals, and of all hits after the first 100
_MAX_UNTHROTTLED_HITS = 100
_MAX_NAMED_VICTIMS = 3
_REFUSED_NOUNS = {
    Resource.PROCESSES: ("new process", "new processes"),
    Resource.MEMORY: ("allocation", "allocations"),
}


class LimitMonitor:
    def __init__(
        self, limits: Limits, request: LaunchRequest, keeper: KeeperProcess, reporter: Reporter
    ) -> None:
        """Create it before the adapter starts. Raises LeashError if a limit cannot be enforced."""
        self._limits, self._members = limits, MemberCache(request)
        self._keeper, self._reporter = keeper, reporter
        self.kernel_limits = kernel = keeper.create_kernel_limits(limits)
        self._polled = replace(limits, **dict.fromkeys(kernel.enforced_resources, 0))
        if self._polled.cpus:
            kernel.close()
            raise LeashError(f"--max-cpus cannot be enforced here: {kernel.unavailable_reason}")
        self._next_poll_time = self._next_refusal_report_time = self._last_hit_time = 0.0
        self._reported_counts = dict.fromkeys(Resource, 0)
        self._previous_thread_counts: dict[int, int] = {}
        self._last_kill_ticks = 0
        self._violations = victims.ViolationCounter()
        self._signalled: set[Identity] = set()
        self._has_kill_biases = (
            kernel.kills_for_memory and Resource.MEMORY in kernel.enforced_resources
        )
        self._biased_pids: set[int] = set()
        self._bias_expiry_time = 0.0
        enforcers = [kernel.name] if kernel.enforced_resources else []
        enforcers += ["the keeper's watch"] if self._polled != Limits() else []
        reporter.send_entries(bounds=" and ".join(enforcers))

    def wait_for_events(self, timeout_seconds: float | None) -> set[KeeperEvent]:
        """As the keeper's method, but it polls when that is due, and so may return early."""
        seconds = self._next_poll_time - time.monotonic()
        seconds = seconds if timeout_seconds is None else min(timeout_seconds, seconds)
        events = self._keeper.wait_for_events(seconds)
        if events:  # the session may be about to end
            self._report_kernel_hits(throttle=False)
        elif (start_time := time.monotonic()) >= self._next_poll_time:
            self._next_poll_time = start_time + _POLL_INTERVAL_SECONDS
            self._report_kernel_hits(throttle=True)
            if self._polled.memory or self._polled.processes:
                self._poll_usage()
            if self._has_kill_biases:
                self._update_kill_biases()
            if not self._signalled:
                period_seconds = (time.monotonic() - start_time) / _MAX_DUTY_CYCLE
                self._next_poll_time = max(self._next_poll_time, start_time + period_seconds)
        return events

    def relax_for_teardown(self) -> None:
        """Keep only the memory limit: saving work may need forks and CPU time."""
        self._polled = replace(self._polled, processes=0)
        self.kernel_limits.set_limits(Limits(memory=self._limits.memory))

    def remove_limits(self) -> None:
        self.kernel_limits.set_limits(Limits())
        if self._has_kill_biases:
            for process in self._members.prove_members(self._reporter.get_report()):
                self.kernel_limits.set_kill_bias(process.pid, 0)

    def _update_kill_biases(self) -> None:
        """Have the kernel select its victim by rank."""
        report = self._reporter.get_report()
        pids = set(self._members.estimate_member_pids(report))
        if pids != self._biased_pids or time.monotonic() >= self._bias_expiry_time:
            ranks = self._members.prove_members(report)
            for process, bias in victims.compute_kill_biases(ranks, self._limits.memory).items():
                self.kernel_limits.set_kill_bias(process.pid, bias)
            self._biased_pids = pids
            self._bias_expiry_time = time.monotonic() + _KILL_BIAS_MAX_AGE_SECONDS

    def _report_kernel_hits(self, throttle: bool) -> None:
        for resource, count in self.kernel_limits.read_hit_counts().items():
            if not (new_count := count - self._reported_counts[resource]):
                continue
            if resource is Resource.MEMORY and self.kernel_limits.kills_for_memory:
                noun = "process" if new_count == 1 else "processes"
                self._report_hit(resource, f"the system killed {new_count} {noun}")
            elif not throttle or time.monotonic() >= self._next_refusal_report_time:
                noun = _REFUSED_NOUNS[resource][new_count > 1]
                self._report_hit(resource, f"the system refused {new_count} {noun}")
                self._next_refusal_report_time = time.monotonic() + _THROTTLE_SECONDS
            else:
                continue
            self._reported_counts[resource] = count

    def _poll_usage(self) -> None:
        """Estimates are enough for most polls. Only proven members are measured and killed."""
        pids = self._members.estimate_member_pids(self._reporter.get_report())
        estimates = {pid: usage for pid in pids if (usage := system.meter.estimate_usage(pid))}
        thread_counts = {pid: usage.thread_count for pid, usage in estimates.items()}
        if 0 < self._polled.processes < sum(thread_counts.values()):
            self._enforce_process_limit()
        else:
            self._previous_thread_counts = thread_counts
        if 0 < self._polled.memory < sum(usage.memory_bytes for usage in estimates.values()):
            self._enforce_memory_limit()

    def _enforce_memory_limit(self) -> None:
        """Two measurements must agree: if a process exits during one, its shared pages may be
        counted twice."""
        for _ in range(2):
            ranks = self._prove_unsignalled_members()
            members = victims.exclude_vfork_children(list(ranks))
            memory = {p: system.meter.read_proportional_memory(p.pid) for p in members}
            sizes = {process: each.charged_bytes for process, each in memory.items() if each}
            if not (selected := victims.select_memory_victim(sizes, ranks, self._polled.memory)):
                return
            victim = selected
        if effect := self._kill_processes([victim]):
            self._report_hit(Resource.MEMORY, f"{effect}, which had {format_size(sizes[victim])}")

    def _enforce_process_limit(self) -> None:
        members = self._prove_unsignalled_members()
        counts = {p: u.thread_count for p in members if (u := system.meter.estimate_usage(p.pid))}
        previous_counts, limit = self._previous_thread_counts, self._polled.processes
        if not (newest := victims.select_process_victims(counts, previous_counts, limit)):
            return
        replacements = (p for p in newest if p.start_ticks >= self._last_kill_ticks)
        parent_pids = {p.parent_pid for p in replacements} - {p.pid for p in newest}
        self._last_kill_ticks = system.get_ticks()
        parents = [p for p in members if p.pid in parent_pids]
        offenders = self._violations.record_violations(parents, time.monotonic())
        parent_effect = self._kill_processes(offenders)  # parents first, or they would refork
        effects = [self._kill_processes(newest[::-1])]
        effects += [f"{parent_effect}, which kept making them"] if parent_effect else []
        if any(effects):
            self._report_hit(Resource.PROCESSES, ", and ".join(filter(None, effects)))

    def _prove_unsignalled_members(self) -> dict[Process, victims.VictimRank]:
        """One that could not be killed is omitted too, or all others would be killed for it."""
        members = self._members.prove_members(self._reporter.get_report())
        self._signalled &= get_identities(members)
        return {p: rank for p, rank in members.items() if p.identity not in self._signalled}

    def _kill_processes(self, processes: list[Process]) -> str:
        """Return the result for the user; "" if all of `processes` had already exited."""
        by_verb: dict[str, list[Process]] = {"killed": [], "could not kill": []}
        for process in processes:
            if system.send_signal(process.identity, system.SIGKILL):
                by_verb["killed"].append(process)
            elif system.is_alive(process.identity):
                by_verb["could not kill"].append(process)
        self._signalled |= get_identities(processes)
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_AFTER_KILL_SECONDS
        return ", but ".join(f"{verb} {_format_names(p)}" for verb, p in by_verb.items() if p)

    def _report_hit(self, resource: Resource, effect: str) -> None:
        if (index := len(self._reporter.get_report().limit_hits)) >= _MAX_UNTHROTTLED_HITS:
            if time.monotonic() < self._last_hit_time + _THROTTLE_SECONDS:
                return
            self._last_hit_time = time.monotonic()
        hit = LimitHit(get_epoch_ms(), resource, effect)
        self._reporter.send_event(LimitReached({index: hit}))
        print_warnings(hit.format_message(self._limits))


def _format_names(processes: list[Process]) -> str:
    names = ", ".join(f"{p.name} (PID {p.pid})" for p in processes[:_MAX_NAMED_VICTIMS])
    omitted_count = len(processes) - _MAX_NAMED_VICTIMS
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
