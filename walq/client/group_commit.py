"""One commit for the jobs that many coroutines enqueue at once. Nothing waits for company: a lone job goes alone."""

import asyncio
import os
import threading

from ..errors import InvalidOption
from ..storage import Storage
from ..storage.records import NewJob
from .calls import Calls

_MAX_JOBS = 256
_MAX_ARGUMENTS = 65_536

_Answer = tuple[int, float] | Exception


def can_share(job: NewJob) -> bool:
    """Not a job that names parents, could wait for someone's unique key or is slow to write: the rest would suffer."""
    return not (job.unique or job.placement.after or len(job.args) > _MAX_ARGUMENTS)


class GroupCommit:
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

    def _store(self, storage: Storage) -> list[_Answer]:
        with self._lock:
            self._open = False
        self._waiting = [(job, answer) for job, answer in self._waiting if not answer.cancelled()]
        return _insert(storage, [job for job, _ in self._waiting]) if self._waiting else []

    def _answer(self, commit: asyncio.Future[list[_Answer]]) -> None:
        waiting, self._waiting = self._waiting, []
        error = commit.exception()
        for position, (_, answer) in enumerate(waiting):
            if answer.cancelled():
                continue
            if isinstance(outcome := error or commit.result()[position], BaseException):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)


def _insert(storage: Storage, jobs: list[NewJob]) -> list[_Answer]:
    """Only storage can tell that a job would mix ordered and unordered jobs. Halving finds it, and keeps the order."""
    try:
        inserted = storage.insert(jobs)
    except InvalidOption as refusal:
        if not (half := len(jobs) // 2):
            return [refusal]
        return _insert(storage, jobs[:half]) + _insert(storage, jobs[half:])
    except Exception as error:  # Not raised, since an earlier half may be stored.
        return [error] * len(jobs)
    return [(job_id, inserted.at) for job_id in inserted.ids]
