"""The queue's database on a small disk of its own, and the ways in which it can be put out of action."""

import errno
import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress

import psycopg

from ..support import postgres

DRIVER_ERRORS = (sqlite3.OperationalError, psycopg.OperationalError)


def connect(location):
    """A connection such as an application would have."""
    return psycopg.connect(location) if "://" in location else sqlite3.connect(location, timeout=5)


@contextmanager
def small_disk(path, megabytes):
    """Yields why no tmpfs could be mounted at `path`, or "" if one was."""
    path.mkdir()
    mount = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", path], capture_output=True, text=True
    )
    try:
        yield (mount.stderr.strip() or "mount failed") if mount.returncode else ""
    finally:
        if not mount.returncode:
            subprocess.run(["umount", "--lazy", path], check=True)


@contextmanager
def filled(disk):
    assert os.path.ismount(disk), "only the run's own disk may be filled"
    try:
        with open(disk / "ballast", "wb", buffering=0) as ballast:
            size, step = 0, 2**26
            while step >= 4096:
                try:
                    os.posix_fallocate(ballast.fileno(), size, step)
                    size += step
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EINTR):
                        raise
                    step //= 4
        yield
    finally:
        os.unlink(disk / "ballast")


class Sqlite:
    server = None

    def __init__(self, disk):
        self.location = str(disk / "queue.db")

    def lock(self, connection):
        connection.execute("BEGIN IMMEDIATE")

    def damage(self):
        with closing(connect(self.location)) as connection:
            return [line for (line,) in connection.execute("PRAGMA integrity_check") if line != "ok"]


class Postgres:
    def __init__(self, server):
        self.server, self.location = server, server.url()

    def lock(self, connection):
        connection.execute("SET lock_timeout = '1s'")
        connection.execute("LOCK TABLE walq_jobs, walq_workers IN EXCLUSIVE MODE")

    def restart(self, mode):
        with suppress(OSError):  # A full disk may have brought it down already.
            self.server.stop(mode)
        self.server.start()

    def damage(self):
        with closing(connect(self.location)) as connection:
            connection.execute("CREATE EXTENSION amcheck")
            ours = "FROM pg_class WHERE relnamespace = 'public'::regnamespace"
            found = connection.execute(f"SELECT (verify_heapam(oid)).msg {ours} AND relkind = 'r'").fetchall()
            try:
                connection.execute(f"SELECT bt_index_parent_check(oid, true) {ours} AND relkind = 'i'")
            except psycopg.InternalError as error:
                found.append((str(error),))
            return [line for (line,) in found]


@contextmanager
def opened(backend, disk):
    if backend == "sqlite":
        yield Sqlite(disk)
        return
    if not (programs := postgres.find_programs()):
        raise SystemExit("PostgreSQL is not installed (Debian: apt install postgresql)")
    with postgres.Cluster(
        programs, str(disk), max_wal_size="64MB", min_wal_size="32MB", autovacuum_naptime="5s"
    ) as server:
        yield Postgres(server)
