"""The runs of the last hour or day, summed from the tallies, which outlive the jobs."""

from collections import defaultdict

from msgspec import Struct

from ..storage import Storage
from ..storage.records import RunStats


class Period(Struct, frozen=True):
    name: str
    step: int
    steps: int
    step_name: str
    marks: tuple[str, ...]


PERIODS = {
    "hour": Period("hour", 60, 60, "minute", ("1h ago", "45m", "30m", "15m", "now")),
    "day": Period("day", 900, 96, "15 minutes", ("24h ago", "18h", "12h", "6h", "now")),
}
_COLUMNS = {
    "completed": "completed",
    "failed": "failed",
    "retried": "retried",
    "crashed": "retried",
    "snoozed": "snoozed",
}
"""By outcome. Jobs that were cancelled or expired need never have run, so they are left out."""


class Runs(Struct):
    completed: int = 0
    failed: int = 0
    retried: int = 0
    snoozed: int = 0
    ran: float = 0.0
    waited: float = 0.0

    def add(self, tally: RunStats) -> None:
        column = _COLUMNS[tally.outcome]
        setattr(self, column, getattr(self, column) + tally.runs)
        self.ran += tally.ran
        self.waited += tally.waited

    @property
    def count(self) -> int:
        return self.completed + self.failed + self.retried + self.snoozed

    @property
    def mean_wait(self) -> float | None:
        return self.waited / self.count if self.count else None

    @property
    def mean_run(self) -> float | None:
        return self.ran / self.count if self.count else None


class Series:
    """Runs in each step of a period, and in all of them."""

    def __init__(self, period: Period) -> None:
        self.steps, self.total = [Runs() for _ in range(period.steps)], Runs()

    def add(self, step: int, tally: RunStats) -> None:
        self.steps[step].add(tally)
        self.total.add(tally)


class History(Struct, frozen=True):
    period: Period
    start: int
    whole: Series
    queues: dict[str, Series]
    tasks: dict[str, Series]

    def of_queue(self, name: str) -> Series:
        return self.queues.get(name) or Series(self.period)

    def of_task(self, name: str) -> Series:
        return self.tasks.get(name) or Series(self.period)


def summarize(storage: Storage, period: Period) -> History:
    """The last step is the one under way."""
    start = (int(storage.now()) // period.step - period.steps + 1) * period.step
    whole = Series(period)
    queues: dict[str, Series] = defaultdict(lambda: Series(period))
    tasks: dict[str, Series] = defaultdict(lambda: Series(period))
    for tally in storage.run_stats(start, period.step):
        if tally.outcome in _COLUMNS and (step := (tally.at - start) // period.step) < period.steps:
            for series in (whole, queues[tally.queue], tasks[tally.task]):
                series.add(step, tally)
    return History(period, start, whole, dict(queues), dict(tasks))
