"""Parks hold the jobs that a claim met and could not start, so that no later claim has to pass over them.

A task has one park in each queue, for when it is paused, unknown to a worker, barred by a condition, or runs in
batches. It has one more for each rate key that was found spent. A job moves only to its task's park and then to its
key's, and is claimed from there, so it is parked twice at most however long it waits.

A park is closed while no worker could start its jobs. One that only some workers can serve stays open, and the
others skip it.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap

from . import admission
from .candidates import Arrival
from .database import Session

NEVER = 1e300
"""When a park opens that waits for a resume or for new code."""

_CLOSED = "walq_parks INDEXED BY walq_parks_closed WHERE opens_at > 0"
_JOBS = f"{admission.PENDING} AND j.park = p.park AND j.queue = p.queue"
_GROUPS = """walq_groups AS g INDEXED BY walq_groups_ready
    WHERE g.priority IS NOT NULL AND g.is_full = 0 AND g.park = p.park AND g.queue = p.queue"""
_THESE = "park IN :parks AND queue || '' = :queue"


def park(session: Session, parks: Mapping[int, Sequence[int]]) -> None:
    """Move jobs that this claim has locked. They are given by park."""
    if len(parks) > 4:
        session.many("UPDATE walq_jobs SET park = ? WHERE id = ?", [(p, i) for p, ids in parks.items() for i in ids])
    else:
        for park_id, ids in parks.items():
            session.run("UPDATE walq_jobs SET park = :park WHERE id IN :ids", park=park_id, ids=ids)
    admission.add_pending(session, [job for ids in parks.values() for job in ids])


def _lock(session: Session, queue: str, parks: Collection[int]) -> list[int]:
    """Those that no other transaction holds. What is read after this includes all that came before the lock."""
    sql = f"SELECT park FROM walq_parks WHERE {_THESE} FOR UPDATE /* NO KEY */ SKIP LOCKED"
    return [park_id for (park_id,) in session.rows(sql, queue=queue, parks=list(parks))]


def close_until(session: Session, queue: str, times: Mapping[int, float]) -> int:
    rows = [(times[park_id], park_id, queue) for park_id in _lock(session, queue, times)]
    return session.many("UPDATE walq_parks SET opens_at = ? WHERE park = ? AND queue = ?", rows)


def close_unserved(session: Session, queue: str, parks: Collection[int]) -> set[int]:
    """Close those of the parks that are paused or whose task was never published, and return them."""
    # A pause that is being ended cannot be locked, and its `reopen` may already have missed this park.
    paused = "(SELECT 1 FROM walq_pauses WHERE kind = '{}' AND name = p.{} FOR SHARE SKIP LOCKED) = 1"
    closed = session.rows(
        f"""UPDATE walq_parks AS p SET opens_at = :never WHERE {_THESE}
        AND ({paused.format("queue", "queue")} OR {paused.format("task", "task")}
            OR NOT EXISTS (SELECT 1 FROM walq_tasks AS t WHERE t.name = p.task)) RETURNING park""",
        queue=queue,
        parks=_lock(session, queue, parks),
        never=NEVER,
    )
    return {park_id for (park_id,) in closed}


def drop_empty(session: Session, queue: str, parks: Collection[int]) -> int:
    return session.run(
        f"""DELETE FROM walq_parks AS p WHERE {_THESE}
        AND NOT EXISTS (SELECT 1 FROM {_JOBS}) AND NOT EXISTS (SELECT 1 FROM {_GROUPS})""",
        queue=queue,
        parks=_lock(session, queue, parks),
    )


def send_to_back(session: Session, queue: str, parks: Collection[int], now: float) -> None:
    """Where a queue has more open parks than a claim reads, they take turns."""
    lowest = -(2**31) + 1
    session.run(
        f"""UPDATE walq_parks AS p SET turn = greatest(:now, turn + 1e-6), priority = greatest(
            coalesce((SELECT j.priority FROM {_JOBS} AND j.group_name = '' ORDER BY 1 DESC LIMIT 1), {lowest}),
            coalesce((SELECT g.priority FROM {_GROUPS} ORDER BY 1 DESC LIMIT 1), {lowest}))
        WHERE {_THESE}""",
        queue=queue,
        parks=_lock(session, queue, parks),
        now=now,
    )


def _reopen(session: Session, source: str, **parameters: object) -> None:
    rows = session.rows(f"SELECT queue, '', park, task, rate_key FROM {source}", **parameters)
    session.to_notify.update(row[0] for row in rows)
    admission.arrive(session, starmap(Arrival, rows))


def reopen_queue(session: Session, queue: str) -> None:
    _reopen(session, "walq_parks INDEXED BY walq_parks_closed_in WHERE opens_at > 0 AND queue = :queue", queue=queue)


def reopen_tasks(session: Session, tasks: Sequence[str]) -> None:
    """Open parks are named too, since a claim may be closing them just now."""
    _reopen(session, "walq_parks WHERE task IN :tasks", tasks=tasks)


def reopen_rates(session: Session) -> None:
    _reopen(session, f"{_CLOSED} AND opens_at < :never", never=NEVER)


def reopen_for(session: Session, ids: Sequence[int]) -> None:
    """Open the parks in which jobs like these wait for their rate."""
    alike = session.rows("SELECT DISTINCT task, rate_key FROM walq_jobs WHERE id IN :ids", ids=ids)
    _reopen(session, "walq_parks WHERE park IN :parks", parks=list(starmap(admission.park_of, alike)))
