"""Enqueueing on a connection that belongs to the application."""

import sqlite3
from contextlib import closing

import pytest

import walq

from ..support import drivers
from .upsets import passes_over

JOBS = """
@walq.task
def ship(order: int):
    note("ship", order=order)

@walq.task
def ping(): ...
"""
PRAGMAS = ["busy_timeout", "synchronous", "foreign_keys", "cache_size", "journal_size_limit"]


@pytest.fixture
def connection(project):
    project.write(JOBS).client.stats()
    drivers.run(project.database, "CREATE TABLE orders (n INTEGER)")
    with closing(drivers.connect(project.database)) as connection:
        yield connection


def test_a_commit_reaches_an_idle_worker_and_a_rollback_leaves_nothing(project, connection):
    project.start().ready()
    passes_over(project)
    ship = project.task("ship").using(connection=connection)

    def order(n, **options):
        connection.execute(drivers.sql(project.database, "INSERT INTO orders (n) VALUES (?)"), (n,))
        job = ship.using(**options).enqueue(order=n)
        assert drivers.in_transaction(connection)
        assert job.id not in [seen.id for seen in project.client.jobs()]
        return job

    order(1, unique="key", group="g")
    connection.rollback()
    for n, options in [(2, {"unique": "key", "group": "g"}), (3, {}), (4, {"delay": "50ms"})]:
        job = order(n, **options)
        connection.commit()
        job.wait(30)

    assert [line["order"] for line in project.ledger("ship")] == [2, 3, 4]
    assert [job.args["order"] for job in project.client.jobs(task="jobs.ship")] == [2, 3, 4]
    assert drivers.run(project.database, "SELECT n FROM orders ORDER BY n") == [(2,), (3,), (4,)]


def test_a_client_on_a_connection_never_commits_or_closes_it(project, connection):
    with walq.Client(connection) as client:
        job = client.enqueue("jobs.ship", order=1)
        client.pause(queue="default")
        assert client.get(job).args == {"order": 1}
    assert drivers.in_transaction(connection)
    connection.rollback()

    assert connection.execute("SELECT count(*) FROM orders").fetchall() == [(0,)]
    assert project.client.stats().queues == {}


def test_a_refused_enqueue_keeps_the_rest_of_the_callers_transaction(project, connection):
    ship = project.task("ship").using(connection=connection)
    connection.execute("INSERT INTO orders (n) VALUES (1)")
    kept = ship.enqueue(order=1)
    with pytest.raises(walq.InvalidOption, match="no job 999"):
        project.client.enqueue_many([ship.prepare(order=2), ship.using(after=999).prepare(order=3)])
    connection.commit()

    assert [job.id for job in project.client.jobs()] == [kept.id]
    assert drivers.run(project.database, "SELECT n FROM orders") == [(1,)]


def test_enqueueing_beside_ones_own_write_lock_names_the_cure(sqlite_project):
    project = sqlite_project.write(JOBS)
    project.client.stats()
    with closing(drivers.connect(project.database)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(walq.DatabaseBusy, match="connection="):
            project.task("ship").enqueue(order=1)
    assert not any(project.client.jobs())


@pytest.mark.timeout(20)
@pytest.mark.parametrize("text_factory", [str, bytes])
def test_a_sqlite_connection_is_used_as_it_is_set_up_and_keeps_its_other_settings(sqlite_project, text_factory):
    project = sqlite_project.write(JOBS)
    project.client.stats()
    with closing(sqlite3.connect(project.database, timeout=1.5, isolation_level="EXCLUSIVE")) as connection:
        connection.row_factory, connection.text_factory = lambda _, row: {"row": row}, text_factory
        connection.execute("PRAGMA foreign_keys = ON")

        def settings():
            own = connection.row_factory, connection.text_factory, connection.isolation_level
            return own, [connection.execute(f"PRAGMA {name}").fetchall() for name in PRAGMAS]

        before = settings()
        ship = project.task("ship").using(connection=connection, unique="key")
        first, second = ship.enqueue(order=1), ship.enqueue(order=2)
        connection.commit()

        assert (second.id, second.duplicate, second.task) == (first.id, True, "jobs.ship")
        assert settings() == before


def test_a_connection_to_another_database_is_refused(sqlite_project, tmp_path):
    ship = sqlite_project.write(JOBS).task("ship")
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        with pytest.raises(walq.InvalidOption, match=r"other\.db"):
            ship.using(connection=connection).enqueue(order=1)
        assert connection.execute("SELECT * FROM sqlite_master").fetchall() == []


def test_initialization_runs_on_the_connections_that_walq_opens(project):
    jobs = """
        @walq.task
        def look() -> int:
            with walq.current_job().transaction() as connection:
                return connection.execute("SELECT n FROM marker").fetchone()[0]
    """
    project.write(jobs, 'processes = 1\ninitialization = ["CREATE TEMP TABLE marker AS SELECT 42 AS n"]')
    job = project.task("look").enqueue()
    project.drain()
    assert job.wait(0) == 42
