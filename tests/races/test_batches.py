"""Each item of a batch task is a job of its own, with its own fate."""

from collections import Counter

from .support import completed
from .upsets import kill_along, noted, passes_over

JOBS = """
@walq.batch_task(size=10, wait="1h")
def gather(items: list[int]):
    note("gather", items=items)

@walq.batch_task(size=10, wait="50ms", max_attempts=2, backoff=walq.Backoff(base=0), max_crashes=2)
def picky(items: list[str]):
    note("picky", items=items)
    if "poison" in items:
        os.kill(os.getpid(), signal.SIGKILL)
    for index, item in enumerate(items):
        if item == "bad":
            walq.current_job().fail_item(index, ValueError(item))

@walq.batch_task(size=20, wait="10ms", max_crashes=100)
async def store(items: list[int]):
    note("store")
    await asyncio.sleep(0.01)
    note("stored", items=items)

@walq.task
def ping(): ...
"""


def test_a_batch_runs_when_it_is_full_or_has_waited_and_items_fail_apart(project):
    project.write(JOBS).start().ready()
    client, gather = project.client, project.task("gather")
    client.enqueue_many(gather.prepare(item=n) for n in range(9))
    passes_over(project)
    assert project.ledger("gather") == []
    client.enqueue_many(gather.prepare(item=n) for n in range(9, 25))
    assert sorted(line["items"] for line in noted(project, "gather", 2)) == [list(range(10)), list(range(10, 20))]

    _, bad, _ = client.enqueue_many(project.task("picky").prepare(item=item) for item in ("a", "bad", "b"))
    assert [error.cause for error in project.reaches(bad, "failed").errors] == ["ValueError: bad"] * 2
    completed(project, 1 + 20 + 2)
    assert [line["items"] for line in project.ledger("picky")] == [["a", "bad", "b"], ["bad"]]
    assert client.stats()["pending"] == 5


def test_an_item_that_kills_its_worker_is_found_and_the_others_go_uncharged(project):
    project.write(JOBS)
    jobs = project.client.enqueue_many(project.task("picky").prepare(item=item) for item in [*"abcd", "poison", *"efg"])
    project.drain()

    ends = {job.args["item"]: (job.state, job.crashes, len(job.errors)) for job in map(project.client.get, jobs)}
    assert ends == {**dict.fromkeys("abcdefg", ("completed", 0, 0)), "poison": ("failed", 2, 2)}


def test_no_item_is_lost_under_kills_and_only_killed_batches_run_again(project):
    project.write(JOBS, "concurrency = 2")
    project.client.enqueue_many(project.task("store").prepare(item=n) for n in range(1000))
    kill_along(project, [project.start()], "store", (5, 25, 45))
    completed(project, 1000)

    batches = [line["items"] for line in project.ledger("stored")]
    runs = Counter(item for batch in batches for item in batch)
    assert set(runs) == set(range(1000))
    assert max(map(len, batches)) == 20
    assert runs.total() <= 1000 + 3 * 2 * 20
