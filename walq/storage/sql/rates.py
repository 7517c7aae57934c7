"""Sliding-window rates, from a ledger of starts per key.

A start is entered at the latest moment that its job may begin, so the window holds for true start times.
Each row carries the running total of its key, which makes the count in any window two index seeks.
A job that goes back unstarted gets its start refunded.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from ...units import Rate
from ..protocol import CLOCK_STEP
from . import lanes
from .database import Session


class Ledger:
    """The rates that one claim meets."""

    def __init__(self, session: Session, now: float) -> None:
        self._session, self._now = session, now
        self._last: dict[str, tuple[float, int]] = {}
        self._used: dict[tuple[str, float], tuple[int, float]] = {}
        self._reserved: defaultdict[str, set[int]] = defaultdict(set)

    def _window(self, key: str, rate: Rate) -> tuple[int, float]:
        """The starts in the window, and when the oldest of them leaves it."""
        if (key, rate.window) not in self._used:
            ends = self._session.rows(
                """SELECT * FROM (SELECT 0, at, total FROM walq_starts WHERE rate_key = :key
                    ORDER BY at DESC, total DESC LIMIT 1) AS last
                UNION ALL SELECT * FROM (SELECT 1, at, total - starts FROM walq_starts
                    WHERE rate_key = :key AND at > :since ORDER BY at, total LIMIT 1) AS first ORDER BY 1""",
                key=key,
                since=self._now - rate.window,
            )
            self._last[key] = ends[0][1:] if ends else (0.0, 0)
            _, oldest, before = ends[1] if len(ends) == 2 else (1, self._now, self._last[key][1])
            self._used[key, rate.window] = (self._last[key][1] - before, oldest + rate.window)
        return self._used[key, rate.window]

    def closed_until(self, key: str, rate: Rate) -> float | None:
        """None if one more job may start."""
        used, frees_at = self._window(key, rate)
        return frees_at if used + len(self._reserved[key]) >= rate.count else None

    def reserve(self, key: str, job: int) -> None:
        self._reserved[key].add(job)

    def release(self, key: str, job: int) -> None:
        self._reserved[key].discard(job)

    def record(self, token: int, start_by: float) -> None:
        keep: dict[str, float] = {}
        for key, window in self._used:
            keep[key] = max(window, keep.get(key, 0.0))
        rows = []
        for key, jobs in self._reserved.items():
            if jobs:
                last_at, total = self._last[key]
                at = max(start_by, last_at)
                rows.append((token, key, at, total + len(jobs), len(jobs), at + keep[key], str(sorted(jobs))))
        self._session.many(
            """INSERT INTO walq_starts (token, rate_key, at, total, starts, keep_until, jobs)
            VALUES (?, ?, ?, ?, ?, ?, ?)""",
            rows,
        )


def refund(session: Session, unstarted: Sequence[tuple[int, int]]) -> None:
    """Give back the starts of jobs, given as (id, token), that were claimed and never began."""
    claims, tokens = set(unstarted), list({token for _, token in unstarted})
    entries = session.rows("SELECT token, rate_key, jobs FROM walq_starts WHERE token IN :tokens", tokens=tokens)
    if not entries:
        return
    session.lock_lanes()
    entry = "token = :token AND rate_key || '' = :key"
    for token, key, jobs in entries:
        starts = sum((job, token) in claims for job in msgspec.json.decode(jobs))
        which = {"token": token, "key": key, "starts": starts}
        for at, total in session.rows(
            f"UPDATE walq_starts SET starts = starts - :starts WHERE {entry} RETURNING at, total", **which
        ):
            later = "rate_key = :key AND at >= :at AND total >= :total"
            session.run(f"UPDATE walq_starts SET total = total - :starts WHERE {later}", at=at, total=total, **which)
        session.run(f"DELETE FROM walq_starts WHERE {entry} AND starts = 0", **which)
    own = lanes.of_jobs(session, [job for job, _ in unstarted])
    session.run("UPDATE walq_lanes SET not_before = 0 WHERE id IN :lanes", lanes=own)
    lanes.refresh(session, own)


def compact(session: Session, now: float) -> None:
    """Forget starts that have left their window, and pull back any that a clock step left in the future."""
    session.lock_lanes()
    session.run("DELETE FROM walq_starts WHERE keep_until < :now", now=now)
    if session.run(
        """UPDATE walq_starts SET at = :now, keep_until = keep_until - at + :now
        WHERE keep_until > :future AND at > :future""",
        now=now,
        future=now + CLOCK_STEP,
    ):
        lanes.reopen(session, float("inf"))
