"""One commit for the jobs that many coroutines enqueue at once. Nothing waits for company: a lone job goes alone."""

from __future__ import annotations

import asyncio
import os
import threading

from .calls import Calls
from .storage import Storage
from .storage.records import Inserted, NewJob

_MAX_JOBS = 256
_MAX_ARGUMENTS = 65_536


def can_share(job: NewJob) -> bool:
    """Not a job that could be refused, wait for someone's unique key or be slow to write: the rest would suffer."""
    return not (job.unique or job.placement.after or len(job.args) > _MAX_ARGUMENTS)


class Gathering:
    """The jobs of one commit, each answered with its id and time. Others may join until a thread has come for them."""

    def __init__(self, job: NewJob, calls: Calls, storage: Storage) -> None:
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        self._lock, self._open = threading.Lock(), True
        self.first: asyncio.Future[tuple[int, float]] = self._loop.create_future()
        self._waiting = [(job, self.first)]
        asyncio.wrap_future(calls.submit(lambda: self._store(storage))).add_done_callback(self._answer)

    def join(self, job: NewJob) -> asyncio.Future[tuple[int, float]] | None:
        if self._loop is not asyncio.get_running_loop() or self._pid != os.getpid():
            return None
        with self._lock:
            if not self._open or len(self._waiting) == _MAX_JOBS:
                return None
            self._waiting.append((job, answer := self._loop.create_future()))
        return answer

    def _store(self, storage: Storage) -> Inserted:
        with self._lock:
            self._open = False
        self._waiting = [(job, answer) for job, answer in self._waiting if not answer.cancelled()]
        return storage.insert([job for job, _ in self._waiting]) if self._waiting else Inserted(0.0, [])

    def _answer(self, commit: asyncio.Future[Inserted]) -> None:
        waiting, self._waiting = self._waiting, []
        error = commit.exception()
        for position, (_, answer) in enumerate(waiting):
            if answer.cancelled():
                continue
            if error:
                answer.set_exception(error)
            else:
                answer.set_result((commit.result().ids[position], commit.result().at))
