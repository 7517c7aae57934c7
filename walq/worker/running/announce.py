"""Telling the application of failures and expiries: those of this worker's runs, and those that no worker saw."""

from collections.abc import Iterable

from ... import events
from ...errors import StorageError
from ...runtime.logs import log, log_event
from ...storage import Storage
from ...storage.records import Notice, Outcome, State
from ..scoreboard import Board


def _notice(outcome: Outcome, state: State, task: str, queue: str) -> Notice | None:
    if (failure := outcome.failure) is None:
        return Notice(outcome.id, task, queue, state) if state == State.EXPIRED else None
    delay = (outcome.due or failure.at) - failure.at
    return Notice(outcome.id, task, queue, state, failure.attempt, failure.cause, delay, failure.traceback)


def _event(notice: Notice) -> events.JobEvent | None:
    job, failure = (notice.job, notice.task, notice.queue), (notice.attempt, notice.cause, notice.traceback)
    if notice.state == State.FAILED:
        return events.JobFailed(*job, *failure)
    if notice.state in (State.PENDING, State.SCHEDULED):
        return events.JobRetrying(*job, *failure, round(notice.delay, 3))
    return events.JobExpired(*job) if notice.state == State.EXPIRED else None


def _log(notice: Notice, error: BaseException | None = None) -> None:
    if event := _event(notice):
        log_event(event, error)
    elif notice.state == State.COMPLETED:
        log.warning("job completed with its transaction, and then went wrong", job_id=notice.job, cause=notice.cause)


def log_outcome(outcome: Outcome, state: State, task: str, queue: str, error: BaseException | None) -> None:
    """Called as the run ends, so that log handlers get the live exception, in the job's own context.

    Keeping the exception until the commit would keep whatever locks its frames hold.
    """
    if notice := _notice(outcome, state, task, queue):
        _log(notice, error)


def announce(outcome: Outcome, state: State | None, task: str, queue: str) -> None:
    """Called once storage has answered. `state` is where the job ended up, or None if the token was stale."""
    if state and (notice := _notice(outcome, state, task, queue)) and (event := _event(notice)):
        events.emit(event)


class Notices:
    """A keeper runs none of the application's code, so what it decides reaches listeners and log handlers from here."""

    def __init__(self, storage: Storage, board: Board, tasks: Iterable[str]) -> None:
        self._storage, self._board, self._tasks = storage, board, list(tasks)

    def take(self, lock_timeout: float) -> list[Notice]:
        self._board.notices = False
        try:
            found = self._storage.take_notices(self._tasks, lock_timeout) if self._storage.has_notices() else []
        except (StorageError, ExceptionGroup):  # The keeper calls again, and a claim reports the trouble.
            return []
        if found:
            self._board.notices = True  # There may be more.
        return found

    @staticmethod
    def deliver(notices: Iterable[Notice]) -> None:
        for notice in notices:
            _log(notice)
            if event := _event(notice):
                events.emit(event)
