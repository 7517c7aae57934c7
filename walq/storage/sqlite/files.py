"""Opening and configuring connections."""

import os
import sqlite3
import sys

from ...errors import StorageError
from ..protocol import Settings
from ..sql.database import PATIENCE
from . import schema
from .patience import patiently
from .session import SqliteSession, translate
from .wal import Wal, size_to_keep

_PAGE_SIZE = 2048
_CACHE_KIB = 8192
"""Enough for the pages that one large claim changes."""


class Files:
    """Opens connections, and owns what must close with the last of them."""

    def __init__(self, location: str, settings: Settings) -> None:
        self.memory = location == ":memory:"
        self.path = f"/walq-{os.urandom(8).hex()}" if self.memory else os.path.realpath(location)
        self.own_sync = settings.durability == "full" and sys.platform == "linux" and not self.memory
        self.wal: Wal | None = None
        self._page_size = _PAGE_SIZE
        self.watch: sqlite3.Connection | None = None
        self._anchor: sqlite3.Connection | None = None
        self._settings = settings
        self._ready = False

    def connect(self) -> sqlite3.Connection:
        if not self.memory and not self._ready:
            schema.prepare_file(self.path, self._settings.create and self._settings.migrate)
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
        tables = schema.SqliteSchema(SqliteSession(connection, self.path), self.path)
        due = tables.is_due(self._settings)
        # Switching to WAL rewrites the file's header.
        logged = not self.memory and (
            self._settings.migrate or tables.session.rows("PRAGMA journal_mode") == [("wal",)]
        )
        if logged:
            self._use_wal(connection)
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        if due:
            tables.migrate()
        if self.wal is None and logged:
            tables.version()  # The first read makes the WAL.
            self.wal = Wal(self.path, self._page_size)
        self._ready = True
        for sql in self._settings.initialization:
            connection.executescript(sql)
        if not self.memory:
            connection.execute("PRAGMA busy_timeout = 0")

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA page_size = {_PAGE_SIZE}")
        if patiently(connection, "PRAGMA journal_mode = WAL", (), PATIENCE).fetchall() != [("wal",)]:
            raise StorageError(f"{self.path} cannot use SQLite's WAL mode; put it on an ordinary local disk")
        ((self._page_size,),) = connection.execute("PRAGMA page_size").fetchall()
        full = self._settings.durability == "full" and not self.own_sync
        for pragma in (
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {size_to_keep(self._page_size)}",
            f"synchronous = {'FULL' if full else 'NORMAL'}",
            f"fullfsync = {int(full)}",
        ):
            connection.execute(f"PRAGMA {pragma}").fetchall()

    def release(self) -> None:
        for resource in (self.watch, self.wal.file if self.wal else None):
            if resource is not None:
                resource.close()
        self.watch, self.wal, self._ready = None, None, False

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()
            self._anchor = None

    def __del__(self) -> None:
        if self.wal:
            self.wal.file.close()
        self.close()
