"""One commit for the jobs that many coroutines enqueue at once. Nothing waits for company: a lone job goes alone."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from .calls import Calls
from .job import Job
from .storage import Storage
from .storage.records import Inserted, NewJob

if TYPE_CHECKING:
    from concurrent.futures import Future

Announce = Callable[[list[NewJob], Inserted], list[Job[Any]]]

_MAX_JOBS = 256
_MAX_ARGUMENTS = 65_536


def can_share(job: NewJob) -> bool:
    """Not a job that could be refused, wait for someone's unique key or be slow to write: the rest would suffer."""
    return not (job.unique or job.placement.after or len(job.args) > _MAX_ARGUMENTS)


class Gathering:
    """Every job asks for a thread, and a thread takes all that wait. A forked child leaves its parent's jobs alone."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._waiting: dict[int, deque[tuple[NewJob, Context, Future[Job[Any]]]]] = {}

    def add(self, job: NewJob, storage: Storage, announce: Announce) -> Future[Job[Any]]:
        from concurrent.futures import Future

        stored: Future[Job[Any]] = Future()
        with self._calls:
            self._waiting.setdefault(os.getpid(), deque()).append((job, copy_context(), stored))
        try:
            self._calls.submit(partial(self._store, storage, announce))
        except Exception:
            if stored.cancel():  # Or else an earlier job's thread has taken it.
                raise
        return stored

    def _store(self, storage: Storage, announce: Announce) -> None:
        waiting, taken = self._waiting[os.getpid()], []
        with suppress(IndexError):
            for _ in range(_MAX_JOBS):
                if (entry := waiting.popleft())[2].set_running_or_notify_cancel():
                    taken.append(entry)
        if not taken:
            return
        try:
            inserted = storage.insert([job for job, _, _ in taken])
            for (job, context, stored), job_id in zip(taken, inserted.ids, strict=True):
                stored.set_result(context.run(announce, [job], Inserted(inserted.at, [job_id]))[0])
        except BaseException as error:
            for _, _, stored in taken:
                if not stored.done():
                    stored.set_exception(error)
