"""`walq migrate`."""

from contextlib import closing
from typing import Annotated

import typer
from setproctitle import setproctitle

from ..client.default import config_path
from ..config import load_config
from ..storage.protocol import OlderSchema
from ..storage.sql.database import VERSION
from .output import say
from .places import PLACE, open_place


def migrate(
    database: Annotated[str | None, typer.Argument(help=f"The queue: {PLACE}. Default: the config's.")] = None,
) -> None:
    """Create the queue's tables, or bring them up to this version of walq. Stop older workers first."""
    setproctitle("walq: migrate")  # The argument may hold a password.
    place = load_config(config_path()) if database is None else database
    try:
        with closing(open_place(place, migrate=False)) as storage:
            storage.connect()
    except OlderSchema as older:
        version = older.version
    else:
        say(f"{storage.location} has schema version {VERSION}; there is nothing to do")
        return
    with closing(open_place(place, migrate=True)) as storage:
        storage.connect()
    if version:
        say(f"migrated {storage.location} from schema version {version} to {VERSION}")
    else:
        say(f"created the tables of schema version {VERSION} in {storage.location}")
