"""Events for failures, sent once storage has accepted them."""

from .. import events
from ..logs import log
from ..storage.records import Outcome, State


def announce(outcome: Outcome, state: State | None, task: str, queue: str) -> None:
    """`state` is where the job ended up, or None if the token was stale."""
    if (failure := outcome.failure) is None:
        return
    what = (outcome.id, task, queue, failure.attempt, failure.cause, failure.traceback)
    if state == State.FAILED:
        events.emit(events.JobFailed(*what))
    elif state in (State.PENDING, State.SCHEDULED):
        events.emit(events.JobRetrying(*what, round((outcome.due or failure.at) - failure.at, 3)))
    elif state == State.COMPLETED:
        log.warning("job completed with its transaction, and then went wrong", job_id=outcome.id, cause=failure.cause)
