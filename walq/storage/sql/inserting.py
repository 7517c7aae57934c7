"""Storing new jobs, with their unique keys, parents and large arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import InvalidOption
from ..protocol import KEEPER
from ..records import FINISHED, Inserted, NewJob, Placement, State
from . import admission, ordering, reading
from .database import CallerSession, Session
from .transitions import end_waiting, now_waiting, waiting_state

LARGE = 1500
"""Arguments longer than this are kept outside the job's row."""


def is_simple(job: NewJob) -> bool:
    """Whether the job is one row and nothing else, but for the park of a batch."""
    placement = job.placement
    keyed = job.group or job.rate_key or job.unique
    return not (keyed or placement.after or placement.provisional or len(job.args) > LARGE)


def placed(placement: Placement, now: float) -> dict[str, Any]:
    """The columns that a placement decides."""
    due = placement.due(now)
    return {
        "state": "blocked" if placement.after else "scheduled" if due > now else "pending",
        "queue": placement.queue,
        "task": placement.task,
        "priority": placement.priority,
        "due": due,
        "enqueued_at": now,
        "ttl": placement.ttl,
        "group_limit": placement.group_limit,
    }


def queue_to_notify(row: Mapping[str, Any]) -> str:
    return str(row["queue"]) if row["state"] == "pending" else KEEPER


def insert(session: Session, jobs: Sequence[NewJob], now: float, may_mix: bool = False) -> Inserted:
    if not jobs:
        return Inserted(now, [])
    needs_admission = any(job.group or job.placement.batch for job in jobs)
    if needs_admission and not may_mix:
        ordering.refuse_mixing(session, jobs)
    ids = list(_insert_rows(session, jobs, now))
    duplicates = _find_holders(session, jobs, ids, now) if any(job.unique for job in jobs) else set()
    fresh = [pair for at, pair in enumerate(zip(ids, jobs, strict=True)) if at not in duplicates]
    if large := [(job_id, job.args) for job_id, job in fresh if len(job.args) > LARGE]:
        session.many("INSERT INTO walq_payloads (job, args) VALUES (?, ?)", large)
    if needs_admission:
        admission.add_new(session, fresh, now)
    if children := [(job_id, job.placement) for job_id, job in fresh if job.placement.after]:
        _link(session, children, now)
    for at in sorted(duplicates):
        if jobs[at].placement.debounce:
            replace(session, ids[at], jobs[at], now)
    if not (duplicates or children):
        return Inserted(now, ids)
    unusual = [at for at, job in enumerate(jobs) if at in duplicates or job.placement.after]
    records = {record.id: record for record in reading.get(session, [ids[at] for at in unusual])}
    return Inserted(now, ids, {at: records[ids[at]] for at in unusual}, frozenset(duplicates))


def _insert_rows(session: Session, jobs: Sequence[NewJob], now: float) -> Sequence[int]:
    first = jobs[0].placement
    same = placed(first, now)
    each: dict[str, Sequence[Any]] = {}

    def column(name: str, value: Callable[[Any], Any], items: Sequence[Any] = jobs) -> None:
        values = list(map(value, items))
        if values.count(values[0]) == len(values):
            same[name] = values[0]
        else:
            same.pop(name, None)
            each[name] = values

    rows, placements = [same], [first]
    if any(job.placement is not first and job.placement != first for job in jobs):
        placements = [job.placement for job in jobs]
        rows = [placed(placement, now) for placement in placements]
        for name in rows[0]:
            column(name, lambda row, name=name: row[name], rows)  # type: ignore[misc]
    session.to_notify.update(map(queue_to_notify, rows))
    each["args"] = args = [job.args for job in jobs]
    if max(map(len, args)) > LARGE:
        column("size", lambda text: len(text) if len(text) > LARGE else None, args)
        each["args"] = [text if len(text) <= LARGE else "" for text in args]
    if any(job.meta or job.group or job.rate_key or job.unique for job in jobs):
        column("meta", lambda job: job.meta)
        column("group_name", lambda job: job.group)
        column("rate_key", lambda job: job.rate_key)
        column("unique_key", lambda job: job.unique)
        column("unique_while", lambda job: job.placement.unique_while if job.unique else None)
        column("unique_held", lambda job: int(job.unique is not None))
    if any(p.provisional for p in placements):
        session.to_notify.add(KEEPER)  # The task may have been published just now.
    if any(p.ordered or p.batch or p.provisional for p in placements):
        column("park", admission.first_park)
        column("ordered", lambda job: job.placement.ordered)
    return session.insert_jobs(same, each)


def _find_holders(session: Session, jobs: Sequence[NewJob], ids: list[int], now: float) -> set[int]:
    """Replace the id of each job that was left out with its key's holder, and return their positions."""
    duplicates = set()
    unknown = [at for at, job in enumerate(jobs) if job.unique]
    # A job that is about to get new arguments must not be claimed meanwhile.
    lock = "ORDER BY id FOR UPDATE" if any(job.placement.debounce for job in jobs) else ""
    while unknown:
        keys: dict[str, set[str | None]] = {}
        for at in unknown:
            keys.setdefault(jobs[at].placement.task, set()).add(jobs[at].unique)
        holders = {
            (task, key): holder
            for task, wanted in keys.items()
            for key, holder in session.rows(
                f"""SELECT unique_key, id FROM walq_jobs INDEXED BY walq_unique
                WHERE unique_held = 1 AND task = :task AND unique_key IN :keys {lock}""",
                task=task,
                keys=list(wanted),
            )
        }
        released = []
        for at in unknown:
            holder = holders.get((jobs[at].placement.task, jobs[at].unique))
            if holder is None:
                released.append(at)
            elif holder != ids[at]:
                ids[at] = holder
                duplicates.add(at)
        # Where writers run side by side, a holder can finish between the two statements.
        if unknown := released:
            for at, job_id in zip(unknown, _insert_rows(session, [jobs[at] for at in unknown], now), strict=True):
                ids[at] = job_id
    return duplicates


def replace(session: Session, job_id: int, job: NewJob, now: float) -> None:
    """Debounce: give the waiting job the new arguments and start."""
    large, placement = len(job.args) > LARGE, job.placement
    before = admission.held_up_by(session, [job_id])
    stays = bool(placement.ordered) and [group for _, group in before] == [job.group]
    moved = session.rows(
        f"""UPDATE walq_jobs SET args = :args, size = :size, meta = :meta, group_name = :group, due = :due,
            rate_key = :rate_key, group_limit = :limit, ordered = :ordered,
            park = CASE WHEN :stays = 0 THEN :park WHEN place = 0 AND park > 0 THEN 0 ELSE park END,
            state = CASE WHEN state = 'blocked' THEN state ELSE {waiting_state(":due")} END
        WHERE id = :id AND token IS NULL AND finished_at IS NULL RETURNING id, state, queue""",
        id=job_id,
        args="" if large else job.args,
        size=len(job.args) if large else None,
        meta=job.meta,
        group=job.group,
        rate_key=job.rate_key,
        limit=placement.group_limit,
        ordered=placement.ordered,
        stays=int(stays),
        park=admission.first_park(job),
        due=placement.due(now),
        now=now,
    )
    if not moved:
        return
    session.run("DELETE FROM walq_payloads WHERE job = :id", id=job_id)
    if large:
        session.run("INSERT INTO walq_payloads (job, args) VALUES (:id, :args)", id=job_id, args=job.args)
    if not stays:
        ordering.join_back(session, [job_id] if placement.ordered else [])
        admission.wake_groups(session, before)
    now_waiting(session, moved)


def _link(session: Session, children: Sequence[tuple[int, Placement]], now: float) -> None:
    wanted = list({parent for _, placement in children for parent in placement.after})
    if isinstance(session, CallerSession):
        states = session.hold_parents(wanted)
    else:
        states = dict(
            session.rows("SELECT id, state FROM walq_jobs WHERE id IN :ids ORDER BY id FOR SHARE", ids=wanted)
        )
    edges, counts, doomed = [], [], []
    for child, placement in children:
        parents = set(placement.after)
        if unknown := [parent for parent in parents if parent not in states or parent >= child]:
            raise InvalidOption(f"{placement.task}: after: there is no job {min(unknown)} to wait for")
        enough = FINISHED if placement.after_any else (State.COMPLETED,)
        own = [(parent, child, int(placement.after_any), int(states[parent] not in enough)) for parent in parents]
        edges += own
        counts.append((sum(edge[3] for edge in own), child))
        if not placement.after_any and any(states[parent] == State.CANCELLED for parent in parents):
            doomed.append(child)
    session.many("INSERT INTO walq_edges (parent, child, any_end, open) VALUES (?, ?, ?, ?)", sorted(edges))
    session.many("UPDATE walq_jobs SET open_parents = ? WHERE id = ?", counts)
    if free := [child for count, child in counts if not count]:
        unblock = f"UPDATE walq_jobs SET state = {waiting_state('due')} WHERE id IN :ids RETURNING id, state, queue"
        now_waiting(session, session.rows(unblock, ids=free, now=now))
    if doomed:
        end_waiting(session, doomed, State.CANCELLED, now)
