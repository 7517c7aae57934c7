"""Joining ordered groups. A job's place is its id, unless it has gone to the back since. See also `admission`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...errors import InvalidOption
from ..records import NewJob
from . import admission
from .admission import HIDDEN, IN_ORDER, PENDING, RUNNING_IN_GROUPS
from .database import Session

_ORDERED = f"EXISTS (SELECT 1 FROM {IN_ORDER} AND j.queue = :queue AND j.group_name = n.value)"
_UNORDERED = f"""EXISTS (SELECT 1 FROM walq_jobs AS j INDEXED BY walq_later WHERE j.group_name <> '' AND j.ordered = 0
        AND (j.state = 'scheduled' OR j.state = 'blocked') AND j.queue = :queue AND j.group_name = n.value)
    OR EXISTS (SELECT 1 FROM {RUNNING_IN_GROUPS} AND r.queue = :queue AND r.group_name = n.value AND r.ordered + 0 = 0)
    OR EXISTS (SELECT 1 FROM {PENDING} AND j.park = 0 AND j.queue = :queue AND j.group_name = n.value
        AND j.ordered + 0 = 0)
    OR EXISTS (SELECT 1 FROM walq_groups AS g WHERE g.name = n.value AND g.queue = :queue AND g.park > 0
        AND EXISTS (SELECT 1 FROM {PENDING} AND j.park = g.park AND j.queue = :queue AND j.group_name = n.value
            AND j.ordered + 0 = 0))"""


def refuse_mixing(session: Session, jobs: Iterable[NewJob]) -> None:
    """Two transactions can each pass this at once. The group's ordered jobs then still keep their own order."""
    given: defaultdict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for job in jobs:
        if job.group:
            given[job.placement.queue, bool(job.placement.ordered)][job.group] = job.placement.task
    for (queue, ordered), tasks in given.items():
        sql = f"SELECT n.value FROM json_each(:names) AS n WHERE {_UNORDERED if ordered else _ORDERED} LIMIT 1"
        mixed = [name for name in tasks if name in given.get((queue, not ordered), ())]
        for name in mixed or [name for (name,) in session.rows(sql, queue=queue, names=admission.as_json(tasks))]:
            raise InvalidOption(
                f"{tasks[name]}: ordered: the group {name!r} has jobs that are {'not ' * ordered}ordered, and this one "
                f"is{' not' * (not ordered)}; give all of a group's jobs the same setting, or use another group"
            )


def out_of_line(session: Session, ids: Sequence[int]) -> set[int]:
    """Those of these finished jobs that were in an ordered group and have lost their place."""
    sql = """SELECT id FROM walq_jobs NOT INDEXED WHERE id IN :ids
        AND (ordered = 2 OR (ordered = 1 AND state = 'cancelled'))"""
    return {job_id for (job_id,) in session.rows(sql, ids=ids)}


def join_back(session: Session, ids: Sequence[int]) -> None:
    """Put jobs last in their ordered groups. Ordered jobs that wait for them follow, or they would stand in the way."""
    moved, latest = set(ids), list(ids)
    while latest:
        waiting = session.rows(
            """SELECT e.child FROM walq_edges AS e CROSS JOIN walq_jobs AS c
            WHERE e.parent IN :ids AND e.open = 1 AND c.id = e.child AND c.state || '' = 'blocked'""",
            ids=latest,
        )
        latest = list({child for (child,) in waiting} - moved)
        moved.update(latest)
    if not moved:
        return
    rows = session.rows(
        "SELECT id, queue, group_name FROM walq_jobs WHERE id IN :ids AND ordered + 0 > 0 ORDER BY id FOR UPDATE",
        ids=list(moved),
    )
    given = set(ids)
    rejoined = {job[1:] for job in rows if job[0] in given}
    places = [(session.skip_id(), job[0]) for job in rows if job[1:] in rejoined]
    session.many(f"UPDATE walq_jobs SET park = {HIDDEN}, place = ? WHERE id = ?", places)
    admission.wake_groups(session, rejoined)
