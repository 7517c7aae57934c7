"""`walq restore`."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import walq

from ..races.support import BASIC, enqueue_range, held
from ..support import drivers
from ..support.harness import BIN


def restore(project, *arguments, status=0):
    command = [BIN / "walq", "restore", *(arguments or ("backup.db", "--yes"))]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def back_up_and_go_on(project):
    """Three jobs are in the backup, and a process dies after enqueueing 300 more."""
    enqueue_range(project.write(BASIC), "quick", range(3))
    project.client.backup(project.folder / "backup.db")
    project.client.pause(queue="default")
    project.client.storage.close()
    project.python("walq.enqueue_many(jobs.quick.prepare(n) for n in range(3, 303)); jobs.os._exit(0)")


def numbers(project):
    return [job.args["n"] for job in project.client.jobs()]


@pytest.mark.parametrize("shared", [False, True])
def test_the_queue_goes_back_and_the_applications_tables_and_the_ids_do_not(project, shared):
    if shared:
        drivers.run(project.database, "CREATE TABLE orders (n INTEGER)")
    back_up_and_go_on(project)
    if shared:
        drivers.run(project.database, "INSERT INTO orders VALUES (7)")
    before = (project.folder / "backup.db").read_bytes()
    assert "restored 3 jobs" in restore(project)

    assert numbers(project) == [0, 1, 2]
    assert project.task("quick").enqueue(n=9).id > 303
    project.drain()
    assert [job.result for job in project.client.jobs()] == [0, 1, 4, 81]
    assert not shared or drivers.run(project.database, "SELECT n FROM orders") == [(7,)]
    assert [file.read_bytes() for file in project.folder.glob("backup.db*")] == [before]


@pytest.mark.parametrize("harm", ["none", "deleted", "garbage", "pages"])
def test_it_is_safe_beside_an_old_log_whatever_became_of_the_database(sqlite_project, harm):
    back_up_and_go_on(project := sqlite_project)
    file = Path(project.database)
    file.chmod(0o600)
    assert os.path.getsize(f"{file}-wal")
    if harm == "deleted":
        file.unlink()
    elif harm != "none":
        kept = 0 if harm == "garbage" else 4096
        file.write_bytes(file.read_bytes()[:kept].ljust(file.stat().st_size, b"x"))
    printed = restore(project)

    assert drivers.run(project.database, "PRAGMA integrity_check") == [("ok",)]
    assert numbers(project) == [0, 1, 2]
    assert harm == "deleted" or file.stat().st_mode & 0o777 == 0o600
    damaged = harm in ("garbage", "pages")
    assert ("is kept as" in printed, any(project.folder.glob("queue.db.damaged-*"))) == (damaged, damaged)


def test_it_is_refused_beside_a_live_worker_and_then_reruns_what_was_running(project):
    job = project.write(BASIC, "processes = 1").task("hold").enqueue()
    supervisor = project.start()
    held(project, 1)
    project.client.backup(project.folder / "backup.db")
    project.client.storage.close()
    assert "stop " in restore(project, status=1)
    project.open_gate("1")
    assert job.wait(30) == 1
    assert supervisor.stop() == 0
    project.client.storage.close()

    restore(project)
    project.open_gate("2")
    project.start()
    assert project.client.get(job.id).wait(60) == 2


def test_it_is_refused_beside_an_idle_producer(sqlite_project):
    back_up_and_go_on(project := sqlite_project)
    project.client.stats()
    assert "is in use" in restore(project, status=1)
    assert len(numbers(project)) == 303


def test_it_asks_first_and_takes_only_a_whole_queue(sqlite_project):
    back_up_and_go_on(project := sqlite_project)
    backup = (project.folder / "backup.db").read_bytes()
    (project.folder / "torn.db").write_bytes(backup[: len(backup) // 2])
    (project.folder / "newer.db").write_bytes(backup)
    drivers.run(str(project.folder / "newer.db"), "UPDATE walq_meta SET value = 99 WHERE name = 'version'")
    drivers.run(str(project.folder / "other.db"), "CREATE TABLE orders (n)")
    assert "add --yes" in restore(project, "backup.db", status=1)
    for file, cause in {
        "missing.db": "cannot read",
        "jobs.py": "not a SQLite database",
        "other.db": "holds no queue",
        "torn.db": "malformed",
        "newer.db": "newer walq",
        "queue.db": "the queue itself",
    }.items():
        assert cause in restore(project, file, "--yes", status=1)
    assert len(numbers(project)) == 303


def test_a_backup_of_the_first_schema_version_is_restored(project):
    project.write(BASIC).task("quick").enqueue(n=1)
    project.client.storage.close()
    with closing(sqlite3.connect(project.folder / "backup.db")) as old:  # Its pages have another size, too.
        old.executescript(
            (Path(walq.__file__).parent / "storage/sqlite/migrations/0001_initial.sql").read_text()
            + """UPDATE walq_meta SET value = 1 WHERE name = 'version';
            INSERT INTO walq_jobs (state, queue, task, priority, due, enqueued_at, args)
            VALUES ('pending', 'default', 'jobs.quick', 0, 1, 1, '{"n":5}')"""
        )
    restore(project)
    project.drain()
    assert [job.result for job in project.client.jobs()] == [25]
