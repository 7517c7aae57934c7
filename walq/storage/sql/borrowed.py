"""The part of working on a caller's connection that is the same in every dialect."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..protocol import Listener
from .database import LOCK_TIMEOUT, Database, Session
from .inserting import queue_to_notify


class Borrowed(ABC):
    """Reads and writes on the caller's connection, and leaves all else to the database that owns the queue."""

    def __init__(self, owner: Database) -> None:
        self._owner = owner
        self.location, self.remote = owner.location, owner.remote

    @abstractmethod
    def read(self) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def write(self, lock_timeout: float = LOCK_TIMEOUT, durable: bool = True) -> AbstractContextManager[Session]: ...

    def insert_job(self, row: Mapping[str, Any]) -> int | None:
        if "park" in row:
            return None
        with self.write() as session:
            session.to_notify.add(queue_to_notify(row))
            same = dict(row)
            return session.insert_jobs(same, {"args": [same.pop("args")]})[0]

    def close(self) -> None:  # noqa: B027
        """The connection is the caller's to close."""

    def now(self) -> float:
        return self._owner.now()

    def connect(self) -> None:
        self._owner.connect()

    def on(self, connection: Any) -> Database:
        return self._owner.on(connection)

    def lend(self, lock_timeout: float = LOCK_TIMEOUT) -> AbstractContextManager[Session]:
        return self._owner.lend(lock_timeout)

    def sync(self) -> None:
        self._owner.sync()

    def notify(self, queue: str) -> None:
        self._owner.notify(queue)

    def listen(self, queues: Sequence[str]) -> Listener:
        return self._owner.listen(queues)

    def changed(self) -> bool:
        return self._owner.changed()

    def backup(self, path: str) -> None:
        self._owner.backup(path)
