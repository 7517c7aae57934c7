"""The groups as an operator sees them."""

from collections import defaultdict

from ..records import GroupRecord
from .admission import HIDDEN, IN_ORDER, PENDING, RUNNING_IN_GROUPS, UNPLACED, as_json
from .database import Row, Session

_STOPPED = """walq_jobs INDEXED BY walq_stopped
    WHERE place = 0 AND ordered = 1 AND (state = 'failed' OR state = 'expired')"""
_OF_GROUP = "j.queue = :queue AND j.group_name = n.value"
_IN_PARK = f"{PENDING} AND j.park = g.park AND j.queue = g.queue AND j.group_name = g.name"
_FIGURES = f"""SELECT n.value,
    (SELECT group_limit FROM walq_group_limits WHERE queue = :queue AND group_name = n.value),
    (SELECT group_limit FROM walq_groups WHERE name = n.value AND queue = :queue AND park = 0 AND limit_from > 0),
    (SELECT max(r.group_limit) FROM {RUNNING_IN_GROUPS} AND r.queue = :queue AND r.group_name = n.value),
    (SELECT count(DISTINCT r.slot) FROM {RUNNING_IN_GROUPS} AND r.queue = :queue AND r.group_name = n.value),
    (SELECT count(*) FROM {PENDING} AND j.park = {HIDDEN} AND {_OF_GROUP})
        + (SELECT count(*) FROM {PENDING} AND j.park = {UNPLACED} AND {_OF_GROUP}),
    (SELECT sum((SELECT count(*) FROM {_IN_PARK})) FROM walq_groups AS g
        WHERE g.name = n.value AND g.queue = :queue),
    (SELECT id FROM {IN_ORDER} AND {_OF_GROUP} ORDER BY coalesce(place, id) LIMIT 1),
    EXISTS (SELECT 1 FROM {_STOPPED} AND queue = :queue AND group_name = n.value)
FROM json_each(:names) AS n"""


def _names(session: Session, queue: str | None, name: str | None, limit: int) -> list[Row]:
    """Each source is in the order of an index, so that no more of it is read than is shown."""
    found: dict[Row, None] = {}
    for column, order, source in [
        ("group_name", "1, 2", _STOPPED),
        ("group_name", "1, 2", RUNNING_IN_GROUPS),
        ("name", "2, 1", f"walq_groups AS g WHERE name <> '' AND EXISTS (SELECT 1 FROM {_IN_PARK})"),
        *(("group_name", "1, 2", f"{PENDING} AND j.park = {park} AND group_name <> ''") for park in (HIDDEN, UNPLACED)),
        ("group_name", "1, 2", IN_ORDER),  # Those whose jobs are all scheduled or blocked still have a head to show.
    ]:
        tests = " AND queue = :queue" * (queue is not None) + f" AND {column} = :name" * (name is not None)
        if len(found) < limit:
            sql = f"SELECT DISTINCT queue, {column} FROM {source}{tests} ORDER BY {order} LIMIT :limit"
            found |= dict.fromkeys(session.rows(sql, queue=queue, name=name, limit=limit))
    return list(found)[:limit]


def listed(session: Session, queue: str | None, name: str | None, limit: int) -> list[GroupRecord]:
    return _described(session, _names(session, queue, name, limit))


def stopped(session: Session) -> list[GroupRecord]:
    return _described(session, session.rows(f"SELECT queue, group_name FROM {_STOPPED} ORDER BY 1, 2"))


def _described(session: Session, groups: list[Row]) -> list[GroupRecord]:
    by_queue: defaultdict[str, list[str]] = defaultdict(list)
    for queue, name in groups:
        by_queue[queue].append(name)
    records = []
    for queue, names in by_queue.items():
        rows = session.rows(_FIGURES, queue=queue, names=as_json(names))
        for name, override, latest, of_running, running, hidden, pending, head, stopped in rows:
            limit = 1 if head else override or latest or of_running or 1
            records.append(GroupRecord(queue, name, limit, running, hidden + int(pending or 0), head, bool(stopped)))
    return sorted(records, key=lambda group: (not group.stopped, -group.running, group.queue, group.name))
