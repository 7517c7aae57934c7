"""What a handler can know and do about the job that it is running."""

from __future__ import annotations

import math
import sys
import time
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import Any, Protocol, cast

import msgspec

from ..base.text import printable
from ..client import Client
from ..client.base import RunningJob, running
from ..client.job import Job, Progress, to_datetime
from ..errors import DatabaseBusy, InvalidOption, StorageError, WalqError
from ..options import Meta
from ..storage.records import Claimed, Selection

_PROGRESS_EVERY = 0.25


def _amount(value: float) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return value if type(value) is int and abs(value) < 2**63 else float(value)
    raise InvalidOption(f"progress: expected a finite number, not {value!r:.60}")


class Host(Protocol):
    client: Client
    stopping: bool


class CurrentJob(RunningJob):
    """For a batch task, this is the batch's first job."""

    _client: Client
    # Made once for every job, so all that is seldom used stays a class default.
    _interruption: str | None = None
    _batch: list[Claimed] | None = None
    _failed_items: dict[int, BaseException] | None = None
    _progress: str | None = None
    _progress_at = 0.0
    _committed = False
    _locked_out = False
    """It is waiting for the database, to begin its transaction."""
    _refusal: Exception | None = None
    """Why its result cannot be stored."""

    def __init__(self, host: Host, job: Claimed, token: int) -> None:
        self._host, self._client, self._job, self._token = host, host.client, job, token

    @property
    def id(self) -> int:
        return self._job.id

    @property
    def task(self) -> str:
        return self._job.task

    @property
    def queue(self) -> str:
        return self._job.queue

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return self._job.attempts + 1

    @property
    def scheduled_for(self) -> datetime:
        """When the job was first due: the same in every attempt."""
        return to_datetime(self._job.due if self._job.scheduled_for is None else self._job.scheduled_for)

    @property
    def headers(self) -> dict[str, str]:
        return Meta.read(self._job.meta).headers

    @property
    def parents(self) -> list[Job[Any]]:
        """The jobs named in `after`, by rising id."""
        return list(self._client._select(Selection(parents_of=self.id)))

    @property
    def stopping(self) -> bool:
        """Whether to wrap up: the worker is shutting down, or the job has timed out or was cancelled."""
        return self._host.stopping or self._interruption is not None

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Report progress. It is stored at most four times a second, and when the run ends."""
        self._progress = msgspec.json.encode(
            Progress(_amount(done), None if total is None else _amount(total), printable(str(note)[:1000]))
        ).decode()
        if self._connection is None and time.monotonic() > self._progress_at + _PROGRESS_EVERY:
            self._store_progress()

    def _store_progress(self) -> None:
        if self._progress is not None:
            with suppress(StorageError):
                self._client.storage.set_progress(self.id, self._token, self._progress)
            self._progress, self._progress_at = None, time.monotonic()

    def fail_item(self, index: int, error: BaseException) -> None:
        """In a batch task, fail one item as though it had raised `error`, and let the others complete."""
        if self._batch is None or not 0 <= index < len(self._batch) or not isinstance(error, BaseException):
            raise InvalidOption("fail_item takes the index of an item in a batch task's list, and an exception")
        self._failed_items = self._failed_items or {}
        self._failed_items[index] = error

    def transaction(self) -> Transaction:
        """A connection whose writes, the jobs enqueued meanwhile and this job's completion commit together."""
        if self._batch is not None:
            raise WalqError("a batch task cannot use transaction(), since its items succeed and fail apart")
        if self._connection is not None or self._committed:
            raise WalqError("a job has one transaction(), since committing it completes the job")
        return Transaction(self)


class Transaction:
    """Use with `with`, or in an async handler with `async with`."""

    _open: AbstractContextManager[Any]

    def __init__(self, job: CurrentJob) -> None:
        self._job = job

    def _begin(self, lock_timeout: float = 1.0) -> bool:
        self._open = self._job._client.storage.transaction(self._job.id, self._job._token, lock_timeout)
        self._job._locked_out = True
        try:
            self._job._connection = self._open.__enter__()
        except DatabaseBusy:
            if self._job.stopping:
                raise
            return False
        self._job._locked_out = False
        return True

    def __enter__(self) -> Any:
        if getattr(self._job, "coroutine", None) and sys.modules["asyncio"]._get_running_loop():
            raise WalqError("in an async handler, write `async with` before transaction()")
        while not self._begin():
            time.sleep(0.05)
        return self._job._connection

    def __exit__(self, *error: Any) -> None:
        self._job._connection = None
        self._open.__exit__(*error)
        self._job._committed = error[0] is None

    async def __aenter__(self) -> Any:
        import asyncio

        if not self._job._client.storage.remote:
            # On the loop, so that no neighbour runs, and blocks on the lock, between taking it and the block.
            while not self._begin(0.02):
                await asyncio.sleep(0.02)
            return self._job._connection

        def undo(begun: asyncio.Future[bool]) -> None:
            if not begun.cancelled() and not begun.exception() and begun.result():
                self.__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)

        while True:
            begun = asyncio.get_running_loop().run_in_executor(None, self._begin)
            try:
                if await asyncio.shield(begun):
                    return self._job._connection
            except asyncio.CancelledError:
                begun.add_done_callback(undo)
                raise
            await asyncio.sleep(0.05)

    async def __aexit__(self, *error: Any) -> None:
        # Not in the executor, whose threads may all be waiting for the lock that this releases.
        self.__exit__(*error)


def job_here() -> CurrentJob | None:
    return cast("CurrentJob | None", running.get())


def current_job() -> CurrentJob:
    """The job that is being run here."""
    if (job := job_here()) is None:
        raise WalqError("current_job() works only in a handler that a worker is running, not in a direct call")
    return job
