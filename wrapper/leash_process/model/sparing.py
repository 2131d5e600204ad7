"""Which members of a tree are spared, as a pure function. docs/teardown.md states the rules."""

__lazy_modules__ = ["collections.abc", "leash_process.model.activity"]

from collections.abc import Iterator
from dataclasses import replace

from .. import SPARE_VARIABLE, TICKS_PER_SECOND
from . import known_servers, tag
from .activity import Activity
from .criteria import TreeCriteria
from .disposition import EXPIRING_KINDS, SIGNALLED_KINDS, Disposition
from .disposition import DispositionKind as Kind
from .evidence import Evidence, MultiplexerUsage
from .known_servers import get_basename, get_multiplexer_name, matches_program, parse_server_pids
from .process import Process, ProcessMap, ProcessSnapshot, ProcessState
from .relations import Relations

_SILENT_LINGER_FACTOR = 60  # for a job that writes nothing

USER_SPARED_REASON = "it was given to acp-leash spare"
_STARTED_BY_SPARED_REASON = "something that was spared has started it"
_BROWSER_AUTOMATION_FLAGS = (
    *("headless", "enable-automation", "marionette", "juggler-pipe"),
    *("remote-debugging-port", "remote-debugging-pipe"),
)


def classify_processes(
    criteria: TreeCriteria, snapshot: ProcessSnapshot, members: ProcessMap, evidence: Evidence
) -> tuple[dict[int, Disposition], Relations]:
    """Return the dispositions of the spared members by PID, and the relations of all members.

    The first rule that matches a process decides, so the permanent rules come first.
    """
    rules = SparingRules(criteria, snapshot, members, evidence)
    if not criteria.report.unspare_requested:
        rules.spare_requested_processes()
        if criteria.policy.spares_automatically:
            rules.spare_windowed_programs()
            rules.spare_known_servers()
        rules.spare_dependencies(Kind.SPARED)
        rules.spare_late_orphans()
        rules.spare_nested_keepers()
        if criteria.policy.spares_automatically:
            rules.spare_hooks()
            rules.spare_dependencies(Kind.FINISHING)
            rules.spare_suspended_session()
            rules.spare_dependencies(Kind.RETAINED)
            rules.spare_servers_in_use()
            rules.spare_jobs_at_work()
        rules.spare_dependencies(Kind.NEEDED)
        rules.spare_unexpired_processes()
        rules.spare_orphaned_helpers()
    return rules.spared, rules.relations


class SparingRules:
    """Each `spare_` method applies one rule, and adds its matches to `spared`."""

    def __init__(
        self,
        criteria: TreeCriteria,
        snapshot: ProcessSnapshot,
        members: ProcessMap,
        evidence: Evidence,
    ) -> None:
        self.criteria, self.report = criteria, criteria.report
        self.snapshot, self.members, self.evidence = snapshot, members, evidence
        self.spared: dict[int, Disposition] = {}
        self._visited_pids: set[int] = set()  # whose subtrees are spared as far as they can be
        self._nested_pids: set[int] = set()  # nothing is spared for their sake
        self.teardown_start_ticks = self.report.teardown_start_ticks or evidence.now_ticks
        self.linger_ticks = round(criteria.policy.linger_seconds * TICKS_PER_SECOND)
        is_master = known_servers.KNOWN_SERVERS["ssh"].get_sparing_reason
        unproven = known_servers.find_unproven_ssh(criteria, snapshot, members)
        self.unproven_masters = [p for p in unproven if is_master(p, criteria, snapshot, evidence)]
        self.relations = Relations(
            criteria, snapshot, members, evidence.sockets, self.unproven_masters
        )
        self.graph, self.agent_pids = self.relations.graph, self.relations.agent_pids

    def spare_requested_processes(self) -> None:
        """By the user, or by an earlier scan."""
        names = self.criteria.policy.spared_programs
        for process in self._iterate_undecided(include_agent=True):
            previous = self.report.dispositions.get(process.identity)
            if previous and previous.kind is Kind.SPARED:
                self._spare_subtree(process, previous, include_agent=True)
            elif any(matches_program(process, name) for name in names):
                self._spare(process, Kind.SPARED, "it was named by --spare", include_agent=True)
            elif self._is_user_spared(process):
                self._spare(process, Kind.SPARED, USER_SPARED_REASON, include_agent=True)
            elif tag.get_role(process.tag) == tag.RULE_SPARED:
                self._spare(process, Kind.SPARED, _STARTED_BY_SPARED_REASON, include_agent=True)

    def spare_windowed_programs(self) -> None:
        for process in self._iterate_undecided():
            has_window = process.has_window or self.graph.has_display(process)
            if has_window and not self._is_automated(process):
                reason = "it has a window on a display outside the session"
                self._spare(process, Kind.SPARED, reason)
            elif known_servers.is_macos_application(process) and not self._is_automated(process):
                self._spare(process, Kind.SPARED, "it is an application, and may have a window")

    def spare_known_servers(self) -> None:
        """With the proxies of ssh masters, and the jobs of multiplexers."""
        variables = {
            pid: known_servers.get_window_variables(process, self.criteria)
            for pid, process in self.members.items()
        }
        # A setgid screen hides its ids, so it may not be a member. Its jobs still have its PID.
        server_pids = {pid for v in variables.values() for pid in parse_server_pids(v)}
        non_members = filter(None, map(self.snapshot.by_pid.get, server_pids - variables.keys()))
        min_start_ticks = self.criteria.min_start_ticks
        hidden = [p for p in non_members if not p.is_zombie and p.start_ticks >= min_start_ticks]
        for process in (*self._iterate_undecided(), *hidden):
            for server in known_servers.KNOWN_SERVERS.values():
                arguments = process, self.criteria, self.snapshot, self.evidence
                if server.is_server(process) and (reason := server.get_sparing_reason(*arguments)):
                    self._spare(process, server.kind, reason)
        master_endpoints = self.graph.get_endpoints(self.unproven_masters)
        for proxy in self._iterate_undecided() if master_endpoints else ():
            if self.graph.get_peer_endpoints(proxy, 0) & master_endpoints:
                self._spare(proxy, Kind.NEEDED, "it is the proxy of an ssh control master")
        candidates = (*(self.members[pid] for pid in self.spared), *hidden)
        self._spare_multiplexer_jobs([*filter(get_multiplexer_name, candidates)], variables)

    def spare_nested_keepers(self) -> None:
        """Each tears down its own tree with its front. A second SIGTERM could abort a save."""
        for process in self._iterate_undecided() if self.evidence.now_ticks else ():
            is_keeper = tag.get_role(process.tag) >= tag.KEEPER
            if is_keeper and process.state is ProcessState.RUNNING:
                reason = "it is the keeper of a nested session"
                added = self._spare(process, Kind.NEEDED, reason, include_agent=True)
                self._nested_pids |= {each.pid for each in added}

    def spare_hooks(self) -> None:
        """What the agent started while it shut down, and what a SIGTERM handler has left behind.

        With an explicit `--grace`, a hook must not hold a stream for which the owner may wait.
        """
        policy, start_ticks = self.criteria.policy, self.teardown_start_ticks
        boundaries = self.report.close_boundary, self.criteria.teardown_boundary
        is_open = 0 < self.evidence.now_ticks < start_ticks + self.linger_ticks
        for process in self._iterate_undecided() if is_open else ():
            previous_kind = self._get_previous_kind(process)
            is_recent = process.start_ticks > start_ticks - self.linger_ticks
            is_new = is_recent and previous_kind in (None, Kind.PROVEN)
            if (
                (is_new or previous_kind is Kind.FINISHING)
                and any(map(process.is_newer_than, boundaries))
                and (process.parent_pid in self.agent_pids or self.relations.is_orphan(process))
                and (
                    policy.explicit_grace_seconds is None
                    or not self.graph.may_hold_streams(process)
                )
            ):
                reason = f"it started as the session closed, and has {policy.linger_seconds:g} s"
                self._spare(process, Kind.FINISHING, reason)

    def spare_suspended_session(self) -> None:
        if self.evidence.is_session_open:
            for process in self.relations.find_detached_processes().values():
                self._spare(process, Kind.RETAINED, "it is detached, and its session is still open")

    def spare_servers_in_use(self) -> None:
        """A worker's connection spares the topmost ancestor that holds the listening socket."""
        in_use = Disposition(Kind.NEEDED, reason="it serves a client outside the session")
        in_use = replace(in_use, confirmed_ticks=self.evidence.now_ticks)
        connections = [
            (process, socket.address)
            for process in self._iterate_undecided()
            for socket in self.graph.get_client_connections(process)
            if socket.peer not in self.evidence.ignored_peers
        ]
        served_addresses = {address for _, address in connections}
        for process in self._iterate_undecided():
            addresses = self.graph.get_listening_addresses(process)
            times = (self.evidence.last_connection_ticks.get(each, 0) for each in addresses)
            if addresses & served_addresses:
                self._spare_subtree(process, in_use)
            elif self._is_recent(ticks := max(times, default=0)):
                reason = "it has had a client recently"
                self._spare_subtree(process, replace(in_use, reason=reason, confirmed_ticks=ticks))
        for worker, _ in connections:  # it may have been passed the connection
            self._spare_subtree(worker, in_use)

    def spare_jobs_at_work(self) -> None:
        """With the jobs that they are connected to, such as the database of an import."""
        jobs_by_peer = {
            peer: job
            for job, _ in self.evidence.jobs
            for peer in self.graph.get_connected_peers(job)
        }
        queue = [job for job, activity in self.evidence.jobs if self._is_at_work(job, activity)]
        visited = set()
        for job in queue:
            if job[0] not in visited:
                visited.add(job[0])
                for process in job:
                    self._spare(process, Kind.NEEDED, "it is a detached job at work")
                    queue += filter(None, map(jobs_by_peer.get, process.file_targets))

    def spare_dependencies(self, kind: Kind) -> None:
        """What shares a session with a process spared as `kind`, reads its output, or must outlive
        it: an ssh master's proxy, a browser's crash handler. An ancestor of a server or a job that
        handles SIGTERM may forward it, as npm does."""
        if not (frontier := self._list_spared(kind)):
            return
        ticks = max(self.spared[process.pid].confirmed_ticks for process in frontier)
        disposition = Disposition(kind, "", "a spared process needs it", False, ticks)
        by_peer = self.graph.index_by_peer(self._iterate_undecided())
        ancestor_pids: set[int] = set()
        spares_ancestors = kind in (Kind.NEEDED, Kind.RETAINED)
        while frontier:
            found = []
            for process in frontier:
                for ancestor in self.relations.iterate_lineage(process):
                    if ancestor.pid in ancestor_pids:
                        break
                    ancestor_pids.add(ancestor.pid)
                    found += [ancestor] if ancestor.handles_sigterm and spares_ancestors else []
            written = (endpoint for endpoint in self.graph.get_endpoints(frontier) if endpoint[1])
            readers = [p for endpoint in written for p in by_peer.pop(endpoint, ())]
            sessions = [p for each in frontier for p in self.snapshot.by_session.get(each.pid, ())]
            parents = filter(None, map(self.members.get, {p.parent_pid for p in frontier}))
            found += [p for p in (*readers, *sessions) if p.pid not in ancestor_pids]
            found += filter(self._is_required_parent, parents)
            frontier = [
                spared
                for process in found
                if process.pid in self.members and self._can_spare(process, include_agent=False)
                for spared in self._spare_subtree(process, disposition, include_agent=True)
            ]

    def spare_unexpired_processes(self) -> None:
        """Those spared temporarily by an earlier scan, whose reason no longer holds."""
        is_expiry_paused = self.criteria.in_grace_period or not self.evidence.now_ticks
        stored = self.report.dispositions
        known = [(p, stored[p.identity]) for p in self._iterate_undecided() if p.identity in stored]
        for process, previous in sorted(known, key=lambda item: -item[1].confirmed_ticks):
            ticks = previous.confirmed_ticks or self.evidence.now_ticks
            is_unexpired = previous.kind is Kind.NEEDED and self._is_recent(ticks)
            if is_unexpired or (is_expiry_paused and previous.kind in EXPIRING_KINDS):
                self._spare_subtree(process, previous)

    def spare_late_orphans(self) -> None:
        """Once only spared processes are left, a new orphan may have come from a permanent one.

        If all of those have a role in their tags, the orphan's own tag shows whether it has.
        """
        spared = self._list_spared(Kind.SPARED)
        is_settled = self.report.only_spared_ticks and (
            spared or self.report.has_spared_permanently
        )
        have_roles = all(tag.get_role(process.tag) for process in spared)
        for process in self._iterate_undecided() if is_settled else ():
            is_late = process.start_ticks >= self.report.only_spared_ticks
            is_new = process.identity not in self.report.dispositions
            is_traced = have_roles and process.tag
            if is_late and is_new and not is_traced and self.relations.is_orphan(process):
                self._spare(process, Kind.SPARED, _STARTED_BY_SPARED_REASON)

    def spare_orphaned_helpers(self) -> None:
        """An orphan that may have come from a job or a server stays for as long as those do."""
        spared = (self.spared[process.pid] for process in self._list_spared(Kind.NEEDED))
        if not (times := [each.confirmed_ticks for each in spared if not each.is_inherited]):
            return
        disposition = Disposition(Kind.NEEDED, "", _STARTED_BY_SPARED_REASON, True, max(times))
        threshold_ticks = self.criteria.first_finish_ticks or self.teardown_start_ticks
        for process in filter(self.relations.is_orphan, self._iterate_undecided()):
            previous = self.report.dispositions.get(process.identity)
            was_helper = previous and previous.kind is Kind.NEEDED and previous.is_inherited
            if was_helper or process.start_ticks > threshold_ticks:
                self._spare_subtree(process, disposition)

    def _is_at_work(self, job: list[Process], activity: Activity) -> bool:
        """A job that is new to this rule is judged by its past, so that nobody waits for a sample.

        A server uses the CPU to start, and a little when it is idle, so it needs more evidence.
        """
        last_write_ticks = max(activity.last_write_ticks, self.teardown_start_ticks)
        silent_ticks = self.evidence.now_ticks - last_write_ticks
        is_silent = silent_ticks >= self.linger_ticks * _SILENT_LINGER_FACTOR
        if is_silent or not activity.has_output:
            return False
        is_server = any(map(self.graph.get_listening_ports, job))
        is_busy = activity.is_busy or (activity.is_computing and not is_server)
        if {Kind.NEEDED, Kind.PROVEN} & {*map(self._get_previous_kind, job)}:
            return is_busy and not activity.is_first_sample
        if is_server:
            return is_busy and activity.is_runnable
        return is_busy or activity.is_runnable or self._is_recent(activity.last_write_ticks)

    def _spare_multiplexer_jobs(
        self, servers: list[Process], variables_by_pid: dict[int, dict[str, str]]
    ) -> None:
        """Spare the orphans that came, or may have come, from a window of these `servers`."""
        usage = self.evidence.multiplexer_usage
        attached = [s for s in servers if usage.get(s.pid, MultiplexerUsage()).was_attached]
        for job in self._iterate_undecided():
            variables = variables_by_pid[job.pid]
            is_window_job = any(known_servers.is_window_of(server, variables) for server in servers)
            is_anonymous = self._is_anonymous_daemon(job, variables)
            is_unreadable = job.environment is None and not self.report.tag  # as is usual on macOS
            if is_window_job or self._is_from_own_default_tmux(variables):
                reason = "it was started in a window of a spared multiplexer"
            elif is_anonymous and _started_after_any(job, attached):
                reason = "whoever attached to a multiplexer may have started it"
            elif is_anonymous and is_unreadable and _started_after_any(job, servers):
                reason = "its environment is unreadable, and may name a spared multiplexer"
            else:
                continue
            self._spare(job, Kind.SPARED, reason)

    def _is_from_own_default_tmux(self, variables: dict[str, str]) -> bool:
        """Whether they name a default tmux server, live or not, that is no older than the lease."""
        socket_name = get_basename(known_servers.parse_tmux_socket(variables))
        servers = map(self.snapshot.by_pid.get, parse_server_pids(variables))
        return socket_name == "default" and not any(
            server and server.start_ticks < self.criteria.min_start_ticks for server in servers
        )

    def _iterate_undecided(self, include_agent: bool = False) -> Iterator[Process]:
        for process in self.members.values():
            if self._can_spare(process, include_agent) and process.pid not in self.spared:
                yield process

    def _can_spare(self, process: Process, include_agent: bool) -> bool:
        """The adapter is never spared, or `--spare node` would spare the whole tree."""
        was_signalled = self._get_previous_kind(process) in SIGNALLED_KINDS
        if was_signalled or process.identity == self.report.adapter:
            return False
        return include_agent or process.pid not in self.agent_pids

    def _list_spared(self, kind: Kind) -> list[Process]:
        pids = (pid for pid, disposition in self.spared.items() if disposition.kind is kind)
        return [self.members[pid] for pid in pids if pid not in self._nested_pids]

    def _get_previous_kind(self, process: Process) -> Kind | None:
        previous = self.report.dispositions.get(process.identity)
        return previous.kind if previous else None

    def _is_recent(self, ticks: int) -> bool:
        """0 is never."""
        return bool(ticks) and self.evidence.now_ticks - ticks < self.linger_ticks

    def _spare(
        self, root: Process, kind: Kind, reason: str, include_agent: bool = False
    ) -> list[Process]:
        """Spare `root` and its descendants for a reason that this scan has confirmed."""
        disposition = Disposition(kind, reason=reason, confirmed_ticks=self.evidence.now_ticks)
        return self._spare_subtree(root, disposition, include_agent)

    def _spare_subtree(
        self, root: Process, disposition: Disposition, include_agent: bool = False
    ) -> list[Process]:
        """Return the processes that were not spared before."""
        reason = f"it descends from PID {root.pid}"
        inherited = replace(disposition, reason=reason, is_inherited=True)
        added, queue = [], {root.pid: root}
        while queue:
            pid, process = queue.popitem()
            if pid in self._visited_pids:
                continue
            if pid in self.members and self._can_spare(process, include_agent):
                template = disposition if process is root else inherited
                self.spared[pid] = replace(template, process_name=process.name)
                added.append(process)
            self._visited_pids.add(pid)
            queue |= {child.pid: child for child in self.snapshot.get_children(process)}
        return added

    def _is_required_parent(self, parent: Process) -> bool:
        """Whether all its children are spared, and could be killed by its death."""
        children = self.snapshot.get_children(parent)
        return {p.pid in self.spared and p.may_die_with_parent for p in children} == {True}

    def _is_user_spared(self, process: Process) -> bool:
        """Whether it is `acp-leash spare` before its exec, or has a marker that this sets."""
        inherited = self.report.inherited_variables
        is_spare_command = "spare" in process.argv[1:3] and matches_program(process, "acp-leash")
        file_names = {*map(get_basename, process.file_targets)} - {*inherited.split("\n")}
        has_marker = bool(process.get_own_variable(SPARE_VARIABLE, inherited)) or any(
            name.startswith(f"{SPARE_VARIABLE}=") for name in file_names
        )
        return is_spare_command or has_marker or tag.get_role(process.tag) == tag.USER_SPARED

    def _is_automated(self, process: Process) -> bool:
        """A browser's helpers have its name but not its flags. A title may join the arguments."""
        for ancestor in self.relations.iterate_lineage(process):
            words = (word for argument in ancestor.argv for word in argument.split())
            flags = (word.lstrip("-").partition("=")[0] for word in words if word.startswith("-"))
            if any(flag in _BROWSER_AUTOMATION_FLAGS for flag in flags):
                return True
            if ancestor.name != process.name:
                break
        return False

    def _is_anonymous_daemon(self, process: Process, variables: dict[str, str]) -> bool:
        """Whether it is a newly seen orphan with neither window variables nor the lease's ids."""
        has_left_session = process.session_id != self.report.adapter.pid
        is_daemon = has_left_session and self.relations.is_orphan(process)
        is_anonymous = bool(process.argv) and not variables and process.ids != self.criteria.ids
        return is_daemon and is_anonymous and process.identity not in self.report.dispositions


def _started_after_any(process: Process, others: list[Process]) -> bool:
    return any(process.start_ticks >= other.start_ticks for other in others)
