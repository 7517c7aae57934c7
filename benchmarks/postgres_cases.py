"""What walq on PostgreSQL is compared with pgqueuer on, and the targets."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import measures
from .cases import Case, Side, Target
from .handlers import noop
from .systems import Workers
from .trial import Trial


def _storing(trial: Trial[Any], store: Callable[[range], object], count: int) -> float:
    store(range(count, count + 1))  # Connects.
    start = time.monotonic()
    store(range(count))
    seconds = time.monotonic() - start
    trial.check_unfinished(count + 1)
    return count / seconds


def _bulk(trial: Trial[Any]) -> float:
    return _storing(trial, partial(trial.system.fill, noop), 50_000)


def _awaited_singly(trial: Trial[Any]) -> float:
    return _storing(trial, partial(trial.system.enqueue_each, noop), 5_000)


_DRAIN = Side(partial(measures.drain, workers=Workers(noop, 2), count=50_000))
_ENQUEUE = Side(partial(measures.enqueue, count=5_000))
_LATENCY = Side(partial(measures.latency, count=30))

CASES = [
    Case("drain-2", "no-op jobs, 2 processes", "jobs/s", Target(2), _DRAIN, _DRAIN),
    Case("enqueue", "single enqueue", "jobs/s", Target(1), _ENQUEUE, Side(_awaited_singly)),
    Case("enqueue-many", "enqueue 1,000 at a time", "jobs/s", Target(1), Side(_bulk), Side(_bulk)),
    Case("latency", "enqueue to start, idle pool", "ms", Target(1, at_most=True), _LATENCY, _LATENCY),
]
