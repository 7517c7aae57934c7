"""What is particular to PostgreSQL: passwords, a caller's psycopg connection, and the server's clock."""

import asyncio
import pickle
import random
import time
import traceback
from contextlib import closing
from urllib.parse import quote

import psutil
import pytest

import walq

from . import drivers
from .harness import Project, until
from .races.support import BASIC
from .test_cli import run

psycopg = pytest.importorskip("psycopg")

PASSWORD = "kw4x/zq7j@ %vv9y"
PIECES = ("kw4x", "zq7j", "vv9y")


def assert_no_password(text):
    assert [piece for piece in PIECES if piece in text] == [], text


def everything_in(error):
    """The traceback, and what an error reporter would find along the chain, suppressed or not."""
    text = "".join(traceback.format_exception(error))
    while error:
        text += f"{error!r} {vars(error)} {pickle.dumps(error)}"
        error = error.__context__ or error.__cause__
    return text


@pytest.fixture
def guarded_url(cluster, postgres_url):
    """The database as an owner who needs a password and is no superuser."""
    ((name,),) = drivers.run(postgres_url, "SELECT current_database()")
    cluster.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'; ALTER DATABASE {name} OWNER TO {name}")
    return postgres_url.replace("walq@", f"{name}:{quote(PASSWORD, safe='')}@")


@pytest.fixture
def client(postgres_url):
    with walq.Client(postgres_url) as client:
        yield client


def quick(client, **options):
    return walq.ref("jobs.quick").using(client=client, **options)


def test_the_password_is_in_no_log_title_or_report(cluster, guarded_url, tmp_path):
    role = guarded_url.split("//")[1].split(":")[0]
    with closing(Project(tmp_path, guarded_url).write(BASIC, '[log]\nlevel = "debug"')) as project:
        supervisor = project.start().ready()
        assert project.task("quick").enqueue(n=3).wait(30) == 9
        shown = [repr(project.client), repr(project.client.config)]
        shown += [" ".join(psutil.Process(pid).cmdline()) for pid in supervisor.tree()]
        shown += [run(tmp_path, verb).stdout for verb in ("stats", "workers", "doctor")]
        cluster.execute(f"ALTER ROLE {role} PASSWORD 'changed'")
        cluster.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'")
        until(lambda: "authentication failed" in supervisor.log.read_text(), what="the refusal to be logged")
        for arguments in (["stats"], ["doctor"], ["copy", guarded_url, "new.db"]):
            done = run(tmp_path, *arguments, status=1)
            assert "authentication failed" in done.stdout + done.stderr
            shown += [done.stdout, done.stderr]
        assert project.start("--check").wait() == 78
        assert_no_password("\n".join(shown + [one.log.read_text() for one in project.supervisors]))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://stranger:kw4x@/postgres?host={socket}",
        "postgresql:///postgres?host={socket}&user=stranger&password=kw4x",
        "postgresql://walq:kw4x@/missing?host={socket}",
        "postgresql://walq:kw4x@/postgres?host={socket}&sslmode=perhaps",
        "postgresql://walq:kw4x@/postgres?host={socket}&colour=red",
        "postgresql://walq:kw4x@zq7j@/postgres?host={socket}",
        "postgresql://walq:kw4x/zq7j@/postgres?host={socket}",
        "postgresql://walq:/kw4x==@/postgres?host={socket}",
        "postgresql://walq:kw4x%zq7j@/postgres?host={socket}",
        "postgresql://walq:kw4x%ff@/postgres?host={socket}",
        "postgresql+psycopg://walq:kw4x@/postgres?host={socket}",
        "postgresql:/walq:kw4x@/postgres?host={socket}",
        "host={socket} user=walq password=kw4x",
    ],
)
def test_a_wrong_address_is_refused_without_its_password(cluster, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = url.format(socket=cluster.folder)
    with pytest.raises(walq.WalqError) as caught:
        walq.Client(address)
    assert_no_password(everything_in(caught.value))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [{}, {"group": "a", "unique": "key"}])
def test_a_job_on_the_callers_connection_shares_its_fate(client, postgres_url, options):
    with psycopg.connect(postgres_url, row_factory=psycopg.rows.dict_row) as connection:
        task = quick(client, connection=connection, **options)
        settings = connection.execute("SHOW ALL").fetchall()
        task.enqueue(n=1)
        connection.rollback()
        task.enqueue(n=2)
        with pytest.raises(walq.InvalidOption, match="no job"):
            task.using(after=[10**6], unique=None).enqueue(n=3)
        assert connection.execute("SHOW ALL").fetchall() == settings
        assert list(client.jobs()) == []
        connection.commit()
        assert [job.args for job in client.jobs()] == [{"n": 2}]


def test_an_open_transaction_of_the_callers_holds_up_no_worker(postgres_url, tmp_path):
    with closing(Project(tmp_path, postgres_url).write(BASIC)) as project, psycopg.connect(postgres_url) as connection:
        project.start().ready()
        task = project.task("quick").using(group="shared")
        provisional = task.using(connection=connection).enqueue(n=2)
        assert task.enqueue(n=3).wait(30) == 9
        connection.commit()
        assert project.client.get(provisional.id).wait(30) == 4


def test_a_client_made_from_a_connection_finds_the_queue_and_leaves_it_open(guarded_url):
    with psycopg.connect(guarded_url, autocommit=True) as connection:
        with walq.Client(connection) as client:
            quick(client).enqueue(n=1)
            assert_no_password(repr(client))
        assert not drivers.in_transaction(connection)
        assert connection.execute("SELECT count(*) FROM walq_jobs").fetchone() == (1,)


def test_a_connection_that_cannot_carry_the_job_is_refused(cluster, client, postgres_url):
    with cluster.database() as other, psycopg.connect(other) as connection:
        walq.Client(other).close()
        with pytest.raises(walq.InvalidOption, match="does not lead to the queue"):
            quick(client, connection=connection).enqueue(n=1)
    with pytest.raises(walq.StorageError, match="closed"):
        quick(client, connection=connection).enqueue(n=1)

    async def on_async_connection():
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            await quick(client, connection=connection).aenqueue(n=1)

    with pytest.raises(walq.InvalidOption, match="synchronous psycopg 3 connection"):
        asyncio.run(on_async_connection())
    assert list(client.jobs()) == []


def test_time_is_the_servers_whatever_this_machine_says(postgres_url, monkeypatch):
    def server_time():
        return drivers.run(postgres_url, "SELECT extract(epoch FROM clock_timestamp())::float8")[0][0]

    @walq.task
    def nothing(): ...

    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 86_400)
    with walq.Client(postgres_url) as client:
        before = server_time()
        now, later = nothing.using(client=client).enqueue(), nothing.using(client=client, delay="1h").enqueue()
        assert walq.Worker(client).drain() == 1
        times = [now.enqueued_at, now.refresh().started_at, now.refresh().finished_at]
        assert all(before - 5 < moment.timestamp() < server_time() + 5 for moment in times)
        assert later.refresh().state == "scheduled"


def test_statements_are_prepared_unless_the_url_says_that_a_pooler_cannot_carry_them(postgres_url):
    def prepared(url):
        with walq.Client(url) as client:
            for n in range(3):
                quick(client).enqueue(n=n)
            with client.storage.database.read() as session:
                return session.rows("SELECT name FROM pg_prepared_statements")

    assert prepared(postgres_url)
    assert prepared(f"{postgres_url}&prepared_statements=off") == []
    assert prepared(postgres_url.replace("?", "?prepared_statements=off&")) == []


def test_a_schema_of_its_own_holds_a_queue_of_its_own(client, postgres_url):
    drivers.run(postgres_url, "CREATE SCHEMA queue")
    quick(client).enqueue(n=1)
    with walq.Client(f"{postgres_url}&options=-csearch_path%3Dqueue") as other:
        quick(other).enqueue(n=2)
        assert [[job.args["n"] for job in one.jobs()] for one in (client, other)] == [[1], [2]]


def test_names_too_long_for_an_index_are_refused_by_name(client):
    names = {name: random.Random(name).randbytes(500).hex() for name in ("queue", "group", "rate_key")}
    with pytest.raises(walq.InvalidOption, match="2,600 bytes"):
        quick(client, **names).enqueue(n=1)
    assert list(client.jobs()) == []
