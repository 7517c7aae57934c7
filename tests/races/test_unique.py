"""One job holds a unique key, however many producers race for it."""

import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import walq

from .support import completed
from .upsets import kill_along, noted

JOBS = """
@walq.task(unique="{key}", unique_while="kept", max_crashes=100)
def once(key: int):
    note("once", key=key, job=walq.current_job().id)
    time.sleep(0.002)

@walq.task(unique="{key}", backoff=walq.Backoff(base="1h"))
def sync(key: str, wait_for: str = "", fail: bool = False, text: str = ""):
    note("sync", job=walq.current_job().id, size=len(text))
    if wait_for:
        gate(wait_for)
    if fail:
        raise ValueError(key)

@walq.task(unique="{key}", debounce="1h")
def index(key: str, text: str):
    note("index", text=text)
    gate("index")
"""


def test_racing_producers_make_one_job_per_key_while_workers_are_killed(project):
    supervisor = project.write(JOBS).start().ready()
    producer = """
        import json, random
        keys = list(range(100)) * 2
        random.Random({}).shuffle(keys)
        jobs.note("waiting")
        jobs.gate("go")
        made = [jobs.once.enqueue(key) for key in keys[:60]]
        for start in range(60, 200, 35):
            made += walq.enqueue_many(jobs.once.prepare(key) for key in keys[start : start + 35])
        print(json.dumps([(key, job.id, job.duplicate) for key, job in zip(keys, made, strict=True)]))
    """
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(project.python, map(producer.format, range(4)))
        noted(project, "waiting", 4)
        project.open_gate("go")
        kill_along(project, [supervisor], "once", (10, 40))
        answers = [answer for output in outputs for answer in json.loads(output)]
    completed(project, 100)

    assert Counter(key for key, _, duplicate in answers if not duplicate) == Counter(range(100))
    stored = {(job.args["key"], job.id) for job in project.client.jobs()}
    assert len(stored) == 100
    assert {(key, job_id) for key, job_id, _ in answers} == stored
    assert {(line["key"], line["job"]) for line in project.ledger("once")} == stored


def test_each_scope_gives_its_key_up_at_its_own_moment(project):
    project.write(JOBS, "concurrency = 3").start().ready()
    scopes = ("waiting", "unfinished", "kept")

    def enqueue(scope):
        return project.task("sync").using(unique_while=scope).enqueue(key=scope, wait_for="go")

    project.client.pause(queue="default")
    first = [enqueue(scope) for scope in scopes]
    assert [enqueue(scope).id for scope in scopes] == [job.id for job in first]
    project.client.resume(queue="default")
    noted(project, "sync", 3)
    assert [enqueue(scope).duplicate for scope in scopes] == [False, True, True]
    project.open_gate("go")
    completed(project, 4)
    assert [enqueue(scope).duplicate for scope in scopes] == [False, False, True]
    project.client.delete(first[2])
    assert not enqueue("kept").duplicate


def test_a_job_that_crashes_or_retries_beside_its_twin_recovers_and_leaves_the_key_with_the_twin(project):
    supervisor = project.write(JOBS).start().ready()
    sync = project.task("sync").using(unique_while="waiting")
    job = sync.using(max_attempts=2).enqueue(key="k", wait_for="go", fail=True)
    (run,) = noted(project, "sync")
    twin = sync.using(delay="1h").enqueue(key="k")
    assert not twin.duplicate

    os.kill(run["pid"], signal.SIGKILL)
    noted(project, "sync", 2)
    supervisor.kill_tree()
    project.start()
    noted(project, "sync", 3)
    project.open_gate("go")
    assert project.reaches(job, "scheduled").attempts == 1
    assert sync.enqueue(key="k").id == twin.id

    project.client.reschedule(job, delay=0)
    project.reaches(job, "failed")
    assert project.client.retry(job) == 1
    project.reaches(job, "scheduled")
    assert sync.enqueue(key="k").id == twin.id
    assert {line["job"] for line in project.ledger("sync")} == {job.id}


def test_a_retry_by_hand_is_refused_while_a_twin_holds_the_key(project):
    project.write(JOBS).start().ready()
    client, sync = project.client, project.task("sync")
    older, newer, other = (project.reaches(sync.enqueue(key=key, fail=True), "failed") for key in "kkx")
    client.pause(queue="default")
    twin = sync.enqueue(key="k")

    with pytest.raises(walq.Conflict, match="unique key"):
        client.retry(older)
    assert client.retry(state="failed") == 1
    assert other.refresh().state == "pending"

    client.cancel(twin)
    assert client.retry([older, newer]) == 1
    assert [job.refresh().state for job in (older, newer)] == ["pending", "failed"]
    assert sync.enqueue(key="k").id == older.id


def test_debounce_runs_the_last_arguments_once_and_leaves_a_running_job_alone(project):
    project.write(JOBS).start().ready()
    index, texts = project.task("index"), ["first", "long" * 1000, "short", "last" * 1000]
    burst = [index.enqueue(key="k", text=text) for text in texts]
    assert [(job.id, job.duplicate) for job in burst] == [(burst[0].id, n > 0) for n in range(4)]
    assert burst[0].run_at < burst[1].run_at < burst[2].run_at < burst[3].run_at

    project.client.reschedule(burst[0], delay=0)
    noted(project, "index")
    following = index.using(debounce="50ms").enqueue(key="k", text="next")
    project.open_gate("index")
    completed(project, 2)
    assert not following.duplicate
    assert [line["text"] for line in project.ledger("index")] == [texts[-1], "next"]

    running = project.task("sync").enqueue(key="k", wait_for="never", text="x" * 5000)
    noted(project, "sync")
    assert project.task("sync").using(debounce="1s").enqueue(key="k").id == running.id
    assert running.refresh().args == running.args
