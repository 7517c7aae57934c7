"""A server that goes away, and a network that goes silent."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

import walq

from ..support import postgres
from ..support.harness import Project, alive, until
from .stalling import IN_PIPELINE, StallingProxy
from .support import BASIC, assert_each_ran_once, assert_uncharged, completed, enqueue_range, held

SHELL = """
@walq.task
def shell():
    if first_time("shell"):
        child = subprocess.Popen(["sleep", "600"])
        note("shell", child=child.pid)
        child.wait()
    first = json.loads(next(line for line in open(HERE + "/ledger.jsonl") if '"shell"' in line))
    note("again", survivors=[pid for pid in (first["pid"], first["child"]) if is_running(pid)])

def is_running(pid):
    try:
        return open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
"""


@pytest.fixture
def own_cluster(cluster):
    with postgres.Cluster(postgres.find_programs()) as own:
        yield own


@pytest.fixture
def proxy(cluster):
    with StallingProxy(cluster) as proxy:
        yield proxy


@pytest.fixture
def direct(tmp_path, postgres_url):
    with closing(Project(tmp_path, postgres_url)) as project:
        yield project


def start_behind(proxy, project, config):
    """A supervisor that shares the project's code and ledger, and reaches its database through the proxy."""
    path = project.folder / "behind.toml"
    path.write_text(f'database = "{proxy.url(project.database)}"\nmodules = ["jobs"]\n{config}')
    return project.start("--config", path).ready()


def test_restarts_of_the_server_under_load_lose_nothing_and_repeat_nothing(own_cluster, tmp_path):
    acknowledged, unknown, enough = [], [], threading.Event()

    def produce():
        for n in range(10**9):
            if enough.wait(0.001):
                return
            try:
                with suppress(walq.DatabaseBusy):
                    project.task("quick").using(group="odd" if n % 2 else None).enqueue(n=n)
                    acknowledged.append(n)
            except walq.CommitUnknown:
                unknown.append(n)

    def work_goes_on():
        target = len(project.ledger("ran")) + 100
        until(lambda: len(project.ledger("ran")) > target or (producer.done() and producer.result()), what="more runs")

    with closing(Project(tmp_path, own_cluster.url()).write(BASIC)) as project, ThreadPoolExecutor() as threads:
        supervisors = [project.start().ready(), project.start().ready()]
        long = project.task("hold").enqueue()
        held(project, 1)
        producer = threads.submit(produce)
        try:
            for mode in ("fast", "immediate", "immediate"):
                work_goes_on()
                own_cluster.stop(mode)
                own_cluster.start()
            work_goes_on()
        finally:
            enough.set()
        producer.result()
        project.open_gate("1")
        stored = [job.args["n"] for job in project.client.jobs(task="jobs.quick")]
        completed(project, len(stored) + 1)
        assert set(acknowledged) <= set(stored) <= {*acknowledged, *unknown}
        assert_each_ran_once(project, stored)
        assert_uncharged(project.client.jobs())
        assert long.refresh().result == 1
        assert [(one.events("worker died"), one.stop()) for one in supervisors] == [([], 0)] * 2


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_host_that_is_cut_off_stops_its_jobs_before_others_take_them_and_later_resumes(direct, proxy, concurrency):
    project = direct.write(BASIC + SHELL, 'processes = 1\nlease = "2s"')
    cut_off = start_behind(proxy, project, f'processes = 2\nconcurrency = {concurrency}\nlease = "2s"')
    job = project.task("shell").enqueue()
    until(lambda: project.ledger("shell"))
    other = project.start().ready()
    enqueue_range(project, "quick", range(3000))
    until(lambda: {line["pid"] for line in project.ledger("ran")} & set(cut_off.workers()), what="load")
    proxy.stall()

    completed(project, 3001)
    assert [(line["pid"], line["survivors"]) for line in project.ledger("again")] == [(other.workers()[0], [])]
    assert job.refresh().crashes == 0

    proxy.resume()
    assert other.stop() == 0
    enqueue_range(project, "quick", range(3000, 3100))
    completed(project, 3101)
    runs = Counter(line["n"] for line in project.ledger("ran"))
    assert runs.keys() == set(range(3100)) and max(runs.values()) <= 2
    assert_uncharged(project.client.jobs())
    assert cut_off.stop() == 0


@pytest.mark.parametrize("message", IN_PIPELINE)
def test_a_host_that_is_cut_off_in_the_middle_of_a_pipeline_loses_its_locks(direct, proxy, message):
    # Failures that end together are recorded in a pipeline.
    jobs = """
    @walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
    async def quick(n: int) -> int:
        assert walq.current_job().attempt == 2
        return n * n
    """
    config = 'processes = 1\nconcurrency = 20\nlease = "2s"'
    project = direct.write(jobs, config)
    cut_off = start_behind(proxy, project, config)
    with psycopg.connect(project.database) as application, application.pipeline():
        (backend,) = application.execute("SELECT pg_backend_pid() FROM walq_meta LIMIT 1").fetchone()
        proxy.stall_after = IN_PIPELINE[message]
        enqueue_range(project, "quick", range(200))
        until(lambda: not proxy.stall_after, what="a pipeline")
        other = project.start().ready()

        completed(project, 200, timeout=30)
        assert application.execute("SELECT pg_backend_pid()").fetchone() == (backend,)

    proxy.resume()
    assert other.stop() == 0
    project.reaches(project.task("quick").enqueue(n=200), "completed")
    assert sorted(job.result for job in project.client.jobs()) == [n * n for n in range(201)]
    assert cut_off.stop() == 0


def test_a_keeper_that_waits_for_a_lock_renews_its_leases_and_gives_up_in_time(direct):
    project = direct.write(BASIC, 'processes = 1\nlease = "2s"')
    supervisor = project.start().ready()
    job = project.task("hold").enqueue()
    held(project, 1)
    waiting = """SELECT pid, query_start FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'"""
    with psycopg.connect(project.database) as application, psycopg.connect(project.database, autocommit=True) as view:
        application.execute("LOCK TABLE walq_schedules")
        project.task("quick").using(delay=0.1).enqueue(n=1)  # So that the keeper has something to look at.
        first = until(lambda: view.execute(waiting).fetchone(), what="the keeper to wait")
        until(lambda: first not in view.execute(waiting).fetchall(), what="the keeper to give up")

    project.open_gate("1")
    project.open_gate("2")
    assert project.reaches(job, "completed").result == 1
    assert (supervisor.events("worker died"), supervisor.stop()) == ([], 0)


def test_the_server_watches_the_host_in_each_kind_of_transaction(direct):
    """On a Unix socket the settings have no effect, and no value that shows."""
    database = direct.write(BASIC).client.storage.database
    for transaction in (database.read, database.write, database.lend):
        with transaction() as session:
            chosen = session.rows("SELECT name FROM pg_settings WHERE source = 'session'")
        assert {("tcp_user_timeout",), ("tcp_keepalives_idle",)} <= set(chosen)


def test_a_lone_host_that_is_cut_off_runs_its_job_again_uncharged(direct, proxy):
    project = direct.write(BASIC)
    start_behind(proxy, project, 'processes = 1\nlease = "2s"')
    job = project.task("hold").enqueue()
    worker = held(project, 1)
    proxy.stall()
    until(lambda: not alive(worker), what="the worker to be stopped")
    proxy.resume()
    project.open_gate("2")
    assert project.reaches(job, "completed").result == 2
    assert_uncharged([job.refresh()])


def test_a_claim_whose_answer_is_lost_is_handed_back(direct, proxy):
    project = direct.write(BASIC)
    start_behind(proxy, project, "processes = 1")
    for n in range(8):  # The keeper commits too, so not every answer that is lost is a claim's.
        proxy.lose = b"COMMIT"
        project.reaches(project.task("quick").enqueue(n=n), "completed", timeout=15)
    assert_each_ran_once(project, range(8))
    assert_uncharged(project.client.jobs())


@pytest.mark.parametrize(("options", "answer"), [({}, b"walq_enqueue"), ({"group": "a"}, b"COMMIT")])
def test_an_enqueue_whose_answer_is_lost_says_so_and_is_not_repeated(postgres_url, proxy, options, answer):
    @walq.task
    def quick(n: int): ...

    with walq.Client(proxy.url(postgres_url)) as client:
        task = quick.using(client=client, **options)
        task.enqueue(n=1)
        proxy.lose = answer
        with pytest.raises(walq.CommitUnknown):
            task.enqueue(n=2)
        assert [job.args for job in client.jobs()] == [{"n": 1}, {"n": 2}]
