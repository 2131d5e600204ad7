"""The time for which an agent is responsible."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class AgentClock:
    """A monotonic clock that is paused while the agent waits for its client."""

    def __init__(self) -> None:
        self._pause_count = 0
        self._pause_start_time = self._paused_seconds = 0.0
        self._running = asyncio.Event()
        self._running.set()

    def read_seconds(self) -> float:
        now = self._pause_start_time if self._pause_count else time.monotonic()
        return now - self._paused_seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        if not self._pause_count:
            self._pause_start_time = time.monotonic()
            self._running.clear()
        self._pause_count += 1
        try:
            yield
        finally:
            self._pause_count -= 1
            if not self._pause_count:
                self._paused_seconds += time.monotonic() - self._pause_start_time
                self._running.set()

    async def sleep_until(self, get_deadline: Callable[[], float]) -> None:
        """`get_deadline` returns a value of `read_seconds`, which may increase meanwhile."""
        while (remaining_seconds := get_deadline() - self.read_seconds()) > 0:
            await asyncio.sleep(remaining_seconds)
            await self._running.wait()
