"""A job with `after` runs once, and only when its parents have ended as it asked."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import walq

from ..support.harness import until
from .support import QUIET, completed
from .upsets import kill_along, passes_over

JOBS = """
@walq.task(max_crashes=100)
def part(n: int) -> int:
    note("part")
    time.sleep(0.001)
    return n

@walq.task
def total(plus: int = 0) -> int:
    job = walq.current_job()
    note("total", job=job.id, states=sorted({parent.state for parent in job.parents}))
    return plus + sum(parent.result or 0 for parent in job.parents)

@walq.task
def fragile() -> int:
    if not os.path.exists(HERE + "/gate-mended"):
        raise ValueError
    return 7

@walq.task
def ping(): ...
"""


def test_a_fan_in_fires_once_with_every_result_though_its_parents_workers_are_killed(project):
    project.write(JOBS, '[tasks."jobs.total"]\nqueue = "totals"')
    client = project.client
    client.pause(queue="totals")
    parents = client.enqueue_many(project.task("part").prepare(n=n) for n in range(1200))
    child = project.task("total").using(after=parents).enqueue()
    assert child.state == "blocked"
    supervisors = [project.start(), project.start()]

    kill_along(project, supervisors, "part", range(100, 1100, 200))
    project.reaches(child, "pending")
    assert client.stats()["completed"] == 1200
    client.resume(queue="totals")

    assert child.wait(30) == sum(range(1200))
    assert [line["states"] for line in project.ledger("total")] == [["completed"]]


def test_a_child_enqueued_just_as_its_parents_end_is_never_left_blocked(project):
    project.write(JOBS).start().ready()

    def chain(_):
        job = project.task("part").enqueue(n=0)
        for _ in range(30):
            job = project.task("total").using(after=[job, project.task("part").enqueue(n=1)]).enqueue(plus=1)
        return job.wait(30)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(chain, range(3))) == [60] * 3
    runs = project.ledger("total")
    assert len({line["job"] for line in runs}) == len(runs) == 90
    assert all(line["states"] == ["completed"] for line in runs)


def test_a_failed_parent_blocks_until_it_is_retried_cancelled_or_deleted(project):
    project.write(JOBS).start().ready()
    client, total = project.client, project.task("total")
    retried, cancelled, deleted = parents = [project.task("fragile").enqueue() for _ in range(3)]
    children = [total.using(after=parent).enqueue() for parent in parents]
    grandchildren = [total.using(after=child).enqueue(plus=1) for child in children]
    assert total.using(after=parents, after_any=True).enqueue().wait(30) == 0
    passes_over(project)
    assert [line["states"] for line in project.ledger("total")] == [["failed"]]
    assert client.stats()["blocked"] == 6

    project.open_gate("mended")
    client.retry(retried)
    client.cancel(cancelled)
    client.delete(deleted)

    assert grandchildren[0].wait(30) == 8
    assert [job.refresh().state for job in children[1:] + grandchildren[1:]] == ["cancelled"] * 4
    completed(project, 5)


def test_retention_spares_a_parent_until_its_child_has_read_it(project):
    project.write(JOBS, '[retention]\ncompleted = { age = "250ms" }')
    client = project.client
    parent = project.task("part").enqueue(n=5)
    child = project.task("total").using(after=parent, delay="1h").enqueue()
    project.task("part").enqueue(n=6)
    project.start("--processes", "1")

    until(lambda: [job.id for job in client.jobs()] == [parent.id, child.id], what="the bystander to be pruned")
    client.reschedule(child, delay=0)
    until(lambda: not any(client.jobs()), what="both to be pruned")
    assert [line["states"] for line in project.ledger("total")] == [["completed"]]


def fan_out(project, dependents, **options):
    parent = project.task("part").enqueue(n=0)
    project.client.enqueue_many([project.task("ping").using(after=parent, **options).prepare()] * dependents)
    return parent


def test_very_many_dependents_are_each_freed_once_though_keepers_are_killed_on_the_way(project):
    project.write(JOBS).drain()
    client, other = project.client, project.task("ping").using(delay="1h").enqueue()
    parent = project.task("part").using(delay="1h").enqueue(n=0)
    held = client.enqueue_many([project.task("ping").using(after=[parent, other]).prepare()] * 2000)
    client.enqueue_many([project.task("ping").using(after=parent, delay="1h").prepare()] * 20_000)
    supervisors = [project.start("--processes", "1").ready() for _ in range(2)]

    client.reschedule(parent, delay=0)
    for count, supervisor in zip((1000, 6000), supervisors, strict=True):
        until(lambda count=count: client.stats()["scheduled"] > count, what=f"{count} dependents to be freed")
        os.kill(supervisor.keeper(), signal.SIGKILL)
    until(lambda: client.stats()["scheduled"] == 20_001, what="all dependents to be freed")

    assert {(job.state, job.open_parents) for job in client.storage.get([job.id for job in held])} == {("blocked", 1)}


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_a_keeper_finishes_for_a_client_that_was_killed_while_it_cancelled_dependents(project, how):
    project.write(JOBS, QUIET)
    client, parent = project.client, fan_out(project, 20_000)
    code = f"import walq; walq.Client.from_config('queue.toml').{how}({parent.id})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=project.folder) as caller:
        until(lambda: client.stats()["cancelled"], what="the first piece")
        caller.kill()

    project.drain()

    assert {state: jobs for state, jobs in client.stats().counts.items() if jobs} == {
        "cancelled": 20_000 + (how == "cancel")
    }


def test_a_drain_waits_for_dependents_that_are_still_to_be_told(project):
    project.write(JOBS, QUIET)
    parent = fan_out(project, 10_000, delay="1h")
    last = project.task("ping").using(after=parent).enqueue()
    project.drain()
    assert last.refresh().state == "completed"


def test_a_drain_in_process_waits_for_them_too(client):
    @walq.task(name="nothing")
    def nothing(): ...

    parent = nothing.enqueue()
    client.enqueue_many([nothing.using(after=parent, delay="1h").prepare()] * 10_000)
    last = nothing.using(after=parent).enqueue()
    walq.Worker(client).drain()
    assert last.refresh().state == "completed"


def test_a_keeper_that_starts_mends_a_group_that_no_claim_could_reach(project):
    project.write(JOBS).drain()  # Publishes the task, so that its job joins the group at once.
    job, storage = project.task("ping").using(group="lost").enqueue(), project.client.storage
    storage.groups(None, None, 1)  # Applies the arrival.
    with storage.database.write() as session:
        assert session.run("DELETE FROM walq_groups")
    supervisor = project.start()
    job.wait(30)
    (line,) = until(lambda: supervisor.events("mended bookkeeping that kept jobs from starting"))
    assert (line["level"], line["kind"], line["group"]) == ("warning", "unreachable", "lost")
