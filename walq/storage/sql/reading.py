"""Queries that change nothing."""

import re
from collections.abc import Sequence
from functools import reduce

from ..records import Count, Failure, JobRecord, Selection, State
from .admission import PENDING
from .database import Session

_FEW = 20_000
_LARGE_BYTES_PER_PAGE = 16 * 1024 * 1024
WHEN = "coalesce(finished_at, due)"
LATEST_ERROR = "FROM walq_errors AS e WHERE e.job = j.id ORDER BY e.id DESC LIMIT 1"
_DIGITS, _HEX_LETTERS, _UUID_LIKE = "0123456789", "abcdef", "%-____-____-____-%"


def shape(cause: str) -> str:
    """What causes share that differ only in numbers and UUIDs. Kept to what `_shape_of` can do in every dialect."""
    dropped = _DIGITS + (_HEX_LETTERS if re.search("-....-....-....-", cause, re.DOTALL) else "")
    return cause.translate(dict.fromkeys(map(ord, dropped)))


def _shape_of(column: str) -> str:
    def without(characters: str, text: str) -> str:
        return reduce(lambda inner, character: f"replace({inner}, '{character}', '')", characters, text)

    return without(_DIGITS, f"CASE WHEN {column} LIKE :uuid THEN {without(_HEX_LETTERS, column)} ELSE {column} END")


_SHAPE = _shape_of("e.cause")


def in_state(state: State) -> str:
    """The FROM and WHERE that reach the jobs of one state, as `j`, through an index."""
    if state == State.PENDING:
        return PENDING
    return f"walq_jobs AS j INDEXED BY walq_others WHERE state <> 'pending' AND state = '{state}'"


def queues_with(session: Session, state: State) -> list[str]:
    """Of pending jobs, only those that are not parked count."""
    jobs = in_state(state) + (" AND park = 0" if state == State.PENDING else "")
    rows = session.rows(
        f"""WITH RECURSIVE q (name) AS (
            SELECT min(queue) FROM {jobs}
            UNION ALL SELECT (SELECT min(queue) FROM {jobs} AND queue > q.name)
            FROM q WHERE q.name IS NOT NULL
        ) SELECT name FROM q WHERE name IS NOT NULL"""
    )
    return [queue for (queue,) in rows]


def get(session: Session, ids: Sequence[int]) -> list[JobRecord]:
    rows = session.rows(
        """SELECT id, state, queue, task, group_name, rate_key, priority, enqueued_at, due,
            CASE WHEN args = '' THEN (SELECT p.args FROM walq_payloads AS p WHERE p.job = j.id) ELSE args END,
            meta, unique_key, ttl, scheduled_for, started_at, finished_at, attempts, crashes, suspect > 0,
            open_parents, worker, progress, result, ordered,
            EXISTS (SELECT 1 FROM walq_errors AS e WHERE e.job = j.id)
        FROM walq_jobs AS j WHERE id IN :ids ORDER BY id""",
        ids=ids,
    )
    errors: dict[int, list[Failure]] = {row[0]: [] for row in rows if row[-1]}
    if errors:
        for job_id, *failure in session.rows(
            "SELECT job, at, attempt, kind, cause, traceback FROM walq_errors WHERE job IN :ids ORDER BY id",
            ids=list(errors),
        ):
            errors[job_id].append(Failure(*failure))
    return [JobRecord(row[0], State(row[1]), *row[2:-1], errors=errors.get(row[0], ())) for row in rows]  # type: ignore[misc]


def _is_few(session: Session, state: State, selection: Selection) -> bool:
    """Whether few jobs of the state pass those filters that its index can test."""
    indexed = {"queue": selection.queue}
    if state == State.PENDING:
        indexed |= {"group_name": selection.group}
    given = {column: value for column, value in indexed.items() if value is not None}
    tests = "".join(f" AND {column} = :{column}" for column in given)
    return not session.rows(f"SELECT 1 FROM {in_state(state)}{tests} LIMIT 1 OFFSET {_FEW}", **given)


def find(session: Session, selection: Selection, after: int | None, limit: int, newest_first: bool) -> list[int]:
    key = "j.id" if selection.parents_of is None else "d.parent"
    tests = {
        f"{key} {'<' if newest_first else '>'} :after": after,
        "j.queue = :queue": selection.queue,
        "j.task = :task": selection.task,
        "j.group_name = :group": selection.group,
        f"(SELECT {_SHAPE} {LATEST_ERROR}) = :shape": selection.cause,
    }
    conditions = "".join(f" AND {test}" for test, value in tests.items() if value is not None)
    wanted = set(selection.states or State)
    states = "j.state IN ({})".format(", ".join(f"'{State(state)}'" for state in selection.states))
    states = states if selection.states else "1 = 1"
    if selection.parents_of is not None:
        sources = [f"walq_edges AS d CROSS JOIN walq_jobs AS j WHERE d.child = :child AND j.id = {key} AND {states}"]
    elif (selection.states or selection.queue) and all(_is_few(session, state, selection) for state in wanted):
        # Sorting a few jobs beats walking the whole table in id order to find them.
        sources = [in_state(state) for state in wanted]
    else:
        sources = [f"walq_jobs AS j NOT INDEXED WHERE {states}"]
    found = [
        job_id
        for source in sources
        for (job_id,) in session.rows(
            f"SELECT j.id FROM {source}{conditions} ORDER BY {key} {'DESC' if newest_first else ''} LIMIT :limit",
            after=after,
            queue=selection.queue,
            task=selection.task,
            group=selection.group,
            shape=shape(selection.cause or ""),
            uuid=_UUID_LIKE,
            child=selection.parents_of,
            limit=limit,
        )
    ]
    return within_bytes(session, sorted(found, reverse=newest_first)[:limit])


def within_bytes(session: Session, ids: list[int]) -> list[int]:
    sizes: dict[int, int] = dict(
        session.rows("SELECT id, size FROM walq_jobs WHERE id IN :ids AND size IS NOT NULL", ids=ids)
    )
    total = 0
    for count, job_id in enumerate(ids if sizes else (), 1):
        total += sizes.get(job_id, 0)
        if total > _LARGE_BYTES_PER_PAGE:
            return ids[:count]
    return ids


def counts(session: Session) -> list[Count]:
    found = []
    for state in State:
        if state == State.PENDING:
            found += _pending(session)
            continue
        for queue in queues_with(session, state):
            ((jobs,),) = session.rows(f"SELECT count(*) FROM {in_state(state)} AND queue = :queue", queue=queue)
            found.append(Count(queue, state, jobs))
    return found


def _pending(session: Session) -> list[Count]:
    parts = [(queue, *_plain(session, queue)) for queue in queues_with(session, State.PENDING)]
    for others in ("park < 0", "park > 0"):
        parts += session.rows(f"SELECT queue, count(*), min(due) FROM {PENDING} AND {others} GROUP BY park, queue")
    sums: dict[str, tuple[int, float]] = {}
    for queue, jobs, oldest in parts:
        known = sums.get(queue, (0, oldest))
        sums[queue] = (known[0] + jobs, min(known[1], oldest))
    return [Count(queue, State.PENDING, *both) for queue, both in sorted(sums.items())]


def _plain(session: Session, queue: str) -> tuple[int, float]:
    """The number of a queue's pending jobs that are not parked, and their earliest due time.

    The index is in order of due time within each group and priority, so a long backlog of ungrouped jobs needs only
    the first of each priority.
    """
    own = f"{PENDING} AND park = 0 AND queue = :queue"
    ((jobs,),) = session.rows(f"SELECT count(*) FROM {own}", queue=queue)
    if jobs > _FEW and not session.rows(f"SELECT 1 FROM {own} AND group_name > '' LIMIT 1", queue=queue):
        lower = f"SELECT priority, due FROM {own} AND group_name = '' AND priority < :above ORDER BY 1 DESC, 2 LIMIT 1"
        priority, oldest = 2**31, float("inf")
        for _ in range(_FEW // 100):
            if not (found := session.rows(lower, queue=queue, above=priority)):
                return jobs, oldest
            priority, oldest = found[0][0], min(oldest, found[0][1])
    return jobs, float(session.rows(f"SELECT min(due) FROM {own}", queue=queue)[0][0])


def causes(session: Session, limit: int) -> list[tuple[str, str, int]]:
    """One cause stands for all of its shape. Equal ones are counted first, so that each is shaped once."""
    return session.rows(
        f"""SELECT task, min(cause), CAST(sum(jobs) AS BIGINT) FROM (
            SELECT task, coalesce((SELECT e.cause {LATEST_ERROR}), '') AS cause, count(*) AS jobs
            FROM {in_state(State.FAILED)} GROUP BY 1, 2
        ) AS e GROUP BY task, {_SHAPE} ORDER BY 3 DESC, 1, 2 LIMIT :limit""",
        uuid=_UUID_LIKE,
        limit=limit,
    )
