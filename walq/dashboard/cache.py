"""Recent answers to the queries that read many rows, shared by everyone who is watching."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Lock
from typing import Any, NamedTuple, TypeVar, cast

T = TypeVar("T")

_FRESH = 1.0
_REST = 10
"""An answer is kept for this many times what it cost, so that watching takes little from the workers."""
_TOO_OLD = 60.0
_TIMEOUT = 0.015


class _Answer(NamedTuple):
    value: Any
    at: float
    cost: float


_Entry = tuple[Future[_Answer] | None, Future[_Answer]]


class Cache:
    """A page waits only briefly for a newer answer, unless the last one is too old to show."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, Lock()
        self._readers = ThreadPoolExecutor(thread_name_prefix="walq-dashboard")
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, read: Callable[[], T]) -> T:
        last, newer = self.begin(key, read)
        if last and last is not newer and not wait([newer], _TIMEOUT).done:
            newer = last
        return cast(T, newer.result().value)

    def begin(self, key: Hashable, read: Callable[[], Any]) -> _Entry:
        """Start reading unless the answer is fresh. Returns the last answer that may be shown, and the best one."""
        with self._lock:
            last, newer = self._entries.get(key, (None, None))
            if newer and newer.done():
                last, newer = None if newer.exception() else newer, None
            if last:
                answer = last.result()
                if (age := self._clock() - answer.at) > _TOO_OLD:
                    last = None
                elif age < max(_FRESH, _REST * answer.cost):
                    newer = last
            entry = self._entries[key] = last, newer or self._readers.submit(self._read, read)
            return entry

    def clear(self) -> None:
        """Forget every answer, and every read under way."""
        with self._lock:
            self._entries.clear()

    def _read(self, read: Callable[[], Any]) -> _Answer:
        began, value = self._clock(), read()
        return _Answer(value, self._clock(), self._clock() - began)
