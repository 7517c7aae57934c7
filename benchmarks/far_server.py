"""The throwaway PostgreSQL server as if on another machine: a proxy adds 1 ms to each round trip of the workers."""

import os
import shutil
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .systems.walq_postgres import WalqOnPostgres
from .systems.walq_sqlite import Walq
from .trial import Invalid, Skipped, Trial

METHOD = (
    "In the far cases the workers reach PostgreSQL through a proxy on a Unix socket, which passes on all that the "
    "server sends 1 ms late. Connections do not wait for each other. A round is void unless a query first takes "
    "between 0.9 and 1.3 ms longer through it. The proxy shares the machine's cores."
)
_SOCKET = ".s.PGSQL.5432"


def _round_trip_ms(url: str) -> float:
    with psycopg.connect(url, autocommit=True) as connection:
        return 1000 * statistics.median(timeit.repeat(lambda: connection.execute("SELECT 1"), number=1, repeat=200))


@contextmanager
def proxied(url: str, folder: Path) -> Iterator[str]:
    """The URL of the same database, 1 ms further away."""
    if not shutil.which("cc"):
        raise Skipped("the proxy needs a C compiler named cc")
    program, source = folder / "far_server", Path(__file__).with_suffix(".c")
    if subprocess.call(["cc", "-O2", "-pthread", "-o", program, source]):
        raise Invalid(f"cc could not compile {source}")
    near = str(conninfo_to_dict(url)["host"])
    with tempfile.TemporaryDirectory(prefix="walq-far-") as far:  # Not in `folder`: a socket's path must be short.
        command = [str(program), os.path.join(far, _SOCKET), os.path.join(near, _SOCKET)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
            try:
                if not (proxy.stdout and proxy.stdout.readline()):
                    raise Invalid("the proxy did not start")
                far_url = url.replace(near, far)
                if not 0.9 <= (added := _round_trip_ms(far_url) - _round_trip_ms(url)) <= 1.3:
                    raise Invalid(f"the proxy added {added:.2f} ms to a round trip, not 1 ms; is the machine busy?")
                yield far_url
            finally:
                proxy.kill()


def from_afar(trial: Trial[Walq], measure: Callable[[Trial[Walq]], float]) -> float:
    if not isinstance(trial.system, WalqOnPostgres):
        raise Skipped("only a database server has round trips: add --subject walq_postgres")
    with proxied(trial.system.database, trial.folder) as trial.system.workers_database:
        return measure(trial)
