"""Common slips in a handler cost that job, and never the queue."""

import sqlite3
from contextlib import closing

import pytest

import walq

from ..support.harness import until


def test_a_connection_dropped_in_mid_transaction_locks_nobody_out(sqlite_project):
    project = sqlite_project.write("""
        import gc, sqlite3
        gc.disable()

        @walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
        def leak():
            connection = sqlite3.connect(HERE + "/queue.db")
            connection.execute("CREATE TABLE IF NOT EXISTS seen (n UNIQUE)")
            connection.execute("INSERT INTO seen VALUES (1)")
            connection.execute("INSERT INTO seen VALUES (1)")
    """)
    job = project.task("leak").enqueue()
    project.drain()
    assert [error.cause.partition(":")[0] for error in job.refresh().errors] == ["IntegrityError"] * 2


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0.005)"])
def test_async_transactions_get_along_with_neighbours_that_enqueue_plainly(project, pause):
    jobs = f"""
        @walq.task
        def child(): ...

        @walq.task
        async def commits():
            async with walq.current_job().transaction():
                {pause}

        @walq.task
        async def enqueues():
            await asyncio.sleep(0.002)
            child.enqueue()

        @walq.task
        async def forgets_async():
            with walq.current_job().transaction():
                pass
    """
    project.write(jobs, "processes = 1\nconcurrency = 10")
    mixed = walq.enqueue_many(project.task(name).prepare() for name in ["commits", "enqueues"] * 10)
    wrong = project.task("forgets_async").enqueue()
    project.start()
    for job in mixed:
        project.reaches(job, "completed")
    assert "async with" in project.reaches(wrong, "failed").errors[0].cause
    assert len(list(project.client.jobs(task="jobs.child"))) == 10


def test_jobs_that_go_back_unstarted_do_not_spend_a_scarce_rate(project):
    jobs = """
        @walq.task(rate="12/h")
        def call(seconds: float):
            time.sleep(seconds)
    """
    project.write(jobs, "processes = 1")
    calls = walq.enqueue_many(project.task("call").prepare(seconds=s) for s in [0] * 7 + [0.08] * 5)
    project.start()
    for job in calls:
        project.reaches(job, "completed")


def test_work_handed_to_a_thread_ends_before_the_retry_begins(project):
    project.write("""
        def work():
            note("work", edge="start")
            time.sleep(0.3)
            note("work", edge="end")

        @walq.task(timeout=0.05, max_attempts=2, backoff=walq.Backoff(base=0))
        async def offloads():
            await asyncio.to_thread(work)
    """)
    job = project.task("offloads").enqueue()
    project.drain()
    assert job.refresh().state == "failed"
    assert [line["edge"] for line in project.ledger("work")] == ["start", "end"] * 2


def test_a_job_that_always_finds_the_database_busy_fails_in_the_end(tmp_path):
    now = [1e9]
    with walq.Client(tmp_path / "queue.db", clock=lambda: now[0]) as client:

        @walq.task
        def blocks_itself():
            raise walq.DatabaseBusy("locked")

        job = client.enqueue(blocks_itself)
        while walq.Worker(client).drain():
            now[0] += 2
        assert [error.kind for error in job.refresh().errors] == ["busy"] * 5 + ["error"]
        assert (job.refresh().state, job.refresh().attempts) == ("failed", 1)


def test_a_timeout_spent_waiting_for_the_write_lock_costs_no_attempt(sqlite_project):
    project = sqlite_project.write("""
        @walq.task(timeout="1s")
        def late():
            note("began")
            gate("locked")
            try:
                with walq.current_job().transaction():
                    pass
            finally:
                note("interrupted")
    """)
    project.start().ready()
    with closing(sqlite3.connect(project.database, timeout=30)) as other:
        job = project.task("late").enqueue()
        until(lambda: project.ledger("began"))
        other.execute("BEGIN IMMEDIATE")
        project.open_gate("locked")
        until(lambda: project.ledger("interrupted"))
    done = project.reaches(job, "completed")
    assert (done.attempts, [error.kind for error in done.errors]) == (1, ["busy"])


def test_a_batch_whose_wrapper_never_awaits_it_is_not_called_complete(client):
    async def body(items): ...

    @walq.batch_task(wait=0)
    def wrapper(items: list[int]):
        return body(items)

    job = wrapper.enqueue(1)
    walq.Worker().drain()
    assert "never ran" in job.refresh().errors[0].cause


def test_a_snooze_passes_through_a_task_group(client):
    @walq.task
    def grouped():
        raise ExceptionGroup("tasks", [walq.Snooze("1h")])

    job = grouped.enqueue()
    walq.Worker().drain()
    assert (job.refresh().state, job.refresh().attempts) == ("scheduled", 0)


def test_pausing_a_task_holds_the_jobs_of_its_old_name_too(client):
    job = client.enqueue("old")

    @walq.task(name="new", aliases=["old"])
    def renamed(): ...

    client.pause(task=renamed)
    assert walq.Worker().drain() == 0
    client.resume(task=renamed)
    assert (walq.Worker().drain(), job.refresh().state) == (1, "completed")
