"""Giving their task's options to the jobs that were enqueued by name before any worker had published the task."""

from functools import lru_cache

from ..definitions.definition import Definition
from ..definitions.factory import JobFactory
from ..storage import WorkerStorage
from ..storage.records import JobRecord, NewJob
from ..storage.refusals import write_apart
from .policy import describe

_read_definition = lru_cache(64)(Definition.read)


def _placed(job: JobRecord, definition: str) -> NewJob | str:
    try:
        return JobFactory.place(_read_definition(definition), job)
    except Exception as error:  # It depends on nothing but the two rows, so it would fail again.
        return describe(error)[0]


def apply(storage: WorkerStorage) -> bool:
    """Place some of them. Returns whether there may be more."""
    if not (found := storage.unplaced()):
        return False
    counts: list[int] = []
    write_apart(
        [(job.id, _placed(job, definition)) for job, definition in found],
        lambda jobs: counts.append(storage.place(dict(jobs))),
        lambda job, error: counts.append(storage.place({job[0]: describe(error)[0]})),
    )
    return any(counts)
