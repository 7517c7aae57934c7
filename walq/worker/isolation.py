"""Giving a job its whole process tree, to learn whether it is what kills that tree.

The other workers claim nothing, the job waits for theirs to end, and then it runs. Each of the two periods is bounded,
so that a long job cannot stop the tree for long, and doubles with each death, so that it ends up longer than any job.

There is no lock. A race only gives the job company, and a death in company is not charged.
"""

from collections.abc import Callable

from ..storage.records import Claimed
from .scoreboard import Board, Slot, clock

ISOLATED = 2
"""A job that has been suspected this many times runs so."""
LOOK = 0.02
_PERIOD = 30.0


class Isolation:
    def __init__(self, board: Board, slot: Slot) -> None:
        self._board, self._slot = board, slot
        self._waited_for = 0

    def _others(self) -> list[Slot]:
        return [slot for slot in self._board.ready() if slot is not self._slot]

    def is_barred(self) -> bool:
        """Whether another worker has the tree."""
        board = self._board
        return clock() < board.reserved_until and any(slot.worker == board.reserved_by for slot in self._others())

    def reserve(self, job: Claimed, wait: Callable[[float], bool]) -> bool:
        """Whether the job may start. `wait` sleeps, and says whether to go on."""
        if self.is_barred():
            return False
        board, period = self._board, _PERIOD * 2 ** (job.suspect - ISOLATED)
        # A job with a rate misses its start by waiting, and is claimed again.
        until, self._waited_for = clock() + (0 if self._waited_for == job.id else period), job.id
        board.reserved_by, board.reserved_until = self._slot.worker, until + period
        while wait(LOOK) and board.reserved_by == self._slot.worker:
            if clock() >= until or not any(slot.claiming or slot.snapshot()[0] for slot in self._others()):
                board.reserved_until = clock() + period
                return True
        return False

    def release(self) -> None:
        if self._waited_for:
            self._waited_for = 0
            if self._board.reserved_by == self._slot.worker:
                self._board.reserved_until = 0.0
