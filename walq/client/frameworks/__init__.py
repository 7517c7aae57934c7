"""The connections of other libraries, as `connection=`. Each module is loaded when its library's first one is met."""

import sys
from typing import Any


def notice_django() -> None:
    """In a Django process, make its connections to a queue's SQLite file safe, before any is handed to walq."""
    if "django.db" in sys.modules:
        from . import django  # noqa: F401


def driver_connection(given: Any) -> Any:
    """The driver's own connection behind a framework's, with the framework's transaction begun."""
    if type(given).__module__ in ("sqlite3", "psycopg"):
        return given
    packages = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    if "sqlalchemy" in packages:
        from . import sqlalchemy

        return sqlalchemy.driver_connection(given)
    if "django" in packages:
        from . import django

        return django.driver_connection(given)
    return given
