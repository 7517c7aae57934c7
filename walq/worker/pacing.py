"""Under a quick trickle of jobs, a worker pauses between claims, so that one commit serves many jobs.

Otherwise it would keep the queue empty, and take the write lock twice for each job that a producer stores.
"""

_PAUSE = 0.003
_QUICK = 0.0015
"""Claims that empty the queue this soon after each other are a trickle."""
_WORTH_IT = 3
"""The jobs that a pause must bring. It brings one where each job waits for the last, and would only slow that down."""
_FIRST_TRY, _LAST_TRY = 4, 1024


class Pacing:
    def __init__(self) -> None:
        self._claimed_at = 0.0
        self._quick, self._needed = 0, _FIRST_TRY
        self._pausing = False

    def claimed(self, jobs: int, emptied: bool, now: float) -> None:
        """Note a claim, and whether it took all that there was."""
        if self._pausing:
            paid = jobs >= _WORTH_IT
            self._needed = _FIRST_TRY if paid else min(2 * self._needed, _LAST_TRY)
            self._pausing, self._quick = paid and emptied, 0
        elif jobs:
            self._quick = self._quick + 1 if now - self._claimed_at < _QUICK else 0
            self._pausing = emptied and self._quick >= self._needed
        if jobs:
            self._claimed_at = now

    def pause(self, now: float) -> float:
        """Seconds to wait before the next claim."""
        return max(self._claimed_at + _PAUSE - now, 0.0) if self._pausing else 0.0
