"""The time from SIGTERM to SIGKILL, for each target. docs/teardown.md states the rules."""

__lazy_modules__ = ["collections.abc", "leash_process.teardown.activity"]

import time
from collections.abc import Container

from ..model.disposition import DispositionKind as Kind
from ..model.identity import Identity
from ..model.membership import ProcessTree
from ..model.policy import Policy
from ..model.process import Process, ProcessMap, ProcessState, get_identities
from .activity import ActivityMonitor

MAX_SCAN_GAP_SECONDS = 0.5
"""The longest sleep between scans. After a longer gap, this process was stopped or starved."""
_BUSY_LINGER_FACTOR = 6


def get_max_grace_seconds(policy: Policy) -> float:
    if policy.explicit_grace_seconds is not None:
        return policy.explicit_grace_seconds
    return max(policy.grace_seconds, policy.linger_seconds * _BUSY_LINGER_FACTOR)


def find_hooks(policy: Policy, tree: ProcessTree) -> list[Process]:
    """Return those for which the agent waits, and so may live longer."""
    children = (process for process in tree.spared if process.parent_pid in tree.agent_pids)
    hooks = [p for p in children if tree.spared_dispositions[p.pid].kind is Kind.FINISHING]
    return hooks if policy.explicit_grace_seconds is None else []


class GracePeriod:
    """Create it when the targets of `tree` have just been sent SIGTERM. Times count from then."""

    def __init__(
        self,
        policy: Policy,
        tree: ProcessTree,
        signalled: Container[Identity] = (),
        killed: Container[Identity] = (),
    ) -> None:
        """`signalled` have outlived an earlier SIGTERM; a handler may have uninstalled itself.

        `killed` have had SIGKILL, so no handler of theirs runs.
        """
        self.elapsed_seconds = 0.0
        """Without the time for which this process was stopped."""
        self.awaited: list[Process] = []
        """The handlers and hooks for which the grace period is being extended."""
        self._policy = policy
        self._activity: ActivityMonitor | None = None
        self._clocks = time.monotonic(), time.thread_time()
        can_extend = policy.explicit_grace_seconds is None
        targets = [p for p in tree.targets if can_extend and p.identity not in killed]
        handlers = [p for p in targets if p.handles_sigterm or p.identity in signalled]
        waiting_pids = {hook.parent_pid for hook in find_hooks(policy, tree)}
        self._agent = {p.identity for p in handlers if p.pid in tree.agent_pids}
        self._agent |= {p.identity for p in tree.targets if p.pid in waiting_pids}
        self._agent_deadline = policy.grace_seconds
        self._hooks: set[Identity] = set()
        others = (p.identity for p in handlers if p.pid not in tree.agent_pids)
        self._handler_deadlines = dict.fromkeys(others, policy.linger_seconds)

    @property
    def remaining_seconds(self) -> float:
        """Until the deadline of the targets that get no extension."""
        return self._policy.grace_seconds - self.elapsed_seconds

    def find_overdue_targets(self, tree: ProcessTree) -> list[Process]:
        """Call it after each scan."""
        (last_time, last_cpu), self._clocks = self._clocks, (time.monotonic(), time.thread_time())
        scan_seconds = self._clocks[1] - last_cpu
        step_seconds = min(self._clocks[0] - last_time, scan_seconds + MAX_SCAN_GAP_SECONDS)
        self.elapsed_seconds += step_seconds
        self.awaited = []
        extended = self._extend_agent(tree) | self._extend_handlers(tree, step_seconds)
        if self.remaining_seconds > 0:
            return []
        return [process for process in tree.targets if process.pid not in extended]

    def _extend_agent(self, tree: ProcessTree) -> ProcessMap:
        """Only hooks from its first second count, or an agent that goes on working would stay."""
        agent = {p.pid: p for p in tree.targets if p.identity in self._agent}
        if self.remaining_seconds > 0:
            self._hooks |= get_identities(find_hooks(self._policy, tree))
        if hooks := [p for p in tree.spared if p.identity in self._hooks and p.parent_pid in agent]:
            self.awaited += hooks
            deadline = self.elapsed_seconds + self._policy.grace_seconds
            self._agent_deadline = min(deadline, self._policy.linger_seconds)
        return agent if self.elapsed_seconds < self._agent_deadline else {}

    def _extend_handlers(self, tree: ProcessTree, step_seconds: float) -> ProcessMap:
        """A handler's deadline covers its subtree, with any handlers in that."""
        subtrees: dict[int, list[Process]] = {}  # by the PID of each process in one
        for process in tree.targets:
            if process.parent_pid in subtrees or process.identity in self._handler_deadlines:
                subtrees[process.pid] = subtrees.get(process.parent_pid, [])
                subtrees[process.pid].append(process)
        groups = [subtree for pid, subtree in subtrees.items() if subtree[0].pid == pid]
        if not groups:
            return {}
        self._activity = self._activity or ActivityMonitor(self._policy)
        extended: ProcessMap = {}
        for group, activity in zip(groups, self._activity.measure_groups(groups), strict=True):
            deadline = self._handler_deadlines[group[0].identity]
            if any(process.state is ProcessState.STOPPED for process in group):
                deadline += step_seconds
            elif activity.is_busy:
                deadline = max(deadline, self.elapsed_seconds + 2 * self._activity.interval_seconds)
            # Also for the inner handlers, since the outer one may exit first.
            inner = (p.identity for p in group if p.identity in self._handler_deadlines)
            self._handler_deadlines |= dict.fromkeys(inner, deadline)
            if self.elapsed_seconds < min(deadline, get_max_grace_seconds(self._policy)):
                self.awaited.append(group[0])
                extended |= {process.pid: process for process in group}
        return extended
