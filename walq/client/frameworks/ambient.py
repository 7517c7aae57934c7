"""Django's SQLite connections in this thread. Callers do not name their transactions, which hold the write lock."""

from _thread import _local
from typing import Any


class _Thread(_local):
    def __init__(self) -> None:
        self.connections: dict[str, tuple[Any, Any, str]] = {}
        """By alias: Django's connection, the driver's behind it, and the path of its file."""


this_thread = _Thread()


def lock_holder(location: str) -> Any:
    """The connection that is in a transaction on this file, if any. A write must join it, or wait in vain."""
    for connection, driver, path in this_thread.connections.values():
        if path == location and connection.connection is driver and connection.in_atomic_block:
            return connection
    return None
