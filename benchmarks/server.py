"""The one throwaway PostgreSQL server that every side of a run shares."""

import atexit
import os
from contextlib import ExitStack
from functools import cache

from tests.support.postgres import Cluster, find_programs

SETTINGS = "a local server on a Unix socket, with its default settings (fsync and synchronous_commit on)"


@cache
def _cluster(parent: str) -> Cluster:
    if not (programs := find_programs()):
        raise OSError("PostgreSQL is not installed (Debian: apt install postgresql)")
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(Cluster(programs, parent, fsync="on"))


def new_database(folder: str, stack: ExitStack) -> str:
    """The URL of an empty database that lasts as long as `stack`, on the disk that holds `folder`."""
    return stack.enter_context(_cluster(os.path.dirname(folder)).database())
