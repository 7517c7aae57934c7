"""Opening a queue that is named on the command line."""

from ..config import Config, load_config
from ..errors import InvalidOption
from ..storage import Settings, Storage, open_storage, url_scheme

PLACE = "a SQLite file, a postgresql:// URL, or a queue.toml that names either"


def open_place(place: str | Config, migrate: bool) -> Storage:
    """Without `migrate`, opening it changes nothing."""
    if isinstance(place, str) and (place := place.strip()).lower().endswith(".toml") and not url_scheme(place):
        place = load_config(place)
    database, initialization = (place, ()) if isinstance(place, str) else (place.database, place.initialization)
    if database in ("", ":memory:"):
        raise InvalidOption(f"{database!r} would keep nothing; give {PLACE}")
    return open_storage(database, Settings(initialization=initialization, create=migrate, migrate=migrate))
