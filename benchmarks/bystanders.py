"""Jobs and schedules that may not start, of many kinds at once, for a drain to be measured beside.

They are numbered apart from the timed jobs, so that the ledger shows any of them that runs.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import walq

from . import applications, measures
from .handlers import CAPACITY, PAYLOAD, noop
from .systems import Workers
from .systems.walq_sqlite import Walq, as_task
from .trial import Trial

METHOD = (
    "walq sets a job that may not start aside once, when a worker first meets it. So before the drains beside paused "
    "pairs, a spent rate or idle schedules, workers run until a job behind the others has run in each open queue and "
    "they are at rest. set-aside shows what that first meeting costs."
)
PAUSED_WORKERS = Workers(noop, 2, declare=applications.idle)
RATIONED_WORKERS = Workers(noop, 2, declare=applications.rationed)
PLAIN_WORKERS = Workers(noop, 2)

_QUEUES = 200


def _numbers(count: int) -> range:
    return range(CAPACITY - count, CAPACITY)


def _let_workers_meet_them(trial: Trial[Walq], workers: Workers, queues: Sequence[str] = ("default",)) -> None:
    """The low priority puts each probe behind everything else in its queue."""
    trial.ledger.clear()
    trial.system.fill_each(noop, range(len(queues)), lambda number: {"queue": queues[number], "priority": -1})
    with trial.start(workers) as running:
        running.until(lambda: trial.ledger.all_ran(len(queues)))
        running.until(lambda: measures.is_at_rest(running))
        running.stop()
    trial.check_ran(len(queues))


def _fill_pairs(trial: Trial[Walq], queues: list[str]) -> None:
    """One job for each pair of a queue and an idle task."""
    tasks = applications.idle(noop)

    def prepare(number: int) -> walq.Prepared[Any]:
        queue, task = divmod(number, len(tasks))
        return tasks[task].using(queue=queues[queue % len(queues)]).prepare(number, PAYLOAD)

    trial.system.store(_numbers(len(queues) * len(tasks)), prepare)


def paused_queues(trial: Trial[Walq]) -> None:
    queues = [f"queue{index}" for index in range(trial.scaled(_QUEUES))]
    _fill_pairs(trial, queues)
    for queue in queues:
        trial.system.client.pause(queue=queue)
    _let_workers_meet_them(trial, PAUSED_WORKERS)


def paused_tasks(trial: Trial[Walq]) -> None:
    """One of the queues is that of the timed jobs."""
    queues = ["default", *(f"queue{index}" for index in range(1, trial.scaled(_QUEUES)))]
    _fill_pairs(trial, queues)
    for task in applications.idle(noop):
        trial.system.client.pause(task=task)
    _let_workers_meet_them(trial, PAUSED_WORKERS, queues)


def spent_rate(trial: Trial[Walq]) -> None:
    task = applications.rationed(noop)
    trial.system.store(range(1), lambda number: task.prepare(number, PAYLOAD))
    measures.drain_filled(trial, RATIONED_WORKERS, 1)
    numbers = _numbers(trial.scaled(20_000))
    trial.system.store(numbers, lambda number: task.using(group=f"g{number}").prepare(number, PAYLOAD))
    _let_workers_meet_them(trial, RATIONED_WORKERS)


def idle_schedules(trial: Trial[Walq]) -> None:
    months_away = walq.Cron(f"0 0 1 {(datetime.now(UTC).month + 5) % 12 + 1} *")
    for number in _numbers(trial.scaled(10_000)):
        trial.system.client.schedule(f"schedule{number}", as_task(noop).prepare(number, PAYLOAD), months_away)
    queues = trial.scaled(2000)
    trial.system.fill_each(
        noop, _numbers(10 * queues), lambda number: {"queue": f"queue{number % queues}", "delay": "1d"}
    )
    _let_workers_meet_them(trial, PLAIN_WORKERS)


def first_meeting(trial: Trial[Walq], count: int) -> float:
    """Seconds from launching the workers until a job starts that is behind `count` jobs of a paused task."""
    count, task = trial.scaled(count), applications.idle(noop)[0]
    trial.system.store(_numbers(count), lambda number: task.prepare(number, PAYLOAD))
    trial.system.client.pause(task=task)  # Only now, so that the enqueues can do none of the work.
    trial.system.fill(noop, range(1))
    return measures.from_launch(trial, 1, PAUSED_WORKERS, others=count)
