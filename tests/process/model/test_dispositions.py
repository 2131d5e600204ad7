"""The sparing rules on synthetic trees. Each spared case has a similar one that is terminated."""

from dataclasses import replace

import pytest

from leash_process import SPARE_VARIABLE
from leash_process.model import tag
from leash_process.model.activity import Activity
from leash_process.model.criteria import TreeCriteria
from leash_process.model.disposition import Disposition, DispositionKind
from leash_process.model.evidence import Evidence, MultiplexerUsage
from leash_process.model.identity import NULL_IDENTITY, Identity
from leash_process.model.membership import select_tree
from leash_process.model.policy import Policy
from leash_process.model.process import OpenFile, ProcessSnapshot, ProcessState
from leash_process.model.relations import Relations
from leash_process.model.report import Report
from leash_process.model.sockets import Socket
from support.process_tables import LEASE_ENVIRONMENT, make_process

NOW_TICKS = 100_000
TAG = tag.create_tag(bytes(7))
KEEPER = make_process(11, 1, 101)
IDLE = Activity(has_output=True)
SOCKETS = {
    "socket:x11": Socket(is_connected=True, peer="socket:xvfb", peer_address="/tmp/.X11-unix/X0"),
    "socket:listener": Socket(address="tcp:80", is_listening=True),
    "socket:accepted": Socket(address="tcp:80", is_connected=True, peer="socket:client"),
    "socket:outgoing": Socket(address="tcp:4000", is_connected=True, peer="socket:database"),
}


def make_member(pid, *targets, parent_pid=11, start_ticks=200, stdin="/dev/null", **fields):
    """`targets` are its open files. Sockets, and those prefixed with `>`, are writable."""
    open_files = {
        fd: OpenFile(target.lstrip(">"), is_writable=target.startswith((">", "socket")))
        for fd, target in enumerate([stdin, *targets])
    }
    return make_process(pid, parent_pid, start_ticks, open_files=open_files, **fields)


def get_spared_kinds(
    *members,
    spare=(),
    grace=None,
    teardown_boundary=NULL_IDENTITY,
    activity=IDLE,
    first_finish_ticks=0,
    agent_identities=frozenset(),
    last_connection_ticks=(),
    is_session_open=False,
    in_grace_period=False,
    searches_all_processes=False,
    ignored_peers=(),
    multiplexer_usage=(),
    **report_fields,
):
    """Add a keeper and an adapter to `members`, and return the spared ones' kinds by PID.

    `activity` is that of the job that begins with PID 20.
    """
    adapter = make_member(12, ">pipe:out", ">pipe:mcp", start_ticks=102, stdin="pipe:in")
    report = Report(
        keeper=KEEPER.identity,
        adapter=adapter.identity,
        stdin="pipe:in",
        stdout="pipe:out",
        **{"teardown_start_ticks": NOW_TICKS} | report_fields,
    )
    criteria = TreeCriteria(
        ids=("L", "G"),
        min_start_ticks=100,
        policy=Policy(grace, spare),
        teardown_boundary=teardown_boundary,
        agent_identities=agent_identities,
        first_finish_ticks=first_finish_ticks,
        report=report,
        wrapper_identities={KEEPER.identity},
        searches_all_processes=searches_all_processes,
        in_grace_period=in_grace_period,
    )
    snapshot = ProcessSnapshot([KEEPER, adapter, *members])
    relations = Relations(criteria, snapshot, {p.pid: p for p in (adapter, *members)}, SOCKETS)
    jobs = relations.group_jobs(relations.find_detached_processes())
    evidence = Evidence(
        jobs=[(job, activity if job[0].pid == 20 else IDLE) for job in jobs],
        last_connection_ticks=dict(last_connection_ticks),
        is_session_open=is_session_open,
        now_ticks=NOW_TICKS,
        sockets=SOCKETS,
        ignored_peers=set(ignored_peers),
        multiplexer_usage=dict(multiplexer_usage),
    )
    tree = select_tree(criteria, snapshot, [], lambda *_: evidence)
    return {pid: disposition.kind for pid, disposition in tree.spared_dispositions.items()}


def make_usage_options(name, session_count=1, was_attached=False):
    """Options in which PID 20 is a multiplexer with this usage."""
    usage = MultiplexerUsage(name=name, session_count=session_count, was_attached=was_attached)
    return {"multiplexer_usage": {20: usage}}


def make_previous_scan_options(kind, confirmed_ticks=0):
    """Options in which an earlier scan gave PID 20 this disposition."""
    disposition = Disposition(DispositionKind(kind), confirmed_ticks=confirmed_ticks)
    return {"dispositions": {Identity(20, 200): disposition}}


TMUX = make_member(20, name="tmux: server")
SERVER = make_member(20, "socket:listener", "socket:accepted")
BROWSER = make_member(20, "socket:x11")
PM2 = make_member(20, argv=["PM2 v7: God Daemon (/h)"])
TMUX_JOB = make_member(21, environment=LEASE_ENVIRONMENT | {"TMUX": "/tmp/tmux-0/default,20,0"})
SETGID_SCREEN = make_process(20, 1, 200, None, argv=["SCREEN"])
SCREEN_JOB = make_member(21, environment=LEASE_ENVIRONMENT | {"STY": "20.name"})
ANONYMOUS_DAEMON = make_member(21, environment={})
CLOSING = {"close_boundary": Identity(0, NOW_TICKS - 100)}
NEW_TICKS = NOW_TICKS - 50
LISTENER = make_member(20, "socket:listener")
BUSY = Activity(is_busy=True, has_output=True)
EXPIRED = make_previous_scan_options("needed", NOW_TICKS - 1100)
INHERITED = Disposition(DispositionKind.NEEDED, is_inherited=True, confirmed_ticks=1)
OLD_HELPER = {"dispositions": {Identity(21, 200): INHERITED}}
RUNNABLE = replace(IDLE, is_runnable=True)
SETTLED = {"only_spared_ticks": 500, "has_spared_permanently": True}

CASES = {
    # id: (members, options of get_spared_kinds, expected kinds)
    "named by --spare": ([make_member(20, name="vite")], {"spare": ["vite"]}, {20: "spared"}),
    "USER_SPARED tag": ([make_member(20, tag=TAG | tag.USER_SPARED)], {}, {20: "spared"}),
    "RULE_SPARED tag": ([make_member(20, tag=TAG | tag.RULE_SPARED)], {}, {20: "spared"}),
    "spare variable": ([make_member(20, environment={SPARE_VARIABLE: "L"})], {}, {20: "spared"}),
    "spare variable that the adapter inherited": (
        [make_member(20, environment={SPARE_VARIABLE: "K"})],
        {"inherited_variables": f"{SPARE_VARIABLE}=K"},
        {},
    ),
    "window and its subtree": (
        [BROWSER, make_member(21, parent_pid=20)],
        {},
        {20: "spared", 21: "spared"},
    ),
    "window with --spare none": ([BROWSER], {"spare": ["none"]}, {}),
    "window after close --spared": ([BROWSER], {"unspare_requested": True}, {}),
    "window on a display in the tree": ([BROWSER, make_member(21, "socket:xvfb")], {}, {}),
    "window of the agent": ([make_member(20, "socket:x11", stdin="pipe:in")], {}, {}),
    "window of an MCP server": ([make_member(20, "socket:x11", stdin="pipe:mcp")], {}, {}),
    "helper of a headless browser": (
        [
            make_member(20, argv=["x --headless=new"]),
            make_member(21, parent_pid=20),
            make_member(22, "socket:x11", parent_pid=21),
        ],
        {},
        {},
    ),
    "server with an external client": ([SERVER], {}, {20: "needed"}),
    "server whose worker has the client": (
        [make_member(20, "socket:listener"), make_member(21, "socket:accepted", parent_pid=20)],
        {},
        {20: "needed", 21: "needed"},
    ),
    "server whose client is ignored": ([SERVER], {"ignored_peers": ["socket:client"]}, {}),
    "server whose client is in the tree": ([SERVER, make_member(21, "socket:client")], {}, {}),
    "server unused for 9 s": (
        [make_member(20)],
        make_previous_scan_options("needed", NOW_TICKS - 900),
        {20: "needed"},
    ),
    "server unused for 11 s": (
        [make_member(20)],
        EXPIRED,
        {},
    ),
    "server that expires during a grace period": (
        [make_member(20)],
        make_previous_scan_options("needed", 1) | {"in_grace_period": True},
        {20: "needed"},
    ),
    "server whose client connected after SIGTERM": (
        [SERVER],
        make_previous_scan_options("ended"),
        {},
    ),
    "outgoing connection only": ([make_member(20, "socket:outgoing")], {}, {}),
    "default tmux": ([TMUX], make_usage_options("default"), {20: "spared"}),
    "attached tmux": ([TMUX], make_usage_options("team-1", was_attached=True), {20: "spared"}),
    "shared tmux": ([TMUX], make_usage_options("team", 2), {20: "spared"}),
    "tmux with a numbered name": ([TMUX], make_usage_options("team-1", 2), {}),
    "private tmux": ([TMUX], make_usage_options("team"), {}),
    "job of an exited default tmux": ([TMUX_JOB], {}, {21: "spared"}),
    "job with the Gateway's TMUX variable": (
        [TMUX_JOB],
        {"inherited_variables": f"TMUX={TMUX_JOB.environment['TMUX']}"},
        {},
    ),
    "job of a setgid screen": ([SETGID_SCREEN, SCREEN_JOB], {}, {21: "spared"}),
    "job of a setgid screen without STY": (
        [SETGID_SCREEN, SCREEN_JOB, make_member(22, parent_pid=20, tag=TAG)],
        {"tag": TAG, "searches_all_processes": True},
        {21: "spared", 22: "spared"},
    ),
    "job of a screen older than the lease": (
        [replace(SETGID_SCREEN, start_ticks=50), SCREEN_JOB],
        {},
        {},
    ),
    "anonymous daemon after an attach": (
        [TMUX, ANONYMOUS_DAEMON],
        make_usage_options("default", was_attached=True),
        {20: "spared", 21: "spared"},
    ),
    "anonymous daemon without an attach": (
        [TMUX, ANONYMOUS_DAEMON],
        make_usage_options("default"),
        {20: "spared"},
    ),
    "anonymous daemon beside a zombie private tmux": (
        [
            replace(TMUX, state=ProcessState.ZOMBIE),
            ANONYMOUS_DAEMON,
            make_member(22, environment=LEASE_ENVIRONMENT | {"TMUX": "/s,20,0"}),
        ],
        {},
        {},
    ),
    "pm2 with an external app": (
        [PM2, make_member(21, parent_pid=20, environment={})],
        {},
        {20: "needed", 21: "needed"},
    ),
    "pm2 with the session's app": ([PM2, make_member(21, parent_pid=20)], {}, {}),
    "reader of a spared process's output": (
        [make_member(20, "socket:x11", ">pipe:log"), make_member(21, stdin="pipe:log")],
        {},
        {20: "spared", 21: "spared"},
    ),
    "parent that reads a spared process's output": (
        [make_member(19, "pipe:log"), make_member(20, "socket:x11", ">pipe:log", parent_pid=19)],
        {},
        {20: "spared"},
    ),
    "orphan in a spared process's session": (
        [BROWSER, make_member(21, session_id=20)],
        {},
        {20: "spared", 21: "spared"},
    ),
    "parent whose death would kill a spared child": (
        [make_member(19), replace(BROWSER, parent_pid=19, may_die_with_parent=True)],
        {},
        {19: "spared", 20: "spared"},
    ),
    "late orphan": ([make_member(21, start_ticks=600)], SETTLED, {21: "spared"}),
    "late orphan with nothing spared": (
        [make_member(21, start_ticks=600)],
        {"only_spared_ticks": 500},
        {},
    ),
    "late child of a target": (
        [make_member(20), make_member(21, parent_pid=20, start_ticks=600)],
        SETTLED,
        {},
    ),
    "hook": ([make_member(20, start_ticks=NEW_TICKS)], CLOSING, {20: "finishing"}),
    "daemon older than the close": ([make_member(20, start_ticks=NOW_TICKS - 150)], CLOSING, {}),
    "hook that holds the session's stdout": (
        [make_member(20, ">pipe:out", start_ticks=NEW_TICKS)],
        CLOSING,
        {20: "finishing"},
    ),
    "hook that holds the session's stdout, with --grace": (
        [make_member(20, ">pipe:out", start_ticks=NEW_TICKS)],
        CLOSING | {"grace": 1},
        {},
    ),
    "hook whose stdin the agent feeds": (
        [make_member(20, parent_pid=12, stdin="pipe:mcp", start_ticks=NEW_TICKS)],
        CLOSING,
        {20: "finishing"},
    ),
    "agent that started after an early EOF": (
        [make_member(20, parent_pid=12, stdin="pipe:in", start_ticks=NEW_TICKS)],
        {"close_boundary": Identity(0, 50)},
        {},
    ),
    "hook started after SIGTERM": (
        [make_member(20, parent_pid=12, start_ticks=NOW_TICKS)],
        {"teardown_boundary": Identity(19, NOW_TICKS)},
        {20: "finishing"},
    ),
    "hook after its deadline": (
        [make_member(20, start_ticks=NEW_TICKS)],
        CLOSING | {"teardown_start_ticks": NOW_TICKS - 1000},
        {},
    ),
    "server with a connection 9 s ago": (
        [LISTENER],
        {"last_connection_ticks": {"tcp:80": NOW_TICKS - 900}},
        {20: "needed"},
    ),
    "server with a connection 11 s ago": (
        [LISTENER],
        {"last_connection_ticks": {"tcp:80": NOW_TICKS - 1100}},
        {},
    ),
    "busy job": ([make_member(20)], {"activity": BUSY}, {20: "needed"}),
    "busy job with its child and the writer of its input": (
        [
            make_member(20, stdin="pipe:data", session_id=5),
            make_member(21, parent_pid=20, session_id=5),
            make_member(22, ">pipe:data", session_id=5),
            make_member(23, session_id=5),
        ],
        {"activity": BUSY},
        {20: "needed", 21: "needed", 22: "needed"},
    ),
    "busy job with its database": (
        [
            make_member(20, "socket:client"),
            make_member(21, "socket:listener"),
            make_member(22, "socket:accepted", parent_pid=21),
        ],
        {"activity": BUSY},
        {20: "needed", 21: "needed", 22: "needed"},
    ),
    "hook of an agent whose adapter has exited": (
        [make_member(20), make_member(21, parent_pid=20, start_ticks=NEW_TICKS)],
        CLOSING | {"agent_identities": {Identity(20, 200)}},
        {21: "finishing"},
    ),
    "window of an agent whose stdin the adapter has closed": (
        [make_member(20, "socket:x11", stdin="pipe:closed", parent_pid=12, session_id=12)],
        {},
        {},
    ),
    "busy job that is attached": ([make_member(20, parent_pid=12)], {"activity": BUSY}, {}),
    "busy job that ignores SIGHUP": (
        [make_member(20, parent_pid=12, ignores_sighup=True)],
        {"activity": BUSY},
        {20: "needed"},
    ),
    "busy agent that is an orphan": ([make_member(20, stdin="pipe:in")], {"activity": BUSY}, {}),
    "busy daemon that has inherited stdin": (
        [make_member(20, ">/log", stdin="pipe:in")],
        {"activity": BUSY},
        {20: "needed"},
    ),
    "busy orphaned agent behind a relay": (
        [make_member(20, ">pipe:relay", stdin="pipe:in")],
        {"activity": BUSY},
        {},
    ),
    "busy orphaned agent that has moved its stdout": (
        [make_member(20, ">/log", ">pipe:out", stdin="pipe:in")],
        {"activity": BUSY},
        {},
    ),
    "busy job without output": ([make_member(20)], {"activity": Activity(is_busy=True)}, {}),
    "busy job that has written nothing for 10 min": (
        [make_member(20)],
        {"activity": BUSY, "teardown_start_ticks": NOW_TICKS - 60_000},
        {},
    ),
    "busy nohup job that has read its here-document": (
        [make_member(20, stdin="pipe:closed", session_id=12, ignores_sighup=True)],
        {"activity": BUSY},
        {20: "needed"},
    ),
    "new orphan beside a busy job": (
        [make_member(20), make_member(21, start_ticks=NOW_TICKS + 1)],
        {"activity": BUSY},
        {20: "needed", 21: "needed"},
    ),
    "old helper of a busy job": (
        [make_member(20), make_member(21)],
        OLD_HELPER | {"activity": BUSY},
        {20: "needed", 21: "needed"},
    ),
    "helper of a busy job that was first taken for a hook": (
        [make_member(20), make_member(21, start_ticks=600)],
        {"activity": BUSY, "first_finish_ticks": 500}
        | {"dispositions": {Identity(21, 600): Disposition(DispositionKind.FINISHING)}},
        {20: "needed", 21: "needed"},
    ),
    "retained job whose parent may forward SIGTERM": (
        [
            make_member(19, parent_pid=12, handles_sigterm=True),
            make_member(20, parent_pid=19, ignores_sighup=True),
        ],
        {"is_session_open": True},
        {19: "retained", 20: "retained"},
    ),
    "old helper of an idle job": ([make_member(20), make_member(21)], OLD_HELPER, {}),
    "server whose parent may forward SIGTERM": (
        [make_member(19, handles_sigterm=True), replace(SERVER, parent_pid=19)],
        {},
        {19: "needed", 20: "needed"},
    ),
    "server whose parent cannot forward SIGTERM": (
        [make_member(19), replace(SERVER, parent_pid=19)],
        {},
        {20: "needed"},
    ),
    "reader of a hook's output": (
        [make_member(20, ">pipe:log", start_ticks=NEW_TICKS), make_member(21, stdin="pipe:log")],
        CLOSING,
        {20: "finishing", 21: "finishing"},
    ),
    "front of a nested keeper": (
        [make_member(20, ">pipe:report", tag=TAG | tag.KEEPER), make_member(21, "pipe:report")],
        {},
        {20: "needed"},
    ),
    "late orphan whose tag has no role": ([make_member(21, start_ticks=600, tag=TAG)], SETTLED, {}),
    "busy job with --spare none": ([make_member(20)], {"activity": BUSY, "spare": ["none"]}, {}),
    "new job that is idle": ([make_member(20)], {"activity": IDLE}, {}),
    "new job that is runnable": ([make_member(20)], {"activity": RUNNABLE}, {20: "needed"}),
    "observed job that computes": (
        [make_member(20)],
        EXPIRED | {"activity": replace(IDLE, is_computing=True)},
        {20: "needed"},
    ),
    "observed server that computes": (
        [LISTENER],
        EXPIRED | {"activity": replace(IDLE, is_computing=True)},
        {},
    ),
    "observed server that is busy": ([LISTENER], EXPIRED | {"activity": BUSY}, {20: "needed"}),
    "job that was busy only before its keeper died": (
        [make_member(20)],
        EXPIRED | {"activity": replace(BUSY, is_first_sample=True)},
        {},
    ),
    "new job that has just written": (
        [make_member(20)],
        {"activity": replace(IDLE, last_write_ticks=NEW_TICKS)},
        {20: "needed"},
    ),
    "new server that has used the CPU and just written": (
        [LISTENER],
        {"activity": replace(BUSY, last_write_ticks=NEW_TICKS)},
        {},
    ),
    "observed job that only logs": (
        [make_member(20)],
        EXPIRED | {"activity": replace(IDLE, last_write_ticks=NEW_TICKS)},
        {},
    ),
    "suspended session": (
        [make_member(20), make_member(21, parent_pid=12)],
        {"is_session_open": True},
        {20: "retained"},
    ),
    "session that has closed": ([make_member(20)], make_previous_scan_options("retained", 1), {}),
    "nested keeper": (
        [make_member(20, tag=TAG | tag.KEEPER), make_member(21, parent_pid=20, stdin="pipe:in")],
        {},
        {20: "needed", 21: "needed"},
    ),
    "nested keeper that is stopped": (
        [make_member(20, tag=TAG | tag.KEEPER, state=ProcessState.STOPPED)],
        {},
        {},
    ),
    "daemon's child started during the close": (
        [make_member(20), make_member(21, parent_pid=20, start_ticks=NEW_TICKS)],
        CLOSING,
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tree_has_expected_dispositions(case):
    members, options, expected = CASES[case]
    assert get_spared_kinds(*members, **options) == expected
