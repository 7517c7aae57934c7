"""How long others wait when very many jobs change state at once."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import walq

from . import trickle
from .handlers import PAYLOAD, noop
from .systems import Workers
from .systems.walq_sqlite import Walq, as_task
from .trial import Invalid, Running, Trial

_TWO = Workers(noop, 2)
# The due time must be chosen before the jobs are stored. Storing is several times as fast as this.
_STORED_A_SECOND = 30_000


def _await_boot(trial: Trial[Walq], running: Running) -> None:
    """Runs job 0."""
    trial.system.fill(noop, range(1))
    running.until(lambda: trial.ledger.all_ran(1))


def urgent_lateness(trial: Trial[Walq], count: int) -> float:
    """Seconds by which a job of priority 9 is late, when `count` jobs that were enqueued before it fall due with it."""
    count = trial.scaled(count)
    urgent = count + 1
    with trial.start(_TWO) as running:
        _await_boot(trial, running)
        notice = 2 + count / _STORED_A_SECOND
        due, run_at = time.monotonic() + notice, datetime.fromtimestamp(time.time() + notice, UTC)
        trial.system.fill(noop, range(1, urgent), run_at=run_at)
        trial.system.enqueuer(noop, run_at=run_at, priority=9)(urgent, PAYLOAD)
        if time.monotonic() > due:
            raise Invalid(f"the jobs fell due before all were stored, which took over {notice:.0f} s")
        time.sleep(max(due - time.monotonic(), 0))
        running.until(lambda: trial.ledger.all_ran(urgent + 1))
        running.stop()
    trial.check_ran(urgent + 1)
    trial.check_unfinished(0)
    return trial.ledger.times[urgent] - due


def _none_blocked(client: walq.Client) -> bool:
    time.sleep(0.1)  # A look reads a page of jobs, and should take little of the CPU.
    return next(client.jobs(state="blocked", newest_first=True), None) is None


def _stall(trial: Trial[Walq], count: int, change: Callable[[walq.Job[None]], object], runs: bool) -> float:
    """Milliseconds for the slowest enqueue, from `change` of a parent until none of its dependents is blocked."""
    system, family = trial.system, 1 + trial.scaled(count)
    # Pruning has a case of its own.
    system.more_config = 'retention.completed.count = "unlimited"\nretention.cancelled.count = "unlimited"\n'
    parent = as_task(noop).using(client=system.client, delay="1d").enqueue(1, PAYLOAD)
    system.fill(noop, range(2, 1 + family), after=parent)
    ran = 1 + family if runs else 1
    with trial.start(_TWO) as running:
        _await_boot(trial, running)
        with trickle.producing(system.database) as enqueues:
            change(parent)
            running.until(lambda: _none_blocked(system.client))
        running.until(lambda: trial.ledger.all_ran(ran))
        running.stop()
    trial.check_ran(ran)
    cancelled = 0 if runs else family
    if (found := system.client.stats()["cancelled"]) != cancelled:
        raise Invalid(f"{found} jobs were cancelled, not {cancelled}")
    trial.check_unfinished(enqueues.stored + cancelled)
    return 1000 * enqueues.slowest


def release_stall(trial: Trial[Walq], count: int) -> float:
    return _stall(trial, count, lambda parent: trial.system.client.reschedule(parent, delay=0), runs=True)


def cancel_stall(trial: Trial[Walq], count: int) -> float:
    return _stall(trial, count, trial.system.client.cancel, runs=False)
