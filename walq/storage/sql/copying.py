"""Copying a whole queue from one SQL database to another: one snapshot into one transaction."""

from collections.abc import Callable, Iterator

from ...errors import StorageError
from . import admission, changing
from .database import Database, Row, Served, Session

Progress = Callable[[int, int], None]
"""Is told how many jobs of how many are done."""

_PAGE = 2000
_LARGE_PAGE = 8
_JOBS = """id state queue task group_name rate_key priority due enqueued_at scheduled_for started_at finished_at ttl
    token worker attempts crashes suspect cancel committed open_parents group_limit unique_key unique_while
    unique_held size meta progress args result park ordered place slot"""
# Tables that are read at once.
_SMALL = {
    "group_limits": "queue group_name group_limit",
    "starts": "token rate_key at total starts keep_until jobs",
    "receipts": "receipt",
    "pauses": "kind name",
    "workers": "id beat seen_at keeper_pid info",
    "tasks": "name boot definition",
    "schedules": "name rule job next_at declared last_at last_job skipped boot",
    "tallies": "at queue task outcome bucket runs ran waited",
    "tally_log": "tallies",
}
# Tables that follow the jobs: the job's column, all columns, and the order to keep.
_OF_JOBS = {
    "jobs": ("id", _JOBS, "id"),
    "payloads": ("job", "job args", "job"),
    "errors": ("job", "job at attempt kind cause traceback", "job, id"),
    "edges": ("child", "parent child any_end open", "child"),
}


def _read(source: Session, table: str, columns: str, rest: str = "", **parameters: object) -> list[Row]:
    return source.rows(f"SELECT {', '.join(columns.split())} FROM walq_{table} {rest}", **parameters)


def _write(target: Session, table: str, columns: str, rows: list[Row]) -> None:
    names = columns.split()
    target.many(f"INSERT INTO walq_{table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})", rows)


def _pages(source: Session) -> Iterator[list[int]]:
    """Job ids in order, with only a few large jobs to a page."""
    after = 0
    while rows := _read(source, "jobs", "id size", f"WHERE id > :after ORDER BY id LIMIT {_PAGE}", after=after):
        page, large = [], 0
        for after, size in rows:
            page.append(after)
            if size and (large := large + 1) % _LARGE_PAGE == 0:
                yield page
                page = []
        if page:
            yield page


def _copy_all(source: Session, target: Session, progress: Progress) -> int:
    total, done = source.rows("SELECT count(*) FROM walq_jobs")[0][0], 0
    progress(done, total)
    for table, columns in _SMALL.items():
        _write(target, table, columns, _read(source, table, columns))
    for ids in _pages(source):
        for table, (key, columns, order) in _OF_JOBS.items():
            within = f"WHERE {key} BETWEEN :low AND :high ORDER BY {order}"
            _write(target, table, columns, _read(source, table, columns, within, low=ids[0], high=ids[-1]))
        admission.add_pending(target, ids)
        admission.wake_groups(target, admission.held_up_by(target, ids))
        progress(done := done + len(ids), total)
    return done


def copy(
    origin: Database,
    destination: Database,
    progress: Progress = lambda *_: None,
    approve: Callable[[], None] = lambda: None,
) -> int:
    """Returns the number of jobs. `approve` is called last, and undoes the copy by raising."""
    with destination.write() as target:
        if target.last_id() or any(target.rows(f"SELECT 1 FROM walq_{table} LIMIT 1") for table in _SMALL):
            raise StorageError(f"{destination.location} already holds a queue; copy into an empty database")
        with origin.read() as source:
            jobs, last_id = _copy_all(source, target, progress), source.last_id()
            if isinstance(origin, Served):
                changing.tell_late(target, changing.to_recheck(source, None), origin.now())
        approve()
        target.retire_ids(last_id)  # Last, because no rollback takes a sequence back.
    return jobs
