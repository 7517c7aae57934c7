"""How long a job of each task is likely to take, by this worker's recent runs."""

from collections.abc import Iterable

_UNKNOWN = 10.0
_ENOUGH_TASKS = 3
_FASTEST_FALL = 16
"""One slow run, as for a lazy import, is forgotten after a few quick ones."""


class RunTimes:
    """A task that has not run yet counts as slow, until enough others have run to judge it by them."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self.costs = dict.fromkeys(tasks, _UNKNOWN)
        self._unknown = set(self.costs)
        self._first_runs: list[float] = []

    def learn(self, task: str, seconds: float) -> None:
        if task not in self._unknown:
            cost = self.costs[task]
            self.costs[task] = (cost + seconds) / 2 if seconds * _FASTEST_FALL > cost else cost / _FASTEST_FALL
            return
        self._unknown.remove(task)
        self.costs[task] = seconds
        self._first_runs.append(seconds)
        known = len(self._first_runs)
        if known == _ENOUGH_TASKS or (known > _ENOUGH_TASKS and known.bit_count() == 1):
            self.costs.update(dict.fromkeys(self._unknown, sorted(self._first_runs)[known // 2]))
