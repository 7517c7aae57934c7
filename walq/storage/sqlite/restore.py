"""Reading a backup, and putting it in the place of a database, whatever state that is in."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from ...errors import Conflict, StorageError
from . import schema
from .place import ENDINGS, alone, connect_plainly, remove_foreign_log
from .session import SqliteSession, error_code, translate
from .wal import APPLICATION_TABLES


def _damage(connection: sqlite3.Connection) -> str:
    verdict: str = connection.execute("PRAGMA integrity_check(1)").fetchall()[0][0]
    return "" if verdict == "ok" else " ".join(verdict.split())


@contextmanager
def open_backup(path: str) -> Iterator[sqlite3.Connection]:
    """A backup that is a whole queue. Reading it changes nothing, and needs no right to write."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise StorageError(f"cannot read {path}; give a file that `walq backup` wrote")
    try:
        with closing(connect_plainly(path, "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1")) as backup:
            if not schema.SqliteSchema(SqliteSession(backup, path), path).version():
                raise StorageError(f"{path} holds no queue; give a file that `walq backup` wrote")
            if damage := _damage(backup):
                raise StorageError(f"{path} is damaged ({damage}); use another backup")
            yield backup
    except sqlite3.Error as error:
        raise translate(error, path) from error


@contextmanager
def _unused(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with alone(path) as connection:
            connection.execute("BEGIN EXCLUSIVE")  # A database with a rollback journal is locked only now.
            connection.execute("COMMIT")
            yield connection
    except sqlite3.Error as error:
        if error_code(error) == sqlite3.SQLITE_BUSY:
            raise Conflict(f"{path} is in use; stop its workers and every program that has it open") from error
        raise translate(error, path) from error


class Target:
    """The database that a restore would replace. Raises Conflict if it is in use."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.damaged = self.shared = False
        if not os.path.exists(path):
            return
        remove_foreign_log(path)
        try:
            with _unused(path) as connection:
                self.damaged = bool(_damage(connection))
                self.shared = not self.damaged and bool(connection.execute(APPLICATION_TABLES).fetchall())
        except StorageError as error:
            if error_code(error.__cause__) not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            self.damaged = True

    def set_aside(self) -> str:
        """Give the files another name, which is returned, and leave an empty database with their owner and mode."""
        aside, old = f"{self._path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}", os.stat(self._path)
        if os.path.lexists(aside):
            raise StorageError(f"{aside} already exists; move it away")
        for ending in ENDINGS:
            with suppress(FileNotFoundError):
                os.rename(self._path + ending, aside + ending)
        schema.prepare_file(self._path, create=True)
        with suppress(PermissionError):
            os.chmod(self._path, old.st_mode & 0o777)
            os.chown(self._path, old.st_uid, old.st_gid)
        return aside

    def overwrite(self, backup: sqlite3.Connection) -> None:
        """In one transaction of SQLite's, so that the file stays the same file, and no old log outlives it."""
        schema.prepare_file(self._path, create=True)
        remove_foreign_log(self._path)
        with _unused(self._path) as connection:
            session, last_id = SqliteSession(connection, self._path), 0
            with suppress(StorageError):  # It may hold no queue.
                last_id = session.last_id()
            session.rows("PRAGMA journal_mode = DELETE")  # In WAL mode, the size of a page could not change.
            backup.backup(connection)
            session.retire_ids(last_id)
