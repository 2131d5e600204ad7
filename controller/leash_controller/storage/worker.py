"""Asynchronous access to a SessionRepository."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate

from ..errors import ControllerError, ErrorKind, translate_store_errors
from .repository import SessionRepository


class RepositoryWorker:
    """Runs jobs on one thread and one database connection, in submission order."""

    def __init__(self, repository: SessionRepository) -> None:
        self._repository = repository
        self._executor = ThreadPoolExecutor(1, "acp-leash-store")
        self._executor.submit(time.monotonic)  # start the thread now, so no later submit can fail
        self._is_closed = False

    def submit_job[**P, T](
        self, job: Callable[Concatenate[SessionRepository, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Queue `job(repository, ...)` immediately, whether or not the result is awaited."""
        if self._is_closed:
            raise ControllerError(ErrorKind.NOT_RUNNING, "the controller is not open")
        submit_time = time.monotonic()

        def run_job() -> T:
            self._repository.queued_seconds = time.monotonic() - submit_time
            with translate_store_errors():
                return job(self._repository, *args, **kwargs)

        return asyncio.wrap_future(self._executor.submit(run_job))

    async def close(self) -> None:
        """Close the repository after the queued jobs."""
        closed = self.submit_job(SessionRepository.close)
        self._is_closed = True
        self._executor.shutdown(wait=False)
        await closed
