"""Housekeeping that time calls for: due jobs, schedules and retention."""

from collections import deque
from collections.abc import Callable
from functools import partial

from ... import events
from ...base.units import format_duration
from ...config import Config, schedules
from ...runtime.logs import log
from ...storage import KeeperStorage
from ...storage.protocol import AT_ONCE, CLOCK_SLACK
from ...storage.records import FINISHED, ScheduleRecord
from .. import late_options
from ..scoreboard import clock
from ..troubles import Troubles

_FIRE_FOR = 0.05
"""How long one look may fire schedules, since the keeper has leases to renew too."""
_REREAD = 60.0
_REPEATED = 3600.0
"""A cron rule sits out this much of time that it has been through already, so as to fire nothing twice."""


class Timetable:
    """A declared schedule that no worker declares stays overdue, so the earliest of those are stepped over.

    They are read again when the workers change, and now and then in case one has been saved among them.
    """

    def __init__(self, storage: KeeperStorage, troubles: Troubles | None = None) -> None:
        self._storage, self._troubles = storage, troubles or Troubles()
        self._to_check: deque[ScheduleRecord] = deque()
        self._to_fire: deque[ScheduleRecord] = deque()
        self._workers: set[int] = set()
        self._inactive_until = self._reread_at = 0.0

    def advance(self) -> float | None:
        """Fire some due schedules and release some due jobs. Returns when there is next something to do."""
        storage, attempt = self._storage, self._attempt
        times = [attempt("placing jobs", lambda: AT_ONCE if late_options.apply(storage) else None)]
        times.append(AT_ONCE if self._to_fire else attempt("reading the schedules", self._read))
        until = clock() + _FIRE_FOR
        for records, step in ((self._to_fire, _fire), (self._to_check, _bring_back)):
            while records and clock() < until:
                record = records.popleft()
                times.append(attempt(f"the schedule {record.name!r}", partial(step, storage, record)))
        times += [AT_ONCE if self._to_fire or self._to_check else None, storage.advance()]
        return min((time for time in times if time is not None), default=None)

    def _attempt(self, what: str, step: Callable[[], float | None]) -> float | None:
        done = self._troubles.attempt(what, lambda: [step()])
        return done[0] if done else self._storage.now() + self._troubles.pause

    def check_clock(self) -> None:
        """The clock may have been set back, so have `advance` look for schedules that it has left in the future."""
        now = self._storage.now()
        self._to_check = deque(record for record in self._storage.schedules() if record.next_at > now + CLOCK_SLACK)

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


def _bring_back(storage: KeeperStorage, record: ScheduleRecord) -> float | None:
    """Returns the schedule's next time if it has changed."""
    timing, now = schedules.unpack(record)[0], storage.now()
    next_at = timing.after(now, round(now, 6))  # An interval gets a new beat, so that no due time comes twice.
    if record.next_at <= next_at + CLOCK_SLACK:
        return None
    if timing.cron and timing.after(next_at + _REPEATED, next_at) >= record.next_at:
        wait = format_duration(round(record.next_at - now))
        log.warning("schedule waits, since the clock was set back", schedule=record.name, wait=wait)
        return None
    if storage.fire(record, next_at, [], 0) is not None:
        log.warning("schedule follows the clock, which was set back", schedule=record.name)
    return next_at


def _fire(storage: KeeperStorage, record: ScheduleRecord) -> float:
    if record.next_at > (now := storage.now()):
        return record.next_at
    if record.last_at is not None and record.next_at <= record.last_at <= now:
        # It was brought back, and the clock has come forward again over times that it has fired for.
        storage.fire(record, schedules.unpack(record)[0].after(record.last_at, record.last_at), [], 0)
        return now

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


def prune(storage: KeeperStorage, config: Config) -> bool:
    """One small step of retention. Returns whether there may be more."""
    keeps = {state: config.keep(state) for state in FINISHED}
    steps = [storage.prune(state, k.age, k.count) for state, k in keeps.items() if (k.age, k.count) != (None, None)]
    return any(steps)
