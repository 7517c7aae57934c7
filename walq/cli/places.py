"""Opening a queue that is named on the command line."""

from ..base.text import counted
from ..config import Config, load_config
from ..errors import Conflict, DatabaseBusy, InvalidOption
from ..storage import Settings, Storage, open_storage, url_scheme
from ..storage.liveness import live_workers
from ..storage.sql.database import Served
from ..storage.sql.store import SqlStorage

PLACE = "a SQLite file, a postgresql:// URL, or a queue.toml that names either"


def open_place(place: str | Config, migrate: bool) -> Storage:
    """Without `migrate`, opening it changes nothing."""
    if isinstance(place, str) and (place := place.strip()).lower().endswith(".toml") and not url_scheme(place):
        place = load_config(place)
    database, initialization = (place, ()) if isinstance(place, str) else (place.database, place.initialization)
    if database in ("", ":memory:"):
        raise InvalidOption(f"{database!r} would keep nothing; give {PLACE}")
    return open_storage(database, Settings(initialization=initialization, create=migrate, migrate=migrate))


def open_sql(place: str | Config, migrate: bool) -> SqlStorage:
    storage = open_place(place, migrate)
    if not isinstance(storage, SqlStorage):
        raise InvalidOption(f"{storage.location} is neither SQLite nor PostgreSQL, so walq cannot copy it")
    return storage


def last_id_if_stopped(storage: SqlStorage) -> int:
    if workers := live_workers(storage):
        hosts = ", ".join(sorted({worker.host for worker in workers}))
        raise Conflict(f"{storage.location} has {counted(len(workers), 'live worker')}, on {hosts}; stop them first")
    if not isinstance(storage.database, Served):
        with storage.database.read() as session:
            return session.last_id()
    try:
        return storage.database.last_committed_id()
    except DatabaseBusy as error:
        raise Conflict(
            f"an open transaction may be writing jobs in {storage.location}; stop its producers, and try again"
        ) from error
