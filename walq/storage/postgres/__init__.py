"""The PostgreSQL backend: the shared SQL on a server, for workers on many hosts."""

from ...extras import require

with require("postgres"):
    import psycopg  # noqa: F401
