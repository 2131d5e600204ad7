"""`attribute_processes` on simulated histories, in which each process's true owner is known."""

from dataclasses import dataclass

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from leash_controller.reaping.attribution import attribute_processes
from leash_process.model.criteria import TreeCriteria
from leash_process.model.identity import Identity
from leash_process.model.policy import Policy
from leash_process.model.process import Process, ProcessSnapshot, get_identities
from leash_process.model.relations import Relations
from leash_process.model.report import Report
from support.process_tables import make_process

KEEPER_PID, ADAPTER_PID = 100_000, 100_001
PID_WRAP_DISTANCE = 1000
STEP_COUNT = 40


@dataclass(kw_only=True)
class SimulatedProcess:
    process: Process
    owner: str | None
    """The session for which it was started. None for the agent and its helpers."""
    named_session: str | None
    """The session whose id is in its environment."""
    is_agent: bool

    @property
    def is_detached(self):
        return self.process.parent_pid == KEEPER_PID or self.process.ignores_sighup


class History:
    """The process tree of one adapter, after STEP_COUNT events that `rng` chooses."""

    def __init__(self, rng):
        self._rng, self._ticks, self._last_pid = rng, 100, KEEPER_PID
        self.processes, self.starts = {}, {}
        self._fork_process(KEEPER_PID, None, None, is_agent=True)
        self._open_session()
        events = [self._open_session, self._start_agent_process, self._start_helper]
        events += [self._start_tool, self._start_child, self._exit_process] * 3
        events += [self._start_job_in_daemon, self._advance_clock, self._wrap_pids]
        for _ in range(STEP_COUNT):
            rng.choice(events)()

    def compute_owners(self):
        processes = [each.process for each in self.processes.values()]
        snapshot = ProcessSnapshot([make_process(KEEPER_PID, 1, 99), *processes])
        members = snapshot.get_subtrees(processes)
        agent = (each.process for each in self.processes.values() if each.is_agent)
        criteria = TreeCriteria(
            ids=("L", "G"),
            min_start_ticks=100,
            policy=Policy(),
            report=Report(adapter=members[ADAPTER_PID].identity),
            wrapper_identities=set(),
            searches_all_processes=False,
            agent_identities=frozenset(get_identities(agent)),
        )
        named_sessions = {
            pid: frozenset({each.named_session} - {None}) for pid, each in self.processes.items()
        }
        relations = Relations(criteria, snapshot, members, {})
        return attribute_processes(members, relations, named_sessions, self.starts)

    def list_lineage(self, pid):
        """Return the process and then its live ancestors, up to the agent or the keeper."""
        each = self.processes.get(pid)
        is_top = not each or each.is_agent
        return [] if is_top else [each, *self.list_lineage(each.process.parent_pid)]

    def list_attributed_lineage(self, pid):
        """Its lineage up to the oldest process that names a session or is detached, if any."""
        lineage = self.list_lineage(pid)
        while lineage and not (lineage[-1].named_session or lineage[-1].is_detached):
            lineage.pop()
        return lineage

    def _open_session(self):
        self.starts[f"session {len(self.starts)}"] = Identity(self._last_pid, self._ticks)

    def _advance_clock(self):
        self._ticks += 1

    def _wrap_pids(self):
        self._last_pid -= PID_WRAP_DISTANCE

    def _start_agent_process(self):
        """Such as `claude` or an MCP server, which may have a session's id."""
        named_session = self._rng.choice([None, *self.starts])
        self._fork_process(self._choose_agent_pid(), None, named_session, is_agent=True)

    def _start_helper(self):
        self._fork_process(self._choose_agent_pid(), None, None)

    def _start_tool(self):
        owner = self._rng.choice([*self.starts])
        self._fork_process(self._choose_agent_pid(), owner, self._rng.choice([owner, None]))

    def _start_child(self):
        """It inherits its parent's environment, or clears it."""
        if parent := self._choose_other_process():
            named_session = self._rng.choice([parent.named_session, None])
            self._fork_process(parent.process.pid, parent.owner, named_session)

    def _start_job_in_daemon(self):
        """A process starts a job for any session, with that session's environment."""
        if daemon := self._choose_other_process():
            owner = self._rng.choice([*self.starts])
            self._fork_process(daemon.process.pid, owner, owner)

    def _exit_process(self):
        if (pid := self._rng.choice([*self.processes])) != ADAPTER_PID:
            del self.processes[pid]
            for each in self.processes.values():
                if each.process.parent_pid == pid:
                    each.process.parent_pid = KEEPER_PID

    def _choose_agent_pid(self):
        return self._rng.choice([pid for pid, each in self.processes.items() if each.is_agent])

    def _choose_other_process(self):
        others = [each for each in self.processes.values() if not each.is_agent]
        return self._rng.choice(others) if others else None

    def _fork_process(self, parent_pid, owner, named_session, is_agent=False):
        pid = self._last_pid = self._last_pid + 1
        ignores_sighup = self._rng.randrange(4) == 3
        self.processes[pid] = SimulatedProcess(
            process=make_process(pid, parent_pid, self._ticks, ignores_sighup=ignores_sighup),
            owner=owner,
            named_session=named_session,
            is_agent=is_agent,
        )


def for_each_history(test):
    """A history is generated from a seed, which cannot be shrunk."""
    histories = st.builds(History, st.randoms(use_true_random=True))
    return settings(max_examples=200, phases=[Phase.generate])(given(history=histories)(test))


@for_each_history
def test_true_owner_is_among_owners(history):
    for pid, sessions in history.compute_owners().items():
        assert history.processes[pid].owner in {*sessions, None}


@for_each_history
def test_agent_has_no_owner(history):
    assert not any(history.processes[pid].is_agent for pid in history.compute_owners())


@for_each_history
def test_exactly_the_named_and_detached_members_are_attributed(history):
    expected_pids = set(filter(history.list_attributed_lineage, history.processes))
    assert history.compute_owners().keys() == expected_pids


@for_each_history
def test_process_belongs_to_each_session_that_an_ancestor_names(history):
    for pid, sessions in history.compute_owners().items():
        assert {each.named_session for each in history.list_lineage(pid)} <= {*sessions, None}


@for_each_history
def test_process_belongs_to_owner_of_each_descendant(history):
    owners = history.compute_owners()
    for pid, descendant in history.processes.items():
        for ancestor in history.list_attributed_lineage(pid):
            assert descendant.owner in {*owners[ancestor.process.pid], None}


@for_each_history
def test_each_owner_is_named_in_the_subtree_or_opened_before_its_unnamed_root(history):
    """The subtree is that of the oldest attributed ancestor. Start times have whole ticks."""
    owners = history.compute_owners()
    roots = {pid: history.list_attributed_lineage(pid)[-1] for pid in owners}
    for pid, root in roots.items():
        allowed = {history.processes[p].named_session for p in roots if roots[p] is root}
        if not root.named_session:
            root_ticks = root.process.start_ticks
            allowed |= {s for s, start in history.starts.items() if start.start_ticks <= root_ticks}
        assert owners[pid] <= allowed
