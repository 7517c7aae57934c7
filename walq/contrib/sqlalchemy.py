"""SQLAlchemy beside a SQLite queue. Its sessions work as `connection=` without this module."""

from ..client.frameworks.sqlalchemy import share as share
