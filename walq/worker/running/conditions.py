"""Which tasks must wait because a condition that they require is false."""

from collections.abc import Callable, Mapping

from ...runtime import hooks
from ...runtime.logs import Trouble
from ..deployment import Handler
from ..scoreboard import clock

RECHECK = 1.0


class Conditions:
    def __init__(self, handlers: Mapping[str, Handler], publish: Callable[[tuple[str, ...]], None]) -> None:
        self._required = {task: set(h.options.requires) for task, h in handlers.items() if h.options.requires}
        self._troubles = {name: Trouble(f"condition {name!r}") for names in self._required.values() for name in names}
        self._publish = publish
        self._checked = float("-inf")
        self._barred: set[str] = set()

    def _holds(self, name: str) -> bool:
        try:
            holds = bool(hooks.conditions[name]())
        except Exception as error:
            self._troubles[name].failed(error)
            return False
        self._troubles[name].ended()
        return holds

    def barred(self) -> set[str]:
        if self._required and clock() >= self._checked + RECHECK:
            unmet = tuple(name for name in sorted(self._troubles) if not self._holds(name))
            self._barred = {task for task, names in self._required.items() if not names.isdisjoint(unmet)}
            self._checked = clock()
            self._publish(unmet)
        return self._barred

    def next_check(self) -> float | None:
        """Seconds until an idle worker should look again."""
        return self._checked + RECHECK - clock() if self._barred else None
