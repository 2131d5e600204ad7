"""Starts proxies for which the test is both the client and the agent."""

from contextlib import ExitStack

import pytest

from support.remote_agent import Connection


@pytest.fixture
def connect():
    """A function that takes the arguments of `Connection`, and returns one."""
    with ExitStack() as stack:
        yield lambda *options, **keywords: stack.enter_context(Connection(*options, **keywords))
