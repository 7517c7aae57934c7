"""A disk whose sync takes 1 ms, for every process that is started meanwhile: workers, producers and Redis."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from .trial import Invalid, Skipped

METHOD = (
    "The 1 ms disk is a preloaded library that holds each fsync and fdatasync of either side until 1 ms has passed. "
    "Syncs of different processes overlap freely."
)
# A loader that cannot preload the library only warns. In memory, a commit is this slow for no other reason.
_PROBE = """
import sqlite3, sys, timeit
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (n)")
sys.exit(min(timeit.repeat(lambda: database.execute("INSERT INTO t VALUES (1)"), number=1, repeat=20)) < 0.001)
"""


@contextmanager
def slowed(folder: Path) -> Iterator[None]:
    if not shutil.which("cc"):
        raise Skipped("the 1 ms disk needs a C compiler named cc")
    with tempfile.TemporaryDirectory(dir=folder.resolve()) as home:
        library, source = os.path.join(home, "slow_disk.so"), Path(__file__).with_suffix(".c")
        if subprocess.call(["cc", "-O2", "-shared", "-fPIC", "-o", library, source]):
            raise Invalid(f"cc could not compile {source}")
        with patch.dict(os.environ, LD_PRELOAD=library), tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            if subprocess.call([sys.executable, "-c", _PROBE, os.path.join(memory, "probe.db")]):
                raise Invalid(f"preloading {library} did not slow SQLite's commits")
            yield
