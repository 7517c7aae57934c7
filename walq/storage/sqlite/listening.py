"""Following the bell when a queue's files are deleted or replaced, and its FIFOs perhaps with them."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ..protocol import Listener
from .notifier import Notifier


class Bells:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self.current = Notifier(path)

    def listen(self, queues: Sequence[str]) -> Listener:
        return _Listening(self, queues)

    def renew(self) -> None:
        """The old bell closes once no thread is using it."""
        old, self.current = self.current, Notifier(self._path)
        with suppress(OSError):  # Idle workers elsewhere must let go of the old files too. Each wakes the next.
            for name in os.listdir(f"{self._path}-wake"):
                old._write(name)


class _Listening:
    def __init__(self, bells: Bells, queues: Sequence[str]) -> None:
        self._bells, self._notifier = bells, bells.current
        self._listener = self._notifier.listen(queues)

    @property
    def stale(self) -> bool:
        """Tells its owner to listen afresh."""
        return self._notifier is not self._bells.current

    def fileno(self) -> int:
        return self._listener.fileno()

    def clear(self) -> bool:
        return self._listener.clear()

    def close(self) -> None:
        self._listener.close()
