"""walq.Worker, and what a handler can do about its own job."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing
from decimal import Decimal

import psutil
import pytest

import walq

from ..support.harness import until

AT_ONCE = walq.Backoff(base=0)
either_loop = pytest.mark.parametrize("concurrency", [1, 3])


def spin():
    while True:
        time.sleep(0.005)


async def hang():
    await asyncio.Event().wait()


def test_drain_runs_jobs_and_those_they_enqueue_on_the_calling_thread(database):
    threads = []

    @walq.task
    def count_down(n: int):
        threads.append(threading.current_thread())
        if n:
            count_down.enqueue(n - 1)

    with walq.Client(database) as client:
        client.enqueue(count_down, 4)
        worker = walq.Worker(client)
        assert [worker.drain(), worker.drain()] == [5, 0]
    assert threads == [threading.current_thread()] * 5


def test_a_worker_serves_only_its_queues_and_tasks(client):
    ran = []
    wanted, other = (walq.task(name=name)(lambda label: ran.append(label)) for name in "ab")
    for queue in ["low", "high", "unserved"] * 2:
        wanted.using(queue=queue).enqueue(queue)
    other.using(queue="high").enqueue("other")
    walq.Worker(queues=["high", "low"], order="strict", tasks=[wanted]).drain()
    assert ran == ["high", "high", "low", "low"]


def test_plain_and_async_jobs_run_side_by_side(client):
    together, loops = threading.Barrier(4, timeout=30), set()

    @walq.task
    def plain() -> int:
        return together.wait()

    @walq.task
    async def coroutine() -> int:
        loops.add(asyncio.get_running_loop())
        return await asyncio.to_thread(together.wait)

    with walq.Worker(concurrency=4):
        jobs = [task.enqueue() for task in [plain, coroutine] * 2]
        assert sorted(job.wait(30) for job in jobs) == [0, 1, 2, 3]
    assert len(loops) == 1


def test_a_background_worker_releases_due_jobs_and_fires_schedules(client):
    ticks = []
    tick = walq.task(name="tick", schedule=walq.Every("50ms"))(lambda: ticks.append(walq.current_job().scheduled_for))
    with walq.Worker():
        tick.using(delay="50ms").enqueue().wait(30)
        until(lambda: len(ticks) > 3)
    assert len(set(ticks)) == len(ticks)


@either_loop
@pytest.mark.parametrize("handler", [spin, hang])
def test_a_timeout_interrupts_the_handler_and_costs_an_attempt(client, handler, concurrency):
    job = walq.task(timeout="30ms", max_attempts=2, backoff=AT_ONCE)(handler).enqueue()
    walq.Worker(concurrency=concurrency).drain()
    job = job.refresh()
    assert (job.state, [(e.kind, e.cause) for e in job.errors]) == ("failed", [("timeout", "timed out after 30ms")] * 2)


@either_loop
@pytest.mark.parametrize("handler", [spin, hang])
def test_cancel_interrupts_a_running_job(client, handler, concurrency):
    started = threading.Event()
    walq.on(walq.events.JobStarted)(lambda _: started.set())
    job = walq.task(max_attempts=5)(handler).enqueue()
    with walq.Worker(concurrency=concurrency):
        assert started.wait(30)
        with pytest.raises(walq.Conflict, match="cancel it before deleting"):
            client.delete(job)
        assert client.cancel(job) == 1
        with pytest.raises(walq.JobFailed, match="cancelled"):
            job.wait(30)


@either_loop
def test_stopping_waits_for_a_job_that_wraps_up_and_hands_back_one_that_does_not(client, concurrency):
    @walq.task
    def polite():
        until(lambda: walq.current_job().stopping)

    started = threading.Semaphore(0)
    walq.on(walq.events.JobStarted)(lambda _: started.release())
    worker = walq.Worker(concurrency=concurrency)
    for task, timeout, expected in [(polite, 30, ("completed", 1)), (walq.task(spin), "20ms", ("pending", 0))]:
        job = task.enqueue()
        worker.start()
        assert started.acquire(timeout=30)
        worker.stop(timeout)
        job = job.refresh()
        assert (job.state, job.attempts, job.crashes, job.errors) == (*expected, 0, ())


def test_workers_leave_no_threads_or_descriptors_behind(client):
    task = walq.task(name="nothing")(lambda: None)

    def live():
        with walq.Worker(concurrency=2):
            task.enqueue().wait(30)
        walq.Worker().drain()

    live()
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    for _ in range(15):
        live()
    # The client's pool may have grown by a few connections, but not by one for each life.
    until(lambda: threading.active_count() <= threads and psutil.Process().num_fds() < descriptors + 15, 10)


def test_snooze_is_free_and_fatal_is_final(client):
    runs = []

    @walq.task(max_attempts=9, backoff=AT_ONCE)
    def moody():
        job = walq.current_job()
        runs.append((job.id, job.attempt, job.scheduled_for))
        raise [walq.Snooze(0), OSError(), walq.Snooze("1h"), walq.Fatal("no such user")][len(runs) - 1]

    job = moody.enqueue()
    walq.Worker().drain()
    assert (job.refresh().state, job.refresh().attempts) == ("scheduled", 1)
    client.reschedule(job, delay=0)
    walq.Worker().drain()
    assert runs == [(job.id, attempt, job.run_at) for attempt in (1, 1, 2, 2)]
    assert [error.cause for error in job.refresh().errors] == ["OSError", "Fatal: no such user"]
    assert job.refresh().state == "failed"


def test_exit_fails_a_job_and_a_keyboard_interrupt_hands_it_back(client):
    @walq.task
    def stop(by_hand: bool):
        raise KeyboardInterrupt if by_hand else SystemExit(3)

    jobs = [stop.enqueue(False), stop.enqueue(True), stop.enqueue(False)]
    with pytest.raises(KeyboardInterrupt):
        walq.Worker().drain()
    assert [(job.refresh().state, job.refresh().attempts) for job in jobs] == [("failed", 1), *[("pending", 0)] * 2]


def test_progress_is_seen_while_running_and_the_last_report_is_kept(client):
    seen = threading.Event()

    @walq.task
    def copy():
        walq.current_job().progress(1, 500, "first")
        seen.wait(30)
        for done in range(501):
            walq.current_job().progress(done, 500)

    job = copy.enqueue()
    with walq.Worker():
        early = until(lambda: job.refresh().progress)
        seen.set()
        job.wait(30)
    assert (early.done, early.total, early.note, job.refresh().progress.done) == (1, 500, "first", 500)


def test_progress_that_is_no_plain_number_never_spoils_the_job(client):
    numbers = [Decimal("1.5"), float("nan")]
    report = walq.task(name="report")(lambda index: walq.current_job().progress(numbers[index], 3))
    decimal, nan = report.enqueue(0), report.enqueue(1)
    walq.Worker().drain()
    assert (decimal.refresh().progress.done, nan.refresh().as_dict()["progress"]) == (1.5, None)


def test_there_is_no_current_job_outside_a_run(client):
    task = walq.task(name="ask")(lambda: walq.current_job().id)
    job = task.enqueue()
    walq.Worker().drain()
    assert job.wait(0) == job.id
    with pytest.raises(walq.WalqError, match="not in a direct call"):
        task()


def test_a_transaction_commits_writes_jobs_and_completion_together(tmp_path):
    @walq.task(max_attempts=5, backoff=AT_ONCE)
    def pay():
        job = walq.current_job()
        with job.transaction() as connection:
            connection.execute("INSERT INTO payments VALUES (?)", [job.attempt])
            walq.ref("receipt").enqueue(attempt=job.attempt)
            if job.attempt == 1:
                raise OSError("before the commit")
        raise OSError("after the commit")

    path = tmp_path / "app.db"
    with walq.Client(path, initialization="CREATE TABLE IF NOT EXISTS payments (attempt)") as client:
        job = client.enqueue(pay)
        assert (walq.Worker(client).drain(), job.refresh().state) == (2, "completed")
        assert [receipt.args for receipt in client.jobs(task="receipt")] == [{"attempt": 2}]
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT * FROM payments").fetchall() == [(2,)]


def test_bad_settings_are_refused(client):
    for settings in [{"concurrency": 0}, {"order": "random"}, {"lease": "1ms"}, {"client": "a.db"}, {"tasks": ["a"]}]:
        with pytest.raises(walq.InvalidOption, match=f"{next(iter(settings))}: "):
            walq.Worker(**settings).drain()
    with walq.Worker() as worker, pytest.raises(walq.WalqError, match="already running"):
        worker.drain()
