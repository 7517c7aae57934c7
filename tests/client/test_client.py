"""Reading and managing jobs through the client, closing it, and finding the default one."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest

import walq

from ..support.fake_time import at
from ..support.fake_time import client as client
from ..support.fake_time import clock as clock
from ..support.harness import until


@pytest.fixture
def divide():
    @walq.task(name="divide")
    def divide(by: int = 1) -> float:
        return 1 / by

    return divide


@pytest.fixture
def one_of_each(client, clock, divide):
    """A job in every state but running, by state."""
    failed = divide.enqueue(0)
    divide.enqueue()
    divide.using(run_at=at(-9), ttl=1).enqueue()
    clock.drain_at(0)
    client.cancel(divide.enqueue())
    walq.enqueue_many([divide.prepare(), divide.using(delay="1h").prepare(), divide.using(after=failed).prepare()])
    jobs = {job.state: job for job in client.jobs()}
    assert set(jobs) == set(walq.State) - {"running"}
    return jobs


def ids(jobs):
    return [job.id for job in jobs]


def test_a_job_is_a_frozen_snapshot(client, clock, divide):
    job = divide.enqueue(4)
    clock.drain_at(5)
    assert (job.state, job.result, job.attempts, job.started_at) == (walq.State.PENDING, None, 0, None)
    with pytest.raises(AttributeError):
        job.state = "completed"
    now = client.get(job.id)
    assert (now.state, now.result, now.attempts, now.errors, now.enqueued_at) == ("completed", 0.25, 1, (), at(0))
    assert at(4) < now.started_at <= now.finished_at < at(6)
    assert now.as_dict().items() >= {"args": {"by": 4}, "result": 0.25, "enqueued_at": "2030-01-01T12:00:00Z"}.items()


def test_wait_times_out_or_says_why_the_job_ended(one_of_each):
    with pytest.raises(TimeoutError, match=r"\(divide\) has not finished"):
        one_of_each["pending"].wait("10ms")
    with pytest.raises(walq.JobFailed, match="ZeroDivisionError") as failure:
        one_of_each["failed"].wait()
    assert failure.value.job == one_of_each["failed"]
    with pytest.raises(walq.JobFailed, match="ended as cancelled"):
        one_of_each["cancelled"].wait()


def test_a_deleted_job_is_not_found_and_its_id_is_never_reused(client, divide):
    job = divide.enqueue()
    client.delete(job)
    for call in (client.get, client.retry, client.cancel, client.delete, walq.Job.wait):
        with pytest.raises(walq.JobNotFound, match=f"no job {job.id}"):
            call(job)
    assert divide.enqueue().id > job.id


def test_retry_starts_afresh_and_keeps_the_errors(client, one_of_each):
    assert client.retry(queue="default") == 2
    job = one_of_each["failed"].refresh()
    assert (job.state, job.attempts, len(job.errors), job.finished_at) == ("pending", 0, 1, None)
    assert one_of_each["expired"].refresh().state == "pending"
    assert client.retry(one_of_each["cancelled"]) == 1
    with pytest.raises(walq.Conflict, match="is completed; only a failed"):
        client.retry(one_of_each["completed"])


def test_cancel_by_filter_leaves_finished_jobs_alone(client, one_of_each):
    assert client.cancel(task="divide") == 3
    assert client.cancel(one_of_each["completed"]) == 0
    assert {state: n for state, n in client.stats().counts.items() if n} == {
        "cancelled": 4,
        "completed": 1,
        "failed": 1,
        "expired": 1,
    }


def test_reschedule_moves_waiting_jobs_either_way(client, clock, one_of_each):
    assert client.reschedule(one_of_each["pending"], run_at=at(30)) == 1
    assert client.reschedule(state="scheduled", delay="10s") == 2
    assert client.reschedule(one_of_each["scheduled"], delay=0) == 1
    assert client.reschedule(one_of_each["blocked"], delay=0) == 1
    assert [clock.drain_at(seconds) for seconds in (0, 9, 10)] == [1, 0, 1]
    with pytest.raises(walq.Conflict, match="only a waiting job"):
        client.reschedule(one_of_each["failed"], delay=1)


def test_clear_deletes_only_waiting_jobs(client, divide, one_of_each):
    divide.using(queue="other").enqueue()
    assert [client.clear("default"), client.clear(), client.clear()] == [3, 1, 0]
    assert {job.state for job in client.jobs()} == {"completed", "failed", "expired", "cancelled"}
    assert client.delete(state=["failed", "expired"]) == 2


def test_a_vague_or_mistyped_change_touches_nothing(client, one_of_each):
    job = one_of_each["pending"]
    for change, cause in [
        (client.delete, "either jobs or filters"),
        (lambda: client.delete(queue=None), "either jobs or filters"),
        (lambda: client.delete(job, queue="default"), "either jobs or filters"),
        (lambda: client.delete(state="faild"), "did you mean 'failed'"),
        (lambda: client.delete(state=[], queue="default"), "state"),
        (lambda: client.delete(queu="default"), "did you mean 'queue'"),
        (lambda: client.delete([job.id, "2"]), "expected a whole number"),
        (lambda: client.clear(""), "not empty"),
        (lambda: client.reschedule(job), "either delay or run_at"),
        (client.pause, "either queue or task"),
        (lambda: client.set_group_limit("g", 0), "limit: expected"),
    ]:
        with pytest.raises(walq.InvalidOption, match=cause):
            change()
    assert client.delete([]) == 0
    assert list(client.jobs()) == list(one_of_each.values())


def test_listing_filters_and_pages(client, divide):
    kinds = [divide, divide.using(queue="b", group="g"), walq.ref("other").using(delay="1h")]
    everything = ids(walq.enqueue_many(kinds[n % 3].prepare() for n in range(1800)))
    assert ids(client.jobs()) == everything
    assert ids(client.jobs(newest_first=True)) == everything[::-1]
    assert ids(client.jobs(after=everything[999])) == everything[1000:]
    assert ids(client.jobs(queue="b")) == ids(client.jobs(group="g")) == everything[1::3]
    assert ids(client.jobs(state="scheduled")) == ids(client.jobs(task="other")) == everything[2::3]
    assert ids(client.jobs(state=["pending", "failed"], queue="default", task=divide)) == everything[::3]
    assert ids(client.jobs(queue="' OR 1=1 --")) == []


def test_deleting_while_listing_skips_nothing(client, divide):
    everything, seen = ids(walq.enqueue_many(divide.prepare() for _ in range(700))), []
    for job in client.jobs(state="pending"):
        seen.append(job.id)
        if len(seen) % 50 == 0:
            client.delete(seen[-50:])
    assert (seen, ids(client.jobs())) == (everything, [])


def test_stats_count_by_state_and_queue(client, clock, divide, one_of_each):
    divide.using(queue="mail").enqueue()
    clock.now += 7
    stats = client.stats()
    assert (stats["pending"], stats["running"], list(stats.queues)) == (2, 0, ["default", "mail"])
    assert stats.queues["default"].counts == {state: int(state != "running") for state in walq.State}
    assert stats.queues["mail"].oldest_wait == 7


def test_a_pause_outlasts_the_client_that_made_it(client, database, divide):
    jobs = [divide.using(queue="mail").enqueue(), divide.enqueue()]
    with walq.Client(database) as other:
        other.pause(queue="mail")
        other.pause(task=divide)
    stats = client.stats()
    assert (stats.queues["mail"].paused, stats.paused_tasks, walq.Worker().drain()) == (True, ["divide"], 0)
    client.resume(task="divide")
    walq.Worker().drain()
    assert [job.refresh().state for job in jobs] == ["pending", "completed"]
    client.resume(queue="mail")
    assert walq.Worker().drain() == 1


def test_close_lets_accepted_calls_finish_and_refuses_the_rest(database, divide):
    client, accepted = walq.Client(database), []

    def produce():
        with suppress(walq.ClientClosed):
            while True:
                accepted.append(client.enqueue(divide).id)

    with ThreadPoolExecutor(4) as threads:
        producers = [threads.submit(produce) for _ in range(4)]
        try:
            until(lambda: len(accepted) > 40)
        finally:
            client.close()
    assert [producer.exception() for producer in producers] == [None] * 4
    client.close()
    for call in (client.stats, client.schedules, client.clear, lambda: client.get(1), walq.Worker(client).drain):
        with pytest.raises(walq.ClientClosed):
            call()
    with walq.Client(database) as reopened:
        assert ids(reopened.jobs()) == sorted(accepted)


def test_each_memory_client_is_a_queue_of_its_own_shared_by_its_threads(divide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with walq.Client(":memory:") as one, walq.Client(":memory:") as two:
        with walq.Worker(one, concurrency=2), ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda n: one.enqueue(divide, n).wait(30), [1, 2, 4, 8])) == [1, 0.5, 0.25, 0.125]
        assert (one.stats()["completed"], list(two.jobs())) == (4, [])
    assert list(tmp_path.iterdir()) == []


def test_a_client_on_a_connection_neither_commits_nor_closes_it(tmp_path, divide):
    path = tmp_path / "app.db"
    with walq.Client(path) as outside, closing(sqlite3.connect(path)) as connection:
        with walq.Client(connection) as inside:
            inside.enqueue(divide, 1)
            assert (inside.stats()["pending"], outside.stats()["pending"]) == (1, 0)
            connection.rollback()
            inside.enqueue(divide, 2)
        connection.commit()
        assert [job.args for job in outside.jobs()] == [{"by": 2}]
        with closing(sqlite3.connect(tmp_path / "other.db")) as other, pytest.raises(walq.InvalidOption, match="other"):
            divide.using(client=outside, connection=other).enqueue()


def test_a_backup_is_a_working_queue(tmp_path, divide):
    with walq.Client(tmp_path / "queue.db") as client:
        job = client.enqueue(divide, 2)
        client.backup(tmp_path / "copy.db")
    with walq.Client(tmp_path / "copy.db") as copy:
        walq.Worker(copy).drain()
        assert copy.get(job.id).result == 0.5


def test_what_is_no_database_is_refused(tmp_path):
    for database, cause in [("", "not empty"), ("redis://localhost", "redis://"), (None, "None")]:
        with pytest.raises(walq.WalqError, match=cause):
            walq.Client(database)
    with pytest.raises(walq.InvalidOption, match="from_config"):
        walq.Client(tmp_path / "queue.toml")
    with pytest.raises(walq.InvalidOption, match="did you mean 'full'"):
        walq.Client(tmp_path / "queue.db", durability="ful")
    assert list(tmp_path.iterdir()) == []


def test_the_default_client_comes_from_configure_then_the_environment_then_the_folder(tmp_path, monkeypatch):
    def chosen(source):
        walq.configure(source)
        with walq.get_client() as client:
            assert walq.get_client() is client
            return client.config.database

    monkeypatch.chdir(tmp_path)
    with pytest.raises(walq.ConfigError, match=r"no queue\.toml.*WALQ_CONFIG.*walq\.configure"):
        walq.ref("task").enqueue()
    for name in ("queue", "environment", "given"):
        (tmp_path / f"{name}.toml").write_text(f'modules = []\ndatabase = "{name}.db"')
    assert chosen(None) == str(tmp_path / "queue.db")
    monkeypatch.setenv("WALQ_CONFIG", "environment.toml")
    assert chosen(None) == str(tmp_path / "environment.db")
    assert chosen("given.toml") == str(tmp_path / "given.db")


def test_configure_reads_nothing_until_first_use_and_then_makes_one_client(tmp_path):
    walq.configure(tmp_path / "later.toml")
    with pytest.raises(walq.ConfigError, match=r"later\.toml: No such file"):
        walq.get_client()
    (tmp_path / "later.toml").write_text("modules = []")
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        (client,) = set(threads.map(lambda _: (together.wait(), walq.get_client())[1], range(8)))
    client.close()


def test_the_oldest_wait_is_found_behind_a_long_backlog_of_higher_priority(client):
    now = datetime.fromtimestamp(client.storage.now(), UTC)
    busy, starved = walq.ref("jobs.busy"), walq.ref("jobs.starved")
    client.enqueue_many([busy.prepare()] * 20_001)
    for task, priority, hours in [(busy, 5, 1), (starved, 3, 2), (starved, -1, 7), (starved, -2, 3)]:
        task.using(priority=priority, run_at=now - timedelta(hours=hours)).enqueue()
    assert round(client.stats().queues["default"].oldest_wait / 3600) == 7
