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
_PATIENCE = 0.015


class _Answer(NamedTuple):
    value: Any
    at: float
    cost: float


class Cache:
    """A page waits only briefly for a newer answer, unless the last one is too old to show."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, Lock()
        self._readers = ThreadPoolExecutor(thread_name_prefix="walq-dashboard")
        self._answers: dict[Hashable, _Answer] = {}
        self._reading: dict[Hashable, Future[_Answer]] = {}

    def get(self, key: Hashable, read: Callable[[], T]) -> T:
        with self._lock:
            last = self._answers.get(key)
            if last and (age := self._clock() - last.at) > _TOO_OLD:
                last = None
            if last and age < max(_FRESH, _REST * last.cost):
                return cast(T, last.value)
            if key not in self._reading:
                self._reading[key] = self._readers.submit(self._read, key, read, self._answers, self._reading)
            newer = self._reading[key]
        if last and not wait([newer], _PATIENCE).done:
            return cast(T, last.value)
        return cast(T, newer.result().value)

    def clear(self) -> None:
        # Reads under way began before the change, and finish into the tables that are dropped here.
        with self._lock:
            self._answers, self._reading = {}, {}

    def _read(
        self,
        key: Hashable,
        read: Callable[[], Any],
        answers: dict[Hashable, _Answer],
        reading: dict[Hashable, Future[_Answer]],
    ) -> _Answer:
        began = self._clock()
        try:
            value = read()
            answer = answers[key] = _Answer(value, self._clock(), self._clock() - began)
            return answer
        finally:
            with self._lock:
                del reading[key]
