"""Finding the row for which a database refuses a write of many."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .protocol import DataRefused

T = TypeVar("T")


def write_apart(
    items: Sequence[T], write: Callable[[Sequence[T]], object], give_up: Callable[[T, DataRefused], object]
) -> None:
    """Write the items in order, in as few pieces as the database takes, and give up on each that it refuses alone."""
    try:
        write(items)
    except DataRefused as error:
        if len(items) > 1:
            half = len(items) // 2
            write_apart(items[:half], write, give_up)
            write_apart(items[half:], write, give_up)
        elif items:
            give_up(items[0], error)
        else:
            raise
