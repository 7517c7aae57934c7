"""Time limits on a server: walq's own wait for a lock, and the limits that an administrator sets."""

from contextlib import closing, contextmanager, suppress

import pytest

import walq

from ...support import drivers
from ...support.harness import until

psycopg = pytest.importorskip("psycopg")

IDLE = "idle_in_transaction_session_timeout"


@pytest.fixture
def limited(postgres_url):
    """Makes the default client, on a database that has this limit."""
    clients = []

    def limited(setting):
        if not drivers.run(postgres_url, "SELECT 1 FROM pg_settings WHERE name = ?", [setting]):
            pytest.skip(f"{setting} needs a newer PostgreSQL")
        ((name,),) = drivers.run(postgres_url, "SELECT current_database()")
        drivers.run(postgres_url, f"ALTER DATABASE {name} SET {setting} = '500ms'")
        clients.append(walq.Client(postgres_url))
        walq.configure(clients[-1])
        return clients[-1]

    yield limited
    for client in clients:
        client.close()


@contextmanager
def locked(url, table):
    with closing(psycopg.connect(url, options=f"-c{IDLE}=0 -cstatement_timeout=0")) as connection:
        if connection.info.server_version >= 170_000:
            connection.execute("SET transaction_timeout = 0")
        connection.execute(f"LOCK TABLE {table}")
        yield


def run(job):
    """Give the job its next run now."""
    if job.refresh().state == "scheduled":
        walq.get_client().reschedule(job, delay=0)
    walq.Worker().drain()
    return job.refresh()


def await_end(url, connection):
    pid = connection.info.backend_pid
    until(lambda: not drivers.run(url, "SELECT 1 FROM pg_stat_activity WHERE pid = ?", [pid]), what="the limit")


def test_a_single_enqueue_gives_up_on_a_lock_and_stores_nothing(postgres_url):
    @walq.task
    def quick(n: int): ...

    with walq.Client(postgres_url) as client:
        task = quick.using(client=client)
        for n in range(3):
            task.enqueue(n)
        with locked(postgres_url, "walq_jobs"), pytest.raises(walq.DatabaseBusy, match="lock timeout"):
            task.enqueue(3)
        task.enqueue(4)
        assert [job.args["n"] for job in client.jobs()] == [0, 1, 2, 4]


def test_a_new_client_gives_up_on_a_lock(postgres_url):
    walq.Client(postgres_url).close()
    with locked(postgres_url, "walq_meta"), pytest.raises(walq.DatabaseBusy, match="lock timeout"):
        walq.Client(postgres_url)


@pytest.mark.parametrize("setting", ["statement_timeout", "transaction_timeout"])
class TestALimitOnWalqsOwnStatement:
    def test_does_not_reach_its_own_transactions(self, limited, setting):
        database = limited(setting).storage.database
        for transaction in (database.read, database.write):
            with transaction() as session:
                assert session.rows("SELECT 1 FROM pg_sleep(0.6)") == [(1,)]

    @pytest.mark.parametrize("statement", ["enqueue", "joined enqueue", "completion"])
    def test_costs_the_job_nothing(self, limited, postgres_url, setting, statement):
        @walq.task
        def child(): ...

        @walq.task(max_attempts=1)
        def parent():
            runs.append(None)
            with locked(postgres_url, "walq_jobs" if len(runs) == 1 else "unrelated"):
                if statement == "enqueue":
                    child.enqueue()
                else:
                    with walq.current_job().transaction():
                        if statement == "joined enqueue":
                            child.enqueue()

        runs, client = [], limited(setting)
        drivers.run(postgres_url, "CREATE TABLE unrelated ()")
        job = run(run(parent.enqueue()))
        assert (job.state, job.attempts, [error.kind for error in job.errors]) == ("completed", 1, ["busy"])
        assert len(list(client.jobs(task=child))) == (statement != "completion")


def test_a_job_whose_enqueue_is_always_cut_short_does_not_run_for_ever(limited, postgres_url):
    @walq.task(max_attempts=1)
    def parent():
        with locked(postgres_url, "walq_jobs"):
            parent.enqueue()

    limited("statement_timeout")
    job = parent.enqueue()
    for _ in range(6):
        job = run(job)
    assert (job.state, [error.kind for error in job.errors]) == ("failed", ["busy"] * 5 + ["error"])


@pytest.mark.parametrize("setting", [IDLE, "transaction_timeout"])
@pytest.mark.parametrize("then", ["ends", "executes", "enqueues"])
def test_a_handler_that_outstays_its_transaction_uses_an_attempt(limited, postgres_url, setting, then):
    @walq.task(max_attempts=1)
    def slow():
        with walq.current_job().transaction() as connection:
            await_end(postgres_url, connection)
            if then == "executes":
                connection.execute("SELECT 1")
            elif then == "enqueues":
                slow.enqueue()

    limited(setting)
    job = run(slow.enqueue())
    assert (job.state, [error.kind for error in job.errors]) == ("failed", ["error"])
    assert "transaction timeout" in job.errors[0].cause


@pytest.mark.parametrize("setting", ["statement_timeout", "transaction_timeout"])
def test_a_handlers_slow_statement_uses_an_attempt(limited, setting):
    @walq.task(max_attempts=1)
    def slow():
        with walq.current_job().transaction() as connection:
            connection.execute("SELECT pg_sleep(60)")

    limited(setting)
    job = run(slow.enqueue())
    assert (job.state, [error.kind for error in job.errors]) == ("failed", ["error"])
    assert setting.replace("_", " ") in job.errors[0].cause


def test_a_handler_that_hides_the_end_of_its_transaction_does_not_run_for_ever(limited, postgres_url):
    @walq.task(max_attempts=1)
    def slow():
        with walq.current_job().transaction() as connection, suppress(psycopg.Error):
            await_end(postgres_url, connection)
            connection.execute("SELECT 1")

    limited(IDLE)
    job = slow.enqueue()
    for _ in range(6):
        job = run(job)
    assert (job.state, [error.kind for error in job.errors]) == ("failed", ["busy"] * 5 + ["error"])
