"""Declaring tasks, and enqueueing them: directly, by name and in bulk."""

import asyncio
import inspect
import subprocess
import sys
from datetime import timedelta

import pytest

import walq
from walq.definitions import registry


def add(a: int, b: int = 1) -> int:
    """Add them up."""
    return a + b


def subtract(a: int, b: int) -> int:
    return a - b


def test_a_task_is_still_its_function():
    @walq.task(queue="maths")
    async def double(n: int) -> int:
        return 2 * n

    task = walq.task(add)
    assert (task(2, b=3), asyncio.run(double(4))) == (5, 8)
    assert (task.name, task.__name__, task.__doc__) == (f"{__name__}.add", "add", "Add them up.")
    assert inspect.signature(task) == inspect.signature(add)


def test_two_functions_cannot_share_a_name_or_an_alias():
    walq.task(name="sum")(add)
    for naming in ({"name": "sum"}, {"aliases": ["sum"]}):
        with pytest.raises(walq.InvalidOption, match=r"add and .*subtract are both named 'sum'"):
            walq.task(**naming)(subtract)
    assert registry.tasks["sum"].function is add


def test_an_alias_runs_the_jobs_of_the_old_name(client):
    job = walq.ref("old.add").enqueue(a=1)
    assert walq.Worker().drain() == 0
    assert (job.refresh().state, job.refresh().attempts) == ("pending", 0)
    renamed = walq.task(name="new.add", aliases=["old.add"])(add)
    walq.Worker().drain()
    assert (job.wait(0), renamed.enqueue(1).task) == (2, "new.add")


def test_what_cannot_be_a_task_is_refused():
    def generator():
        yield

    with pytest.raises(walq.InvalidOption, match="give options by keyword"):
        walq.task("mail")
    with pytest.raises(walq.InvalidOption, match="a generator cannot be a task"):
        walq.task(generator)
    with pytest.raises(walq.InvalidOption, match="takes one parameter"):
        walq.batch_task()(subtract)
    with pytest.raises(walq.InvalidOption, match="size: expected a whole number from 1"):
        walq.batch_task(size=0)


def test_using_layers_options_and_leaves_the_task_alone(client):
    task = walq.task(priority=1)(add)
    urgent = task.using(priority=9)
    jobs = [urgent.using(queue="fast").enqueue(1), urgent.enqueue(1), task.enqueue(1)]
    assert [(job.queue, job.priority) for job in jobs] == [("fast", 9), ("default", 9), ("default", 1)]


def test_a_ref_follows_the_definition_that_a_worker_published(client):
    walq.task(name="add", queue="maths", group="a{a}-b{b}")(add)
    walq.Worker().drain()
    del registry.tasks["add"]
    job = walq.ref("add").enqueue(a=5)
    assert (job.queue, job.group) == ("maths", "a5-b1")
    for arguments, cause in [({"a": "x"}, "integer"), ({}, "'a'"), ({"a": 1, "c": 1}, "'c'")]:
        with pytest.raises(walq.InvalidArguments, match=cause):
            walq.ref("add").enqueue(**arguments)
    assert list(client.jobs()) == [job]


def test_a_ref_refuses_what_it_can_tell_is_wrong(client):
    walq.task(name="add")(add)
    with pytest.raises(walq.InvalidArguments, match="keyword arguments only"):
        walq.ref("add").enqueue(1)
    with pytest.raises(walq.InvalidArguments, match="Expected `int`"):
        walq.ref("add").enqueue(a="x")
    with pytest.raises(walq.InvalidArguments, match="NaN"):
        walq.ref("unknown").enqueue(a=[float("nan")])
    with pytest.raises(walq.InvalidOption, match="not empty"):
        walq.ref("")
    assert list(client.jobs()) == []


def test_enqueue_many_returns_the_stored_jobs_in_order(client):
    task = walq.task(add)
    kinds = [task, task.using(queue="other", delay="1h"), task.using(group="g", priority=2), walq.ref("unknown")]
    jobs = walq.enqueue_many(kinds[n % 4].prepare(a=n) for n in range(1203))
    assert [job.args["a"] for job in jobs] == list(range(1203))
    assert jobs == list(client.jobs())
    assert walq.enqueue_many([]) == client.enqueue_many(iter([])) == []


def test_enqueue_many_stores_all_or_none(client):
    task = walq.task(add)
    good = [task.using(unique=str(n)).prepare(n) for n in range(600)]
    with pytest.raises(walq.InvalidArguments):
        walq.enqueue_many(task.prepare(n) for n in [1, 2, "three"])
    with walq.Client(":memory:") as other:
        for bad, cause in [
            (task.using(after=999_999).prepare(1), "no job 999999"),
            (task.using(client=other).prepare(1), "share one client"),
            (task, r"task\.prepare"),
        ]:
            with pytest.raises(walq.InvalidOption, match=cause):
                walq.enqueue_many([*good, bad])
    assert list(client.jobs()) == []
    assert not any(job.duplicate for job in walq.enqueue_many(good))


def test_a_batch_waits_until_it_is_full_or_old_or_drained(client):
    batches, later = [], walq.task(add)

    @walq.batch_task(size=3, wait="1h")
    def index(points: list[tuple[int, int]]):
        batches.append(points)

    with pytest.raises(walq.InvalidArguments):
        index.enqueue("a")
    jobs = walq.enqueue_many(index.prepare((n, n)) for n in range(4))
    with walq.Worker():
        jobs[2].wait(30)
        later.enqueue(1).wait(30)
        assert jobs[3].refresh().state == "pending"
        client.reschedule(jobs[3], run_at=jobs[3].run_at - timedelta(hours=1))
        jobs[3].wait(30)
    index.enqueue((4, 4))
    assert walq.Worker().drain() == 1
    assert batches == [[(0, 0), (1, 1), (2, 2)], [(3, 3)], [(4, 4)]]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_batch_items_fail_one_by_one_or_all_together(client, concurrency):
    @walq.batch_task(size=3, wait=0)
    async def check(numbers: list[int]):
        if 0 in numbers:
            raise OSError("down")
        walq.current_job().fail_item(numbers.index(2), ValueError("even"))

    jobs = walq.enqueue_many(check.prepare(n) for n in [1, 2, 3, 0, 5])
    walq.Worker(concurrency=concurrency).drain()
    causes = [[error.cause for error in job.refresh().errors] for job in jobs]
    assert causes == [[], ["ValueError: even"], [], ["OSError: down"], ["OSError: down"]]
    assert (client.stats()["completed"], client.stats()["failed"]) == (2, 3)


def test_importing_walq_loads_no_other_package_than_msgspec():
    code = """if True:
        import sys, msgspec
        before = set(sys.modules)
        import walq
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded - sys.stdlib_module_names == {"walq"}
    assert not loaded & {"asyncio", "sqlite3"}


def test_every_public_name_exists():
    assert [name for name in walq.__all__ if not hasattr(walq, name)] == []
    assert not hasattr(walq, "Missing")
