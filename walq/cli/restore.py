"""`walq restore`."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ..base.text import counted
from ..client.default import config_path
from ..config import Config, load_config
from ..errors import InvalidOption
from ..storage import url_scheme
from ..storage.sql import copying
from ..storage.sqlite.restore import Target, open_backup
from .common import Yes, confirm
from .output import say
from .places import last_id_if_stopped, open_place, open_sql


def _replace_tables(backup: sqlite3.Connection, config: Config) -> None:
    """By way of a duplicate, since the backup may have to be migrated first."""
    with TemporaryDirectory(prefix="walq-restore-") as folder:
        with closing(sqlite3.connect(path := os.path.join(folder, "backup.db"))) as duplicate:
            backup.backup(duplicate)
            with duplicate:  # Its workers are not at work on it, and must not hold up a migration.
                duplicate.execute("UPDATE walq_workers SET seen_at = 0")
        with closing(open_sql(path, migrate=True)) as origin, closing(open_sql(config, migrate=True)) as queue:
            last_id_if_stopped(queue)
            copying.copy(origin.database, queue.database, replace=True)


def restore(file: Annotated[Path, typer.Argument(help="A file that `walq backup` wrote.")], yes: Yes = False) -> None:
    """Replace the queue, which must be stopped, with a backup.

    An application's tables in the same database stay as they are. It asks first.
    """
    config = load_config(config_path())
    location = open_place(config, migrate=False).location
    if file.exists() and os.path.exists(location) and file.samefile(location):
        raise InvalidOption(f"{file} is the queue itself; give a file that `walq backup` wrote")
    with open_backup(os.path.realpath(file)) as backup:
        jobs = counted(backup.execute("SELECT count(*) FROM walq_jobs").fetchall()[0][0])
        if not yes:
            confirm(f"replace the queue in {location} with the {jobs} of {file}")
        target = None if url_scheme(config.database) else Target(location)
        if target is None or target.shared:
            _replace_tables(backup, config)
        else:
            if target.damaged:
                say(f"{location} is damaged, and is kept as {target.set_aside()}")
            target.overwrite(backup)
    rest = "; the application's tables are unchanged" if target and target.shared else ""
    say(f"restored {jobs} from {file} to {location}{rest}")
