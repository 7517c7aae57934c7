"""Time in which the supervisor itself did not run, and children that are not running."""

from collections import deque
from collections.abc import Iterable

from walq.base import machine
from walq.worker.scoreboard import SUSPENSION, clock

TICK = 0.25
"""The longest that the supervisor sleeps."""


class Suspensions:
    """When a machine sleeps or a container is paused, the children stand still too, through no fault of theirs."""

    def __init__(self) -> None:
        self.now = clock()
        """The time of the last look. Any suspension before it is known."""
        self._gaps: deque[tuple[float, float]] = deque(maxlen=100)

    def look(self) -> None:
        expected, self.now = self.now + TICK, clock()
        if self.now > expected + SUSPENSION:
            self._gaps.append((expected, self.now))

    def since(self, time: float) -> float:
        """The seconds of suspension after a time."""
        return sum(end - max(start, time) for start, end in self._gaps if end > time)

    def awake_since(self, time: float) -> float:
        return self.now - time - self.since(time)


class Stops:
    """Children that a signal or a debugger has stopped."""

    def __init__(self, suspensions: Suspensions) -> None:
        self._suspensions, self._looked = suspensions, 0.0
        self._since: dict[tuple[int, int], float] = {}

    def look(self, pids: Iterable[int]) -> dict[int, float]:
        """For how long each has been seen to stand still. Most calls do not look, and find none."""
        if (now := self._suspensions.now) < self._looked + 2 * TICK:
            return {}
        stops = [(pid, mark) for pid in pids if (mark := machine.stop_mark(pid)) is not None]
        self._looked, self._since = now, {stop: self._since.get(stop, now) for stop in stops}
        return {pid: self._suspensions.awake_since(since) for (pid, _), since in self._since.items()}
