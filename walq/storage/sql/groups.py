"""The groups as an operator sees them."""

from ..records import GroupRecord
from .admission import HIDDEN, IN_ORDER, PENDING, RUNNING_IN_GROUPS
from .database import Row, Session

_STOPPED = """walq_jobs INDEXED BY walq_stopped
    WHERE place = 0 AND ordered = 1 AND (state = 'failed' OR state = 'expired')"""
_OF_GROUP = "j.queue = :queue AND j.group_name = :name"
_IN_PARK = f"{PENDING} AND j.park = g.park AND j.queue = g.queue AND j.group_name = g.name"
_FIGURES = f"""SELECT
    (SELECT group_limit FROM walq_group_limits WHERE queue = :queue AND group_name = :name),
    (SELECT group_limit FROM walq_groups WHERE name = :name AND queue = :queue AND park = 0 AND limit_from > 0),
    (SELECT max(r.group_limit) FROM {RUNNING_IN_GROUPS} AND r.queue = :queue AND r.group_name = :name),
    (SELECT count(DISTINCT r.slot) FROM {RUNNING_IN_GROUPS} AND r.queue = :queue AND r.group_name = :name),
    (SELECT count(*) FROM {PENDING} AND j.park = {HIDDEN} AND {_OF_GROUP}),
    (SELECT sum((SELECT count(*) FROM {_IN_PARK})) FROM walq_groups AS g WHERE g.name = :name AND g.queue = :queue),
    (SELECT id FROM {IN_ORDER} AND {_OF_GROUP} ORDER BY coalesce(place, id) LIMIT 1),
    EXISTS (SELECT 1 FROM {_STOPPED} AND queue = :queue AND group_name = :name)"""


def _names(session: Session, queue: str | None, name: str | None, limit: int) -> list[Row]:
    """Each source is in the order of an index, so that no more of it is read than is shown."""
    found: dict[Row, None] = {}
    for column, order, source in [
        ("group_name", "1, 2", _STOPPED),
        ("group_name", "1, 2", RUNNING_IN_GROUPS),
        ("name", "2, 1", f"walq_groups AS g WHERE name <> '' AND EXISTS (SELECT 1 FROM {_IN_PARK})"),
        ("group_name", "1, 2", f"{PENDING} AND j.park = {HIDDEN} AND group_name <> ''"),
    ]:
        tests = " AND queue = :queue" * (queue is not None) + f" AND {column} = :name" * (name is not None)
        if len(found) < limit:
            sql = f"SELECT DISTINCT queue, {column} FROM {source}{tests} ORDER BY {order} LIMIT :limit"
            found |= dict.fromkeys(session.rows(sql, queue=queue, name=name, limit=limit))
    return list(found)[:limit]


def _record(session: Session, queue: str, name: str) -> GroupRecord:
    ((override, latest, of_running, running, hidden, pending, head, stopped),) = session.rows(
        _FIGURES, queue=queue, name=name
    )
    limit = 1 if head else override or latest or of_running or 1
    return GroupRecord(queue, name, limit, running, hidden + int(pending or 0), head, bool(stopped))


def listed(session: Session, queue: str | None, name: str | None, limit: int) -> list[GroupRecord]:
    records = [_record(session, *group) for group in _names(session, queue, name, limit)]
    return sorted(records, key=lambda group: (not group.stopped, -group.running, group.queue, group.name))
