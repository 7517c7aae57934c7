"""Transactions that a framework keeps for each thread, which callers therefore do not name."""

from collections.abc import Callable
from typing import Any

lock_holders: list[Callable[[str], Any]] = []
"""Each gives, for the path of a SQLite file, this thread's connection that is in a transaction on it, or None."""
