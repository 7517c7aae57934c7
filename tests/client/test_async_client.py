"""Enqueueing and waiting from an event loop, which must keep turning meanwhile."""

import asyncio
import inspect
import sqlite3
import threading
from contextlib import closing
from contextvars import ContextVar

import pytest

import walq


@pytest.fixture
def divide():
    @walq.task(name="divide")
    async def divide(by: int) -> float:
        return 1 / by

    return divide


def test_aenqueue_and_await_result(client, divide):
    async def main():
        job = await divide.aenqueue(2)
        with pytest.raises(TimeoutError):
            await job.await_result("10ms")
        with pytest.raises(walq.InvalidArguments):
            await divide.aenqueue("two")
        with walq.Worker():
            assert await job.await_result(30) == 0.5
            with pytest.raises(walq.JobFailed, match="ZeroDivisionError"):
                await (await divide.aenqueue(0)).await_result(30)

    asyncio.run(main())


def test_the_async_client_offers_every_method_of_the_client():
    methods = {name for name in vars(walq.Client) if not name.startswith("_")}
    blocking = {name for name in methods if not inspect.iscoroutinefunction(getattr(walq.AsyncClient, name))}
    assert blocking == {"from_config", "jobs"}


def test_managing_jobs(database, divide):
    async def main():
        async with walq.AsyncClient(database) as client:
            jobs = await client.enqueue_many(divide.prepare(n) for n in range(99))
            jobs.append(await divide.using(client=client).aenqueue(99))
            assert [job async for job in client.jobs(state="pending")] == jobs
            assert await client.cancel(jobs[2:]) == 98
            assert walq.Worker(client).drain() == 2
            assert (await client.get(jobs[1])).result == 1
            assert await client.retry(state="failed") == await client.clear() == 1
            assert (await client.stats())["cancelled"] == 98
            with pytest.raises(walq.JobNotFound):
                await client.get(jobs[0])

    asyncio.run(main())


def test_a_locked_database_blocks_no_loop_and_close_finishes_the_accepted_calls(tmp_path, divide):
    path = tmp_path / "queue.db"

    async def main():
        client = walq.AsyncClient(path, max_pending=10)
        with closing(sqlite3.connect(path)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            accepted = [asyncio.create_task(client.enqueue(divide, n)) for n in range(10)]
            await asyncio.sleep(0)
            with pytest.raises(walq.Overloaded, match="10 calls"):
                await client.enqueue(divide, 10)
            closed = asyncio.create_task(client.close())
            await asyncio.sleep(0)
            with pytest.raises(walq.ClientClosed):
                await client.stats()
            assert not any(call.done() for call in [*accepted, closed])
        await asyncio.gather(*accepted, closed)
        await client.close()

    asyncio.run(main())
    with walq.Client(path) as client:
        assert sorted(job.args["by"] for job in client.jobs()) == list(range(10))


def test_failed_and_cancelled_calls_give_their_places_back(database):
    async def main():
        async with walq.AsyncClient(database, max_pending=1) as client:
            with pytest.raises(walq.JobNotFound):
                await client.get(1)
            call = asyncio.create_task(client.stats())
            await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert (await client.stats())["pending"] == 0

    asyncio.run(main())


def test_aenqueue_joins_the_callers_transaction(tmp_path, divide):
    with walq.Client(tmp_path / "app.db") as client, closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        for by, end in [(1, connection.rollback), (2, connection.commit)]:
            asyncio.run(divide.using(client=client, connection=connection).aenqueue(by))
            end()
        assert [job.args for job in client.jobs()] == [{"by": 2}]


def test_coroutines_share_commits_and_each_gets_its_own_job_or_error(client, divide, monkeypatch):
    commits = []
    insert, busy, all_asked = client.storage.insert, threading.Semaphore(0), threading.Event()

    def held(_, jobs):
        busy.release()
        assert all_asked.wait(30)
        commits.append(len(jobs))
        return insert(jobs)

    monkeypatch.setattr(type(client.storage), "insert", held)

    async def enqueue(n):
        odd = {50: {"after": [10**9]}, 60: {"unique": "once"}, 61: {"unique": "once"}}
        return await divide.using(priority=n % 3, group=f"g{n % 5}", **odd.get(n, {})).aenqueue(n)

    async def main():
        calls = [asyncio.create_task(enqueue(n)) for n in range(600)]
        await asyncio.sleep(0)
        assert all(busy.acquire(timeout=30) for _ in range(walq.client.calls._THREADS))
        withdrawn = asyncio.create_task(enqueue(600))
        await asyncio.sleep(0)
        withdrawn.cancel()
        await asyncio.wait([withdrawn])
        all_asked.set()
        return dict(enumerate(await asyncio.gather(*calls, return_exceptions=True)))

    jobs = asyncio.run(main())
    assert isinstance(jobs.pop(50), walq.InvalidOption)
    assert jobs[60].id == jobs[61].id
    assert jobs.pop(60 if jobs[60].duplicate else 61).duplicate
    assert {job.id: job.args["by"] for job in client.jobs()} == {job.id: n for n, job in jobs.items()}
    assert len(commits) <= 4 + 3 + 3, "one for each thread, the rest by 256, and three that go alone"


def test_listeners_hear_each_coroutines_job_in_its_context_and_off_the_loop(client, divide):
    caller, heard = ContextVar("caller"), {}

    @walq.on(walq.events.JobEnqueued)
    def hear(event):
        heard[event.job_id] = (caller.get(), threading.current_thread() is threading.main_thread())

    async def enqueue(n):
        caller.set(n)
        return await divide.aenqueue(n)

    async def main():
        return await asyncio.gather(*map(enqueue, range(20)))

    assert {job.id: (n, False) for n, job in enumerate(asyncio.run(main()))} == heard


def test_a_shared_commit_that_fails_is_told_to_every_caller(client, divide, monkeypatch):
    def full(*_):
        raise walq.StorageError("the disk is full")

    async def many():
        return await asyncio.gather(*(divide.aenqueue(n) for n in range(300)), return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(type(client.storage), "insert", full)
        assert {str(error) for error in asyncio.run(many())} == {"the disk is full"}
    assert {job.id for job in asyncio.run(many())} == {job.id for job in client.jobs()}
    client.close()
    assert {type(error) for error in asyncio.run(many())} == {walq.ClientClosed}
