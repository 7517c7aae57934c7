"""`walq copy`."""

from contextlib import closing
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from setproctitle import setproctitle

from ..base.text import counted
from ..errors import Conflict
from ..storage.protocol import OlderSchema
from ..storage.sql import copying, migrating
from ..storage.sql.store import SqlStorage
from .output import say
from .places import PLACE, last_id_if_stopped, open_sql


def _require_current(source: SqlStorage) -> None:
    try:
        source.connect()
    except OlderSchema as older:
        if not older.version:
            raise
        raise Conflict(
            f"{migrating.describe(older.version, source.location)}, and a copy never changes its source; "
            "run `walq migrate` on it, or on a duplicate of it, and copy that"
        ) from None


def copy(
    source: Annotated[str, typer.Argument(help=f"The queue, which must be stopped: {PLACE}.")],
    dest: Annotated[str, typer.Argument(help=f"An empty database: {PLACE}.")],
) -> None:
    """Copy a stopped queue, whole, between SQLite and PostgreSQL. The source is left as it is."""
    setproctitle("walq: copy")  # The arguments may hold passwords.
    console = Console(stderr=True)
    columns = "jobs", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with closing(open_sql(source, migrate=False)) as origin:
        _require_current(origin)
        last_id = last_id_if_stopped(origin)

        def approve() -> None:
            if last_id_if_stopped(origin) != last_id:
                raise Conflict(f"jobs were enqueued in {origin.location} meanwhile; stop its producers, and copy again")

        with (
            closing(open_sql(dest, migrate=True)) as destination,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
        ):
            task = bar.add_task("", total=None)

            def show(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total)

            jobs = copying.copy(origin.database, destination.database, show, approve)
    say(f"copied {counted(jobs)} from {origin.location} to {destination.location}")
