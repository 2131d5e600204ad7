"""`close_session(cascade=True)` closes every session that a key owns, children first."""

import asyncio

import pytest

from leash_controller import Access, Controller, Row
from leash_launcher.store.database import Database
from support import build_agent_command
from support.sessions import raises_controller_error

MOCK_AGENT = build_agent_command()
ROOT_KEY, UNRELATED_KEY = "agent:a:main", "agent:b:main"


def make_key(name):
    return f"agent:a:acp:{name}"


async def test_cascade_closes_children_first_and_traverses_registered_rows(events):
    child, registered, descendant, unrelated = map(make_key, range(4))
    async with Controller(on_event=events, close_timeout=60) as controller:
        await controller.ensure_session(child, "a", MOCK_AGENT, spawned_by=ROOT_KEY)
        await controller.register_session(Row(registered, parent_session_key=child))
        await controller.ensure_session(descendant, "a", MOCK_AGENT, owner_session_key=registered)
        handle = await controller.ensure_session(
            unrelated, "a", MOCK_AGENT, spawned_by=UNRELATED_KEY
        )
        root = await controller.close_session(ROOT_KEY, cascade=True, discard_persistent_state=True)
        assert [(result.session_key, result.state) for result in [*root.children, root]] == [
            (descendant, "closed"),
            (registered, None),
            (child, "closed"),
            (ROOT_KEY, None),
        ]
        assert events.get_session_keys("closed") == [descendant, child]
        assert await controller.ensure_session(unrelated, "a", MOCK_AGENT) == handle
        page = await controller.sessions_list(Access(ROOT_KEY, "agent"))
        assert [row.key for row in page.sessions] == [unrelated]


async def test_cascade_that_discards_rewrites_the_store_once(leash, monkeypatch):
    statements, query = [], Database.query

    def record_statement(database, sql, *parameters):
        statements.append(sql)
        return query(database, sql, *parameters)

    async with Controller() as controller:
        for key in map(make_key, range(3)):
            await controller.ensure_session(key, "a", MOCK_AGENT, spawned_by=ROOT_KEY)
            await controller.run_turn(key, "confidential")
        monkeypatch.setattr(Database, "query", record_statement)
        await controller.close_session(ROOT_KEY, cascade=True, discard_persistent_state=True)
        assert statements.count("VACUUM") == 1
        for path in leash.state_directory.glob("sessions.db*"):
            assert path.name.endswith("-shm") or b"confidential" not in path.read_bytes()


async def test_close_without_cascade_leaves_children_running():
    async with Controller() as controller:
        await controller.ensure_session(make_key(1), "a", MOCK_AGENT, spawned_by=ROOT_KEY)
        assert (await controller.close_session(ROOT_KEY)).children == []
        assert (await controller.run_turn(make_key(1), "hi")).text == "hi"


async def test_concurrent_cascades_terminate_on_an_ownership_cycle(leash):
    async with Controller() as controller:
        for index in range(3):
            owner_key = make_key((index + 1) % 3)
            await controller.ensure_session(make_key(index), "a", MOCK_AGENT, spawned_by=owner_key)
        results = await asyncio.gather(
            *(controller.close_session(make_key(index), cascade=True) for index in (0, 1))
        )
        assert [len(result.children) for result in results] == [2, 2]
        assert leash.run_json("ps") == []


async def test_cascade_terminates_a_child_during_its_handshake(process_monitor):
    unresponsive_command = process_monitor.build_tree_command("exit-on-term")
    async with Controller() as controller:
        ensure_task = asyncio.create_task(
            controller.ensure_session(make_key(1), "a", unresponsive_command, spawned_by=ROOT_KEY)
        )
        adapter = await asyncio.to_thread(process_monitor.accept_process)
        await controller.close_session(ROOT_KEY, cascade=True)
        assert adapter.wait_for_termination(0)
        with raises_controller_error("not_running"):
            await ensure_task


async def test_cascade_reports_and_skips_a_child_of_another_controller():
    async with Controller() as first, Controller() as second:
        await first.ensure_session(make_key(1), "a", MOCK_AGENT, spawned_by=ROOT_KEY)
        await second.ensure_session(make_key(2), "a", MOCK_AGENT, spawned_by=ROOT_KEY)
        with raises_controller_error("key_in_use", make_key(2)):
            await first.close_session(ROOT_KEY, cascade=True)
        assert (await first.sessions_status(make_key(1), Access(ROOT_KEY))).lease.state == "closed"
        assert (await second.run_turn(make_key(2), "hi")).text == "hi"


@pytest.mark.slow
@pytest.mark.posix_only("takes minutes under Wine")
async def test_cascade_closes_100_sessions_on_three_levels_that_ignore_sigterm(leash):
    command = build_agent_command("ignore-term")
    owner_keys = [
        *[ROOT_KEY] * 4,
        *(make_key(index % 4) for index in range(16)),
        *(make_key(4 + index % 16) for index in range(80)),
    ]
    async with Controller(close_timeout=0.2, grace=0.1) as controller:
        await asyncio.gather(
            *(
                controller.ensure_session(make_key(index), "a", command, spawned_by=owner_key)
                for index, owner_key in enumerate(owner_keys)
            )
        )
        result = await controller.close_session(ROOT_KEY, cascade=True)
        assert [child.state for child in result.children] == ["closed"] * 100
        assert leash.run_json("ps") == []
