"""The PostgreSQL backend: the shared SQL on a server, for workers on many hosts."""

from ...extras import require

with require("postgres"):
    from ..protocol import Settings
    from ..sql.store import SqlStorage
    from .borrowed import locate
    from .database import PostgresDatabase

__all__ = ["locate", "open_postgres"]


def open_postgres(url: str, settings: Settings) -> SqlStorage:
    return SqlStorage(PostgresDatabase(url, settings))
