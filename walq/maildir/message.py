"""A message that this process holds in cur/."""

import os
from contextlib import suppress
from typing import Any

from ..errors import Conflict
from . import files
from .backlog import Backlog
from .holders import Holder
from .names import Name


class Message:
    """Held until `commit`, `rollback` or `refuse`, or until its queue is closed or its process dies."""

    value: Any
    json: bytes

    def __init__(self, folder: str, name: Name, holder: Holder, backlog: Backlog) -> None:
        self.name = name.base
        self.ticket = str(name.ticket)
        """Unique to this delivery, and the same whenever it is taken again."""
        self.path = f"{folder}/cur/{name}"
        self._folder, self._name, self._holder, self._backlog = folder, name, holder, backlog
        self._released = False

    @property
    def held(self) -> bool:
        return not self._released and self._holder.alive

    def _require_held(self) -> None:
        if not self.held:
            why = "it was already released" if self._released else "its queue was closed, or this is a forked child"
            raise Conflict(f"the message {self.name!r} is no longer held: {why}")

    def commit(self) -> None:
        """Delete it."""
        self._require_held()
        with suppress(FileNotFoundError):  # file-queue's clear() empties cur/ too.
            os.unlink(self.path)
        self._released = True

    def rollback(self) -> None:
        """Put it back in its old place in line, if it is still held."""
        if self.held:
            name = str(self._name.ticketed())
            with suppress(FileNotFoundError):
                os.rename(self.path, f"{self._folder}/new/{name}")
            self._released = True
            self._backlog.add(name)

    def refuse(self, reason: str) -> str:
        """Move it to failed/, beside a file that gives the reason. Returns its new path."""
        self._require_held()
        files.make_folder(failed := f"{self._folder}/failed")
        kept = f"{failed}/{self.name}.{self.ticket}"
        files.write(f"{kept}.reason", f"{reason}\n".encode(errors="backslashreplace"))
        with suppress(FileNotFoundError):
            os.rename(self.path, kept)
        self._released = True
        return kept
