"""The waiting messages in order, without listing the folder for each one."""

import heapq
import os
import threading
import time
from contextlib import suppress

from . import files, names

POLL = 0.02
"""The longest pause between two looks at a Watch."""

_RECHECK = 1.0
_TIME_GRAIN = 0.05
_LISTING_SHARE = 0.05


class Watch:
    """Says when a folder is worth listing, for the price of one stat."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._modified, self._changed, self._fired = 0, 0.0, 0.0

    def fired(self) -> bool:
        now, modified = time.monotonic(), os.stat(self._folder).st_mtime_ns
        if modified != self._modified:
            self._modified, self._changed = modified, now
        # Two changes in one tick of the filesystem's clock leave the same time, and a consumer's death leaves none.
        if self._fired > self._changed + _TIME_GRAIN and now < self._fired + _RECHECK:
            return False
        self._fired = now
        return True


class Backlog:
    """Names that were in new/ when it was last listed. Any of them may have been taken since."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._heap: list[tuple[names.Place, str]] = []
        self._good_until = 0.0

    @property
    def stale(self) -> bool:
        """Time to look for messages that others gave back. Listing takes a fixed share of the time at most."""
        return time.monotonic() >= self._good_until

    def _placed(self, found: set[str]) -> list[tuple[names.Place, str]]:
        placed = []
        for name in found:
            if place := names.numbered_place(name):
                placed.append((place, name))
                continue
            with suppress(FileNotFoundError):
                placed.append((names.dated_place(name, os.lstat(f"{self._folder}/{name}").st_mtime_ns), name))
        return placed

    def refresh(self) -> None:
        with self._lock:
            began = time.monotonic()
            seen = set(files.listing(self._folder))
            if placed := self._placed(seen):
                # A listing made during deliveries can show a message and miss the one before it. A second cannot.
                last = max(placed)
                placed += [entry for entry in self._placed(set(files.listing(self._folder)) - seen) if entry < last]
            heapq.heapify(placed)
            self._heap, now = placed, time.monotonic()
            self._good_until = now + max(_RECHECK, (now - began) / _LISTING_SHARE)

    def add(self, name: str) -> None:
        with self._lock:
            for entry in self._placed({name}):
                heapq.heappush(self._heap, entry)

    def next(self) -> str | None:
        with self._lock:
            return heapq.heappop(self._heap)[1] if self._heap else None
