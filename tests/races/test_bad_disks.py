"""A disk that fills up, and places and files that cannot hold a queue."""

import errno
import os
import sqlite3
import stat
import struct
import subprocess
import threading
from contextlib import closing, suppress

import psutil
import pytest

import walq

from ..support.harness import BIN, Project, json_lines, until
from ..support.operating import FREE, charges, need_permission


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    need_permission("mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk)
    project = Project(tmp_path, str(disk / "queue.db"))
    try:
        yield project
        project.close()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_disk_that_fills_in_mid_job_costs_nothing_once_it_is_freed(small_disk, concurrency):
    jobs = """
    @walq.task
    def report():
        note("began")
        gate("report")
        return "x" * 3_000_000

    @walq.task
    def small(text: str):
        note("small", id=walq.current_job().id)
    """
    project = small_disk.write(jobs, f'processes = 1\nconcurrency = {concurrency}\nlease = "600ms"')
    supervisor = project.start().ready()
    (worker,) = supervisor.workers()
    report = project.task("report").enqueue()
    until(lambda: project.ledger("began"))

    ballast, accepted = project.folder / "disk" / "ballast", []
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(25 * 2**20))
    with pytest.raises(walq.DiskFull, match="is full"):
        for _ in range(5000):
            accepted.append(project.task("small").enqueue(text="x" * 500))
    project.open_gate("report")
    until(lambda: supervisor.events("writing to the database failed; trying again"))

    # Three leases with no room: long enough to lose the job, to spin, or to flood the log.
    before = sum(psutil.Process(worker).cpu_times()[:2])
    with pytest.raises(TimeoutError):
        report.wait(1.8)
    assert sum(psutil.Process(worker).cpu_times()[:2]) - before < 0.6
    complaints = [line for line in json_lines(supervisor.log) if line["level"] != "info"]
    assert len(complaints) <= 3
    assert all("is full" in line["cause"] for line in complaints)

    ballast.unlink()
    assert len(report.wait(30)) == 3_000_000
    accepted.append(project.task("small").enqueue(text="after"))
    until(lambda: project.client.stats()["completed"] == len(accepted) + 1)
    assert sorted(line["id"] for line in project.ledger("small")) == [job.id for job in accepted]
    assert (charges(report), len(project.ledger("began")), supervisor.workers()) == (FREE, 1, [worker])
    assert supervisor.stop() == 0
    with closing(sqlite3.connect(project.database)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def fill(project, size, at_once, **options):
    """Enqueue until the disk is full, and return how many jobs were accepted."""
    jobs, accepted = [project.task("echo").using(**options).prepare(text="x" * size)] * at_once, 0
    with pytest.raises(walq.DiskFull):
        while True:
            accepted += len(project.client.enqueue_many(jobs))
    return accepted


ECHO = "@walq.task\ndef echo(text: str) -> str: return text"


@pytest.mark.parametrize(("size", "at_once"), [(500, 50), (1500, 1), (900, 2500), (3_000_000, 1)])
@pytest.mark.parametrize("idle_connection", [False, True])
def test_a_queue_that_filled_its_disk_can_be_cleared_and_filled_again(small_disk, size, at_once, idle_connection):
    project = small_disk.write(ECHO)
    accepted = fill(project, size, at_once)
    assert project.client.stats()["pending"] == accepted
    assert accepted * size > 6 * 2**20
    if idle_connection:  # Then the log is there to be used, even if something else takes the last of the disk.
        with pytest.raises(OSError, match="No space"):
            (project.folder / "disk" / "ballast").write_bytes(bytes(25 * 2**20))
    else:
        project.client.storage.close()
    done = subprocess.run([BIN / "walq", "clear", "--yes"], cwd=project.folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert project.client.stats()["pending"] == 0
    (project.folder / "disk" / "ballast").unlink(missing_ok=True)
    assert fill(project, size, at_once) >= accepted * 0.9


def test_a_write_that_fits_the_log_but_could_never_leave_it_is_refused(small_disk):
    project = small_disk.write(ECHO)
    assert fill(project, 14_000_000, 1) == 0
    assert fill(project, 900, 500) > 1000
    assert project.client.clear() > 1000


def test_workers_drain_a_queue_that_filled_its_disk(small_disk):
    project = small_disk.write("@walq.task\ndef echo(text: str): ...", '[log]\nlevel = "warning"')
    accepted = fill(project, 1500, 50)
    project.client.storage.close()
    project.drain()
    assert project.client.stats()["pending"] == 0 < accepted


def test_results_that_fill_the_disk_can_be_deleted(small_disk):
    project = small_disk.write("@walq.task\ndef echo(text: str) -> str: return text * 200_000", "processes = 1")
    project.client.enqueue_many([project.task("echo").prepare(text="x")] * 150)
    supervisor = project.start()
    until(lambda: supervisor.events("writing to the database failed; trying again"))
    until(lambda: project.client.delete(state="completed") >= 0 and not any(project.client.jobs()))


def serve_empty_folder(device):
    """Just enough of the kernel's FUSE protocol for a folder with nothing in it."""
    lookup, getattr_, init = 1, 3, 26
    attributes = struct.pack("=QII6Q10I", 0, 0, 0, 1, *[0] * 8, stat.S_IFDIR | 0o777, 2, 0, 0, 0, 4096, 0)
    bodies = {init: struct.pack("=4I2HI", 7, 22, 0, 0, 0, 0, 4096), getattr_: attributes}
    with suppress(OSError):
        while request := os.read(device, 1 << 20):
            _, operation, unique = struct.unpack_from("=IIQ", request)
            body = bodies.get(operation, b"")
            error = 0 if body else errno.ENOENT if operation == lookup else errno.ENOSYS
            os.write(device, struct.pack("=IiQ", 16 + len(body), -error, unique) + body)


@pytest.fixture
def network_folder(tmp_path):
    """A real mount that the kernel lists as sshfs."""
    (folder := tmp_path / "remote").mkdir()
    try:
        device = open("/dev/fuse", "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        pytest.skip(f"FUSE is not permitted here: {error}")
    with device:
        options = f"fd={device.fileno()},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        need_permission("mount", "-i", "-t", "fuse.sshfs", "-o", options, "files:", folder, pass_fds=[device.fileno()])
        threading.Thread(target=serve_empty_folder, args=[device.fileno()], daemon=True).start()
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)


def assert_refused_everywhere(project, cause):
    project.write("@walq.task\ndef work(): pass")
    with pytest.raises(walq.StorageError, match=cause):
        project.task("work").enqueue()
    for supervisor in [project.start(), project.start("--check")]:
        assert supervisor.wait() == 78
        assert cause in supervisor.log.read_text()
        assert "Traceback" not in supervisor.log.read_text()
        assert not supervisor.events("ready")


def test_a_network_filesystem_is_refused_even_behind_a_symlink(network_folder, sqlite_project):
    (sqlite_project.folder / "data").symlink_to(network_folder)
    sqlite_project.database = "data/queue.db"
    assert_refused_everywhere(sqlite_project, "network filesystem")


def test_a_newer_schema_is_refused_and_left_as_it_is(sqlite_project):
    with walq.Client(sqlite_project.database) as client:
        client.enqueue("jobs.work")
    with closing(sqlite3.connect(sqlite_project.database)) as connection, connection:
        connection.execute("UPDATE walq_meta SET value = 999 WHERE name = 'version'")
    before = (sqlite_project.folder / "queue.db").read_bytes()
    assert_refused_everywhere(sqlite_project, "999")
    assert (sqlite_project.folder / "queue.db").read_bytes() == before


def test_a_file_that_is_no_database_is_refused_and_left_as_it_is(sqlite_project):
    (file := sqlite_project.folder / "queue.db").write_text(text := "name,amount\n" * 500)
    assert_refused_everywhere(sqlite_project, "not a SQLite database")
    assert file.read_text() == text
