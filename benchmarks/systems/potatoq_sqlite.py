"""potatoq on SQLite."""

from collections.abc import Callable
from typing import Any

from potatoq import Potatoq, group

from ..handlers import PAYLOAD
from . import BATCH, Handler, System, Workers, script


class PotatoqOnSqlite(System):
    distribution = package = "potatoq"
    settings = (
        "SQLite with durable=True (synchronous=FULL); results ignored; no time limit, no scheduler and no recycling "
        "of processes; bulk enqueue through group(); its own polling, which backs off from 2 ms to 50 ms"
    )

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._app = Potatoq("bench", broker=f"sqlite:///{folder}/potatoq.db")
        self._app.conf.update(
            broker_transport_options={"durable": True},
            task_ignore_result=True,
            task_time_limit=None,
            worker_max_tasks_per_child=None,
        )

    def _task(self, handler: Handler) -> Any:
        return self._app.task(handler)

    def declare(self, handler: Handler) -> object:
        self._task(handler)
        return self._app

    def command(self, workers: Workers, module: str) -> list[str]:
        command = [script("potatoq"), f"--app={module}:app", "worker", "--no-scheduler"]
        command += [f"--concurrency={workers.processes}", f"--threads={workers.concurrency}"]
        return command + ["--loglevel=WARNING"] * workers.quiet

    def enqueuer(self, handler: Handler) -> Callable[[int, str], object]:
        enqueue: Callable[[int, str], object] = self._task(handler).delay
        return enqueue

    def fill(self, handler: Handler, numbers: range) -> None:
        task = self._task(handler)
        for start in range(0, len(numbers), BATCH):
            group([task.s(number, PAYLOAD) for number in numbers[start : start + BATCH]]).apply_async()

    def unfinished(self) -> int:
        return sum(self._app.broker.queue_sizes().values())

    def close(self) -> None:
        self._app.close()


SYSTEM = PotatoqOnSqlite
