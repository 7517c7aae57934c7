"""What walq on PostgreSQL is compared with pgqueuer on, and the targets."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from . import far_server, measures, mixes
from .cases import BY_NAME, Case, Side, Target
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
_MIX = BY_NAME["mix-2"].walq
_AGAINST_ITSELF = ("names", "names-one-queue", "paused-queues", "paused-tasks", "spent-rate", "set-aside")


def _beside_plain(name: str, target: Target | None) -> Case:
    return replace(BY_NAME[name], target=target, other=_DRAIN)


def _far(measure: Callable[[Trial[Any]], float]) -> Side:
    return Side(partial(far_server.from_afar, measure=measure))


CASES = [
    Case("drain-2", "no-op jobs, 2 processes", "jobs/s", Target(2), _DRAIN, _DRAIN),
    Case("enqueue", "single enqueue", "jobs/s", Target(1), _ENQUEUE, Side(_awaited_singly)),
    Case("enqueue-many", "enqueue 1,000 at a time", "jobs/s", Target(1), Side(_bulk), Side(_bulk)),
    Case("latency", "enqueue to start, idle pool", "ms", Target(1, at_most=True), _LATENCY, _LATENCY),
    _beside_plain("mix-2", Target(1.2)),
    _beside_plain("mix-8", Target(1)),
    _beside_plain("mix-varied", Target(0.6)),  # Half of the mix's target, as on SQLite.
    _beside_plain("ordered", None),
    *(BY_NAME[name] for name in _AGAINST_ITSELF),
    Case(
        "far-mix",
        "1 ms away: the mix, 2 processes (alone: no delay)",
        "jobs/s",
        Target(0.5),
        _far(_MIX.measure),
        _MIX,
        against_itself=True,
        method=far_server.METHOD,
    ),
    Case(
        "far-busy",
        "1 ms away: time in handlers, the mix with 10 ms jobs, 32 processes",
        "%",
        Target(75, unit="%"),
        _far(partial(mixes.busy_share, processes=32, count=20_000)),
        None,
        method=far_server.METHOD,
    ),
]
