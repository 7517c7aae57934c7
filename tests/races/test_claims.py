"""Competing workers: each job has one owner, and none waits while a worker could run it."""

import json
import shutil

import pytest

from ..support.harness import until
from .support import BASIC, assert_each_ran_once, assert_uncharged, completed, enqueue_range, freeze, held

UNEVEN = """
@walq.task
def uneven(n: int) -> int:
    note("ran", n=n)
    if n % 100 == 0:
        time.sleep(0.03 + n % 700 / 20_000)  # Either side of the moment when the rest of a claim goes back.
    return n * n
"""


@pytest.mark.parametrize("concurrency", [1, 4])
def test_no_job_runs_twice_under_three_supervisors_of_three_workers(project, concurrency):
    project.write(BASIC + UNEVEN, f"processes = 3\nconcurrency = {concurrency}")
    supervisors = [project.start() for _ in range(3)]
    workers = {pid for supervisor in supervisors for pid in supervisor.ready().workers()}
    assert len(workers) == 9

    for start in range(0, 4000, 250):
        enqueue_range(project, "uneven", range(start, start + 250))
    completed(project, 4000)

    assert_each_ran_once(project, range(4000))
    busy = {line["pid"] for line in project.ledger("ran")}
    assert all(busy & set(supervisor.workers()) for supervisor in supervisors)
    jobs = list(project.client.jobs())
    assert_uncharged(jobs)
    assert [job.result for job in jobs] == [n * n for n in range(4000)]


def test_a_burst_reaches_every_idle_worker(project):
    project.write(
        """
        @walq.task
        def meet(n: int):
            note("ran", n=n)
            gate("all")
        """,
        "processes = 8",
    )
    supervisor = project.start().ready()
    enqueue_range(project, "meet", range(8))
    until(lambda: len(project.ledger("ran")) == 8)
    assert {line["pid"] for line in project.ledger("ran")} == set(supervisor.workers())


def test_short_jobs_do_not_wait_behind_a_long_one(project):
    project.write(
        BASIC
        + """
@walq.task
def usually_quick(n: int):
    note("ran", n=n)
    if n == 700:
        gate("long")
"""
    )
    project.start().ready()
    long = project.task("hold").enqueue()
    held(project, 1)
    enqueue_range(project, "quick", range(1000, 1020))
    completed(project, 20)
    assert long.refresh().state == "running"
    project.open_gate("1")
    long.wait(30)

    # Here nothing warns the worker, which claims the long job together with its neighbours.
    jobs = enqueue_range(project, "usually_quick", range(1000))
    completed(project, 21 + 999)
    assert jobs[700].refresh().state == "running"
    project.open_gate("long")
    jobs[700].wait(30)
    assert_each_ran_once(project, range(1020))
    assert_uncharged(project.client.jobs())


def test_an_enqueue_wakes_a_worker_without_the_keeper(sqlite_project):
    project = sqlite_project.write(BASIC, 'lease = "10m"')
    supervisor = project.start().ready()
    # The supervisor too, or it would replace the keeper.
    freeze(project, [supervisor.pid, supervisor.keeper()])
    for n in range(30):
        assert project.task("quick").enqueue(n=n).wait(20) == n * n


def test_a_job_that_nobody_announced_is_still_found(sqlite_project):
    project = sqlite_project.write(BASIC)
    project.start().ready()
    shutil.rmtree(f"{project.database}-wake")
    for n in range(3):
        assert project.task("quick").enqueue(n=n).wait(20) == n * n


def test_a_task_of_the_next_release_waits_uncharged_and_visible(project):
    project.write(BASIC)
    early = project.task("newcomer").using(priority=9).enqueue(word="hello")
    enqueue_range(project, "quick", range(20))
    project.drain()

    (waiting,) = project.client.jobs(state="pending")
    assert (waiting.id, waiting.attempts, waiting.crashes, waiting.errors) == (early.id, 0, 0, ())
    assert (project.client.stats()["pending"], project.client.stats()["completed"]) == (1, 20)

    project.write(BASIC + "\n@walq.task\ndef newcomer(word: str) -> str:\n    return word.upper()\n")
    project.drain()
    assert early.wait(0) == "HELLO"
    assert_uncharged(project.client.jobs())


TYPED = """
from datetime import datetime
from uuid import UUID

@walq.task
def typed(key: UUID, when: datetime, pair: tuple[int, str], table: dict[int, str]) -> str:
    return repr((key, when.isoformat(), pair, table))

@walq.task
def untyped(value):
    return repr(value)
"""

TYPED_PRODUCER = """
import json, uuid
from datetime import UTC, datetime

good = dict(key=uuid.UUID(int=7), when=datetime(2030, 1, 2, 3, 4, 5, 6, UTC), pair=(1, "a"), table={1: "one"})
calls = [(jobs.typed, {**good, "wrong": 1}), (jobs.typed, {**good, "pair": ("a", 1)})]
calls += [(jobs.untyped, {"value": value}) for value in good.values()]

def refusals(client):
    found = []
    for task, arguments in calls:
        try:
            task.using(client=client).enqueue(**arguments)
        except walq.InvalidArguments as error:
            found.append(str(error))
    return found

memory = walq.Client(":memory:")
in_test = jobs.typed.using(client=memory).enqueue(**good)
walq.Worker(memory).drain()
print(json.dumps({
    "direct": jobs.typed(**good),
    "in_test": in_test.wait(0),
    "job": jobs.typed.enqueue(**good).id,
    "refused_in_test": refusals(memory),
    "refused": refusals(walq.get_client()),
}))
"""


def test_arguments_behave_the_same_in_a_test_and_on_a_real_worker(project):
    seen = json.loads(project.write(TYPED).python(TYPED_PRODUCER))
    project.drain()

    (job,) = project.client.jobs()
    assert job.id == seen["job"]
    assert job.result == seen["in_test"] == seen["direct"]
    assert seen["refused"] == seen["refused_in_test"]
    assert len(seen["refused"]) == 6
    assert "wrong" in seen["refused"][0]
