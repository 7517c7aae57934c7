"""What follows when jobs change state outside a claim: they are admitted, bells ring, dependents move on."""

from collections import Counter
from collections.abc import Sequence

from ..protocol import KEEPER
from ..records import FINISHED, State
from . import admission
from .database import Guest, Row, Session
from .tallies import Tallies

KEY_IF_KEPT = "unique_held = CASE WHEN unique_while = 'kept' THEN 1 ELSE 0 END"
"""An assignment for a job that finishes."""
TAKE_KEY = """UPDATE walq_jobs AS j SET unique_held = 1 WHERE id = ? AND NOT EXISTS (SELECT 1 FROM walq_jobs AS twin
    WHERE twin.unique_held = 1 AND twin.task = j.task AND twin.unique_key = j.unique_key)"""


def waiting_state(due: str) -> str:
    """SQL for the state of a job that waits for nothing but its due time."""
    return f"CASE WHEN {due} > :now THEN 'scheduled' ELSE 'pending' END"


def now_waiting(session: Session, jobs: Sequence[Row]) -> None:
    """Announce jobs, given as (id, state, queue), that may have become pending or scheduled."""
    session.rings.update(queue if state == "pending" else KEEPER for _, state, queue in jobs if state != "blocked")
    if pending := [job_id for job_id, state, _ in jobs if state == "pending"]:
        admission.add_pending(session, pending)


def end_waiting(session: Session, ids: Sequence[int], state: State, now: float) -> None:
    """Cancel or expire jobs, whose rows the caller has locked, and tell their dependents."""
    tallies = Tallies(now)
    _end(session, ids, state, now, tallies)
    tell_dependents(session, ids, now, tallies)
    tallies.write(session)


def _end(session: Session, ids: Sequence[int], state: State, now: float, tallies: Tallies) -> None:
    ended = session.rows(
        f"""UPDATE walq_jobs SET state = '{state}', finished_at = :now, {KEY_IF_KEPT}
        WHERE id IN :ids RETURNING queue, task, group_name, ordered""",
        ids=ids,
        now=now,
    )
    for (queue, task), runs in Counter(job[:2] for job in ended).items():
        tallies.add(queue, task, state.value, runs)
    admission.wake_groups(session, [(queue, group) for queue, _, group, ordered in ended if ordered])


def _may_have_dependents(session: Session, parents: Sequence[int]) -> bool:
    if isinstance(session, Guest):
        session.require_dependents(parents)
    sql = "SELECT 1 FROM walq_edges WHERE parent BETWEEN :low AND :high LIMIT 1"
    return bool(session.rows(sql, low=min(parents), high=max(parents)))


def tell_dependents(
    session: Session, parents: Sequence[int], now: float, tallies: Tallies, deleting: bool = False
) -> None:
    """Unblock or cancel the dependents of those parents that have finished, or of all if they are going."""
    while parents and _may_have_dependents(session, parents):
        met, doomed = [], set()
        for parent, child, any_end, state in session.rows(
            """SELECT e.parent, e.child, e.any_end, p.state FROM walq_edges AS e CROSS JOIN walq_jobs AS p
            WHERE e.parent IN :parents AND e.open = 1 AND p.id = e.parent ORDER BY e.child""",
            parents=parents,
        ):
            if state == State.COMPLETED or (any_end and (deleting or state in FINISHED)):
                met.append((parent, child))
            elif not any_end and (deleting or state == State.CANCELLED):
                doomed.add(child)
        blocked = """SELECT id FROM walq_jobs NOT INDEXED WHERE id IN :ids AND state = 'blocked'
            ORDER BY id FOR UPDATE /* NO KEY */"""
        parents = [child for (child,) in session.rows(blocked, ids=list(doomed))] if doomed else []
        if parents:
            _end(session, parents, State.CANCELLED, now, tallies)
        if met:
            _close_edges(session, met, now)
        deleting = False


def _close_edges(session: Session, edges: Sequence[tuple[int, int]], now: float) -> None:
    session.many("UPDATE walq_edges SET open = 0 WHERE parent = ? AND child = ?", edges)
    children = Counter(child for _, child in edges)
    session.many(
        "UPDATE walq_jobs SET open_parents = open_parents - ? WHERE id = ?",
        [(count, child) for child, count in children.items()],
    )
    unblocked = session.rows(
        f"""UPDATE walq_jobs NOT INDEXED SET state = {waiting_state("due")}, due = greatest(due, :now)
        WHERE id IN :ids AND state = 'blocked' AND open_parents = 0 RETURNING id, state, queue""",
        ids=list(children),
        now=now,
    )
    now_waiting(session, unblocked)
