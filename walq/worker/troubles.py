"""Keeping one of the keeper's duties that fails from holding up the others, and saying which keep failing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ..base.text import printable
from ..errors import DatabaseBusy, WalqError
from ..runtime.logs import Trouble
from ..storage.protocol import NewerSchema
from .scoreboard import clock

T = TypeVar("T")

LASTING = 1.0
"""A duty that has failed for this long, and not for a busy database, is ill health."""
_CHARACTERS = 400


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, WalqError) else f"{type(error).__name__}: {error}"


def describe(what: str, error: BaseException) -> str:
    """One line that any database can store."""
    return printable(" ".join(f"{what} keeps failing: {_cause(error)}".split()))[:_CHARACTERS]


@dataclass
class _Failing:
    log: Trouble
    since: float = field(default_factory=clock)
    last: float = 0.0
    busy: bool = False
    text: str = ""


class Troubles:
    def __init__(self, lease: float = 30.0) -> None:
        self._lease, self._failing = lease, dict[str, _Failing]()
        self.pause = min(lease / 10, 1.0)
        """How long a duty rests after an error."""

    def attempt(self, what: str, duty: Callable[[], T]) -> T | None:
        """None if the duty failed or is resting. Raises DatabaseBusy and NewerSchema, which would stop any other."""
        known = self._failing.get(what)
        if known and not known.busy and clock() < known.last + self.pause:
            return None
        try:
            result = duty()
        except NewerSchema:
            raise
        except Exception as error:
            known = self._failing.setdefault(what, _Failing(Trouble(what)))
            known.last, known.busy, known.text = clock(), isinstance(error, DatabaseBusy), describe(what, error)
            if known.busy:
                raise
            known.log.failed(WalqError(_cause(error)))
            return None
        if known:
            self._failing.pop(what, None)
            known.log.ended()
        return result

    def lasting(self) -> list[str]:
        """A duty that has not been tried for a while is forgotten: its schedule or its worker is gone."""
        for what, known in list(self._failing.items()):
            if clock() > known.last + min(2 * self._lease, 15.0):
                self._failing.pop(what, None)
        return [f.text for f in list(self._failing.values()) if f.last - f.since > (self._lease if f.busy else LASTING)]
