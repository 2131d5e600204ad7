"""No message, whatever its size or content, makes a page of history unreadable."""

import json

import pytest

from leash_controller import Access, Controller
from leash_controller.acp.transport import MAX_MESSAGE_BYTES
from support import build_program_command
from support.gateway import Gateway, RpcError
from support.sessions import SESSION_KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),  # each test encodes and decodes hundreds of megabytes
    pytest.mark.posix_only("on Windows, the test's Gateway reads too slowly for such results"),
]
SELF_QUERY = {"sessionKey": SESSION_KEY, "requesterSessionKey": SESSION_KEY}
SHORT_PROMPT = json.dumps(["text", "ok", 1, 1])  # see `verbose_agent.py`


@pytest.fixture
def gateway(leash):
    """A Gateway whose session has had one short turn."""
    with Gateway(leash.state_directory) as gateway:
        gateway.ensure_session(SESSION_KEY, build_program_command("verbose_agent"))
        gateway.run_turn(SESSION_KEY, SHORT_PROMPT)
        yield gateway


def read_second_turn(gateway):
    """Run a third turn, page through the history, and return the second prompt and its reply."""
    gateway.run_turn(SESSION_KEY, SHORT_PROMPT)
    messages, before = [], None
    while page := gateway.call("sessions.history", before=before, **SELF_QUERY)["messages"]:
        messages[:0], before = page, page[0]["seq"]
    short_messages = [(x["text"], "truncated" in x) for x in messages[:2] + messages[4:]]
    assert short_messages == [(SHORT_PROMPT, False), ("ok", False)] * 2
    return messages[2:4]


def build_prompt(text_length, image_bytes, **image_fields):
    texts = [{"type": "text", "text": text} for text in (SHORT_PROMPT, "x" * text_length)]
    image = {"type": "image", "mimeType": "image/png", "data": "A" * image_bytes}
    return [*texts, image | image_fields]


def describe_text(text):
    """pytest would take minutes to compute the difference of two such strings."""
    return set(text), len(text)


@pytest.mark.parametrize(
    ("character", "length"),
    [("\x01", 12_000_000), ("😀", MAX_MESSAGE_BYTES // 4), ("x", MAX_MESSAGE_BYTES)],
    ids=["control characters", "64 MiB of astral characters", "64 MiB of ASCII"],
)
async def test_oversized_reply_is_truncated_by_serve_and_whole_in_python(
    gateway, character, length
):
    with pytest.raises(RpcError, match="64 MiB") as caught:
        gateway.run_turn(SESSION_KEY, json.dumps(["text", character, length // 2, 2]))
    assert caught.value.kind == "message_too_large"
    _, reply = read_second_turn(gateway)
    assert describe_text(reply["text"]) == ({character}, length // 2)
    assert (reply["truncated"], reply["stopReason"]) == (True, "end_turn")
    async with Controller() as controller:
        query = {"limit": 1, "before": reply["seq"] + 1}
        [message] = await controller.sessions_history(SESSION_KEY, Access(SESSION_KEY), **query)
    assert describe_text(message.text) == ({character}, length)


def test_oversized_tool_calls_are_truncated(gateway):
    gateway.run_turn(SESSION_KEY, json.dumps(["tool call", "\x01", 1000, 6000]))
    _, reply = read_second_turn(gateway)
    assert (reply["truncated"], len(reply["toolCalls"])) == (True, 3000)


def test_prompt_whose_text_and_blocks_do_not_fit_together_is_truncated(gateway):
    """The message has the text twice: in `text` and in `prompt`."""
    prompt = build_prompt(text_length=20_000_000, image_bytes=30_000_000)
    gateway.call("runTurn", sessionKey=SESSION_KEY, prompt=prompt)
    message, _ = read_second_turn(gateway)
    assert (message["truncated"], len(message["prompt"])) == (True, 1)
    assert len(message["text"]) == len(SHORT_PROMPT) + 1 + 20_000_000


def test_large_and_deeply_nested_prompt_that_fits_is_whole(gateway):
    meta = json.loads('{"a":' * 300 + "0" + "}" * 300)
    prompt = build_prompt(text_length=1, image_bytes=MAX_MESSAGE_BYTES - 5000, _meta=meta)
    gateway.call("runTurn", sessionKey=SESSION_KEY, prompt=prompt)
    message, _ = read_second_turn(gateway)
    is_whole = message["prompt"] == prompt
    assert is_whole and "truncated" not in message
