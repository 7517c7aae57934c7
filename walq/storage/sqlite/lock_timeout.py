"""Waiting for a locked database."""

import random
import sqlite3
import time
from collections.abc import Callable, Sequence
from typing import Any

from .session import error_code

_jitter = random.SystemRandom().random


def pause(waited: float) -> float:
    return min(0.00005 + waited / 2, 0.005) * (0.5 + _jitter())


def execute_waiting(
    connection: sqlite3.Connection,
    sql: str,
    values: Sequence[Any],
    lock_timeout: float,
    sleep: Callable[[float], None] = time.sleep,
) -> sqlite3.Cursor:
    """SQLite's own busy handler backs off so far that it starves old waiters, and some statements ignore it."""
    began = 0.0
    while True:
        try:
            return connection.execute(sql, values)
        except sqlite3.OperationalError as error:
            now = time.monotonic()
            began = began or now
            if error_code(error) not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or now - began >= lock_timeout:
                raise
        sleep(pause(now - began))
