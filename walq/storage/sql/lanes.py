"""Lanes let a claim pass over a full group or a spent rate key without looking at its jobs.

There are two kinds, and jobs with neither a group nor a rate key need none: the pending index serves them.

- A group's lane (`grouped`) is its place in the turns for one task. `turn` is when the group was last served.
  It also leads to the group's jobs that have no rate key.
- A keyed lane leads to the jobs of one queue, group, task and rate key. Its `turn` and `tie` are the due time and
  id of its first job. It is closed (`not_before`) while the rate is spent, and a group's lane with all of its own.

Invariants: every pending job has its lanes, or arrivals that will open them; an open lane's priority is at least
that of its first job; a lane goes when its last pending job does, or after a guest's commit at the next lock.
Running jobs are counted, never kept count of, so no crash can leak a group's slot.
"""

from collections.abc import Sequence

from .database import Guest, Session

JOBS_OF_LANE = """walq_jobs AS j INDEXED BY walq_pending WHERE j.state = 'pending' AND j.queue = l.queue
    AND j.task = l.task AND j.group_name = l.group_name AND j.rate_key = l.rate_key"""
KEYED = "walq_lanes AS k INDEXED BY walq_lanes_keyed WHERE k.grouped = 0"
KEYED_OF_GROUP = f"{KEYED} AND k.queue = l.queue AND k.task = l.task AND k.group_name = l.group_name"
FIRST_OPEN = "AND k.not_before = 0 ORDER BY k.priority DESC, k.turn, k.tie"
IN_ORDER = "ORDER BY j.priority DESC, j.due, j.id"

GROUP_LIMIT = """coalesce(
    (SELECT o.group_limit FROM walq_group_limits AS o WHERE o.queue = l.queue AND o.group_name = l.group_name),
    (SELECT s.group_limit FROM walq_lanes AS s INDEXED BY walq_lanes_key
     WHERE s.queue = l.queue AND s.group_name = l.group_name AND s.rate_key = '' ORDER BY s.limit_from DESC LIMIT 1))"""
GROUP_RUNNING = """(SELECT count(*) FROM walq_jobs AS r INDEXED BY walq_running
    WHERE r.group_name <> '' AND r.state = 'running' AND r.queue = l.queue AND r.group_name = l.group_name)"""


def arrive(session: Session, ids: Sequence[int]) -> None:
    """Open lanes for those of these jobs that are pending."""
    pending = "FROM walq_jobs NOT INDEXED WHERE id IN :ids AND state = 'pending'"
    session.run(
        f"""INSERT INTO walq_arrivals (queue, group_name, task, rate_key, priority, due, job, group_limit)
        SELECT queue, group_name, task, '', priority, due, id, group_limit {pending} AND group_name <> ''
        UNION ALL SELECT queue, group_name, task, rate_key, priority, due, id, group_limit {pending}
        AND rate_key <> ''
        """,
        ids=ids,
    )


def of_jobs(session: Session, ids: Sequence[int]) -> list[int]:
    """The lanes of these jobs, locked, to `refresh` once the jobs have left them."""
    if isinstance(session, Guest):  # It would hold the lock, and so every claim, until its caller commits.
        session.leave_lanes(ids)
        return []
    laned = "j.id IN :ids AND (j.group_name <> '' OR j.rate_key <> '')"
    if not session.rows(f"SELECT 1 FROM walq_jobs AS j NOT INDEXED WHERE {laned} LIMIT 1", ids=ids):
        return []
    session.lock_lanes()
    found = session.rows(
        f"""SELECT DISTINCT l.id FROM walq_jobs AS j NOT INDEXED CROSS JOIN walq_lanes AS l WHERE {laned}
        AND l.queue = j.queue AND l.group_name = j.group_name AND l.rate_key = j.rate_key AND l.task = j.task""",
        ids=ids,
    )
    return [lane for (lane,) in found]


def refresh(session: Session, lanes: Sequence[int]) -> None:
    """Drop the lanes that are empty and point the rest at their first job, along with their groups' lanes."""
    if not lanes:
        return
    keyed = session.rows(
        """SELECT l.id, (SELECT g.id FROM walq_lanes AS g INDEXED BY walq_lanes_key WHERE g.queue = l.queue
            AND g.group_name = l.group_name AND g.rate_key = '' AND g.task = l.task)
        FROM walq_lanes AS l WHERE l.id IN :lanes AND l.grouped + 0 = 0""",
        lanes=lanes,
    )
    if keyed:
        _refresh_keyed(session, [lane for lane, _ in keyed])
    groups = set(lanes) - {lane for lane, _ in keyed} | {group for _, group in keyed if group}
    if groups:
        _refresh_groups(session, list(groups))


def _refresh_keyed(session: Session, lanes: Sequence[int]) -> None:
    any_job = f"EXISTS (SELECT 1 FROM {JOBS_OF_LANE})"
    session.run(f"DELETE FROM walq_lanes AS l WHERE id IN :lanes AND NOT {any_job}", lanes=lanes)
    session.run(
        f"""UPDATE walq_lanes AS l SET (priority, turn, tie) =
            (SELECT j.priority, j.due, j.id FROM {JOBS_OF_LANE} {IN_ORDER} LIMIT 1)
        WHERE id IN :lanes AND {any_job}""",
        lanes=lanes,
    )


def _refresh_groups(session: Session, lanes: Sequence[int]) -> None:
    gone, changed = [], []
    for lane, priority, not_before, own, keyed, opens_at in session.rows(
        f"""SELECT l.id, l.priority, l.not_before, (SELECT j.priority FROM {JOBS_OF_LANE} {IN_ORDER} LIMIT 1),
            (SELECT k.priority FROM {KEYED_OF_GROUP} {FIRST_OPEN} LIMIT 1),
            (SELECT min(k.not_before) FROM {KEYED_OF_GROUP})
        FROM walq_lanes AS l WHERE l.id IN :lanes""",
        lanes=lanes,
    ):
        if own is None and keyed is None:
            wanted = (priority, opens_at)
        else:
            wanted = (keyed if own is None else own if keyed is None else max(own, keyed), 0)
        if wanted[1] is None:
            gone.append(lane)
        elif wanted != (priority, not_before):
            changed.append((*wanted, lane))
    if gone:
        # The latest limit given stays with the group for as long as any of its tasks has a lane.
        session.run(
            """UPDATE walq_lanes AS l SET (group_limit, limit_from) = (SELECT s.group_limit, s.limit_from
                FROM walq_lanes AS s WHERE s.queue = l.queue AND s.group_name = l.group_name AND s.rate_key = ''
                ORDER BY s.limit_from DESC LIMIT 1)
            WHERE id IN EACH{SELECT other.id FROM walq_lanes AS going CROSS JOIN walq_lanes AS other
                WHERE going.id IN :lanes AND other.queue = going.queue AND other.group_name = going.group_name
                AND other.rate_key = '' AND other.limit_from < going.limit_from}""",
            lanes=gone,
        )
        session.run("DELETE FROM walq_lanes WHERE id IN :lanes", lanes=gone)
    session.many("UPDATE walq_lanes SET priority = ?, not_before = ? WHERE id = ?", changed)


def has_keyed(session: Session, queue: str, task: str) -> bool:
    return bool(session.rows(f"SELECT 1 FROM {KEYED} AND k.queue = :q AND k.task = :t LIMIT 1", q=queue, t=task))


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
        "UPDATE walq_lanes SET turn = ? WHERE queue = ? AND group_name = ? AND rate_key = ''",
        [(turn, queue, group) for group, turn in turns.items()],
    )


def close_until(session: Session, closed: Sequence[tuple[float, int]]) -> None:
    """Hide lanes, given as (time, lane), until their rate allows another start."""
    session.many("UPDATE walq_lanes SET not_before = ? WHERE id = ?", closed)
    refresh(session, [lane for _, lane in closed])
    # A group's lane can be closed for its own jobs too, by their task's rate, which `refresh` cannot see.
    session.many(
        f"""UPDATE walq_lanes AS l SET not_before = ? WHERE id = ? AND grouped + 0 = 1
        AND NOT EXISTS (SELECT 1 FROM {KEYED_OF_GROUP} AND k.not_before = 0)""",
        closed,
    )


def reopen(session: Session, now: float) -> float | None:
    """Show the lanes whose time has come, and return the next such time."""
    closed = "walq_lanes INDEXED BY walq_lanes_closed"
    earliest = f"SELECT min(not_before) FROM {closed} WHERE not_before > 0"
    next_time: float | None = session.rows(earliest)[0][0]
    if next_time is not None and next_time <= now:
        due = f"UPDATE {closed} SET not_before = 0 WHERE not_before > 0 AND not_before <= :now RETURNING id"
        refresh(session, [lane for (lane,) in session.rows(due, now=now)])
        next_time = session.rows(earliest)[0][0]
    return next_time
