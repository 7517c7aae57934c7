"""The write-ahead log: syncing it, and copying it back into the database before it grows long.

SQLite before 3.51.3 can lose commits when a checkpoint starts as another connection resets the log. So automatic
checkpoints are off, and one runs only while another connection holds the write lock or a snapshot. A snapshot either
keeps the log from being reset, or keeps the checkpoint from copying anything.
"""

import io
import os
import sqlite3
import time

from .lock_timeout import execute_waiting

SHARED_PAGES = 800
"""An application's own connections checkpoint by themselves at 1,000 pages, so a log that they write stays shorter."""
_OWN_PAGES = 3000
"""Claims write the same pages again and again, and a checkpoint copies each once."""
_KEPT_PAGES = 3700
_MANY_ROWS = 100
"""A smaller commit checkpoints only near the end of the file as it is. That leaves long checkpoints to those who write
much, and keeps the file from growing, which makes a sync far dearer."""
_MARGIN = 64
_ASK_AGAIN = 0.25
_TRY_AGAIN = 1.0
APPLICATION_TABLES = """SELECT name FROM sqlite_master
    WHERE type = 'table' AND name NOT GLOB 'walq_*' AND name NOT GLOB 'sqlite_*'"""
_IS_SHARED = f"SELECT EXISTS (SELECT 1 FROM walq_meta WHERE name = 'shared') OR EXISTS ({APPLICATION_TABLES})"

# From SQLite's file format. Each reset gives the log a new salt, which every frame written since repeats.
_HEADER, _FRAME_HEADER, _SALT, _SALT_AT, _FRAME_SALT_AT = 32, 24, 8, 16, 8
_PAGE_SIZE_AT = 8


def can_lose_commits(version: tuple[int, int, int]) -> bool:
    """Whether a SQLite release has the race between a checkpoint and a reset of the WAL."""
    backported = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not backported


def size_to_keep(page_size: int) -> int:
    """The length that the file is cut back to, which is more than it usually needs."""
    return _KEPT_PAGES * (page_size + _FRAME_HEADER)


class Wal:
    def __init__(self, path: str, page_size: int = 0) -> None:
        """Without a `page_size`, it is that of the log as it is now."""
        # Unlike the database and its -shm, the log carries no locks that closing a descriptor would drop.
        self.file = io.FileIO(f"{path}-wal")
        page_size = page_size or int.from_bytes(os.pread(self.file.fileno(), 4, _PAGE_SIZE_AT))
        self._frame = page_size + _FRAME_HEADER
        self._shared, self._asked_at = True, float("-inf")
        self._limit = SHARED_PAGES
        self._tried = (b"", 0, 0.0)
        """The log's salt at the last checkpoint, its pages then, and the time."""

    def close(self) -> None:
        self.file.close()

    def size(self) -> int:
        return self.file.seek(0, os.SEEK_END)

    def holds(self, size: int) -> bool:
        """Whether more than this many bytes have been written since the last reset."""
        return self.is_over(size // self._frame)

    def _salt(self) -> bytes:
        return os.pread(self.file.fileno(), _SALT, _SALT_AT)

    def is_over(self, pages: int) -> bool:
        salt = os.pread(self.file.fileno(), _SALT, _HEADER + pages * self._frame + _FRAME_SALT_AT)
        return bool(salt) and salt == self._salt()

    def needs_checkpoint(self, connection: sqlite3.Connection, rows: int) -> bool:
        """After a commit that changed this many rows."""
        if not self.is_over(SHARED_PAGES):
            return False
        if (now := time.monotonic()) > self._asked_at + _ASK_AGAIN:
            self._shared, self._asked_at = connection.execute(_IS_SHARED).fetchall()[0][0], now
        self._limit = SHARED_PAGES if self._shared else _OWN_PAGES
        if rows < _MANY_ROWS and not self._shared:
            room = min(self.size() // self._frame, _KEPT_PAGES)
            self._limit = max(room - _MARGIN, SHARED_PAGES)
        if not self.is_over(self._limit):
            return False
        # A reader can keep the log from being reset. Then try again only after some growth or time.
        salt, pages, at = self._tried
        return salt != self._salt() or now > at + _TRY_AGAIN or self.is_over(pages + self._limit // 16)

    def position(self) -> tuple[bytes, int]:
        """Where the log ended at the last checkpoint."""
        return self._tried[:2]

    def has_passed(self, position: tuple[bytes, int]) -> bool:
        return self._salt() != position[0] or self.is_over(position[1])

    @property
    def is_long(self) -> bool:
        """Whether the checkpoint that is needed may take a while."""
        return self._limit > 2 * SHARED_PAGES

    def _copy(self, connection: sqlite3.Connection) -> tuple[int, int]:
        """The pages in the log, and how many of them are now in the database. Both are -1 if another is copying."""
        salt = self._salt()
        ((_, pages, copied),) = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._tried = (salt, max(pages, 0), time.monotonic())
        return pages, copied

    def checkpoint(self, guard: sqlite3.Connection, copier: sqlite3.Connection) -> None:
        """Leaves `guard` in a transaction. Most of a long log is copied while others go on writing."""
        if not self.is_long or self.copy_in_snapshot(guard, copier)[0] >= 0:
            self.copy_locked(guard, copier, self._limit)

    def copy_locked(
        self, guard: sqlite3.Connection, copier: sqlite3.Connection, limit: int = 0, lock_timeout: float = 0.001
    ) -> None:
        """Take the write lock, and keep it."""
        execute_waiting(guard, "BEGIN IMMEDIATE", (), lock_timeout)
        self.copy_whole(copier, limit)

    def copy_in_snapshot(self, guard: sqlite3.Connection, copier: sqlite3.Connection) -> tuple[int, int]:
        guard.execute("BEGIN")
        guard.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
        progress = self._copy(copier)
        guard.rollback()
        return progress

    def copy_whole(self, copier: sqlite3.Connection, limit: int = 0) -> bool:
        """While another connection holds the write lock. Whether the log is within `limit` pages, or copied whole."""
        for _ in range(3):
            if not self.is_over(limit):
                return True
            pages, copied = self._copy(copier)
            if pages == copied:
                return True
            time.sleep(0.0002)
        return False
