"""What operators and housekeeping do to jobs that no worker holds."""

from collections.abc import Sequence

from ..protocol import KEEPER
from ..records import WAITING, State
from . import admission, ordering, rechecks
from .database import Session
from .run_stats import RunCounter
from .transitions import TAKE_KEY, end_waiting, now_waiting, tell_dependents, waiting_state

_DEAD = (State.FAILED, State.EXPIRED)


def _lock(session: Session, ids: Sequence[int], states: Sequence[State]) -> list[int]:
    rows = session.rows(
        "SELECT id FROM walq_jobs NOT INDEXED WHERE id IN :ids AND state || '' IN :states ORDER BY id FOR UPDATE",
        ids=ids,
        states=[state.value for state in states],
    )
    return [job_id for (job_id,) in rows]


def retry(session: Session, ids: Sequence[int], now: float) -> int | None:
    """An end that is still being told must not be taken back. Returns None while more than a piece is left."""
    chosen = _lock(session, ids, (*_DEAD, State.CANCELLED))
    if untold := rechecks.concerning(session, chosen):
        rechecks.tell_more(session, untold, now)
        if rechecks.concerning(session, chosen):
            return None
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


def cancel(session: Session, ids: Sequence[int], now: float) -> tuple[int, bool]:
    """Returns how many jobs, and whether dependents are left to tell. So does `delete`."""
    chosen = _lock(session, ids, (*WAITING, *_DEAD, State.RUNNING))
    running = session.run(
        "UPDATE walq_jobs SET cancel = 1 WHERE id IN :ids AND token IS NOT NULL AND committed = 0", ids=chosen
    )
    if running:
        session.to_notify.add(KEEPER)
    idle = _lock(session, chosen, (*WAITING, *_DEAD))
    return running + len(idle), bool(idle) and end_waiting(session, idle, State.CANCELLED, now)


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


def delete(session: Session, ids: Sequence[int], states: Sequence[State], now: float) -> tuple[int, bool]:
    chosen = _lock(session, ids, [state for state in states if state != State.RUNNING])
    return len(chosen), delete_locked(session, chosen, now)


def delete_locked(session: Session, chosen: list[int], now: float) -> bool:
    """Takes rising ids. The edges to their dependents go as those are told. Returns whether some are left."""
    if not chosen:
        return False
    counter = RunCounter(now)
    left = tell_dependents(session, chosen, now, counter, deleting=True)
    counter.write(session)
    ordered = admission.held_up_by(session, chosen)
    session.retire_ids()
    for table, column in [("errors", "job"), ("payloads", "job"), ("edges", "child")]:
        within = f"SELECT 1 FROM walq_{table} WHERE {column} BETWEEN :low AND :high LIMIT 1"
        if session.rows(within, low=chosen[0], high=chosen[-1]):
            session.run(f"DELETE FROM walq_{table} WHERE {column} IN :ids", ids=chosen)
    session.run("DELETE FROM walq_jobs WHERE id IN :ids", ids=chosen)
    admission.wake_groups(session, ordered)
    return left
