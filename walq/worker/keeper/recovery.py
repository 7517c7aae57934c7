"""Outcomes that a keeper decides for a worker: one that is held up, one that died, or one whose lease expired."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import DecodeError

from ...definitions.definition import Definition
from ...errors import InvalidOption
from ...options import Meta, Options
from ...runtime.logs import log
from ...storage import KeeperStorage
from ...storage.protocol import DataRefused
from ...storage.records import Failure, Held, Outcome, Report, State, WorkerRecord
from .. import policy
from ..refused import record_apart
from ..scoreboard import DONE, HELD, MARGIN, RECORDING, RUNNING, START_SOON, Cell, Killed, Slot, clock


def _completed(cell: Cell, results: Mapping[int, str], epoch: float) -> Outcome:
    times = (cell.started + epoch, cell.finished + epoch)
    return Outcome(cell.id, cell.token, State.COMPLETED, *times, result=results.get(cell.id))


def overtaken(slot: Slot, epoch: float) -> list[Outcome]:
    """For a live worker: the jobs that can no longer start there, and those that it finished a while ago."""
    now = clock()  # Before the cells: see the scoreboard.
    cells, results = slot.snapshot()
    late = [Outcome(c.id, c.token, State.PENDING) for c in cells if c.state == HELD and now > c.start_by + MARGIN]
    return late + [_completed(c, results, epoch) for c in cells if c.state == DONE and now > c.finished + START_SOON]


def _options(job: Held, catalog: Mapping[str, str]) -> Options:
    options = Options()
    with suppress(InvalidOption, DecodeError):  # The worker that next takes a job with unreadable options fails it.
        options = Definition.read(stored).options if (stored := catalog.get(job.task)) else options
        options = Meta.read(job.meta).over(options)
    return options


def _evict(storage: KeeperStorage, worker: int, beat: int | None, outcomes: Sequence[Outcome], lost: bool) -> bool:
    try:
        return storage.evict(worker, beat, outcomes, lost) is not None
    except DataRefused:
        record_apart(storage, worker, Report(outcomes=list(outcomes), unseen=True))
        return storage.evict(worker, None, [], lost) is not None


def record_dead(storage: KeeperStorage, slot: Slot, kill_grace: float) -> None:
    """Exactly, from its slot: finished jobs complete, the guilty job is charged, and the rest go back."""
    cells, results = slot.snapshot()
    now = storage.now()
    epoch = now - clock()
    outcomes = [_completed(cell, results, epoch) for cell in cells if cell.state == DONE]
    running = {(cell.id, cell.token): cell for cell in cells if cell.state == RUNNING and cell.started}
    # With no handler running, it may be an outcome that killed the worker as it was being stored.
    recording = not running and not slot.killed
    if recording:
        running = {(cell.id, cell.token): cell for cell in cells if cell.state == RECORDING and cell.started}
    held = [job for job in storage.held(slot.worker) if (job.id, job.token) in running] if running else []
    catalog = storage.catalog() if held else {}
    for job in held:
        cell, options = running[job.id, job.token], _options(job, catalog)
        started = cell.started + epoch
        overdue = slot.killed == Killed.OVERDUE and 0 < cell.deadline <= slot.killed_at - kill_grace
        if overdue and len(running) > 1 and 0 < slot.turned_at < cell.deadline:
            outcomes.append(policy.suspected(job, started))  # The worker froze, and any of its jobs may have done it.
        elif overdue:
            cause = f"{policy.timeout_cause(options)}, and its worker was killed"
            failure = Failure(now, job.attempts + 1, "timeout", cause)
            outcomes.append(policy.charged(job.id, job.token, started, failure, options))
        elif slot.killed == Killed.FROZEN:
            outcomes.append(policy.suspected(job, started))  # Alone, it has no dispatcher writing beside it.
        elif slot.killed == Killed.STOPPED and job.suspect and len(running) == 1:
            cause = f"worker {slot.pid} was stopped, and was killed for not going on"
            outcomes.append(policy.crashed(job, started, now, cause, options))
        elif slot.killed == Killed.STOPPED:
            outcomes.append(policy.suspected(job, started))  # A job can stop its own worker, as by reading a terminal.
        elif slot.killed:
            outcomes.append(Outcome(job.id, job.token, State.PENDING, started))
        elif len(running) == 1 and (job.suspect or not recording):
            cause = policy.exit_cause(slot.pid, slot.exit_code)
            outcomes.append(policy.crashed(job, started, now, cause, options))
        else:
            outcomes.append(policy.suspected(job, started))
    decided = {outcome.id for outcome in outcomes}
    outcomes += [
        Outcome(cell.id, cell.token, State.PENDING, cell.started + epoch)
        for cell in cells
        if cell.state == RECORDING and cell.started and cell.id not in decided
    ]
    lost = slot.killed != Killed.SHUTDOWN and bool(slot.exit_code or running)
    _evict(storage, slot.worker, None, outcomes, lost)


def expire(storage: KeeperStorage, worker: WorkerRecord, alone: bool) -> None:
    """With no slot to tell what ran, every job is a suspect. `alone` says that no other worker of its tree held any."""
    info, now = worker.info, storage.now()
    cause = f"worker {info.pid} on {info.host} vanished, and its lease expired"
    catalog = storage.catalog() if (held := storage.held(info.id)) else {}
    outcomes = [policy.vanished(job, now, cause, _options(job, catalog), alone) for job in held]
    if _evict(storage, info.id, worker.beat, outcomes, lost=True):
        log.warning("lease expired", worker_pid=info.pid, host=info.host, jobs=len(held))
