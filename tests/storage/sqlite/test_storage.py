"""What only the SQLite backend can show: its schema, its errors, its WAL and the work that a claim does."""

import errno
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import walq
from walq.base.units import Rate
from walq.errors import CommitUnknown, DatabaseBusy, DiskFull, InvalidOption, StorageError
from walq.options import UNLIMITED
from walq.storage import Settings, open_storage
from walq.storage.records import Batch, Report, State
from walq.storage.sql.database import VERSION
from walq.storage.sql.migrating import migrations
from walq.testing.conformance.rig import WORKER, Clock, Rig, job

BALLAST = 400
RATES = {"rated": (Rate(1, 3600.0), "rated")}
REQUEST = {"rates": RATES, "costs": dict.fromkeys(["a", "b", "rated"], 0.0)}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "queue.db")


@pytest.fixture
def connections(monkeypatch):
    """Every connection that is open, as a real one whose rollback can be made to fail."""
    opened, connect = [], sqlite3.connect

    class Connection(sqlite3.Connection):
        broken = False

        def rollback(self):
            if self.broken:
                raise sqlite3.OperationalError("disk I/O error")
            super().rollback()

        def close(self):
            if self in opened:
                opened.remove(self)
            super().close()

    def record(*args, **options):
        opened.append(connect(*args, **options, factory=Connection))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", record)
    return opened


@contextmanager
def opened(location, **settings):
    clock = Clock()
    with closing(open_storage(location, Settings(clock=clock, **settings))) as storage:
        yield Rig(storage, clock)


@pytest.fixture
def rig(path, connections):
    with opened(path) as rig:
        yield rig


def query(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def steps(connections, work):
    """The instructions that SQLite's virtual machine runs, which no other load on the machine changes."""
    ticks = []
    for connection in connections:
        connection.set_progress_handler(lambda: ticks.append(None), 1)
    work()
    for connection in connections:
        connection.set_progress_handler(None, 1)
    assert ticks
    return len(ticks)


def test_migrations_produce_the_schema_beside_an_applications_own(path, tmp_path):
    query(path, "CREATE TABLE orders (id)")
    query(path, "PRAGMA user_version = 41")
    for _ in range(2):
        with opened(path) as rig:
            rig.add()
    scripts = migrations("walq.storage.sqlite")
    with closing(sqlite3.connect(tmp_path / "plain.db")) as plain:
        plain.executescript("\n".join(scripts))
    objects = "SELECT name, sql FROM sqlite_master WHERE tbl_name <> 'orders' AND sql IS NOT NULL ORDER BY 1"
    assert query(path, objects) == query(tmp_path / "plain.db", objects)
    assert all(name.startswith("walq_") for name, _ in query(path, objects))
    names = sorted(script.name for script in Path(walq.__file__).parent.glob("storage/sqlite/migrations/*.sql"))
    assert [int(name[:4]) for name in names] == list(range(1, VERSION + 1))
    assert query(path, "SELECT value FROM walq_meta WHERE name = 'version'") == [(VERSION,)]
    assert query(path, "SELECT count(*) FROM walq_jobs") == [(2,)]
    assert query(path, "SELECT * FROM pragma_user_version, pragma_journal_mode") == [(41, "wal")]


def test_a_newer_schema_is_refused(rig, path):
    query(path, "UPDATE walq_meta SET value = value + 1 WHERE name = 'version'")
    with pytest.raises(StorageError, match="newer walq"), opened(path):
        pass


def test_a_file_that_is_no_database_is_refused_and_left_alone(path):
    Path(path).write_text("notes\n" * 100)
    with pytest.raises(StorageError, match="not a SQLite database") as raised, opened(path):
        pass
    assert raised.value.__cause__.sqlite_errorcode == sqlite3.SQLITE_NOTADB
    assert Path(path).read_text() == "notes\n" * 100


def test_a_locked_database_is_busy_and_can_still_be_read(rig, path):
    job_id = rig.add()
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseBusy) as raised:
            rig.storage.record_and_claim(WORKER, Report(), None, 0.01)
        assert rig.states(job_id) == ["pending"]
    assert raised.value.__cause__.sqlite_errorcode == sqlite3.SQLITE_BUSY
    assert rig.claim() == [job_id]


@pytest.mark.parametrize("size", [1, 50])
def test_a_full_database_refuses_a_whole_insert(path, size):
    with opened(path, initialization=("PRAGMA max_page_count = 200",)) as rig:
        stored = []
        with pytest.raises(DiskFull) as raised:
            for _ in range(1000):
                stored += rig.add_many(size, args=f'"{"x" * 1000}"')
        assert raised.value.__cause__.sqlite_errorcode == sqlite3.SQLITE_FULL
        assert [count.jobs for count in rig.storage.counts()] == [len(stored)]


def test_a_failed_rollback_is_raised_with_its_cause_and_the_connection_is_dropped(rig, connections):
    for connection in connections:
        connection.broken = True
    with pytest.raises(ExceptionGroup, match="rollback failed") as raised:
        rig.storage.insert([job(), job(after=(999,))])
    assert [type(error) for error in raised.value.exceptions] == [InvalidOption, sqlite3.OperationalError]
    job_id = rig.add()
    assert rig.drain() == [job_id]


@pytest.mark.parametrize("size", [1, 3])
def test_a_failed_sync_is_an_unknown_commit_and_is_never_replayed(rig, monkeypatch, size):
    syncs = []

    def fail(descriptor):
        syncs.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(CommitUnknown) as raised:
        rig.add_many(size)
    assert raised.value.__cause__.errno == errno.EIO
    assert syncs == [f"{rig.storage.location}-wal"]
    assert [count.jobs for count in rig.storage.counts()] == [size]


@pytest.mark.parametrize(("durability", "expected"), [("full", 3), ("normal", 0)])
def test_full_durability_syncs_each_answer_even_a_duplicate(path, monkeypatch, durability, expected):
    with opened(path, durability=durability) as rig:
        syncs = []
        monkeypatch.setattr(os, "fdatasync", syncs.append)
        rig.add(), rig.add(unique="u"), rig.add(unique="u")
        assert len(syncs) == expected


def test_a_backup_is_a_working_queue_and_overwrites_nothing(rig, tmp_path):
    ids, copy = rig.add_many(3, group="g"), str(tmp_path / "copy.db")
    rig.storage.backup(copy)
    rig.drain()
    with pytest.raises(StorageError, match="already exists"):
        rig.storage.backup(copy)
    with opened(copy) as restored:
        assert restored.drain() == ids


def add_ineligible(rig, kind, count):
    """Add jobs that cannot run. Those that can are added at a lower priority, so these stand in their way."""
    options = {
        "future": lambda n: job(delay=9999, group=f"g{n % 2 * n}"),
        "finished": lambda n: job(group=f"g{n % 2 * n}"),
        "blocked": lambda n: job(after=(1,)),
        "paused queue": lambda n: job(queue="paused", group=f"g{n}"),
        "paused task": lambda n: job("b", group=f"g{n}"),
        "unknown task": lambda n: job("unknown", group=f"g{n}"),
        "full group": lambda n: job(group="full"),
        "full group with many rate keys": lambda n: job(group="full", rate_key=f"k{n}"),
        "spent rate": lambda n: job("rated"),
        "spent rate key": lambda n: job("rated", rate_key="key"),
        "spent rate over many groups": lambda n: job("rated", group=f"g{n}"),
    }[kind]
    ids = rig.storage.insert([options(n) for n in range(count)]).ids
    if kind == "finished":
        assert sorted(rig.drain(512)) == list(ids)
    # Finding a rate spent may take a write.
    assert rig.claim(**REQUEST) == []


@pytest.fixture(
    params=[
        *("future", "finished", "blocked", "paused queue", "paused task", "unknown task", "full group"),
        *("full group with many rate keys", "spent rate", "spent rate key", "spent rate over many groups"),
    ]
)
def ineligible(request, rig):
    """Adds jobs of one kind that no claim may take."""
    rig.add(group="full"), rig.add("rated"), rig.add("rated", rate_key="key")
    assert len(rig.claim(9, **REQUEST)) == 3
    rig.storage.set_paused("queue", "paused", True)
    rig.storage.set_paused("task", "b", True)
    return lambda count: add_ineligible(rig, request.param, count)


def test_ineligible_jobs_slow_no_claim(rig, connections, ineligible):
    def cost():
        ids = rig.add_many(5, priority=-1) + rig.add_many(5, group="open", priority=-1)
        spent = steps(connections, run_all)
        assert set(rig.states(*ids)) == {"completed"}
        return spent

    def run_all():
        while (given := rig.ask(4, **REQUEST)).jobs or given.retry_at == rig.clock.now:
            rig.complete(*(claimed.id for claimed in given.jobs))

    ineligible(2)
    beside_few = cost()
    ineligible(BALLAST)
    assert cost() <= beside_few * 1.25


def test_ineligible_jobs_cause_no_writes(rig, path, ineligible):
    ineligible(BALLAST)
    with closing(sqlite3.connect(path)) as watch:
        before = watch.execute("PRAGMA data_version").fetchall()
        for _ in range(3):
            rig.tick(1)
            assert rig.claim(9, **REQUEST) == []
            assert not rig.storage.prune(State.COMPLETED, 3600, BALLAST)
        assert watch.execute("PRAGMA data_version").fetchall() == before


@pytest.mark.parametrize(
    "backlog",
    [
        lambda n: job(),
        lambda n: job(unique=f"u{n}", ttl=99),
        lambda n: job(group="g", group_limit=UNLIMITED),
        lambda n: job(group=f"g{n}"),
        lambda n: job(rate_key=f"k{n}"),
        lambda n: job(group="g", group_limit=4, rate_key=f"k{n}"),
    ],
    ids=["plain", "unique", "one group", "many groups", "many rate keys", "one group with many rate keys"],
)
def test_a_long_backlog_slows_no_claim(rig, connections, backlog):
    def cost(numbers):
        rig.storage.insert([backlog(n) for n in numbers])
        return steps(connections, lambda: rig.complete(*rig.claim(4)))

    assert cost(range(20)) * 1.25 >= cost(range(20, BALLAST))


def test_no_statement_on_a_hot_path_scans_the_jobs(rig, path, connections):
    statements = set()
    for connection in connections:
        connection.set_trace_callback(statements.add)
    parent = rig.add(ttl=9)
    rig.add(after=(parent,)), rig.add(delay=1, ttl=1), rig.add(args=f'"{"x" * 9000}"')
    rig.add("rated"), rig.add("rated", rate_key="k"), rig.add_many(9, group="g", group_limit=2), rig.add("b")
    for _ in range(2):
        rig.add(unique="u", unique_while="waiting", debounce=True, group="h")
    rig.tick(2)
    failing, returning, *rest = rig.claim(9, **REQUEST, batches={"b": Batch(2, 1)})
    rig.storage.set_progress(failing, rig.tokens[failing], "1")
    rig.storage.cancel([rest[0], rig.add(group="g")])
    rig.storage.held(WORKER), rig.storage.cancelling([1, 2]), rig.storage.heartbeat([WORKER], 1, 1)
    rig.fail(failing), rig.hand_back(returning), rig.report(rig.completed(rest)), rig.storage.retry([failing])
    rig.storage.record_and_claim(WORKER, Report(abandoned=[1]), None, 1)
    rig.drain(9, **REQUEST)
    assert rig.storage.prune(State.COMPLETED, 99, 1)
    rig.storage.evict(WORKER, None, [], lost=True)

    def scans(sql):
        names = {"walq_jobs", *re.findall(r"walq_jobs AS (\w+)", sql)}
        plan = [row[-1].replace("SCAN TABLE", "SCAN").split() for row in query(path, f"EXPLAIN QUERY PLAN {sql}")]
        return any(words[0] == "SCAN" and words[1] in names for words in plan)

    touching = [sql for sql in statements if "walq_jobs" in sql]
    assert len(touching) > 40
    assert scans("SELECT 1 FROM walq_jobs AS j WHERE j.worker = 1")
    assert [sql for sql in touching if scans(sql)] == []


PRODUCER = """
import os, sys
from walq.storage import Settings, open_storage
from walq.storage.records import NewJob, Placement

storage, largest = open_storage(sys.argv[1], Settings(durability="normal")), 0
for _ in range(int(sys.argv[2])):
    storage.insert([NewJob(Placement("a"), '"%s"' % ("x" * 500))])
    largest = max(largest, os.path.getsize(sys.argv[1] + "-wal"))
print(largest)
"""


@pytest.mark.parametrize("producers", [1, 3])
def test_the_wal_stays_below_sqlites_own_checkpoint_size_with_producers_only(rig, path, producers):
    command = [sys.executable, "-c", PRODUCER, path, str(6000 // producers)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(producers)]
    largest = max(int(process.communicate()[0]) for process in processes)
    ((page_size,),) = query(path, "PRAGMA page_size")
    assert largest // (page_size + 24) < 1000
    assert query(path, "SELECT * FROM pragma_integrity_check, (SELECT count(*) FROM walq_jobs)") == [("ok", 6000)]
