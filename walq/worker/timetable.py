"""Housekeeping that time calls for: due jobs, schedules and retention."""

from collections import deque

from .. import events, schedules
from ..config import Config
from ..logs import log
from ..storage import Storage
from ..storage.protocol import AT_ONCE
from ..storage.records import FINISHED, ScheduleRecord
from . import late_options
from .scoreboard import clock

_FIRING = 0.05
"""How long one look may fire schedules, since the keeper has leases to renew too."""
_REREAD = 60.0


class Timetable:
    """A declared schedule that no worker declares stays overdue, so the earliest of those are stepped over.

    They are read again when the workers change, and now and then in case one has been saved among them.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._to_fire: deque[ScheduleRecord] = deque()
        self._workers: set[int] = set()
        self._inactive_until = self._reread_at = 0.0

    def advance(self) -> float | None:
        """Fire some due schedules and release some due jobs. Returns when there is next something to do."""
        times = [AT_ONCE if late_options.apply(self._storage) else None, AT_ONCE if self._to_fire else self._read()]
        until = clock() + _FIRING
        while self._to_fire and clock() < until:
            times.append(_fire(self._storage, self._to_fire.popleft()))
        times += [AT_ONCE if self._to_fire else None, self._storage.advance()]
        return min((time for time in times if time is not None), default=None)

    def _read(self) -> float | None:
        """Find the schedules to fire. Returns the next time of the others."""
        storage = self._storage
        if self._inactive_until and (
            clock() > self._reread_at or storage.now() < self._inactive_until or storage.beats().keys() != self._workers
        ):
            self._inactive_until = 0.0
        due, next_at = storage.due_schedules(self._inactive_until)
        workers = storage.workers() if any(record.declared for record in due) else []
        declared = {name for worker in workers for name in worker.info.schedules}
        self._to_fire.extend(record for record in due if not record.declared or record.name in declared)
        if due and not self._to_fire:
            if not self._inactive_until:
                self._workers, self._reread_at = {worker.info.id for worker in workers}, clock() + _REREAD
            self._inactive_until = due[-1].next_at
        return next_at


def advance(storage: Storage) -> float | None:
    """One look, for a caller that is no keeper."""
    return Timetable(storage).advance()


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
