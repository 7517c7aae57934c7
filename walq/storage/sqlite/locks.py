"""Who holds a database's write lock, which SQLite itself does not tell."""

import os
from contextlib import suppress

from ...base import machine

_WRITE_LOCK = "120"
"""The byte of the -shm file that a writer locks, from SQLite's WAL format."""


def writer(database: str) -> int | None:
    """The process that holds it, if Linux shows one. Reading that briefly holds up all locking, so do it rarely."""
    with suppress(OSError, ValueError), open("/proc/locks") as locks:
        inode = os.stat(f"{os.path.realpath(database)}-shm").st_ino
        for line in locks:
            match line.split():
                # The device is not compared: btrfs and overlayfs show another here than in stat.
                case [_, "POSIX", _, "WRITE", pid, file, start, _] if start == _WRITE_LOCK:
                    if file.endswith(f":{inode}") and int(pid) > 0:
                        return int(pid)
    return None


def blame(database: str) -> str:
    """Words that name the holder, or none."""
    if (pid := writer(database)) is None:
        return ""
    stopped = ", and is stopped" if machine.stop_mark(pid) is not None else ""
    return f"process {pid} ({machine.name(pid)}) holds the write lock{stopped}"
