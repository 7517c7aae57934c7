"""huey on SQLite."""

import os
from collections.abc import Callable
from typing import Any

from huey import SqliteHuey  # type: ignore[import-untyped]

from ..handlers import PAYLOAD, echo, fail
from . import Handler, System, Workers, script


class Huey(System):
    distribution = package = "huey"
    settings = (
        "SqliteHuey in WAL mode with fsync=True, cache_mb=64 and timeout=60; results=False except where results or "
        "failures are measured; process workers (threads in the threads case); no periodic tasks; polling every "
        "10 ms with no back-off, except in the idle cases, where its slower default costs it less"
    )

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._huey = self._open(fsync=True)

    def _open(self, fsync: bool) -> Any:
        path = os.path.join(self.folder, "huey.db")
        return SqliteHuey(filename=path, fsync=fsync, results=False, cache_mb=64, timeout=60)

    def declare(self, handler: Handler) -> object:
        self.enqueuer(handler)
        self._huey.results = handler in (echo, fail)
        return self._huey

    def command(self, workers: Workers, module: str) -> list[str]:
        if workers.processes > 1 and workers.concurrency > 1:
            raise ValueError("huey runs processes or threads, not both")
        kind = "thread" if workers.concurrency > 1 else "process"
        command = [script("huey_consumer"), f"{module}.app", "--no-periodic", "--graceful-signal=TERM"]
        command += [f"--worker-type={kind}", f"--workers={workers.processes * workers.concurrency}"]
        return command + ["--quiet"] * workers.quiet + ["--delay=0.01", "--backoff=1"] * workers.eager

    def enqueuer(self, handler: Handler) -> Callable[[int, str], object]:
        enqueue: Callable[[int, str], object] = self._huey.task()(handler)
        return enqueue

    def fill(self, handler: Handler, numbers: range) -> None:
        unsynced = self._open(fsync=False)  # huey has no bulk enqueue, and filling its queue is never timed.
        enqueue = unsynced.task()(handler)
        for number in numbers:
            enqueue(number, PAYLOAD)
        unsynced.storage.close()

    def unfinished(self) -> int:
        return int(self._huey.pending_count())

    def outcomes(self) -> int:
        """How many jobs have a stored result or error."""
        return int(self._huey.result_count())

    def close(self) -> None:
        self._huey.storage.close()


SYSTEM = Huey
