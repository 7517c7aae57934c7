"""A prometheus-client collector. Every value is read from the database, so any process reports the whole queue."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ..client import Client
from ..client.default import get_client
from ..definitions.definition import Definition
from ..errors import WalqError
from ..extras import require
from ..runtime.logs import Trouble
from ..storage import Storage
from ..storage.records import DURATIONS, Count, GroupRecord, RunStats, ScheduleRecord, State, WorkerInfo

with require("prometheus"):
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString

__all__ = ["QueueCollector"]

_RUNS = ("completed", "failed", "retried", "snoozed", "crashed")
_OUTCOMES = (*_RUNS, "cancelled", "expired")
"""Most cancelled and all expired jobs never ran, so they are counted and not timed."""
_ALL_TIME = 2**31 - 1


class _Reading(NamedTuple):
    now: float = 0.0
    counts: Sequence[Count] = ()
    tallies: Sequence[RunStats] = ()
    workers: Sequence[WorkerInfo] = ()
    paused: Sequence[tuple[str, str]] = ()
    tasks: Sequence[Definition] = ()
    stopped: Sequence[GroupRecord] = ()
    schedules: Sequence[ScheduleRecord] = ()


class QueueCollector(Collector):
    """Register this with any registry. Without a `client`, it reads the default one at each scrape."""

    def __init__(self, client: Client | None = None) -> None:
        self._client: Client | None = getattr(client, "sync", client)
        self._trouble = Trouble("reading metrics")

    def describe(self) -> list[Metric]:
        """The names alone, so that registering needs no database."""
        return [_up(False), *_families(_Reading())]

    def collect(self) -> list[Metric]:
        try:
            reading = _read((self._client or get_client()).storage)
        except WalqError as error:
            # Zeros would read as an empty queue and as counter resets, and raising would fail the whole scrape.
            self._trouble.failed(error)
            return [_up(False)]
        self._trouble.ended()
        return [_up(True), *_families(reading)]


def _read(storage: Storage) -> _Reading:
    counts, tallies, workers, now = storage.counts(), storage.run_stats(0, _ALL_TIME), storage.workers(), storage.now()
    # With no keeper left to expire them, the workers of a dead tree stay registered.
    living = [worker.info for worker in workers if now < worker.seen_at + worker.info.lease]
    tasks = [Definition.read(stored) for stored in storage.catalog().values()]
    return _Reading(
        now, counts, tallies, living, storage.paused(), tasks, storage.stopped_groups(), storage.schedules()
    )


def _up(up: bool) -> Metric:
    return GaugeMetricFamily("walq_up", "Whether the queue's database could be read.", up)


def _families(reading: _Reading) -> Iterator[Metric]:
    yield from _queues(reading)
    yield from _tasks([tally for tally in reading.tallies if tally.outcome in _OUTCOMES], reading.tasks)
    workers = GaugeMetricFamily("walq_workers", "Workers whose lease is being renewed.", labels=["pool"])
    for pool, number in sorted(Counter(worker.pool for worker in reading.workers).items()):
        workers.add_metric([pool], number)
    yield workers
    lost = sum(tally.runs for tally in reading.tallies if tally.outcome == "worker_lost")
    yield CounterMetricFamily("walq_workers_lost", "Workers that died, were killed or lost their lease.", lost)
    skipped = CounterMetricFamily("walq_schedule_skips", "Due times that got no job.", labels=["schedule"])
    for schedule in reading.schedules:
        if schedule.declared or schedule.skipped:  # An application may add one for each of its users.
            skipped.add_metric([schedule.name], schedule.skipped)
    yield skipped


def _queues(reading: _Reading) -> list[Metric]:
    jobs = GaugeMetricFamily("walq_jobs", "Jobs stored now.", labels=["queue", "state"])
    age = GaugeMetricFamily(
        "walq_oldest_pending_age_seconds", "How long the oldest pending job has been due.", labels=["queue"]
    )
    paused = GaugeMetricFamily("walq_queue_paused", "Whether the queue is paused.", labels=["queue"])
    served = GaugeMetricFamily("walq_queue_workers", "Workers that serve the queue.", labels=["queue"])
    stopped = GaugeMetricFamily(
        "walq_stopped_groups", "Ordered groups whose first job has failed or expired.", labels=["queue"]
    )
    stopped_in = Counter(group.queue for group in reading.stopped)
    counts = {(count.queue, count.state): count for count in reading.counts}
    paused_queues = {name for kind, name in reading.paused if kind == "queue"}
    # A queue that has emptied keeps its series, at zero.
    queues = {queue for queue, _ in counts} | {tally.queue for tally in reading.tallies if tally.queue}
    for queue in sorted(queues.union(paused_queues, *(worker.queues for worker in reading.workers))):
        for state in State:
            count = counts.get((queue, state)) or Count(queue, state, 0)
            jobs.add_metric([queue, state.value], count.jobs)
            if state == State.PENDING:
                age.add_metric([queue], 0 if count.oldest is None else max(reading.now - count.oldest, 0))
        paused.add_metric([queue], queue in paused_queues)
        served.add_metric([queue], sum(not worker.queues or queue in worker.queues for worker in reading.workers))
        stopped.add_metric([queue], stopped_in[queue])
    return [jobs, age, paused, served, stopped]


def _tasks(tallies: Sequence[RunStats], known: Sequence[Definition]) -> list[Metric]:
    labels = ["queue", "task"]
    outcomes = CounterMetricFamily("walq_outcomes", "Jobs and runs that ended, by how.", labels=[*labels, "outcome"])
    durations = HistogramMetricFamily("walq_run_duration_seconds", "How long runs took.", labels=labels)
    waits = CounterMetricFamily("walq_wait_seconds", "Time from being due to starting, over all runs.", labels=labels)
    by_task: defaultdict[tuple[str, str], list[RunStats]] = defaultdict(list)
    # Each outcome of each known task starts at zero, or increase() would miss its first failure.
    by_task.update({(task.options.queue, task.name): [] for task in known})
    for tally in tallies:
        by_task[tally.queue, tally.task].append(tally)
    for key, own in sorted(by_task.items()):
        for outcome in _OUTCOMES:
            outcomes.add_metric([*key, outcome], sum(tally.runs for tally in own if tally.outcome == outcome))
        runs = [tally for tally in own if tally.outcome in _RUNS]
        within = accumulate(sum(t.runs for t in runs if t.bucket == bucket) for bucket in range(len(DURATIONS)))
        buckets = [(floatToGoString(bound), number) for bound, number in zip(DURATIONS, within, strict=True)]  # type: ignore[no-untyped-call]
        durations.add_metric(key, buckets, _total([tally.ran for tally in runs]))
        waits.add_metric(key, _total([tally.waited for tally in runs]))
    return [outcomes, durations, waits]


def _total(seconds: Sequence[float]) -> float:
    """Compaction adds the same floats in another order, and Prometheus takes the slightest fall for a reset."""
    return round(sum(seconds), 3)
