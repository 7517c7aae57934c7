"""Keeping a queue from filling its disk to the last block.

Every write, even a deletion, goes to the log first, and the log can be used again only once the database has grown by
the new pages in it. With no room for that, the queue could be neither drained nor cleared. So a write that makes the
database grow is refused a little early: a producer's first, and later a worker's.
"""

import os
import sys

from ..sql.database import Session
from .session import disk_full

CACHE = 8 << 20
"""The bytes of a connection's page cache: enough for what one large claim changes."""
RESERVE = 4 << 20
LOW = 2 * CACHE + RESERVE
"""With this much free beyond the size of the log, any commit leaves the reserve whole."""


def free_bytes(file: int | str) -> int:
    try:
        disk = os.statvfs(file)
    except OSError:
        return sys.maxsize
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize  # Some filesystems do not tell.


def _number(session: Session, pragma: str) -> int:
    return int(session.rows(f"PRAGMA {pragma}")[0][0])


def pages_in_use(session: Session) -> int:
    return _number(session, "page_count") - _number(session, "freelist_count")


def require_room(session: Session, path: str, pages_before: int, for_worker: bool) -> None:
    """Before a commit. Raises DiskFull if the transaction adds to the database, and would take from the reserve."""
    try:
        size, free = os.path.getsize(path), free_bytes(path)
    except OSError:  # It was deleted, which the next call will find.
        return
    growth = _number(session, "page_count") * _number(session, "page_size") - size
    reserve = min(RESERVE, (size + free) // 4) // (2 if for_worker else 1)
    if growth > 0 and free < growth + min(growth, CACHE) + reserve and pages_in_use(session) > pages_before:
        raise disk_full(path)
