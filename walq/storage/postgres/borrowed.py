"""Working on a caller's own psycopg connection, which walq never commits, closes or reconfigures."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlencode
from weakref import WeakKeyDictionary

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...errors import InvalidOption, StorageError
from ..sql.borrowed import Borrowed
from ..sql.database import PATIENCE, Database, Session
from .bell import notify
from .server import Server, identify
from .session import Connection, PostgresSession

_identities: WeakKeyDictionary[Connection, object] = WeakKeyDictionary()


def _checked(connection: object) -> Connection:
    if not isinstance(connection, psycopg.Connection):
        kind = f"{type(connection).__module__}.{type(connection).__name__}"
        raise InvalidOption(f"connection: a queue in PostgreSQL needs a synchronous psycopg 3 connection, not a {kind}")
    return connection


def locate(connection: object) -> str:
    """A URL for the database that a connection is open on."""
    info = _checked(connection).info
    parts = conninfo_to_dict(info.dsn) | ({"password": info.password} if info.password else {})
    return f"postgresql:///?{urlencode(parts, quote_via=quote)}"


class BorrowedDatabase(Borrowed):
    def __init__(self, owner: Database, server: Server, connection: object) -> None:
        super().__init__(owner)
        self._server, self._connection = server, _checked(connection)

    @contextmanager
    def read(self) -> Iterator[PostgresSession]:
        if self._server.identity is None:
            self._owner.connect()
        session = PostgresSession(self._connection, self.location)
        if _identities.get(self._connection) != self._server.identity:
            if identify(session) != self._server.identity:
                raise InvalidOption(
                    f"connection: it does not lead to the queue in {self.location}; "
                    "a job can only join a transaction in the queue's own database and schema"
                )
            _identities[self._connection] = self._server.identity
        yield session

    @contextmanager
    def write(self, patience: float = PATIENCE, durable: bool = True) -> Iterator[Session]:
        connection = self._connection
        with self.read() as session:
            # With autocommit and no transaction open, a write commits by itself, as any statement would.
            alone = connection.autocommit and connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
            session.script("BEGIN" if alone else "SAVEPOINT walq")
            try:
                yield session
                session.script(notify(session.rings, connection) + ("COMMIT" if alone else "RELEASE walq"))
            except BaseException as cause:
                try:
                    session.script("ROLLBACK" if alone else "ROLLBACK TO walq; RELEASE walq")
                except StorageError as error:
                    if not connection.closed:
                        raise BaseExceptionGroup(f"{self.location}: the rollback failed too", [cause, error]) from None
                raise
