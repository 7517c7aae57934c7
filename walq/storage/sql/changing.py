"""What operators and housekeeping do to jobs that no worker holds."""

from collections.abc import Sequence

from ..protocol import KEEPER
from ..records import WAITING, State
from . import admission, ordering
from .database import Session
from .reading import in_state, queues_with
from .tallies import Tallies
from .transitions import TAKE_KEY, end_waiting, now_waiting, tell_dependents, waiting_state

STEP = 1000
"""The most jobs that housekeeping touches in one transaction."""

_DEAD = (State.FAILED, State.EXPIRED)
_WHEN = "coalesce(finished_at, due)"
_EXPIRING = "walq_jobs INDEXED BY walq_expiring WHERE ttl IS NOT NULL AND state = 'pending'"
_UNNEEDED = """NOT EXISTS (SELECT 1 FROM walq_edges AS e CROSS JOIN walq_jobs AS c
    WHERE e.parent = j.id AND c.id = e.child AND c.state NOT IN ('completed', 'cancelled'))"""


def _lock(session: Session, ids: Sequence[int], states: Sequence[State]) -> list[int]:
    rows = session.rows(
        "SELECT id FROM walq_jobs NOT INDEXED WHERE id IN :ids AND state || '' IN :states ORDER BY id FOR UPDATE",
        ids=ids,
        states=[state.value for state in states],
    )
    return [job_id for (job_id,) in rows]


def retry(session: Session, ids: Sequence[int], now: float) -> int:
    chosen = _lock(session, ids, (*_DEAD, State.CANCELLED))
    keyed = session.rows(
        "SELECT id FROM walq_jobs WHERE id IN :ids AND unique_while = 'unfinished' ORDER BY id", ids=chosen
    )
    session.many(TAKE_KEY, keyed)
    session.run(
        """UPDATE walq_jobs AS j SET open_parents =
            (SELECT count(*) FROM walq_edges AS e WHERE e.child = j.id AND e.open = 1)
        WHERE id IN :ids AND open_parents > 0""",
        ids=chosen,
    )
    out_of_line = ordering.out_of_line(session, chosen)
    revived = session.rows(
        """UPDATE walq_jobs SET state = CASE WHEN open_parents > 0 THEN 'blocked' ELSE 'pending' END,
            scheduled_for = coalesce(scheduled_for, due), due = :now, started_at = NULL, finished_at = NULL,
            attempts = 0, crashes = 0, suspect = 0, progress = NULL
        WHERE id IN :ids AND (unique_held = 1 OR coalesce(unique_while, '') <> 'unfinished')
        RETURNING id, state, queue""",
        ids=chosen,
        now=now,
    )
    ordering.join_back(session, [job_id for job_id, _, _ in revived if job_id in out_of_line])
    now_waiting(session, revived)
    return len(revived)


def cancel(session: Session, ids: Sequence[int], now: float) -> int:
    chosen = _lock(session, ids, (*WAITING, *_DEAD, State.RUNNING))
    running = session.run(
        "UPDATE walq_jobs SET cancel = 1 WHERE id IN :ids AND token IS NOT NULL AND committed = 0", ids=chosen
    )
    if running:
        session.rings.add(KEEPER)
    if idle := _lock(session, chosen, (*WAITING, *_DEAD)):
        end_waiting(session, idle, State.CANCELLED, now)
    return running + len(idle)


def reschedule(session: Session, ids: Sequence[int], due: float, now: float) -> int:
    chosen = _lock(session, ids, WAITING)
    moved = session.rows(
        f"""UPDATE walq_jobs SET state = CASE WHEN state = 'blocked' THEN state ELSE {waiting_state(":due")} END,
            due = :due WHERE id IN :ids RETURNING id, state, queue""",
        ids=chosen,
        due=due,
        now=now,
    )
    now_waiting(session, moved)
    return len(moved)


def delete(session: Session, ids: Sequence[int], states: Sequence[State], now: float) -> int:
    return _delete(session, _lock(session, ids, [state for state in states if state != State.RUNNING]), now)


def prune(session: Session, found: Sequence[tuple[int, float]], state: State, now: float) -> None:
    """Delete what `prunable` found, unless it has since been run again or has gained a dependent."""
    ended = dict(found)
    rows = session.rows(
        f"""SELECT id, finished_at FROM walq_jobs AS j NOT INDEXED WHERE id IN :ids AND state = '{state}'
        AND {_UNNEEDED} ORDER BY id FOR UPDATE SKIP LOCKED""",
        ids=list(ended),
    )
    _delete(session, [job_id for job_id, at in rows if at == ended[job_id]], now)


def _delete(session: Session, chosen: list[int], now: float) -> int:
    if not chosen:
        return 0
    tallies = Tallies(now)
    tell_dependents(session, chosen, now, tallies, deleting=True)
    tallies.write(session)
    ordered = admission.held_up_by(session, chosen)
    session.retire_ids()
    for table, column in [("errors", "job"), ("payloads", "job"), ("edges", "parent"), ("edges", "child")]:
        within = f"SELECT 1 FROM walq_{table} WHERE {column} BETWEEN :low AND :high LIMIT 1"
        if session.rows(within, low=chosen[0], high=chosen[-1]):
            session.run(f"DELETE FROM walq_{table} WHERE {column} IN :ids", ids=chosen)
    session.run("DELETE FROM walq_jobs WHERE id IN :ids", ids=chosen)
    admission.wake_groups(session, ordered)
    return len(chosen)


def next_change(session: Session) -> float | None:
    """The earliest time at which a job falls due or expires."""
    times = [
        session.rows(f"SELECT min({_WHEN}) FROM {in_state(State.SCHEDULED)} AND queue = :queue", queue=queue)[0][0]
        for queue in queues_with(session, State.SCHEDULED)
    ]
    times.append(session.rows(f"SELECT min(due + ttl) FROM {_EXPIRING}")[0][0])
    return min((time for time in times if time is not None), default=None)


def advance(session: Session, now: float) -> None:
    for queue in queues_with(session, State.SCHEDULED):
        due = session.rows(
            f"""UPDATE walq_jobs SET state = 'pending' WHERE id IN EACH{{
                SELECT id FROM {in_state(State.SCHEDULED)} AND queue = :queue AND {_WHEN} <= :now
                ORDER BY {_WHEN} LIMIT {STEP} FOR UPDATE SKIP LOCKED}} RETURNING id, state, queue""",
            queue=queue,
            now=now,
        )
        now_waiting(session, due)
    if late := session.rows(
        f"SELECT id FROM {_EXPIRING} AND due + ttl <= :now ORDER BY due + ttl LIMIT {STEP} FOR UPDATE SKIP LOCKED",
        now=now,
    ):
        end_waiting(session, [job_id for (job_id,) in late], State.EXPIRED, now)


def to_recheck(session: Session, limit: int | None = STEP) -> list[int]:
    """Parents that may have ended before the guest that gave them a dependent had committed."""
    rows = session.rows("SELECT parent FROM walq_rechecks ORDER BY parent LIMIT :limit", limit=limit)
    return sorted({parent for (parent,) in rows})


def tell_late(session: Session, parents: Sequence[int], now: float) -> None:
    tallies = Tallies(now)
    tell_dependents(session, parents, now, tallies)
    tallies.write(session)


def recheck(session: Session, parents: Sequence[int], now: float) -> None:
    """Tell the dependents of parents from `to_recheck`. Those that another transaction holds stay listed."""
    jobs = "SELECT id FROM walq_jobs WHERE id IN :ids"
    locked = {job for (job,) in session.rows(f"{jobs} ORDER BY id FOR UPDATE /* NO KEY */ SKIP LOCKED", ids=parents)}
    busy = {job for (job,) in session.rows(jobs, ids=parents)} - locked
    session.run("DELETE FROM walq_rechecks WHERE parent IN :ids", ids=list(set(parents) - busy))
    tell_late(session, list(locked), now)


def prunable(session: Session, state: State, before: float, keep: int | None) -> list[tuple[int, float]]:
    """Some jobs that finished before a time or are not among their queue's latest, and that none depends on."""
    found: list[tuple[int, float]] = []
    for queue in queues_with(session, state):
        own = f"{in_state(state)} AND queue = :queue"
        last = (before, 0)
        if keep is not None:
            newest = f"SELECT {_WHEN}, id FROM {own} ORDER BY {_WHEN} DESC, id DESC LIMIT 1 OFFSET :keep"
            last = max([last, *session.rows(newest, queue=queue, keep=keep)])
        found += session.rows(
            f"""SELECT id, {_WHEN} FROM {own} AND {_WHEN} <= :time AND ({_WHEN} < :time OR id <= :id)
            AND {_UNNEEDED} ORDER BY {_WHEN} LIMIT :limit""",
            queue=queue,
            time=last[0],
            id=last[1],
            limit=10 * STEP - len(found),
        )
    return found
