"""Drains of work that is not one plain task. The loads are seeded, so every round gets the same jobs."""

import itertools
import random
from typing import Any

import walq

from . import applications
from .handlers import PAYLOAD, noop, sleep_10ms
from .measures import drain_filled
from .systems import Handler, Workers
from .systems.walq_sqlite import Walq
from .trial import Invalid, Trial

METHOD = (
    "The mix has 20 tasks on 3 queues, with 500 skewed tenants in groups of limit 2, two priorities, timeouts, rates "
    "that never bind and a batch task. The varied mix has 60 tasks of uneven popularity on 7 queues, with 5,000 "
    "tenants by Zipf's law, limits of 1, 5 and none, three priorities, a rate for each tenant that never binds, unique "
    "keys and small results. Beside either, the peer runs one plain task."
)


def _fill_mix(trial: Trial[Walq], handler: Handler, count: int) -> list[int]:
    """Returns the numbers of the jobs that neither a group nor a batch can hold back."""
    mix, chance, free = applications.mix(handler), random.Random(0), []
    tasks = [*mix.grouped, *mix.ungrouped]

    def prepare(number: int) -> walq.Prepared[Any]:
        index = chance.randrange(len(tasks) + 1)
        if index == len(tasks):
            return mix.batch.prepare(number)
        if index >= len(mix.grouped):
            free.append(number)
        return tasks[index].prepare(number, PAYLOAD, int(500 * chance.random() ** 2))

    trial.system.store(range(count), prepare)
    return free


def drain_mix(trial: Trial[Walq], processes: int, count: int) -> float:
    count = trial.scaled(count)
    _fill_mix(trial, noop, count)
    return drain_filled(trial, Workers(noop, processes, declare=applications.mix), count)


def busy_share(trial: Trial[Walq], processes: int, count: int) -> float:
    """Per cent of the workers' time that is spent in handlers, on the mix with jobs of 10 ms."""
    count = max(trial.scaled(count), 20 * processes)
    free = _fill_mix(trial, sleep_10ms, count)
    drain_filled(trial, Workers(sleep_10ms, processes, declare=applications.mix), count)
    starts, ends = trial.ledger.starts[:count], trial.ledger.times[:count]
    # Until `last`, a job that nothing holds back was waiting for every worker, so none had an excuse to be idle.
    first, last = min(starts), sorted(starts[number] for number in free)[-processes]
    busy = sum(min(end, last) - start for start, end in zip(starts, ends, strict=True) if start < last)
    return 100 * busy / (processes * (last - first))


def _by_zipf(chance: random.Random, choices: int, count: int) -> list[int]:
    return chance.choices(range(choices), [1 / rank for rank in range(1, choices + 1)], k=count)


def drain_varied(trial: Trial[Walq], count: int) -> float:
    count, tasks, chance = trial.scaled(count), applications.varied(noop), random.Random(0)
    chosen, tenants = _by_zipf(chance, len(tasks), count), _by_zipf(chance, 5000, count)
    trial.system.store(range(count), lambda number: tasks[chosen[number]].prepare(number, PAYLOAD, tenants[number]))
    return drain_filled(trial, Workers(noop, 2, declare=applications.varied), count)


def drain_names(trial: Trial[Walq], count: int, queues: int) -> float:
    """Each job's task and queue are drawn apart, so a task is not tied to one queue."""
    count, tasks, chance = trial.scaled(count), applications.named(noop), random.Random(0)

    def prepare(number: int) -> walq.Prepared[Any]:
        return chance.choice(tasks).using(queue=f"queue{chance.randrange(queues)}").prepare(number, PAYLOAD)

    trial.system.store(range(count), prepare)
    return drain_filled(trial, Workers(noop, 2, declare=applications.named), count)


def drain_ordered(trial: Trial[Walq], count: int, groups: int) -> float:
    count, groups = trial.scaled(count), trial.scaled(groups)
    trial.system.fill_each(noop, range(count), lambda number: {"group": f"g{number % groups}", "ordered": True})
    rate = drain_filled(trial, Workers(noop, 2), count)
    for group in range(groups):
        if any(earlier > later for earlier, later in itertools.pairwise(trial.ledger.times[group:count:groups])):
            raise Invalid(f"the jobs of group g{group} did not run in the order of their enqueues")
    return rate
