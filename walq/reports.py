"""What a client tells about the queue as a whole."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from .job import to_datetime
from .schedules import unpack
from .storage.records import Count, ScheduleRecord, State, WorkerRecord


class QueueStats(Struct):
    """`oldest_wait` is how many seconds the longest-waiting pending job has been due."""

    counts: dict[State, int]
    oldest_wait: float = 0.0
    paused: bool = False


class Stats(Struct, frozen=True):
    """`stats["pending"]` is short for `stats.counts["pending"]`, the total over all queues."""

    counts: dict[State, int]
    queues: dict[str, QueueStats]
    paused_tasks: list[str]

    def __getitem__(self, state: str) -> int:
        return self.counts[State(state)]


class Schedule(Struct, frozen=True):
    """A declared schedule is `active` only while a live worker declares it."""

    name: str
    task: str
    rule: str
    missed: str
    overlap: bool
    active: bool
    next_at: datetime | None
    last_at: datetime | None
    last_job: int | None
    skipped: int


def stats(counts: Iterable[Count], paused: Iterable[tuple[str, str]], now: float) -> Stats:
    queues: dict[str, QueueStats] = {}
    totals, paused_tasks = dict.fromkeys(State, 0), []

    def queue(name: str) -> QueueStats:
        return queues.setdefault(name, QueueStats(dict.fromkeys(State, 0)))

    for count in counts:
        totals[count.state] += count.jobs
        queue(count.queue).counts[count.state] = count.jobs
        if count.oldest is not None:
            queue(count.queue).oldest_wait = max(now - count.oldest, 0.0)
    for kind, name in paused:
        if kind == "queue":
            queue(name).paused = True
        else:
            paused_tasks.append(name)
    return Stats(totals, dict(sorted(queues.items())), paused_tasks)


def is_active(schedule: ScheduleRecord, workers: Iterable[WorkerRecord]) -> bool:
    return not schedule.declared or any(schedule.name in worker.info.schedules for worker in workers)


def schedule(record: ScheduleRecord, workers: Iterable[WorkerRecord]) -> Schedule:
    timing, action = unpack(record)
    active = is_active(record, workers)
    return Schedule(
        name=record.name,
        task=action.job.placement.task,
        rule=str(timing),
        missed=action.missed,
        overlap=action.overlap,
        active=active,
        next_at=to_datetime(record.next_at) if active else None,
        last_at=None if record.last_at is None else to_datetime(record.last_at),
        last_job=record.last_job,
        skipped=record.skipped,
    )
