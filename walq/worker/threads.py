"""The event loop's default executor, which knows the job that each piece of its work belongs to."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ..current import CurrentJob, running

T = TypeVar("T")


class JobThreads(ThreadPoolExecutor):
    """Cancelling `asyncio.to_thread` leaves its thread running, and an interrupted job is not over until that ends."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="walq-to-thread")
        self._owners: dict[Future[Any], CurrentJob] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if (job := running.get()) is not None:
            self._owners[future] = job
            future.add_done_callback(self._owners.pop)
        return future

    async def outlast(self, job: CurrentJob) -> None:
        while job in self._owners.copy().values():
            await asyncio.sleep(0.01)
