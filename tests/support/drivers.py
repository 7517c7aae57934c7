"""An application's own use of the queue's database, through sqlite3 or psycopg as the location requires."""

import sqlite3
from contextlib import closing


def is_postgres(database):
    return database.startswith(("postgresql://", "postgres://"))


def connect(database):
    """A connection with its driver's defaults: a write opens a transaction, and the caller ends it."""
    if is_postgres(database):
        import psycopg

        return psycopg.connect(database)
    return sqlite3.connect(database, timeout=30)


def sql(database, text):
    """A statement written with ?, in the driver's placeholder style."""
    return text.replace("?", "%s") if is_postgres(database) else text


def run(database, text, values=()):
    """Commit one statement on a connection of its own, and return its rows."""
    with closing(connect(database)) as connection:
        cursor = connection.execute(sql(database, text), values)
        rows = cursor.fetchall() if cursor.description else []
        connection.commit()
    return rows


def in_transaction(connection):
    if isinstance(connection, sqlite3.Connection):
        return connection.in_transaction
    return connection.info.transaction_status.name != "IDLE"
