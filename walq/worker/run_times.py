"""How long a job of each task is likely to take, by this worker's recent runs."""

from collections.abc import Iterable

_UNKNOWN = 10.0
_ENOUGH_TASKS = 16


class RunTimes:
    """A task that has not run yet counts as slow, until enough others have run to judge it by their average."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self.costs = dict.fromkeys(tasks, _UNKNOWN)
        self._unknown = set(self.costs)
        self._guess, self._first_runs = _UNKNOWN, 0.0

    def learn(self, task: str, seconds: float) -> None:
        if task not in self._unknown:
            self.costs[task] = (self.costs[task] + seconds) / 2
            return
        self._unknown.remove(task)
        self.costs[task] = seconds
        self._first_runs += seconds
        known = len(self.costs) - len(self._unknown)
        if known >= _ENOUGH_TASKS and not self._guess / 2 <= self._first_runs / known <= self._guess * 2:
            self._guess = self._first_runs / known
            self.costs.update(dict.fromkeys(self._unknown, self._guess))
