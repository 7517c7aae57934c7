"""Django's database connections: joining their transactions, and keeping them fresh in a worker."""

from typing import Any

from ...client import Client
from ...errors import InvalidOption
from .api import connections, reset_queries


def driver_connection(given: Any) -> Any:
    """The driver's connection behind `django.db.connection` or `connections[alias]`."""
    if not hasattr(given, "ensure_connection"):
        raise InvalidOption(
            f"connection: expected django.db.connection or connections[alias], not a {type(given).__name__}"
        )
    given.validate_thread_sharing()
    given.validate_no_broken_transaction()
    given.close_if_health_check_failed()
    given.ensure_connection()
    return given.connection


def joinable(connection: Any, client: Client) -> bool:
    """Whether this connection is in a transaction, and on the queue's database."""
    if connection.connection is None or connection.autocommit:
        return False
    driver = driver_connection(connection)
    try:
        joined = client.storage.on(driver)
        # A file is known by its path. A server must be asked, and any read does that.
        if client.storage.remote:
            joined.paused()
    except InvalidOption:
        return False
    return True


def close_stale() -> None:
    """What Django does around a request, but sparing a transaction: a test may drain its queue inside one."""
    used = connections.all(initialized_only=True)
    if not any(connection.in_atomic_block for connection in used):
        reset_queries()
        for connection in used:
            connection.close_if_unusable_or_obsolete()
