"""Measurements of what only walq has, and the million jobs that some are made beside."""

import subprocess
import time

from .handlers import CAPACITY, PAYLOAD, noop, stall
from .measures import drain, drain_filled
from .systems import Workers, script
from .systems.walq_sqlite import Walq
from .trial import Invalid, Trial

MILLION = 1_000_000
_TWO = Workers(noop, 2)


def _bystanders(trial: Trial[Walq]) -> range:
    """Numbered apart from the timed jobs, so that the ledger shows any of them that runs."""
    return range(CAPACITY - trial.scaled(MILLION), CAPACITY)


def enqueue_many(trial: Trial[Walq], count: int) -> float:
    """Jobs a second in batches of 1,000, checking and encoding the arguments included."""
    count = trial.scaled(count)
    trial.system.fill(noop, range(1))  # Connects.
    start = time.monotonic()
    trial.system.fill(noop, range(count))
    seconds = time.monotonic() - start
    trial.check_unfinished(count + 1)
    return count / seconds


def drain_groups(trial: Trial[Walq], count: int, groups: int) -> float:
    count = trial.scaled(count)
    trial.system.fill_each(noop, range(count), lambda number: {"group": f"g{number % groups}", "group_limit": 1})
    return drain_filled(trial, _TWO, count)


def drain_unique(trial: Trial[Walq], count: int) -> float:
    count = trial.scaled(count)
    trial.system.fill_each(noop, range(count), lambda number: {"unique": f"key-{number}"})
    return drain_filled(trial, _TWO, count)


def stats(trial: Trial[Walq]) -> float:
    """Seconds that the whole `walq stats` command takes."""
    command = [script("walq"), "--config", trial.system.config(_TWO, "app_noop"), "stats"]
    start = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.monotonic() - start
    if done.returncode or str(trial.scaled(MILLION)) not in done.stdout.replace(",", ""):
        raise Invalid(f"walq stats did not count a million jobs\n{done.stdout}{done.stderr}")
    return seconds


def prune_stall(trial: Trial[Walq], count: int) -> float:
    """Milliseconds for the slowest of the enqueues made while retention deletes the finished jobs."""
    million_finished(trial, count)
    system, waits = trial.system, []
    system.more_config = "retention.completed.count = 0\n"
    store = system.enqueuer(noop, delay="1d")

    def enqueue_and_look() -> bool:
        start = time.monotonic()
        store(0, PAYLOAD)
        waits.append(time.monotonic() - start)
        return next(system.client.jobs()).state != "completed"

    with trial.start(_TWO) as running:
        running.until(enqueue_and_look)
    return 1000 * max(waits[1:], default=waits[0])


def million_pending(trial: Trial[Walq]) -> None:
    trial.system.fill(noop, _bystanders(trial))


def million_future(trial: Trial[Walq]) -> None:
    trial.system.fill(noop, _bystanders(trial), delay="1d", priority=10)


def million_paused(trial: Trial[Walq]) -> None:
    trial.system.client.pause(queue="paused")
    trial.system.fill(noop, _bystanders(trial), queue="paused")


def million_finished(trial: Trial[Walq], count: int = MILLION) -> None:
    trial.system.more_config = 'retention.completed.count = "unlimited"\n'
    drain(trial, _TWO, count)


def million_in_full_group(trial: Trial[Walq]) -> None:
    """A second supervisor, which knows no other task, runs the job that holds the group's only slot."""
    trial.system.enqueuer(stall, group="full")(0, PAYLOAD)
    holder = trial.stack.enter_context(trial.start(Workers(stall, 1)))
    holder.until(lambda: trial.ledger.all_ran(1))
    trial.system.fill(noop, _bystanders(trial), group="full")
