"""walq on PostgreSQL."""

from contextlib import ExitStack

from .. import server
from .walq_sqlite import Walq


class WalqOnPostgres(Walq):
    settings = f"PostgreSQL, with every default but the number of workers and the log level; {server.SETTINGS}"

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._stack, self._url = ExitStack(), ""

    @property
    def database(self) -> str:
        self._url = self._url or server.new_database(self.folder, self._stack)
        return self._url

    def close(self) -> None:
        with self._stack:
            if self._url:
                super().close()


SYSTEM = WalqOnPostgres
