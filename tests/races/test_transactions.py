"""What a handler writes in `transaction()` happens exactly once."""

import os
import signal
import textwrap

import pytest

from ..support import drivers
from .support import completed, freeze
from .upsets import kill_along, noted

JOBS = """
def first_time(name):
    try:
        os.mkdir(f"{HERE}/seen-{name}")
    except FileExistsError:
        return False
    return True

def die_once(n, here, planned):
    if here == planned and first_time(n):
        os.kill(os.getpid(), signal.SIGKILL)

@walq.task(queue="receipts")
def receipt(n: int): ...

@walq.task(max_crashes=100)
def pay(n: int, die: str = ""):
    note("pay", n=n)
    with walq.current_job().transaction() as connection:
        connection.execute(INSERT, (n,))
        receipt.enqueue(n)
        die_once(n, "inside", die)
        time.sleep(0.001)
    die_once(n, "after", die)
    time.sleep(0.002)

@walq.task(max_crashes=100)
async def apay(n: int, die: str = ""):
    note("pay", n=n)
    async with walq.current_job().transaction() as connection:
        connection.execute(INSERT, (n,))
        await receipt.aenqueue(n)
        die_once(n, "inside", die)
        await asyncio.sleep(0.001)
    die_once(n, "after", die)
    await asyncio.sleep(0.002)

@walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
def awkward(n: int, how: str):
    note("awkward", how=how)
    with walq.current_job().transaction() as connection:
        connection.execute(INSERT, (n,))
        receipt.enqueue(n)
        if how == "raise inside":
            raise ValueError
        if how == "commit":
            connection.commit()
        while how == "hang":
            time.sleep(0.01)
    raise ValueError

@walq.task
def overtaken(n: int):
    if first_time(n):
        note("stalled")
        gate("wake")
    try:
        with walq.current_job().transaction() as connection:
            connection.execute(INSERT, (n,))
            receipt.enqueue(n)
    except walq.LeaseLost:
        note("refused")
        raise

@walq.task
async def bystander(n: int):
    note("bystander")
    while not os.path.exists(HERE + "/gate-open"):
        await asyncio.sleep(0.005)
    await receipt.aenqueue(n)

@walq.task
async def amid(n: int):
    async with walq.current_job().transaction() as connection:
        connection.execute(INSERT, (n,))
        open(HERE + "/gate-open", "w").close()
        await asyncio.sleep(0.1)
        await receipt.aenqueue(n)
"""


def set_up(project, config=""):
    insert = drivers.sql(project.database, "INSERT INTO payments (n) VALUES (?)")
    project.write(f"INSERT = {insert!r}\n{JOBS}", textwrap.dedent(config))
    project.client.pause(queue="receipts")
    drivers.run(project.database, "CREATE TABLE payments (n INTEGER)")


def effects(project):
    """The rows written and the jobs enqueued."""
    rows = [n for (n,) in drivers.run(project.database, "SELECT n FROM payments ORDER BY n")]
    return rows, sorted(job.args["n"] for job in project.client.jobs(queue="receipts"))


@pytest.mark.parametrize("concurrency", [1, 4])
def test_writes_and_enqueues_happen_exactly_once_under_kills(project, concurrency):
    set_up(project, f"concurrency = {concurrency}")
    tasks = project.task("pay"), project.task("apay")
    project.client.enqueue_many(tasks[n % 2].prepare(n=n) for n in range(200))

    supervisor = project.start()
    kill_along(project, [supervisor], "pay", (20, 50, 80))
    noted(project, "pay", 110)
    supervisor.kill_tree()
    kill_along(project, [project.start()], "pay", (160,))
    completed(project, 200)

    assert effects(project) == (list(range(200)),) * 2


def test_a_death_before_the_commit_runs_the_job_again_and_one_after_it_does_not(project):
    set_up(project, "processes = 4")
    cases = [(task, die) for task in ("pay", "apay") for die in ("inside", "after")]
    for n, (task, die) in enumerate(cases):
        project.task(task).enqueue(n=n, die=die)
    project.start()
    completed(project, 4)

    assert sorted(line["n"] for line in project.ledger("pay")) == [0, 0, 1, 2, 2, 3]
    assert effects(project) == ([0, 1, 2, 3],) * 2


def test_only_leaving_the_block_commits_and_then_the_job_is_complete(project):
    set_up(project, "processes = 1")
    awkward = project.task("awkward")
    jobs = [awkward.enqueue(n=n, how=how) for n, how in enumerate(["raise after", "raise inside", "commit"])]
    jobs.append(awkward.using(timeout="100ms").enqueue(n=3, how="hang"))
    project.drain()

    ends = [(job.state, job.attempts) for job in map(project.client.get, jobs)]
    assert ends == [("completed", 1), ("failed", 2), ("failed", 2), ("failed", 2)]
    assert effects(project) == ([0], [0])


def test_a_worker_that_wakes_after_losing_its_job_commits_nothing(project):
    set_up(project, 'processes = 1\nlease = "500ms"')
    sleeper = project.start().ready()
    job = project.task("overtaken").enqueue(n=1)
    (stalled,) = noted(project, "stalled")
    freeze(project, sleeper.tree())
    project.start()
    job.wait(30)

    project.open_gate("wake")
    os.kill(stalled["pid"], signal.SIGCONT)
    noted(project, "refused")

    assert effects(project) == ([1], [1])


def test_an_async_transaction_can_enqueue_while_its_neighbours_wait_to(project):
    set_up(project, "processes = 1\nconcurrency = 50")
    project.client.enqueue_many(project.task("bystander").prepare(n=n) for n in range(40))
    project.start()
    noted(project, "bystander", 40)
    project.task("amid").enqueue(n=40)
    completed(project, 41)

    assert len(project.ledger("bystander")) == 40, "a neighbour gave up on the lock and ran again"
    assert effects(project) == ([40], list(range(41)))
