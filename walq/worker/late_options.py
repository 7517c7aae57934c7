"""Giving their task's options to the jobs that were enqueued by name before any worker had published the task."""

from ..catalog import Definition, Recipe
from ..errors import InvalidOption
from ..storage import Storage
from ..storage.records import JobRecord, NewJob


def _placed(job: JobRecord, task: Definition) -> NewJob | str:
    try:
        return Recipe.place(task, job)
    except InvalidOption as error:
        return f"InvalidOption: {error}"


def apply(storage: Storage) -> bool:
    """Place some of them. Returns whether there may be more."""
    if not (found := storage.unplaced()):
        return False
    tasks = {stored: Definition.read(stored) for stored in {stored for _, stored in found}}
    return bool(storage.place({job.id: _placed(job, tasks[stored]) for job, stored in found}))
