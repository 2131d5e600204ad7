"""The FIFO queue of one session's pending calls to the caller's handlers."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ..concurrency import spawn_task

type Callback = Callable[[], Awaitable[object] | None]


@dataclass(slots=True)
class _Delivery:
    callback: Callback
    size_bytes: int


_log = logging.getLogger(__name__)
_current_delivery: ContextVar[_Delivery | None] = ContextVar("current_delivery", default=None)


class Outbox:
    """Callbacks run one at a time in a separate task, so they may call the controller."""

    def __init__(self, session_key: str) -> None:
        self.backlog_bytes = 0
        self.progressed = asyncio.Event()
        """Set whenever `backlog_bytes` falls. A producer waits on it to apply backpressure."""
        self._session_key = session_key
        self._queue: deque[_Delivery] = deque()

    def enqueue_callback(self, callback: Callback, size_bytes: int = 0) -> None:
        if not self._queue:
            spawn_task(self._run_callbacks())
        self._queue.append(_Delivery(callback, size_bytes))
        self.backlog_bytes += size_bytes

    async def wait_until_drained(self) -> None:
        """Wait for the callbacks that are queued now, but not for later ones."""
        if self._queue:
            drained = asyncio.Event()
            self.enqueue_callback(drained.set)
            await drained.wait()

    def unblock_if_reentrant(self) -> None:
        """If called from a callback, let later callbacks run without waiting for it.

        Otherwise a handler that awaits a call on its own session would deadlock.
        """
        if self._dequeue_delivery(_current_delivery.get()) and self._queue:
            spawn_task(self._run_callbacks())

    async def _run_callbacks(self) -> None:
        while self._queue:
            _current_delivery.set(delivery := self._queue[0])
            try:
                if (result := delivery.callback()) is not None and isinstance(result, Awaitable):
                    await result
            except Exception:
                _log.exception("%s: a handler raised an exception", self._session_key)
            except asyncio.CancelledError:  # raised by the handler, unless the loop is closing
                self.unblock_if_reentrant()
                raise
            if not self._dequeue_delivery(delivery):
                return

    def _dequeue_delivery(self, delivery: _Delivery | None) -> bool:
        """Return False, and do nothing, if `delivery` is not at the head of the queue."""
        if not self._queue or self._queue[0] is not delivery:
            return False
        self.backlog_bytes -= self._queue.popleft().size_bytes
        self.progressed.set()
        return True
