"""Creating and migrating walq's tables, and refusing a place where they would not be safe."""

import os
import sqlite3
from contextlib import suppress

from ...errors import StorageError
from ..sql.database import VERSION, migrations, refuse_newer
from .sharing import share

MINIMUM_SQLITE = (3, 36)
_NETWORK = {"9p", "afs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "smb3", "smbfs"}
_NETWORK |= {f"fuse.{name}" for name in ("ceph-fuse", "gcsfuse", "glusterfs", "rclone", "s3fs", "sshfs")}


def filesystem(path: str) -> str:
    """The type of the filesystem that holds a folder, or "" where the system does not tell."""
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(path).st_dev
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return ""


def check_place(path: str) -> None:
    if sqlite3.sqlite_version_info < MINIMUM_SQLITE:
        raise StorageError(f"walq needs SQLite 3.36 or later, and this Python has {sqlite3.sqlite_version}")
    folder = os.path.dirname(path)
    if (kind := filesystem(folder)) in _NETWORK:
        raise StorageError(
            f"{path} is on a network filesystem ({kind}), where SQLite's locks and shared memory are unsafe; "
            "put it on a local disk, or use PostgreSQL"
        )


def prepare_file(path: str, create: bool) -> None:
    check_place(path)
    if os.path.exists(path):
        if not os.access(path, os.R_OK | os.W_OK, effective_ids=True):
            raise StorageError(f"cannot write {path}; this user needs to write it and its folder")
        return
    if not create:
        raise StorageError(f"there is no database at {path} yet; start walq-supervise or enqueue a job")
    try:
        # SQLite's own mode would let every user read the jobs and no group member add one.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o660))
        share(path, 0o660)
    except FileExistsError:
        pass
    except OSError as error:
        cure = "create its folder" if isinstance(error, FileNotFoundError) else "this user needs to write its folder"
        raise StorageError(f"cannot create {path} ({error.strerror}); {cure}") from error


def is_current(connection: sqlite3.Connection, location: str) -> bool:
    return _version(connection, location) == VERSION


def _version(connection: sqlite3.Connection, location: str) -> int:
    cursor = sqlite3.Cursor(connection)
    if not cursor.execute("SELECT 1 FROM sqlite_master WHERE name = 'walq_meta'").fetchall():
        return 0
    ((version,),) = cursor.execute("SELECT value FROM walq_meta WHERE name = 'version'").fetchall()
    refuse_newer(version, location)
    return int(version)


def migrate(connection: sqlite3.Connection, location: str) -> None:
    """Apply what is missing, inside the caller's write transaction."""
    version = _version(connection, location)
    for number, script in enumerate(migrations(__package__)[version:], version + 1):
        statement = ""
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                connection.execute(statement)
                statement = ""
        connection.execute("UPDATE walq_meta SET value = ? WHERE name = 'version'", [number])
