"""Counts and durations of ended runs per minute, written with the outcomes and never lowered."""

from bisect import bisect_left
from itertools import starmap

from ..records import DURATIONS, Tally
from .database import Session

_QUARTER = 900
_KEEP_MINUTES = 2 * 3600
_KEEP_QUARTERS = 26 * 3600


class Tallies:
    """The additions of one transaction."""

    def __init__(self, now: float) -> None:
        self._minute = int(now // 60 * 60)
        self._sums: dict[tuple[int, str, str, str, int], tuple[int, float, float]] = {}

    def add(self, queue: str, task: str, outcome: str, runs: int = 1, ran: float = 0, waited: float = 0) -> None:
        self.merge(Tally(self._minute, queue, task, outcome, bisect_left(DURATIONS, ran / runs), runs, ran, waited))

    def merge(self, tally: Tally) -> None:
        key = (tally.at, tally.queue, tally.task, tally.outcome, tally.bucket)
        runs, ran, waited = self._sums.get(key, (0, 0.0, 0.0))
        self._sums[key] = (runs + tally.runs, ran + max(tally.ran, 0), waited + max(tally.waited, 0))

    def write(self, session: Session) -> None:
        session.many(
            """INSERT INTO walq_tallies AS t (at, queue, task, outcome, bucket, shard, runs, ran, waited)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (at, queue, task, outcome, bucket, shard) DO UPDATE
            SET runs = t.runs + excluded.runs, ran = t.ran + excluded.ran, waited = t.waited + excluded.waited""",
            [(*key, session.shard, *sums) for key, sums in sorted(self._sums.items())],
        )


def read(session: Session, since: float, step: int) -> list[Tally]:
    rows = session.rows(
        """SELECT at / :step * :step, queue, task, outcome, bucket, CAST(sum(runs) AS BIGINT), sum(ran), sum(waited)
        FROM walq_tallies WHERE at >= :since GROUP BY 1, 2, 3, 4, 5 ORDER BY 1""",
        since=int(since),
        step=step,
    )
    return list(starmap(Tally, rows))


def compact(session: Session, now: float) -> None:
    """Merge old minutes into quarter hours, and old quarter hours into the period that starts at zero."""
    merged = Tallies(now)
    for at, *rest in session.rows(
        f"""DELETE FROM walq_tallies WHERE at > 0 AND at < :minutes
        AND (at < :quarters OR at <> at / {_QUARTER} * {_QUARTER})
        RETURNING at, queue, task, outcome, bucket, runs, ran, waited""",
        minutes=int(now - _KEEP_MINUTES),
        quarters=int(now - _KEEP_QUARTERS),
    ):
        merged.merge(Tally(0 if at < now - _KEEP_QUARTERS else at - at % _QUARTER, *rest))
    merged.write(session)
