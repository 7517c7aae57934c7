"""SQLAlchemy's sessions and connections as `connection=`."""

from typing import Any

from ...errors import InvalidOption
from ...extras import require
from ...storage.sqlite.application import adopt_if_queue

with require("sqlalchemy"):
    from sqlalchemy import Connection, Engine, PoolProxiedConnection, event
    from sqlalchemy.exc import UnboundExecutionError
    from sqlalchemy.orm import Session, scoped_session

_DRIVERS = ("sqlite+pysqlite", "postgresql+psycopg")
_ASYNC = (
    "connection: walq's drivers are synchronous, so a job cannot join an asyncio transaction of SQLAlchemy; "
    "use a plain Session, or commit first and then `await task.aenqueue(…)` without connection="
)


def share(engine: Engine) -> None:
    """Make an engine's connections to the queue's SQLite file safe beside workers. `connection=` does so too."""
    if engine.driver == "pysqlite" and not event.contains(engine, "savepoint", _begin_first):
        event.listen(engine, "checkout", _adopt)
        event.listen(engine, "savepoint", _begin_first)


def _adopt(raw: Any, *_: object) -> None:
    adopt_if_queue(raw)


def _begin_first(connection: Connection, _: object) -> None:
    """Otherwise the savepoint would be the transaction: releasing it would commit, and it could not wait for a lock."""
    raw: Any = connection.connection.driver_connection
    if _begins_late(raw) and not raw.in_transaction and adopt_if_queue(raw):
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _keep_savepoints(_: object, __: object, statement: str, parameters: Any, *___: object) -> tuple[str, Any]:
    """For one that may have begun before `share`. A savepoint that is never released ends with its transaction."""
    return "SELECT 1" if statement.startswith("RELEASE SAVEPOINT sa_savepoint_") else statement, parameters


def driver_connection(given: object) -> Any:
    """The driver's connection behind a Session, scoped session or Connection, inside SQLAlchemy's transaction."""
    if isinstance(given, PoolProxiedConnection):
        return given.driver_connection
    connection = _connection(given)
    dialect = connection.dialect
    if dialect.is_async:
        raise InvalidOption(_ASYNC)
    if (driver := f"{dialect.name}+{dialect.driver}") not in _DRIVERS:
        raise InvalidOption(
            f"connection: a job cannot join a transaction on {driver}; "
            "give the engine a sqlite:// or postgresql+psycopg:// URL, or enqueue after the commit"
        )
    if not connection.in_transaction():
        connection.begin()  # Otherwise SQLAlchemy would see nothing to commit, and roll the job back on closing.
    raw = connection.connection.driver_connection
    if dialect.name == "sqlite":
        share(connection.engine)
        if connection.in_nested_transaction() and _begins_late(raw):
            event.listen(connection, "before_cursor_execute", _keep_savepoints, retval=True)
    return raw


def _begins_late(raw: Any) -> bool:
    """sqlite3's default sends BEGIN only before a write. SQLite does not tell whether one came before a savepoint."""
    return raw.isolation_level is not None and not isinstance(getattr(raw, "autocommit", None), bool)


def _connection(given: object) -> Connection:
    if isinstance(given, Connection):
        return given
    if isinstance(given, Session | scoped_session):
        try:
            return given.connection()
        except UnboundExecutionError:
            raise InvalidOption(
                "connection: this Session is not bound to one engine; "
                'pass session.connection(bind_arguments={"mapper": Model}) for a model in the queue\'s database'
            ) from None
    # By name, since importing that package needs greenlet.
    if any(kind.__module__.startswith("sqlalchemy.ext.asyncio") for kind in type(given).__mro__):
        raise InvalidOption(_ASYNC)
    raise InvalidOption(
        f"connection: SQLAlchemy's {type(given).__name__} has no transaction to join; pass a Session or a Connection"
    )
