"""A worker's threads: real ones, and for the event loop's executor, ones that know the job that they work for."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ...config import Config
from ...runtime.current import RunState, run_here

T = TypeVar("T")

_PATCHERS = (
    ("gevent", "gevent.monkey", "is_module_patched", ("queue", "select", "threading")),
    ("eventlet", "eventlet.patcher", "is_monkey_patched", ("select", "thread")),
)


def green_threads() -> str:
    """The library, if any, that has put its own threads or polling in the place of the standard ones."""
    for library, module, test, names in _PATCHERS:
        if (is_patched := getattr(sys.modules.get(module), test, None)) and any(map(is_patched, names)):
            return library
    return ""


def refuse_green_threads(config: Config) -> None:
    """Raises ConfigError."""
    if library := green_threads():
        raise config.error(
            "modules",
            f"{library} has monkey-patched the standard library, and a worker needs real threads and epoll; "
            "patch only in the web server's entry point, not in a module that workers import, "
            "and use `concurrency` to run many jobs at once",
        )


class JobThreads(ThreadPoolExecutor):
    """Cancelling `asyncio.to_thread` leaves its thread running, and an interrupted job is not over until that ends."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="walq-to-thread")
        self._owners: dict[Future[Any], RunState] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if (run := run_here()) is not None:
            self._owners[future] = run
            future.add_done_callback(self._owners.pop)
        return future

    async def outlast(self, run: RunState) -> None:
        while run in self._owners.copy().values():
            await asyncio.sleep(0.01)
