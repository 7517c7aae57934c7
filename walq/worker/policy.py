"""What each way of ending costs a job. Workers and keepers both decide here, and storage only records."""

import os
import random
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from ..base import tracebacks
from ..base.units import format_duration
from ..errors import Fatal, LeaseLost, Snooze
from ..options import Options
from ..storage.records import Failure, Held, Outcome, State

_BUSY_DELAY = 1.0
_MOST_BUSY = 5
_MOST_SUSPECTED = 10
_chance = random.SystemRandom().random


def describe(error: BaseException) -> tuple[str, str]:
    """The cause, and the traceback from where it leaves the worker's own code."""
    return tracebacks.describe(error, hidden=(os.path.dirname(__file__) + os.sep,))


def timeout_cause(options: Options) -> str:
    return f"timed out after {format_duration(options.timeout or 0)}"


def exit_cause(pid: int, exit_code: int) -> str:
    if exit_code >= 0:
        return f"worker {pid} exited with status {exit_code}"
    name = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
    return f"worker {pid} was killed by {name}"


def charged(job: int, token: int, started: float, failure: Failure, options: Options, fatal: bool = False) -> Outcome:
    """An exception or a timeout uses up an attempt."""
    state, due = State.FAILED, None
    if not fatal and failure.attempt < options.max_attempts:
        delay = options.backoff.delay(failure.attempt, _chance())
        state, due = State.SCHEDULED if delay else State.PENDING, failure.at + delay
    return Outcome(job, token, state, started, failure.at, due, failure=failure, attempted=True, suspect=False)


def unwrapped(error: BaseException) -> BaseException:
    """A task group wraps even a lone exception, which may be a Snooze or a Fatal."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def raised(
    job: int, token: int, attempt: int, started: float, now: float, error: BaseException, options: Options
) -> Outcome:
    """The handler raised. A snooze is free."""
    if isinstance(error, Snooze | LeaseLost):
        delay = error.seconds if isinstance(error, Snooze) else _BUSY_DELAY
        state = State.SCHEDULED if delay else State.PENDING
        return Outcome(job, token, state, started, now, now + delay, suspect=False)
    failure = Failure(now, attempt, "error", *describe(error))
    return charged(job, token, started, failure, options, isinstance(error, Fatal))


def excused_as_busy(charge: Outcome, earlier: Sequence[Failure]) -> Outcome:
    """A busy database is free too. A job that meets one in every run is holding the lock against itself, and pays."""
    assert charge.failure is not None
    if [failure.kind for failure in earlier[-_MOST_BUSY:]] == ["busy"] * _MOST_BUSY:
        return charge
    failure, due = replace(charge.failure, kind="busy"), charge.failure.at + _BUSY_DELAY
    return replace(charge, state=State.SCHEDULED, due=due, failure=failure, attempted=False)


def crashed(job: Held, started: float, now: float, cause: str, options: Options) -> Outcome:
    """The job is known to have been running, alone, when its worker died. It runs again at once, and alone."""
    state = State.FAILED if job.crashes + 1 >= options.max_crashes else State.PENDING
    failure = Failure(now, job.attempts + 1, "crash", cause)
    return Outcome(job.id, job.token, state, started, now, failure=failure, crashed=True, suspect=job.suspect or 1)


def suspected(job: Held, started: float) -> Outcome:
    """The job may have killed its worker. That is free, and it next runs alone to find out."""
    return Outcome(job.id, job.token, State.PENDING, started, suspect=job.suspect or 1)


def vanished(job: Held, now: float, cause: str, options: Options, alone: bool) -> Outcome:
    """The job's whole process tree died. A suspect that was `alone` there is charged, and any other job suspected more.

    Where no job can be given its tree, as among several in-process workers, that must still end.
    """
    if job.suspect and (alone or job.suspect >= _MOST_SUSPECTED):
        return crashed(job, job.started_at, now, cause, options)
    return replace(suspected(job, job.started_at), suspect=job.suspect + 1)


def refused(job: Held, outcome: Outcome, now: float, error: Exception) -> Outcome:
    """The database will never take this outcome."""
    cause = tracebacks.storable(f"the database refused to record the job as {outcome.state}: {error}")
    failure = Failure(now, job.attempts + 1, "error", cause)
    ran = outcome.started is not None
    return Outcome(job.id, job.token, State.FAILED, outcome.started, now, failure=failure, attempted=ran)
