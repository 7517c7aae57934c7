"""walq behind a real PgBouncer."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest

import walq

from ...races.support import BASIC
from ...support import drivers
from ...support.harness import Project, until
from ...support.operating import need_program

psycopg = pytest.importorskip("psycopg")

PROGRAM = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
OWN_SCHEMA = "&options=-csearch_path%3Dqueue"
UNPREPARED = "&prepared_statements=off"


@pytest.fixture
def pooler(cluster, postgres_url, tmp_path):
    """Starts one with these settings, in front of the test's database, and returns its URL."""
    need_program(PROGRAM)
    ((name,),) = drivers.run(postgres_url, "SELECT current_database()")
    socket, started = cluster.folder / ".s.PGSQL.6432", []

    def start(**settings):
        (users := cluster.folder / "users.txt").write_text('"walq" ""\n')
        settings |= {"unix_socket_dir": cluster.folder, "auth_type": "trust", "auth_file": users}
        lines = ["[databases]", f"shop = host={cluster.folder} dbname={name}", "[pgbouncer]"]
        (path := cluster.folder / "pgbouncer.ini").write_text(
            "\n".join([*lines, *(f"{key} = {value}" for key, value in settings.items()), ""])
        )
        started.append(subprocess.Popen([PROGRAM, path, *["--user=nobody"] * (os.getuid() == 0)]))
        until(socket.exists, what="PgBouncer to listen")
        return cluster.url("shop") + "&port=6432"

    yield start
    for process in started:
        process.kill()
        process.wait()
    socket.unlink(missing_ok=True)


def quick(client):
    return walq.ref("jobs.quick").using(client=client)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("/shop?", "/shpo?", "no such database"),
        ("walq@", "stranger@", "authentication failed"),
        ("&port", "&options=-e&port", "unsupported"),
    ],
)
def test_a_refusal_is_named_and_not_taken_for_a_busy_server(pooler, tmp_path, right, wrong, cause):
    url = pooler().replace(right, wrong)
    with pytest.raises(walq.StorageError, match=cause) as caught:
        walq.Client(url)
    assert not isinstance(caught.value, walq.DatabaseBusy)
    with closing(Project(tmp_path, url).write(BASIC)) as project:
        assert project.start().wait(30) == os.EX_CONFIG


def test_statement_mode_is_refused_with_its_cure(pooler):
    with pytest.raises(walq.StorageError, match="pool_mode to session"):
        walq.Client(pooler(pool_mode="statement"))


@pytest.mark.parametrize("settings", [{}, {"ignore_startup_parameters": "options"}], ids=["refused", "dropped"])
def test_a_supervisor_works_in_the_schema_that_the_url_names(pooler, postgres_url, tmp_path, settings):
    jobs = """
@walq.task
def where():
    with walq.current_job().transaction() as connection:
        note("path", path=connection.execute("SHOW search_path").fetchone()[0])
        quick.enqueue(4)
"""
    drivers.run(postgres_url, "CREATE SCHEMA queue")
    with closing(Project(tmp_path, pooler(**settings) + OWN_SCHEMA).write(BASIC + jobs)) as project:
        project.start().ready()
        assert project.task("quick").enqueue(n=3).wait(30) == 9
        project.task("where").enqueue().wait(30)
        with walq.Client(postgres_url + OWN_SCHEMA) as direct:
            assert [job.wait(30) for job in direct.jobs(task="jobs.quick")] == [9, 16]
        assert [line["path"] for line in project.ledger("path")] == ["queue"]
    assert drivers.run(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.mark.parametrize("options", ["", "&options=-c%20search_path%3D%22My%5C%20queue%22%20--work-mem%3D9MB"])
def test_a_producer_in_transaction_mode_leaves_no_setting_to_the_next_client(pooler, postgres_url, options):
    def settings():
        with psycopg.connect(url, autocommit=True) as connection:
            return connection.execute("SELECT name FROM pg_settings WHERE source = 'session'").fetchall()

    drivers.run(postgres_url, 'CREATE SCHEMA "My queue"')
    url = pooler(pool_mode="transaction", default_pool_size=1)
    with walq.Client(url + options + UNPREPARED) as client:
        for n in range(3):
            quick(client).enqueue(n=n)
        assert set(settings()) <= {("application_name",), ("client_encoding",)}
    with walq.Client(postgres_url + options) as direct:
        assert [job.args["n"] for job in direct.jobs()] == [0, 1, 2]


def test_prepared_statements_that_a_pooler_cannot_carry_are_named(pooler):
    url = pooler(pool_mode="transaction", server_reset_query_always=1)
    with pytest.raises(walq.StorageError, match="prepared_statements=off"), walq.Client(url) as client:
        for n in range(3):
            quick(client).enqueue(n=n)


def test_a_handler_that_idles_past_the_poolers_limit_uses_an_attempt(pooler, postgres_url):
    @walq.task(max_attempts=1)
    def slow():
        with walq.current_job().transaction() as connection:
            (pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
            until(lambda: not drivers.run(postgres_url, "SELECT 1 FROM pg_stat_activity WHERE pid = ?", [pid]))

    with walq.Client(pooler(idle_transaction_timeout=1)) as client:
        job = slow.using(client=client).enqueue()
        walq.Worker(client).drain()
        assert (job.refresh().state, "idle transaction timeout" in job.refresh().errors[0].cause) == ("failed", True)
