"""Lanes let a claim pass over a full group or a spent rate key without looking at its jobs.

A lane stands for the pending jobs that share a queue, group, task and rate key. Jobs with neither a group
nor a rate key have none: the pending index alone serves them.

Invariants: every other pending job has a lane, or an arrival that will open one; a lane's priority is at
least its first job's; a lane goes when its last pending job does. A grouped lane's `turn` is when its group
was last served, and an ungrouped lane's `turn` and `tie` are the due time and id of its first job.
Running jobs are counted, never kept count of, so no crash can leak a group's slot.
"""

from collections.abc import Sequence

from .database import Session

JOBS_OF_LANE = """walq_jobs AS j INDEXED BY walq_pending WHERE j.state = 'pending' AND j.queue = l.queue
    AND j.task = l.task AND j.group_name = l.group_name AND j.rate_key = l.rate_key"""
IN_ORDER = "ORDER BY j.priority DESC, j.due, j.id"

GROUP_LIMIT = """coalesce(
    (SELECT o.group_limit FROM walq_group_limits AS o WHERE o.queue = l.queue AND o.group_name = l.group_name),
    (SELECT s.group_limit FROM walq_lanes AS s INDEXED BY walq_lanes_key
     WHERE s.queue = l.queue AND s.group_name = l.group_name ORDER BY s.limit_from DESC LIMIT 1))"""
GROUP_RUNNING = """(SELECT count(*) FROM walq_jobs AS r INDEXED BY walq_running
    WHERE r.group_name <> '' AND r.state = 'running' AND r.queue = l.queue AND r.group_name = l.group_name)"""


def arrive(session: Session, ids: Sequence[int]) -> None:
    """Open lanes for those of these jobs that are pending."""
    session.run(
        """INSERT INTO walq_arrivals (queue, group_name, task, rate_key, priority, due, job, group_limit)
        SELECT queue, group_name, task, rate_key, priority, due, id, group_limit FROM walq_jobs NOT INDEXED
        WHERE id IN :ids AND state = 'pending' AND (group_name <> '' OR rate_key <> '')""",
        ids=ids,
    )


def of_jobs(session: Session, ids: Sequence[int]) -> list[int]:
    """The lanes of these jobs, locked, to `refresh` once the jobs have left them."""
    keyed = "j.id IN :ids AND (j.group_name <> '' OR j.rate_key <> '')"
    if not session.rows(f"SELECT 1 FROM walq_jobs AS j NOT INDEXED WHERE {keyed} LIMIT 1", ids=ids):
        return []
    session.lock_lanes()
    found = session.rows(
        f"""SELECT DISTINCT l.id FROM walq_jobs AS j NOT INDEXED CROSS JOIN walq_lanes AS l WHERE {keyed}
        AND l.queue = j.queue AND l.group_name = j.group_name AND l.rate_key = j.rate_key AND l.task = j.task""",
        ids=ids,
    )
    return [lane for (lane,) in found]


def refresh(session: Session, lanes: Sequence[int]) -> None:
    """Drop the lanes that are empty and point the rest at their first job."""
    if not lanes:
        return
    emptied = session.run(
        f"DELETE FROM walq_lanes AS l WHERE id IN :lanes AND NOT EXISTS (SELECT 1 FROM {JOBS_OF_LANE})",
        lanes=lanes,
    )
    if emptied < len(lanes):
        session.run(
            f"""UPDATE walq_lanes AS l SET (priority, turn, tie) = (
                SELECT j.priority, CASE WHEN l.grouped = 1 THEN l.turn ELSE j.due END,
                    CASE WHEN l.grouped = 1 THEN l.tie ELSE j.id END
                FROM {JOBS_OF_LANE} {IN_ORDER} LIMIT 1)
            WHERE id IN :lanes AND (SELECT l.grouped = 0 OR j.priority <> l.priority
                FROM {JOBS_OF_LANE} {IN_ORDER} LIMIT 1)""",
            lanes=lanes,
        )


def ungrouped_turn(session: Session, queue: str) -> float:
    found = session.rows("SELECT value FROM walq_meta WHERE name = :name", name=f"turn {queue}")
    return float(found[0][0]) if found else 0.0


def send_to_back(session: Session, queue: str, groups: Sequence[str]) -> None:
    """Record that these groups, "" being the ungrouped jobs, had their turns in this order."""
    ((last,),) = session.rows(
        "UPDATE walq_meta SET value = value + :turns WHERE name = 'turn' RETURNING value", turns=len(groups) + 1
    )
    turns = {group: turn for turn, group in enumerate(groups, last - len(groups))}
    if "" in turns:
        session.run(
            """INSERT INTO walq_meta (name, value) VALUES (:name, :turn)
            ON CONFLICT (name) DO UPDATE SET value = excluded.value""",
            name=f"turn {queue}",
            turn=turns.pop(""),
        )
    session.many(
        "UPDATE walq_lanes SET turn = ? WHERE queue = ? AND group_name = ?",
        [(turn, queue, group) for group, turn in turns.items()],
    )


def close_until(session: Session, closed: Sequence[tuple[float, int]]) -> None:
    """Hide lanes, given as (time, lane), until their rate allows another start."""
    session.many("UPDATE walq_lanes SET not_before = ? WHERE id = ?", closed)


def reopen(session: Session, now: float) -> float | None:
    """Show the lanes whose time has come, and return the next such time."""
    closed = "walq_lanes INDEXED BY walq_lanes_closed"
    earliest = f"SELECT min(not_before) FROM {closed} WHERE not_before > 0"
    next_time: float | None = session.rows(earliest)[0][0]
    if next_time is not None and next_time <= now:
        session.run(f"UPDATE {closed} SET not_before = 0 WHERE not_before > 0 AND not_before <= :now", now=now)
        next_time = session.rows(earliest)[0][0]
    return next_time
