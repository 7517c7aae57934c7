"""`walq init`."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import WalqError
from .output import say

_CONFIG = """\
# Paths are relative to this file.
database = "queue.db"
modules = ["jobs"]

# processes = 4      # Default: the usable CPUs.
# concurrency = 1    # Jobs at once in each process.
"""

_JOBS = """\
import walq


@walq.task(max_attempts=3, timeout="30s")
def greet(name: str) -> str:
    return f"Hello, {name}!"
"""


def _create(path: Path, text: str) -> bool:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    say(f"wrote {path}")
    return True


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a queue.toml and a jobs.py.

    A file that is already there is never overwritten.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not _create(folder / "queue.toml", _CONFIG):
        raise WalqError(f"{folder / 'queue.toml'} already exists, so nothing was written")
    if not _create(folder / "jobs.py", _JOBS):
        say(f"kept {folder / 'jobs.py'}, which was already there")
        return
    print('\nIn that folder, try:\n  walq enqueue jobs.greet \'{"name": "world"}\'')
    print("  walq-supervise --drain\n  walq show 1")
