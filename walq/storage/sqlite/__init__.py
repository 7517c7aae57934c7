"""The SQLite backend: one file in WAL mode, shared by any number of processes on one machine."""

from ..protocol import Settings
from ..sql.store import SqlStorage
from .borrowed import locate
from .database import SqliteDatabase

__all__ = ["locate", "open_sqlite"]


def open_sqlite(location: str, settings: Settings) -> SqlStorage:
    return SqlStorage(SqliteDatabase(location, settings))
