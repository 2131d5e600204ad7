"""How the members of a tree relate: which are the agent, which are detached, which form a job."""

__lazy_modules__ = ["collections.abc"]

from collections.abc import Iterable, Iterator

from .criteria import TreeCriteria
from .evidence import ConnectionGraph, Sockets
from .identity import Identity
from .process import Process, ProcessMap, ProcessSnapshot


class Relations:
    def __init__(
        self,
        criteria: TreeCriteria,
        snapshot: ProcessSnapshot,
        members: ProcessMap,
        sockets: Sockets,
        unproven_masters: Iterable[Process] = (),
    ) -> None:
        """`unproven_masters` are ssh masters that are no members, but may feed their proxies."""
        self._report, self._snapshot, self._members = criteria.report, snapshot, members
        self.graph = ConnectionGraph(members.values(), criteria.report, sockets)
        # If stdin was closed from the start, as by `echo |`, it does not tell the agent from hooks.
        boundary = self._report.close_boundary
        is_after_start = boundary.start_ticks > self._report.adapter.start_ticks
        boundary = boundary if is_after_start else criteria.teardown_boundary
        known_agent = {self._report.adapter, *criteria.agent_identities}
        self.agent_pids = self._find_agent_pids(known_agent, boundary, unproven_masters)

    def is_orphan(self, process: Process) -> bool:
        return process.parent_pid not in self._members

    def iterate_lineage(self, process: Process) -> Iterator[Process]:
        """Yield it and then its ancestors, for as long as they are members."""
        for _ in self._members:  # a bound, since PID reuse during a snapshot can make a cycle
            yield process
            if self.is_orphan(process):
                return
            process = self._members[process.parent_pid]

    def find_detached_processes(self) -> ProcessMap:
        """Those that were orphaned or ignore SIGHUP, with their subtrees, but never the agent."""
        others = [p for p in self._members.values() if p.pid not in self.agent_pids]
        roots = (p for p in others if p.ignores_sighup or self.is_orphan(p))
        subtrees = self._snapshot.get_subtrees(roots)
        return {process.pid: process for process in others if process.pid in subtrees}

    def group_jobs(self, processes: ProcessMap) -> list[list[Process]]:
        """A job is connected by parenthood, pipes and socket pairs. Parents precede children."""
        ungrouped, by_peer = dict(processes), self.graph.index_by_peer(processes.values())
        jobs = []
        for pid in processes:
            job, queue = [], [pid]
            while queue:
                if process := ungrouped.pop(queue.pop(), None):
                    job.append(process)
                    endpoints = self.graph.get_endpoints([process])
                    peers = [peer for endpoint in endpoints for peer in by_peer.pop(endpoint, ())]
                    relatives = *self._snapshot.get_children(process), *peers
                    queue += [process.parent_pid, *(relative.pid for relative in relatives)]
            jobs += [sorted(job, key=lambda p: (p.start_ticks, p.pid))] if job else []
        return jobs

    def _find_agent_pids(
        self, known_agent: set[Identity], boundary: Identity, masters: Iterable[Process]
    ) -> set[int]:
        """The adapter, whatever shares its stdin, and whatever has its stdin fed by those.

        A process that started after `boundary` is a hook, whatever its stdin is.
        """
        report, graph = self._report, self.graph
        internal_endpoints = graph.get_endpoints([*self._members.values(), *masters])

        def has_lost_feeder(process: Process) -> bool:
            is_orphan = self.is_orphan(process) and not process.ignores_sighup  # not `nohup <<EOF`
            is_top = is_orphan or process.parent_pid == report.adapter.pid
            is_left_behind = is_top and process.session_id == report.adapter.pid
            writers = graph.get_peer_endpoints(process, 0)
            return is_left_behind and bool(writers) and writers.isdisjoint(internal_endpoints)

        def is_daemon(process: Process) -> bool:
            """An agent whose launcher has died still writes to a pipe, if only to a relay."""
            stdout = (process.open_files or {}).get(1)
            is_piped = not stdout or stdout.target.startswith(("pipe:", "socket:"))
            has_left = self.is_orphan(process) and process.session_id != report.adapter.pid
            return has_left and not is_piped and process.identity not in known_agent

        def can_answer(process: Process) -> bool:
            """A daemon may have inherited stdin, and nothing else."""
            has_stdout = not report.stdout or report.stdout in process.file_targets
            return has_stdout or process.pid not in daemons

        daemons = self._snapshot.get_subtrees(filter(is_daemon, self._members.values()))
        candidates = [p for p in self._members.values() if not p.is_newer_than(boundary)]
        agent = [
            p
            for p in candidates
            if p.identity in known_agent
            or (p.stdin and p.stdin.target == report.stdin and can_answer(p))
            or (p.stdin and has_lost_feeder(p))
        ]
        by_feeder = graph.index_by_peer(candidates, 0)
        for process in agent:
            for endpoint in graph.get_endpoints([process]):
                agent += by_feeder.pop(endpoint, ())
        return {process.pid for process in agent}
