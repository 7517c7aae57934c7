"""Under a quick trickle of jobs, one worker of a pool pauses between claims, so that one commit serves many jobs.

Otherwise the pool would keep the queue empty, and take the write lock twice for each job that a producer stores.
Its other workers stand back for as long as that one keeps up.
"""

from collections.abc import Callable, Iterable

from ..scoreboard import Slot, clock

_PAUSE = 0.004
_STAND_BACK = 0.002
"""How much longer the others wait, so that they find the next pause begun."""
_QUICK = 0.002
"""Claims this soon after each other are a trickle."""
_WORTH_IT = 3
"""The jobs that a pause must bring. It brings one where each job waits for the last, and would only slow that down."""
_FIRST_TRY, _LAST_TRY = 4, 1024


class Pacing:
    def __init__(self, slot: Slot, peers: Callable[[], Iterable[Slot]]) -> None:
        self._slot, self._peers = slot, peers
        self._claimed_at = 0.0
        self._quick, self._needed = 0, _FIRST_TRY
        self._pausing = False

    def claimed(self, jobs: int, emptied: bool) -> None:
        """Note a claim, and whether it took all that there was."""
        now = clock()
        if self._pausing:
            paid = jobs >= _WORTH_IT
            self._needed = _FIRST_TRY if paid else min(2 * self._needed, _LAST_TRY)
            self._pausing, self._quick = paid and emptied, 0
        elif jobs:
            self._quick = self._quick + 1 if now - self._claimed_at < _QUICK else 0
            self._pausing = emptied and self._quick >= self._needed and self._others_pause() < now
        if jobs:
            self._claimed_at = now
        self._slot.pauses_until = now + _PAUSE if self._pausing else 0.0

    def _others_pause(self) -> float:
        return max((peer.pauses_until for peer in self._peers() if peer is not self._slot), default=0.0)

    def pause(self) -> float:
        """Seconds to wait after starting a claim's jobs."""
        return max(self._slot.pauses_until - clock(), 0.0) if self._pausing else 0.0

    def stand_back(self) -> float:
        """Seconds for which a worker that has nothing to record should leave new jobs to another."""
        return max(self._others_pause() + _STAND_BACK - clock(), 0.0)
