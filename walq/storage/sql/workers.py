"""The workers' rows, which are their leases, and the catalog of tasks that they publish."""

from collections.abc import Mapping, Sequence
from itertools import starmap

import msgspec

from ..protocol import CLOCK_STEP, KEEPER
from ..records import Held, Outcome, State, WorkerInfo, WorkerRecord
from . import parking
from .database import Session
from .outcomes import RUNNING, record
from .run_stats import RunCounter

_USUAL_LEASE = 30.0
_read_info = msgspec.json.Decoder(WorkerInfo).decode


def register(session: Session, worker: WorkerInfo, boot: float, tasks: Mapping[str, str], now: float) -> None:
    session.run(
        """INSERT INTO walq_workers (id, beat, seen_at, keeper, info) VALUES (:id, 0, :now, 0, :info)
        ON CONFLICT (id) DO UPDATE SET beat = walq_workers.beat + 1, info = excluded.info""",
        id=worker.id,
        now=now,
        info=msgspec.json.encode(worker).decode(),
    )
    published = "SELECT name, definition FROM walq_tasks WHERE name IN :names"
    before: dict[str, str] = dict(session.rows(published, names=list(tasks)))
    session.many(
        """INSERT INTO walq_tasks AS t (name, boot, definition) VALUES (?, ?, ?) ON CONFLICT (name)
        DO UPDATE SET boot = excluded.boot, definition = excluded.definition
        WHERE t.boot < excluded.boot OR t.boot > ?""",
        [(name, boot, definition, now + CLOCK_STEP) for name, definition in sorted(tasks.items())],
    )
    # New code may bring a task that nobody knew, or a higher rate.
    if changed := [name for name, definition in tasks.items() if before.get(name) != definition]:
        parking.reopen_tasks(session, changed)
    session.to_notify.add(KEEPER)


def update(session: Session, worker: WorkerInfo) -> None:
    info = msgspec.json.encode(worker).decode()
    session.run("UPDATE walq_workers SET info = :info WHERE id = :id", id=worker.id, info=info)


def heartbeat(session: Session, workers: Sequence[int], keeper_pid: int, trouble: str, now: float) -> None:
    sql = "UPDATE walq_workers SET beat = beat + 1, seen_at = :now, keeper = :pid, trouble = :trouble WHERE id IN :ids"
    session.run(sql, ids=workers, now=now, pid=keeper_pid, trouble=trouble)


def _info(worker: int, stored: str) -> WorkerInfo:
    try:
        return _read_info(stored)
    except msgspec.DecodeError:  # Its lease can still be renewed and expired.
        return WorkerInfo(worker, _USUAL_LEASE, host="unknown")


def workers(session: Session) -> list[WorkerRecord]:
    rows = session.rows("SELECT id, info, beat, seen_at, keeper, trouble FROM walq_workers")
    return [WorkerRecord(_info(worker, info), *rest) for worker, info, *rest in rows]


def held(session: Session, worker: int) -> list[Held]:
    rows = session.rows(
        f"""SELECT id, token, queue, task, attempts, crashes, suspect, cancel = 1, started_at, meta
        FROM {RUNNING} AND worker = :worker""",
        worker=worker,
    )
    return list(starmap(Held, rows))


def evict(
    session: Session, worker: int, beat: int | None, outcomes: Sequence[Outcome], lost: bool, now: float
) -> dict[int, State] | None:
    unchanged = "" if beat is None else "AND beat = :beat"
    found = session.run(f"DELETE FROM walq_workers WHERE id = :id {unchanged}", id=worker, beat=beat)
    if beat is not None and not found:
        return None
    known = {(outcome.id, outcome.token) for outcome in outcomes}
    claims = session.rows(f"SELECT id, token FROM {RUNNING} AND worker = :worker", worker=worker)
    rest = [Outcome(job, token, State.PENDING) for job, token in claims if (job, token) not in known]
    ended = RunCounter(now)
    recorded = record(session, [*outcomes, *rest], now, ended, with_notices=True)
    if lost and found:
        ended.add("", "", "worker_lost")
    ended.write(session)
    return recorded
