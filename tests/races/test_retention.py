"""Finished jobs go by age and count, in steps that let others write, and their space is used again."""

import os
import signal

from ..support import drivers
from ..support.harness import until

JOBS = """
@walq.task
def work(text: str = ""): ...

@walq.task
def fail(text: str = ""):
    raise ValueError(text)
"""


def ids(project, state):
    return [job.id for job in project.client.jobs(state)]


def test_a_count_keeps_each_queues_newest_and_no_default_drops_a_failure(project):
    project.write(JOBS, 'processes = 1\n[retention]\ncompleted = { count = 5 }\ncancelled = { age = "250ms" }')
    client, work = project.client, project.task("work")
    failed = project.task("fail").enqueue()
    expired = work.using(ttl="1ms").enqueue()
    waiting = work.using(delay="1h").enqueue()
    busy = client.enqueue_many(work.prepare() for _ in range(50))
    quiet = client.enqueue_many(work.using(queue="quiet").prepare() for _ in range(3))
    cancelled = work.using(unique="key", unique_while="kept").enqueue()
    client.cancel(cancelled)
    project.start()

    kept = [job.id for job in busy[-5:] + quiet]
    until(lambda: ids(project, "completed") == kept and not ids(project, "cancelled"))
    assert ids(project, None) == [failed.id, expired.id, waiting.id, *kept]
    again = work.using(unique="key", unique_while="kept").enqueue()
    assert not again.duplicate
    assert again.id > cancelled.id


def test_writers_get_in_all_through_a_large_prune_that_survives_its_keeper(project):
    project.write(JOBS, "processes = 1")
    client, work, backlog = project.client, project.task("work"), 60_000
    client.enqueue_many(work.prepare() for _ in range(backlog))
    project.drain()
    project.write(JOBS, "processes = 1\n[retention]\ncompleted = { count = 0 }")
    client.pause(queue="default")
    supervisor = project.start()

    made, fronts = [], set()

    def write_and_look():
        made.append(work.enqueue().id)
        oldest = next(client.jobs("completed"), None)
        if oldest and oldest.id not in fronts:
            fronts.add(oldest.id)
            if len(fronts) == 3:
                os.kill(supervisor.keeper(), signal.SIGKILL)
        return oldest is None

    until(write_and_look, 60, "the backlog to be pruned")
    assert len(fronts) > 3, "the prune was one long write"
    assert ids(project, None) == made


def test_the_file_levels_off_under_steady_load(sqlite_project):
    project = sqlite_project
    project.write(JOBS, '[retention]\ncompleted = { age = "100ms" }\nfailed = { age = "100ms" }').start().ready()
    client, work, fail = project.client, project.task("work"), project.task("fail")
    pages = []
    for round in range(5):
        keys = [f"{round}-{n}" for n in range(500)]
        jobs = [work.prepare(text="x" * 200) for _ in range(2000)]
        jobs += [work.using(group=key, unique=key).prepare(text="x" * 2000) for key in keys]
        jobs += [fail.prepare(text="x" * 500) for _ in range(20)]
        parents = client.enqueue_many(jobs)
        work.using(after=parents, after_any=True).enqueue()
        until(lambda: not any(client.jobs()), what="the round to be run and pruned")
        pages.append(drivers.run(project.database, "PRAGMA page_count")[0][0])

    assert pages[-1] < 1.25 * pages[0], pages
    for table in ("jobs", "payloads", "errors", "edges", "parks", "groups WHERE name <> ''"):
        assert drivers.run(project.database, f"SELECT count(*) FROM walq_{table}") == [(0,)], table
