"""Helpers for asyncio tasks and threads."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from leash_process import LeashError

from .errors import ControllerError, ErrorKind, translate_store_errors

type TaskSet = set[asyncio.Task[Any]]

_log = logging.getLogger(__name__)
_background_tasks: TaskSet = set()


async def call_handler(handler: Callable[..., Any], *arguments: object) -> Any:
    """Call a function that may or may not be async."""
    result = handler(*arguments)
    return await result if inspect.isawaitable(result) else result


async def wait_with_timeout(awaitable: Awaitable[Any], timeout_seconds: float) -> bool:
    """Return whether `awaitable` completed in time. If not, it is cancelled."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await awaitable
        return True
    return False


async def wait_for_first(*awaitables: Awaitable[Any]) -> None:
    """Wait until one completes, cancel the others, and propagate its exception."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future in futures:
            future.cancel()
    for future in done:
        future.result()


async def wait_for_all(
    futures: Iterable[asyncio.Future[Any]], timeout_seconds: float | None = None
) -> None:
    """Wait until all are done. Never cancels them, and does not propagate their exceptions."""
    if pending := [future for future in futures if not future.done()]:
        await asyncio.wait(pending, timeout=timeout_seconds)


def spawn_task[T](
    coroutine: Coroutine[Any, Any, T], task_set: TaskSet = _background_tasks, is_eager: bool = False
) -> asyncio.Task[T]:
    """Start a task that `task_set` references until it is done, even if nothing awaits it.

    With `is_eager`, it runs until it first blocks before this returns.
    """

    def on_done(task: asyncio.Task[T]) -> None:
        task_set.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, LeashError | OSError):  # awaiters handle these
            _log.error("unexpected exception in a controller task", exc_info=error)

    task = asyncio.create_task(coroutine, eager_start=is_eager or None)
    task_set.add(task)
    task.add_done_callback(on_done)
    return task


class ThreadRunner:
    """Runs blocking functions, each on a new thread, at most `max_threads` at a time.

    A shared ThreadPoolExecutor will not do: if it cannot start a thread, `submit` raises but the
    job stays queued and runs later.
    """

    def __init__(self, max_threads: int) -> None:
        self._semaphore = asyncio.Semaphore(max_threads)
        self._tasks: TaskSet = set()

    async def run_job[**P, T](self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A job that has started runs to completion, even if the caller is cancelled."""
        await self._semaphore.acquire()
        executor = ThreadPoolExecutor(1, "acp-leash")
        try:
            future = executor.submit(translate_store_errors()(job), *args, **kwargs)
        except RuntimeError as error:
            self._semaphore.release()
            raise ControllerError(ErrorKind.OVERLOADED, f"{error}; try again later") from None
        finally:
            executor.shutdown(wait=False)
        task = spawn_task(self._release_after(asyncio.wrap_future(future)), self._tasks)
        return await asyncio.shield(task)

    async def wait_for_jobs(self) -> None:
        await wait_for_all(self._tasks)

    async def _release_after[T](self, future: asyncio.Future[T]) -> T:
        try:
            return await future
        finally:
            self._semaphore.release()
