"""Counts and durations of ended runs per minute, written with the outcomes and never lowered.

A transaction appends its counts to a log as one row, however many tasks they are of, and so waits for no other.
The keeper adds the log to the sums.
"""

from bisect import bisect_left
from collections.abc import Iterable

import msgspec

from ..records import DURATIONS, RunStats
from .database import Row, Session

_QUARTER = 900
_KEEP_MINUTES = 2 * 3600
_KEEP_QUARTERS = 26 * 3600
_LONG_LOG = 200
_SUMS_PER_STEP = 5000

_Key = tuple[int, str, str, str, int]
_Entry = tuple[str, str, str, int, int, float, float]
Sums = dict[_Key, tuple[int, float, float]]
_decoder = msgspec.json.Decoder(tuple[int, list[_Entry]])


def _decode(logged: str) -> tuple[int, list[_Entry]]:
    try:
        return _decoder.decode(logged)
    except msgspec.DecodeError:  # Its counts are lost, which must not stop the others from being added up.
        return 0, []


class RunCounter:
    """The additions of one transaction."""

    def __init__(self, now: float) -> None:
        self._minute = int(now // 60 * 60)
        self._entries: list[_Entry] = []

    def add(self, queue: str, task: str, outcome: str, runs: int = 1, ran: float = 0, waited: float = 0) -> None:
        ran, waited = ran if ran > 0 else 0.0, waited if waited > 0 else 0.0
        self._entries.append((queue, task, outcome, bisect_left(DURATIONS, ran / runs), runs, ran, waited))

    def write(self, session: Session) -> None:
        if self._entries:
            session.claims.log_runs(msgspec.json.encode((self._minute, self._entries)).decode())
            self._entries = []


def _add(sums: Sums, at: int, entries: Iterable[_Entry]) -> None:
    for queue, task, outcome, bucket, runs, ran, waited in entries:
        known = sums.get(key := (at, queue, task, outcome, bucket))
        sums[key] = (runs, ran, waited) if known is None else (known[0] + runs, known[1] + ran, known[2] + waited)


def _store(session: Session, sums: Sums) -> None:
    session.many(
        """INSERT INTO walq_run_stats AS t (at, queue, task, outcome, bucket, runs, ran, waited)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (at, queue, task, outcome, bucket) DO UPDATE
        SET runs = t.runs + excluded.runs, ran = t.ran + excluded.ran, waited = t.waited + excluded.waited""",
        [(*key, *values) for key, values in sorted(sums.items())],
    )


def read(session: Session, since: float, step: int) -> list[RunStats]:
    rows = session.rows(
        """SELECT at / :step * :step, queue, task, outcome, bucket, CAST(sum(runs) AS BIGINT), sum(ran), sum(waited)
        FROM walq_run_stats WHERE at >= :since GROUP BY 1, 2, 3, 4, 5""",
        since=int(since),
        step=step,
    )
    sums: Sums = {row[:5]: row[5:] for row in rows}
    for (logged,) in session.rows("SELECT runs FROM walq_run_log ORDER BY id"):
        at, entries = _decode(logged)
        if at >= int(since):
            _add(sums, at // step * step, entries)
    return [RunStats(*key, *values) for key, values in sorted(sums.items())]


def is_log_long(session: Session) -> bool:
    return bool(session.rows(f"SELECT 1 FROM walq_run_log ORDER BY id LIMIT 1 OFFSET {_LONG_LOG}"))


def sum_log(session: Session) -> tuple[list[Row], Sums]:
    """As many of the log's rows as make one short transaction, and their sums. This needs no write lock."""
    taken: list[Row] = []
    sums: Sums = {}
    for row in session.rows(f"SELECT id, runs FROM walq_run_log ORDER BY id LIMIT {2 * _LONG_LOG}"):
        if len(sums) < _SUMS_PER_STEP:
            _add(sums, *_decode(row[1]))
            taken.append(row)
    return taken, sums


def move_log(session: Session, rows: list[Row], sums: Sums) -> None:
    ids = [row[0] for row in rows]
    gone = session.rows("DELETE FROM walq_run_log WHERE id IN :ids RETURNING id, runs", ids=ids)
    if sorted(gone) != rows:  # Another keeper was first.
        sums = {}
        for _, logged in gone:
            _add(sums, *_decode(logged))
    _store(session, sums)


def compact(session: Session, now: float) -> None:
    """Merge old minutes into quarter hours, and old quarter hours into the period that starts at zero."""
    merged: Sums = {}
    for (at,) in session.rows(
        """WITH RECURSIVE t (at) AS (
            SELECT min(at) FROM walq_run_stats WHERE at > 0
            UNION ALL SELECT (SELECT min(at) FROM walq_run_stats WHERE at > t.at) FROM t WHERE t.at < :minutes
        ) SELECT at FROM t WHERE at < :minutes""",
        minutes=int(now - _KEEP_MINUTES),
    ):
        if (period := 0 if at < now - _KEEP_QUARTERS else at - at % _QUARTER) != at:
            old = "DELETE FROM walq_run_stats WHERE at = :at RETURNING queue, task, outcome, bucket, runs, ran, waited"
            _add(merged, period, session.rows(old, at=at))
    _store(session, merged)
