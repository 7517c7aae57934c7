"""How a call reaches the queue: through the caller's transaction if there is one, and off the event loop if need be."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from ..errors import JobNotFound
from ..storage import Storage
from ..storage.records import JobRecord
from .calls import Calls
from .frameworks import driver_connection, notice_django
from .frameworks.ambient import lock_holder, this_thread

R = TypeVar("R")


class BaseClient:
    """The part of a client that a job's snapshot needs, to read itself again."""

    def __init__(self, storage: Storage, connection: Any = None) -> None:
        self.storage, self._connection, self._calls = storage, connection, Calls()
        notice_django()

    def _open_connection(self) -> Any:
        """The connection of the transaction that the caller is in, if any."""
        if (job := running.get()) is not None and job.connection is not None:
            same_queue = self.storage.same_queue(job.client.storage)
            return job.connection if same_queue else self._connection
        if self._connection is None and this_thread.connections:
            return lock_holder(self.storage.location)
        return self._connection

    def _joined(self, connection: Any = None) -> Storage:
        """The storage, inside the caller's transaction if there is one."""
        if connection is None:
            connection = self._open_connection()
        return self.storage if connection is None else self.storage.on(driver_connection(connection))

    async def _off_loop(self, call: Callable[[], R]) -> R:
        import asyncio

        if self._open_connection() is not None:  # A connection serves one thread, and here need wait for no lock.
            return call()
        return await asyncio.wrap_future(self._calls.submit(call))

    def _record(self, job_id: int) -> JobRecord:
        with self._calls:
            for record in self._joined().get([job_id]):
                return record
        raise JobNotFound(job_id)


class RunningJob:
    """What a client must know of the job in whose handler it is called."""

    client: BaseClient
    """The worker's."""
    connection: Any = None
    """That of its transaction(), while it is open."""


running: ContextVar[RunningJob | None] = ContextVar("walq_job", default=None)
