"""One commit for the jobs that many coroutines enqueue at once. Nothing waits for company: a lone job goes alone."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from .calls import Calls
from .job import Job
from .storage import Storage
from .storage.records import Inserted, NewJob

Announce = Callable[[list[NewJob], Inserted], list[Job[Any]]]
_Stored = list[tuple["asyncio.Future[Job[Any]]", Job[Any]]]

_MAX_JOBS = 256
_MAX_ARGUMENTS = 65_536


def can_share(job: NewJob) -> bool:
    """Not a job that could be refused, wait for someone's unique key or be slow to write: the rest would suffer."""
    return not (job.unique or job.placement.after or len(job.args) > _MAX_ARGUMENTS)


class Gathering:
    """The jobs of one commit. Others on the same event loop may join until a thread has come for them."""

    def __init__(self, job: NewJob, calls: Calls, storage: Storage, announce: Announce) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock, self._open = threading.Lock(), True
        self.first: asyncio.Future[Job[Any]] = self._loop.create_future()
        self._waiting = [(job, copy_context(), self.first)]
        asyncio.wrap_future(calls.submit(lambda: self._store(storage, announce))).add_done_callback(self._answer)

    def join(self, job: NewJob) -> "asyncio.Future[Job[Any]] | None":
        if self._loop is not asyncio.get_running_loop():
            return None
        with self._lock:
            if not self._open or len(self._waiting) == _MAX_JOBS:
                return None
            self._waiting.append((job, copy_context(), answer := self._loop.create_future()))
        return answer

    def _store(self, storage: Storage, announce: Announce) -> _Stored:
        with self._lock:
            self._open = False
        if not (wanted := [entry for entry in self._waiting if not entry[2].cancelled()]):
            return []
        inserted = storage.insert([job for job, _, _ in wanted])
        return [
            (answer, context.run(announce, [job], Inserted(inserted.at, [job_id]))[0])
            for (job, context, answer), job_id in zip(wanted, inserted.ids, strict=True)
        ]

    def _answer(self, commit: "asyncio.Future[_Stored]") -> None:
        waiting, self._waiting = self._waiting, []
        if error := commit.exception():
            for _, _, answer in waiting:
                if not answer.cancelled():
                    answer.set_exception(error)
            return
        for answer, job in commit.result():
            if not answer.cancelled():
                answer.set_result(job)
