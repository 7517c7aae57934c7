"""Django's database connections: joining their transactions, sharing their SQLite file, and keeping them fresh."""

from contextlib import suppress
from typing import Any

from ...client import Client
from ...default import get_client
from ...errors import InvalidOption, WalqError
from ...storage.sqlite.application import adopt, adopt_if_queue, file_of
from .api import connection_created, connections, reset_queries, settings


def _begin_immediately(connection: Any) -> None:
    """A deferred transaction that has read cannot wait for the write lock: it fails if a worker has written since."""
    if connection.vendor == "sqlite":
        connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"


def _share(connection: Any, **_: object) -> None:
    """Make an open connection safe beside workers, if its SQLite file holds a queue or is about to."""
    if connection.vendor != "sqlite" or (driver := connection.connection) is None or connection.is_in_memory_db():
        return
    with suppress(WalqError):  # There may be no default client.
        if adopt_if_queue(driver):
            _begin_immediately(connection)
        elif (path := file_of(driver)) == (storage := get_client().storage).location:
            adopt(driver, path)
            _begin_immediately(connection)
            if not driver.in_transaction:
                storage.connect()  # Making the queue takes the write lock, which an atomic() block would hold.


def driver_connection(given: Any) -> Any:
    """The driver's connection behind `django.db.connection` or `connections[alias]`."""
    if not hasattr(given, "ensure_connection"):
        raise InvalidOption(
            f"connection: expected django.db.connection or connections[alias], not a {type(given).__name__}"
        )
    driver = _opened(given)
    _begin_immediately(given)
    return driver


def _opened(given: Any) -> Any:
    given.validate_thread_sharing()
    given.validate_no_broken_transaction()
    given.close_if_health_check_failed()
    given.ensure_connection()
    return given.connection


def joinable(connection: Any, client: Client) -> bool:
    """Whether this connection is in a transaction, and on the queue's database."""
    if connection.connection is None or connection.autocommit:
        return False
    driver = _opened(connection)
    try:
        joined = client.storage.on(driver)
        # A file is known by its path. A server must be asked, and any read does that.
        if client.storage.remote:
            joined.paused()
    except InvalidOption:
        return False
    _begin_immediately(connection)  # Another thread may have opened it before this module was loaded.
    return True


def close_stale() -> None:
    """What Django does around a request, but sparing a transaction: a test may drain its queue inside one."""
    used = connections.all(initialized_only=True)
    if not any(connection.in_atomic_block for connection in used):
        reset_queries()
        for connection in used:
            connection.close_if_unusable_or_obsolete()
            connection.health_check_enabled = True  # The server may restart before the next job.


def replace_if_dead(connection: Any, **_: object) -> None:
    """For `connection_created` in a worker. A pool hands out connections that died while they waited in it."""
    if pool := getattr(connection, "pool", None) if connection.vendor == "postgresql" else None:
        try:
            pool.check_connection(connection.connection)
        except connection.Database.OperationalError:
            connection.close()
            pool.check()  # Its neighbours have probably died with it.
            connection.connect()


connection_created.connect(_share)
for _open in connections.all(initialized_only=True) if settings.configured else ():
    _share(_open)
