"""Opening and configuring connections, and waiting for a locked database."""

import io
import os
import random
import sqlite3
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import StorageError
from ..protocol import Settings
from ..sql.database import PATIENCE
from . import schema
from .session import error_code, translate

_PAGE_SIZE = 2048
# An application's own connections checkpoint by themselves at 1,000 pages, so stay below that.
_WAL_PAGES = 800
_jitter = random.SystemRandom().random


def _pause(waited: float) -> float:
    return min(0.00005 + waited / 2, 0.005) * (0.5 + _jitter())


def patiently(
    connection: sqlite3.Connection,
    sql: str,
    values: Sequence[Any],
    patience: float,
    sleep: Callable[[float], None] = time.sleep,
) -> sqlite3.Cursor:
    """SQLite's own busy handler backs off so far that it starves old waiters, and some statements ignore it."""
    began = 0.0
    while True:
        try:
            return connection.execute(sql, values)
        except sqlite3.OperationalError as error:
            now = time.monotonic()
            began = began or now
            if error_code(error) not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or now - began >= patience:
                raise
        sleep(_pause(now - began))


class Files:
    """Opens connections, and owns what must close with the last of them."""

    def __init__(self, location: str, settings: Settings) -> None:
        self.memory = location == ":memory:"
        self.path = f"/walq-{os.urandom(8).hex()}" if self.memory else os.path.realpath(location)
        self.own_sync = settings.durability == "full" and sys.platform == "linux" and not self.memory
        self.wal: io.FileIO | None = None
        self.wal_limit = 0
        self.watch: sqlite3.Connection | None = None
        self._anchor: sqlite3.Connection | None = None
        self._settings = settings
        self._ready = False

    def connect(self) -> sqlite3.Connection:
        if not self.memory and not self._ready:
            schema.prepare_file(self.path, self._settings.create)
        try:
            connection = self._open()
            try:
                self._configure(connection)
            except BaseException:
                connection.close()
                raise
        except sqlite3.Error as error:
            raise translate(error, self.path) from error
        return connection

    def _open(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"file:{self.path}?vfs=memdb" if self.memory else self.path,
            uri=self.memory,
            timeout=PATIENCE,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )

    def _configure(self, connection: sqlite3.Connection) -> None:
        if self.memory:
            # The database lives as long as one connection does, forks included.
            self._anchor = self._anchor or self._open()
        else:
            self._use_wal(connection)
        for pragma in ("secure_delete = OFF", "temp_store = MEMORY"):
            connection.execute(f"PRAGMA {pragma}")
        if not self._ready and not schema.is_current(connection, self.path):
            patiently(connection, "BEGIN IMMEDIATE", (), PATIENCE)
            schema.migrate(connection, self.path)
            connection.execute("COMMIT")
        if self.wal is None and not self.memory:
            # Unlike the database and its -shm, the WAL carries no locks that closing a descriptor would drop.
            self.wal = io.FileIO(f"{self.path}-wal")
        self._ready = True
        for sql in self._settings.initialization:
            connection.executescript(sql)
        if not self.memory:
            connection.execute("PRAGMA busy_timeout = 0")

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        if not schema.is_current(connection, self.path) and not self._settings.create:
            raise StorageError(f"{self.path} holds no queue of this version yet; start walq-supervise first")
        connection.execute(f"PRAGMA page_size = {_PAGE_SIZE}")
        if patiently(connection, "PRAGMA journal_mode = WAL", (), PATIENCE).fetchall() != [("wal",)]:
            raise StorageError(f"{self.path} cannot use SQLite's WAL mode; put it on an ordinary local disk")
        ((page_size,),) = connection.execute("PRAGMA page_size").fetchall()
        # The file is cut back to this size at each reset, so a longer file means that a checkpoint is due.
        self.wal_limit = _WAL_PAGES * (page_size + 24)
        full = self._settings.durability == "full" and not self.own_sync
        for pragma in (
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {self.wal_limit}",
            f"synchronous = {'FULL' if full else 'NORMAL'}",
            f"fullfsync = {int(full)}",
        ):
            connection.execute(f"PRAGMA {pragma}").fetchall()
        schema.is_current(connection, self.path)

    def release(self) -> None:
        for resource in (self.watch, self.wal):
            if resource is not None:
                resource.close()
        self.watch, self.wal, self._ready = None, None, False

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()
            self._anchor = None

    def __del__(self) -> None:
        if self.wal:
            self.wal.close()
        self.close()
