"""Transactions on walq's own connections: waiting for the write lock, syncing, and checkpointing.

Durability: on Linux a commit is made with synchronous=NORMAL and the WAL is synced after the write lock is
released, before the call returns. That is as durable as FULL and lets processes share one sync.
"""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import get_ident
from typing import Any

from ...errors import CommitUnknown, DatabaseBusy, StorageError
from ..protocol import Listener, Settings
from ..sql.database import PATIENCE, Database, Session
from ..sql.inserting import bell_for
from ..sql.migrating import blame_version
from .backup import new_file
from .bell import Bell
from .borrowed import BorrowedDatabase
from .files import Files
from .patience import patiently
from .pool import Pool
from .session import SqliteSession, error_code, insert_one, translate

_EAGER = 1.0
"""A caller with this much patience gives up after it. Workers have less, and simply come back."""


def _refuse_commit(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK


class SqliteDatabase:
    remote = False

    def __init__(self, location: str, settings: Settings) -> None:
        self._files = files = Files(location, settings)
        self.location = files.path
        self._clock = settings.clock or time.time
        self._pool = Pool(files.connect, files.release)
        self._bell = Bell(None if files.memory else files.path)
        self._await_unlock = partial(self._bell.await_unlock, eager=True)
        self._version = self._lent_on = self._rows_owed = 0

    def now(self) -> float:
        return self._clock()

    def connect(self) -> None:
        self._pool.give_back(self._pool.take())

    def close(self) -> None:
        self._pool.close()
        self._files.close()
        self._bell.close()

    def on(self, connection: Any) -> Database:
        return BorrowedDatabase(self, connection)

    @contextmanager
    def read(self) -> Iterator[Session]:
        connection = self._pool.take()
        try:
            self._execute(connection, "BEGIN")
            self._execute(connection, "PRAGMA schema_version").fetchall()
            yield SqliteSession(connection, self.location)
        except StorageError as error:
            self._blame_version(error, connection)
            raise
        finally:
            with suppress(sqlite3.Error):
                connection.rollback()
            self._pool.give_back(connection)

    def _take_to_write(self) -> sqlite3.Connection:
        if self._lent_on and self._lent_on == get_ident():
            # Waiting would block the event loop, and so the very job that could release the lock.
            raise DatabaseBusy(
                f"another job on this event loop is in its transaction() on {self.location}; "
                "in an async handler use aenqueue, which can wait for it"
            )
        return self._pool.take()

    def _execute(self, connection: sqlite3.Connection, sql: str, patience: float = PATIENCE) -> sqlite3.Cursor:
        try:
            return patiently(connection, sql, (), patience, partial(self._bell.await_unlock, eager=patience >= _EAGER))
        except sqlite3.Error as error:
            raise translate(error, self.location) from error

    @contextmanager
    def write(self, patience: float = PATIENCE, durable: bool = True) -> Iterator[Session]:
        connection = self._take_to_write()
        try:
            if rows := self._rows_owed:
                self._rows_owed = 0
                self._checkpoint_if_due(connection, rows)
            self._execute(connection, "BEGIN IMMEDIATE", patience)
            session, changes = SqliteSession(connection, self.location), connection.total_changes
            try:
                yield session
            except BaseException as error:
                self._roll_back(connection, error)
                self._blame_version(error, connection)
                raise
            self._commit(connection, "COMMIT", ())
            self._bell.unlocked()
            for queue in session.rings:
                self._bell.ring(queue)
            self._checkpoint_if_due(connection, connection.total_changes - changes, may_wait=not durable)
            if durable:
                self._sync()
        finally:
            self._pool.give_back(connection)

    @contextmanager
    def lend(self, patience: float = PATIENCE) -> Iterator[Session]:
        with self.write(patience) as session:
            connection = session.connection
            connection.set_authorizer(_refuse_commit)
            self._lent_on = get_ident()
            try:
                yield session
            except sqlite3.DatabaseError as error:
                if error_code(error) != sqlite3.SQLITE_AUTH:
                    raise
                raise StorageError("transaction() commits or rolls back by itself when its block ends") from error
            finally:
                self._lent_on = 0
                connection.set_authorizer(None)
                connection.row_factory, connection.text_factory = None, str
            if not connection.in_transaction:
                raise StorageError("SQLite rolled the job's transaction back after an error that the handler hid")

    def insert_job(self, row: Mapping[str, Any]) -> int | None:
        connection = self._take_to_write()
        try:
            inserted = self._commit(connection, insert_one(tuple(row)), tuple(row.values()))
            if not inserted.rowcount:
                return None
            self._bell.ring(bell_for(row))
            self._checkpoint_if_due(connection, 1)
            self._sync()
        except StorageError as error:
            self._blame_version(error, connection)
            raise
        finally:
            self._pool.give_back(connection)
        return inserted.lastrowid

    def _blame_version(self, error: BaseException, connection: sqlite3.Connection) -> None:
        blame_version(error, SqliteSession(connection, self.location), self.location)

    def _roll_back(self, connection: sqlite3.Connection, cause: BaseException) -> None:
        try:
            connection.rollback()
        except sqlite3.Error as error:
            raise BaseExceptionGroup(f"{self.location}: the rollback failed too", [cause, error]) from None

    def _commit(self, connection: sqlite3.Connection, sql: str, values: Sequence[Any]) -> sqlite3.Cursor:
        try:
            return patiently(connection, sql, values, PATIENCE, self._await_unlock)
        except sqlite3.Error as error:
            if error_code(error) == sqlite3.SQLITE_IOERR and error.sqlite_errorcode != sqlite3.SQLITE_IOERR_WRITE:
                raise CommitUnknown(f"{self.location}: {error}; the write may or may not be stored") from error
            raise translate(error, self.location) from error

    def _checkpoint_if_due(self, connection: sqlite3.Connection, rows: int, may_wait: bool = False) -> None:
        # The commit has succeeded, so a checkpoint that cannot run is left to the next one.
        try:
            if (wal := self._files.wal) is None or not wal.needs_checkpoint(connection, rows):
                return
            if may_wait and wal.is_long:  # Until before the next write, so that jobs just claimed start first.
                self._rows_owed = rows
            elif other := self._pool.try_take():
                try:
                    wal.checkpoint(connection, other)
                finally:
                    self._pool.give_back(other)
                    connection.rollback()
                    self._bell.unlocked()
        except (sqlite3.Error, StorageError, OSError):
            pass

    def _sync(self) -> None:
        if self._files.own_sync and (wal := self._files.wal):
            try:
                os.fdatasync(wal.file.fileno())
            except OSError as error:
                raise CommitUnknown(f"{self.location}: the sync failed ({error}); a write may be lost") from error

    def sync(self) -> None:
        connection = self._pool.take()
        try:
            self._sync()
        finally:
            self._pool.give_back(connection)

    def ring(self, queue: str) -> None:
        self._bell.ring(queue)

    def listen(self, queues: Sequence[str]) -> Listener:
        self.connect()
        try:
            return self._bell.listen(queues)
        except OSError as error:
            raise StorageError(f"cannot open {error.filename} ({error.strerror}); check its owner") from error

    def changed(self) -> bool:
        borrowed = self._pool.take()  # Holds off a fork.
        try:
            fresh = self._files.watch is None
            watch = self._files.watch = self._files.watch or self._files.connect()
            before, ((self._version,),) = self._version, self._execute(watch, "PRAGMA data_version", 0).fetchall()
        except DatabaseBusy:
            return True
        finally:
            self._pool.give_back(borrowed)
        return fresh or before != self._version

    def backup(self, path: str) -> None:
        try:
            with new_file(path) as unfinished, self.read() as session, closing(sqlite3.connect(unfinished)) as copy:
                session.connection.backup(copy)
        except sqlite3.Error as error:
            raise translate(error, path) from error
