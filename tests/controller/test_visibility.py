"""Session visibility, as enforced by `can_see_session_row` and by the four `sessions_*` methods."""

import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leash_controller import (
    A2APolicy,
    Access,
    Controller,
    ControllerError,
    Row,
    can_see_session_row,
)
from support import build_agent_command

REQUESTER = "agent:main:main"
MODES = ("self", "tree", "agent", "all")
ROWS = {
    "self": Row(REQUESTER),
    "owned": Row("agent:main:subagent:1", parent_session_key=REQUESTER),
    "owned-cross": Row("agent:codex:acp:1", spawned_by=REQUESTER),
    "same": Row("agent:main:cron:1"),
    "cross": Row("agent:codex:acp:2", spawned_by="agent:codex:main"),
}
VISIBILITY_MATRIX = [
    # mode, agent-to-agent enabled, sandboxed, names of the visible ROWS
    ("self", False, False, "self"),
    ("self", True, False, "self"),
    ("tree", False, False, "self owned owned-cross"),
    ("tree", True, False, "self owned owned-cross"),
    ("agent", False, False, "self owned owned-cross same"),
    ("agent", True, False, "self owned owned-cross same"),
    ("all", False, False, "self owned owned-cross same"),
    ("all", True, False, "self owned owned-cross same cross"),
    *(("self", a2a, True, "self") for a2a in (False, True)),
    *((m, a2a, True, "self owned owned-cross") for m in MODES[1:] for a2a in (False, True)),
]


def get_allowed_keys(rows, access):
    return {row.key for row in rows if can_see_session_row(row, access).allowed}


async def find_visible_keys_per_method(controller, keys, access):
    """Return four sets: the `keys` that list, history, status and send expose to `access`."""
    listed_keys, cursor = set(), None
    while True:
        page = await controller.sessions_list(access, limit=2, cursor=cursor)
        listed_keys |= {row.key for row in page.sessions}
        if not (cursor := page.next_cursor):
            break

    async def is_visible(method, key, arguments):
        try:
            await method(key, access, *arguments)
        except ControllerError as error:
            assert error.kind in ("not_found", "not_running")
            return error.kind != "not_found"
        return True

    key_sets = [listed_keys]
    for method, *arguments in (
        [controller.sessions_history],
        [controller.sessions_status],
        [controller.sessions_send, "hi"],
    ):
        key_sets.append({key for key in keys if await is_visible(method, key, arguments)})
    return key_sets


@pytest.mark.posix_only("is platform-independent, so one run suffices")
async def test_visibility_matches_the_matrix():
    keys = [row.key for row in ROWS.values()]
    async with Controller() as controller:
        for row in ROWS.values():
            agent_id = row.key.split(":")[1]
            ownership = {"spawned_by": row.spawned_by, "parent_session_key": row.parent_session_key}
            await controller.ensure_session(row.key, agent_id, build_agent_command(), **ownership)
        for mode, a2a_enabled, sandboxed, visible_names in VISIBILITY_MATRIX:
            access = Access(REQUESTER, mode, A2APolicy(a2a_enabled), sandboxed)
            expected_keys = {ROWS[name].key for name in visible_names.split()}
            assert get_allowed_keys(ROWS.values(), access) == expected_keys, access
            key_sets = await find_visible_keys_per_method(controller, keys, access)
            assert key_sets == [expected_keys] * 4, access


@pytest.mark.parametrize(
    ("row", "access", "reason"),
    [
        (ROWS["owned"], Access(REQUESTER, "self"), "self_visibility_restricted"),
        (ROWS["same"], Access(REQUESTER), "tree_visibility_restricted"),
        (ROWS["cross"], Access(REQUESTER, "agent"), "cross_agent_visibility_restricted"),
        (ROWS["cross"], Access(REQUESTER, "all"), "agent_to_agent_disabled"),
        (
            Row("agent:main:subagent:incognito-1", spawned_by=REQUESTER),
            Access(REQUESTER, "all"),
            "incognito_session",
        ),
        (
            Row("main", "main", REQUESTER),
            Access(REQUESTER, "all"),
            "target_agent_ownership_unavailable",
        ),
        (Row("agent:a:b", spawned_by=""), Access(""), "target_agent_ownership_unavailable"),
        (
            Row("agent:main:x", agent_id="other"),
            Access(REQUESTER, "agent"),
            "cross_agent_visibility_restricted",
        ),
    ],
)
def test_denial_reports_its_reason(row, access, reason):
    decision = can_see_session_row(row, access)
    assert (decision.allowed, decision.reason) == (False, reason)


@pytest.mark.parametrize(
    ("patterns", "is_allowed"),
    [
        ((), True),
        (("*",), True),
        (("main", "codex"), True),
        (("M*N", "*DEX"), True),
        (("main",), False),
        (("main", "Codex"), False),
        (("",), False),
        (("main", "c?de*", "[c]ode*"), False),
    ],
)
def test_agent_to_agent_patterns_must_match_both_agents(patterns, is_allowed):
    access = Access(REQUESTER, "all", A2APolicy(True, patterns))
    decision = can_see_session_row(ROWS["cross"], access)
    assert decision.reason == ("agent_to_agent" if is_allowed else "agent_to_agent_not_allowed")


key_suffixes = st.sampled_from(["1", "2", "3", "subagent:incognito-1"])
session_keys = st.builds("agent:{}:{}".format, st.sampled_from("ab"), key_suffixes)
owner_keys = st.none() | st.just("") | session_keys
agent_ids = st.sampled_from([None, "a", "c"])
session_rows = st.builds(Row, session_keys, agent_ids, owner_keys, owner_keys, owner_keys)
pattern_tuples = st.lists(st.sampled_from(["a", "b", "*", ""])).map(tuple)
policies = st.builds(A2APolicy, st.booleans(), pattern_tuples)


@settings(max_examples=500)
@given(session_rows | st.builds(Row, st.text()), session_keys, policies, st.booleans())
def test_modes_are_monotonic_and_sandboxing_only_restricts(row, key, policy, sandboxed):
    allowed = [can_see_session_row(row, Access(key, x, policy, sandboxed)).allowed for x in MODES]
    unsandboxed = [can_see_session_row(row, Access(key, x, policy)).allowed for x in MODES]
    assert allowed == sorted(allowed)
    assert all(a <= b for a, b in zip(allowed, unsandboxed, strict=True))


@pytest.mark.slow
@pytest.mark.posix_only("is platform-independent, so one run suffices")
def test_list_history_status_and_send_expose_the_same_sessions(tmp_path):
    state_directories = (tmp_path / str(index) for index in itertools.count())

    async def compare_methods(rows, access):
        async with Controller(next(state_directories)) as controller:
            for row in rows:
                await controller.register_session(row)
            keys = [*(row.key for row in rows), "agent:a:absent"]
            key_sets = await find_visible_keys_per_method(controller, keys, access)
            assert key_sets == [get_allowed_keys(rows, access)] * 4

    @settings(max_examples=60)
    @given(
        st.lists(session_rows, unique_by=lambda row: row.key),
        st.builds(Access, session_keys, st.sampled_from(MODES), policies, st.booleans()),
    )
    def check_rows(rows, access):
        asyncio.run(compare_methods(rows, access))

    check_rows()


async def test_hidden_session_is_indistinguishable_from_a_missing_one():
    async with Controller() as controller:
        errors = []
        for _session_state in ("missing", "hidden"):
            with pytest.raises(ControllerError) as caught:
                await controller.sessions_status(ROWS["cross"].key, Access(REQUESTER))
            errors.append((caught.value.kind, str(caught.value), caught.value.details))
            await controller.register_session(ROWS["cross"])
    assert errors[0] == errors[1]
