"""Sliding-window rates, from a ledger of starts per key.

A start is entered at the latest moment that its job may begin, so the window holds for true start times.
Each row carries the running total of its key, which makes the count in any window two index seeks.
"""

from collections import Counter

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
        self._reserved: Counter[str] = Counter()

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
        return frees_at if used + self._reserved[key] >= rate.count else None

    def reserve(self, key: str, starts: int = 1) -> None:
        self._reserved[key] += starts

    def record(self, start_by: float) -> None:
        keep: dict[str, float] = {}
        for key, window in self._used:
            keep[key] = max(window, keep.get(key, 0.0))
        rows = []
        for key, starts in (+self._reserved).items():
            last_at, total = self._last[key]
            at = max(start_by, last_at)
            rows.append((key, at, total + starts, starts, at + keep[key]))
        self._session.many(
            "INSERT INTO walq_starts (rate_key, at, total, starts, keep_until) VALUES (?, ?, ?, ?, ?)", rows
        )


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
