"""Housekeeping that time calls for: due jobs, schedules and retention."""

from .. import events, reports, schedules
from ..config import Config
from ..logs import log
from ..storage import Storage
from ..storage.records import FINISHED, ScheduleRecord
from . import late_options


def advance(storage: Storage) -> float | None:
    """Fire the due schedules and release the due jobs. Returns when there is next something to do."""
    if late_options.apply(storage):
        return storage.now()
    times = []
    if records := storage.schedules():
        workers = storage.workers()
        times = [_fire(storage, record) for record in records if reports.is_active(record, workers)]
    if (next_job := storage.advance()) is not None:
        times.append(next_job)
    return min(times, default=None)


def _fire(storage: Storage, record: ScheduleRecord) -> float:
    if record.next_at > (now := storage.now()):
        return record.next_at

    def unfinished(job_id: int) -> bool:
        return any(job.state not in FINISHED for job in storage.get([job_id]))

    jobs, skipped, next_at = schedules.plan(record, now, unfinished)
    if (inserted := storage.fire(record, next_at, jobs, skipped)) is None:
        return now  # Another keeper was first.
    if skipped:
        log.warning("schedule skipped: it is late, or its last run is unfinished", schedule=record.name, times=skipped)
    for position, job in enumerate(jobs):
        if position not in inserted.duplicates:
            events.emit(events.JobEnqueued(inserted.ids[position], job.placement.task, job.placement.queue))
    return next_at


def prune(storage: Storage, config: Config) -> bool:
    """One small step of retention. Returns whether there may be more."""
    keeps = {state: config.keep(state) for state in FINISHED}
    steps = [storage.prune(state, k.age, k.count) for state, k in keeps.items() if (k.age, k.count) != (None, None)]
    return any(steps)
