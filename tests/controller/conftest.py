"""Recorders for the controller's callbacks, and schema validation of what it sends to agents."""

import asyncio
import json

import pytest

from support.acp_schema import validate_message


@pytest.fixture(autouse=True)
def get_received_params(tmp_path, monkeypatch):
    """A function from a method to the params that mock agents received for it.

    At teardown, every received message is validated against the ACP schema.
    """

    def read_messages():
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]

    (path := tmp_path / "traffic").touch()
    monkeypatch.setenv("TRAFFIC", str(path))
    yield lambda method: [x["params"] for name, x in read_messages() if name == method]
    for method, message in read_messages():
        validate_message(method, message)


class UpdateRecorder:
    """An update handler that queues a label for each update."""

    def __init__(self):
        self._queue = asyncio.Queue()

    def __call__(self, session_key, update):
        self._queue.put_nowait(self.get_label(update))

    def get_label(self, update):
        return update["content"]["text"] if "content" in update else update["sessionUpdate"]

    async def read_until(self, text):
        """Return the queued labels up to and including `text`, waiting if necessary."""
        labels = [await self._queue.get()]
        while labels[-1] != text:
            labels.append(await self._queue.get())
        return labels


class EventRecorder(UpdateRecorder):
    """An event handler. Labels are event names; `received` has each event and its session key."""

    def __init__(self):
        super().__init__()
        self.received = []

    def __call__(self, session_key, event):
        self.received.append(event | {"key": session_key})
        super().__call__(session_key, event)

    def get_label(self, event):
        return event["event"]

    def get_session_keys(self, name):
        return [event["key"] for event in self.received if event["event"] == name]


@pytest.fixture(autouse=True)
def _assert_no_error_logged(caplog):
    yield
    assert not [x for x in caplog.get_records("call") if x.levelname == "ERROR"]


@pytest.fixture
def events():
    return EventRecorder()


@pytest.fixture
def updates():
    return UpdateRecorder()


@pytest.fixture
def get_received_methods(tmp_path, monkeypatch):
    """A function that returns the methods that mock agents received, in order."""
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    return lambda: (tmp_path / "journal").read_text().split()
