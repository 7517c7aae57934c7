"""`walq stats`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..base.units import format_duration
from ..client.stats import Stats
from ..storage.records import State
from .common import Json, open_client
from .output import console, print_json, say, table

if TYPE_CHECKING:
    from rich.table import Table

_ALWAYS_SHOWN = (State.PENDING, State.RUNNING, State.COMPLETED, State.FAILED)


def queues_table(stats: Stats) -> Table:
    states = [state for state in State if state in _ALWAYS_SHOWN or stats[state]]
    rows: list[list[object]] = [
        [
            f"{name} (paused)" if queue.paused else name,
            *(queue.counts[state] for state in states),
            format_duration(queue.oldest_wait) if queue.counts[State.PENDING] else "",
        ]
        for name, queue in stats.queues.items()
    ]
    if len(rows) != 1:
        rows.append(["total", *(stats[state] for state in states), ""])
    return table(["queue", *states, "oldest"], rows, right=[*states, "oldest"])


def stats(as_json: Json = False) -> None:
    """Count the jobs by queue and state."""
    with open_client() as client:
        found = client.stats()
    if as_json:
        print_json(found)
        return
    console().print(queues_table(found))
    if found.paused_tasks:
        say(f"paused tasks: {', '.join(found.paused_tasks)}")
