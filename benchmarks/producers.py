"""Several processes that enqueue at once, one call and one commit for each job."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from typing import Any

from .handlers import PAYLOAD, noop
from .systems import System, Workers
from .trial import TIMEOUT, Invalid, Trial

_ready: Barrier


def _join(barrier: Barrier) -> None:
    global _ready
    _ready = barrier


def _produce(kind: type[System], folder: str, numbers: range) -> tuple[float, float]:
    store = kind(folder).enqueuer(noop)
    store(numbers[0], PAYLOAD)  # Connects.
    _ready.wait(TIMEOUT)
    start = time.monotonic()
    for number in numbers[1:]:
        store(number, PAYLOAD)
    return start, time.monotonic()


def _run(trial: Trial[Any], producers: int, numbers: range) -> tuple[float, float]:
    """When the first began and the last ended. Each stores one job before it begins."""
    fresh = multiprocessing.get_context("spawn")  # A fork would inherit connections, and miss a preloaded library.
    with ProcessPoolExecutor(producers, fresh, _join, (fresh.Barrier(producers),)) as pool:
        shares = [numbers[first::producers] for first in range(producers)]
        futures = [pool.submit(_produce, type(trial.system), str(trial.folder), share) for share in shares]
    if errors := [error for future in futures if (error := future.exception())]:
        raise Invalid(f"{len(errors)} of {producers} producers failed, the first with {errors[0]!r}")
    starts, ends = zip(*(future.result() for future in futures), strict=True)
    return min(starts), max(ends)


def enqueue(trial: Trial[Any], producers: int, count: int) -> float:
    """Jobs a second, over all the producers."""
    count = trial.scaled(count)
    trial.check_unfinished(0)  # Makes the tables, so that the producers do not race to.
    start, end = _run(trial, producers, range(count + producers))
    trial.check_unfinished(count + producers)
    return count / (end - start)


def beside_workers(trial: Trial[Any], producers: int, workers: Workers, count: int) -> float:
    """Jobs a second, from the first enqueue to the end of the last handler."""
    count = trial.scaled(count)
    total = 1 + producers + count
    trial.system.fill(noop, range(1))
    with trial.start(workers) as running:
        running.until(lambda: trial.ledger.all_ran(1))
        start, _ = _run(trial, producers, range(1, total))
        running.until(lambda: trial.ledger.all_ran(total))
        running.stop()
    trial.check_ran(total)
    trial.check_unfinished(0)
    return count / (max(trial.ledger.times[:total]) - start)
