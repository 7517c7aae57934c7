"""For a remote database, one listener in the keeper wakes the tree's workers.

A notification from a server reaches every listener, so a listener in each worker would cost a connection each, and send
them all after one job.
"""

import threading
from collections.abc import Callable

from ...storage import WorkerStorage
from ...storage.protocol import QUIET
from ..scoreboard import Board, Slot, clock
from ..waiting import QueueListener, Waker

_ECHOES = (1.5 * QUIET, 6 * QUIET)
"""When to look again after a notification, for jobs whose producer kept quiet."""


class Relay:
    def __init__(self, storage: WorkerStorage, board: Board, wake: Callable[[Slot], None]) -> None:
        self._board, self._wake, self._waker = board, wake, Waker()
        self._listener = QueueListener(storage, (), self._waker)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="walq-relay", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _run(self) -> None:
        echoes: list[float] = []
        while not self._stopped:
            if self._listener.wait(echoes[0] - clock() if echoes else None):
                echoes = [clock() + delay for delay in _ECHOES]
            elif echoes and clock() >= echoes[0]:
                del echoes[0]
            else:
                continue
            for slot in {slot.pool: slot for slot in self._board.ready() if slot.idle}.values():
                self._wake(slot)
        self._listener.close()

    def stop(self) -> None:
        self._stopped = True
        self._waker.wake()
        self._thread.join(0.5)  # It may be trying to reach the server.
        if not self._thread.is_alive():
            self._waker.close()
