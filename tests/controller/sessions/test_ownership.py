"""A key's owner changes only after a discard, so a new owner cannot read earlier messages."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from leash_controller import Access, Controller, ControllerError, Row
from leash_controller.storage import history
from support import build_agent_command
from support.sessions import SESSION_KEY, get_history_texts, raises_controller_error

MOCK_AGENT = build_agent_command()
ANN, BOB = "agent:ann:main", "agent:bob:main"
OWNERSHIP_FIELDS = "owner_session_key", "spawned_by", "parent_session_key"


@pytest.mark.parametrize(
    "change",
    [*({name: BOB} for name in OWNERSHIP_FIELDS), {"agent_id": "bob"}],
    ids=[*OWNERSHIP_FIELDS, "agent_id"],
)
async def test_new_owner_conflicts_until_the_session_is_discarded(leash, change):
    arguments = {"session_key": SESSION_KEY, "agent_id": "a", "command": MOCK_AGENT} | change
    async with Controller() as first, Controller() as second:
        await first.ensure_session(SESSION_KEY, "a", MOCK_AGENT, spawned_by=ANN)
        await first.run_turn(SESSION_KEY, "secret")
        for _session_state in ("running", "closed"):
            for controller in (first, second):
                with raises_controller_error("conflict"):
                    await controller.register_session(Row(SESSION_KEY, **change))
                with raises_controller_error("conflict"):
                    await controller.ensure_session(**arguments)
            await first.close_session(SESSION_KEY)
        assert len(leash.list_leases()) == 1
        await second.close_session(SESSION_KEY, discard_persistent_state=True)
        assert not (await second.ensure_session(**arguments)).resumed
        assert await get_history_texts(second) == []


async def test_register_session_merges_with_the_stored_ownership():
    async with Controller() as controller:
        await controller.register_session(Row(SESSION_KEY, spawned_by=ANN))
        row = await controller.register_session(Row(SESSION_KEY, parent_session_key=BOB))
        assert [getattr(row, name) for name in OWNERSHIP_FIELDS] == [ANN, ANN, BOB]


async def test_suspended_session_does_not_resume_after_its_owner_changes(events):
    async with Controller(idle_timeout=0, on_event=events) as first, Controller() as second:
        await first.ensure_session(SESSION_KEY, "a", MOCK_AGENT, spawned_by=ANN)
        await events.read_until("asleep")
        await second.close_session(SESSION_KEY, discard_persistent_state=True)
        await second.register_session(Row(SESSION_KEY, spawned_by=BOB))
        with raises_controller_error("not_running", "owner of .* changed"):
            await first.sessions_send(SESSION_KEY, Access(BOB), "what did Ann say?")
        with raises_controller_error("not_running", "discarded"):
            await first.sessions_send(SESSION_KEY, Access(ANN), "for Ann alone")
        assert await events.read_until("closed") == ["closed"]
        assert await get_history_texts(second) == []


# A step is (controller index, action, ownership fields).
steps = st.tuples(
    st.integers(0, 1),
    st.sampled_from(["ensure", "ensure", "register", "close", "discard"]),
    st.dictionaries(st.sampled_from(OWNERSHIP_FIELDS), st.sampled_from([ANN, BOB]), max_size=2),
)


@pytest.mark.slow
@pytest.mark.posix_only("takes minutes under Wine")
def test_requester_reads_only_messages_stored_while_it_was_an_owner(tmp_path, monkeypatch):
    """The steps of a batch run concurrently. The owners are recorded as each message is stored."""
    state_directories = (tmp_path / str(index) for index in itertools.count())
    message_numbers = itertools.count()
    owners_by_text, messages_read, save_entry = {}, [], history.save_entry

    def save_entry_and_record_owners(database, key, entry):
        query = f"SELECT {', '.join(OWNERSHIP_FIELDS)} FROM sessions WHERE key = ?"
        [row] = database.query(query, key)
        owners_by_text.setdefault(entry.message.text, tuple(row))
        save_entry(database, key, entry)

    monkeypatch.setattr(history, "save_entry", save_entry_and_record_owners)

    async def check_history(controller, requester_key):
        with suppress(ControllerError):
            for message in await controller.sessions_history(SESSION_KEY, Access(requester_key)):
                messages_read.append(message)
                assert not message.text or requester_key in owners_by_text[message.text]

    async def run_step(controller, action, ownership):
        try:
            if action == "ensure":
                await controller.ensure_session(SESSION_KEY, "a", MOCK_AGENT, **ownership)
                await controller.run_turn(SESSION_KEY, f"message{next(message_numbers)}")
            elif action == "register":
                await controller.register_session(Row(SESSION_KEY, **ownership))
            else:
                discard = action == "discard"
                await controller.close_session(SESSION_KEY, discard_persistent_state=discard)
        except ControllerError as error:
            assert error.kind in ("conflict", "key_in_use", "not_running")
        await asyncio.gather(check_history(controller, ANN), check_history(controller, BOB))

    async def run_batches(batches):
        directory = next(state_directories)
        async with Controller(directory) as first, Controller(directory) as second:
            controllers = first, second
            for batch in batches:
                await asyncio.gather(*(run_step(controllers[i], *step) for i, *step in batch))

    @settings(max_examples=40)
    @given(st.lists(st.lists(steps, min_size=1, max_size=3), min_size=3, max_size=8))
    @example([[(0, "ensure", {"spawned_by": ANN})], [(1, "register", {"parent_session_key": BOB})]])
    def check_batches(batches):
        asyncio.run(run_batches(batches))

    check_batches()
    assert len(messages_read) > 50
