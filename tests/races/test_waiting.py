"""Jobs that may not start yet: paused, short of a condition, or past their ttl."""

import os
import signal

from .support import BASIC, completed, freeze
from .upsets import noted, passes_over

JOBS = """
@walq.condition
def mounted():
    if os.path.exists(HERE + "/gate-broken"):
        raise OSError("stale handle")
    return os.path.exists(HERE + "/gate-mounted")

@walq.task(requires="mounted")
def copy():
    note("copy")

@walq.task
def work(name: str):
    note("work", name=name)

@walq.task
def hold(name: str):
    note("hold")
    gate(name)

@walq.task
def ping(): ...
"""
LATE = """
from walq.worker.running.claims import Claims

def late(self, *arguments, hold=Claims._hold):
    time.sleep(0.4)
    return hold(self, *arguments)

def die_once(self, run, add=Claims.add):
    if first_time("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, run)

Claims._hold, Claims.add = late, die_once

@walq.task(ttl="300ms")
def stale():
    note("ran")
"""


def names(project):
    return [line["name"] for line in project.ledger("work")]


def test_a_pause_outlasts_the_whole_tree_and_a_resume_wakes_idle_workers(project):
    supervisor = project.write(JOBS).start().ready()
    client, work = project.client, project.task("work")
    client.pause(queue="mail")
    client.pause(task="jobs.work")
    by_task, by_both = work.using(group="g").enqueue(name="task"), work.using(queue="mail").enqueue(name="both")
    supervisor.kill_tree()
    project.start()
    passes_over(project)
    assert names(project) == []

    client.resume(task="jobs.work")
    by_task.wait(30)
    passes_over(project)
    assert by_both.refresh().state == "pending"
    client.resume(queue="mail")
    by_both.wait(30)
    assert names(project) == ["task", "both"]


def test_jobs_wait_uncharged_while_their_condition_raises_or_is_false(project):
    project.write(JOBS, "processes = 1").open_gate("broken")
    job = project.task("copy").enqueue()
    supervisor = project.start()
    passes_over(project)
    assert "stale handle" in supervisor.log.read_text()
    (project.folder / "gate-broken").unlink()
    passes_over(project)
    assert (job.refresh().state, project.ledger("copy")) == ("pending", [])

    project.open_gate("mounted")
    done = project.reaches(job, "completed")
    assert (done.attempts, done.errors) == (1, ())


def test_a_ttl_ends_a_job_that_has_not_started_and_spares_one_that_has(project):
    supervisor = project.write(JOBS, "processes = 1").start().ready()
    work = project.task("work")
    started = project.task("hold").using(ttl="1s").enqueue(name="go")
    (run,) = noted(project, "hold")
    stale = work.using(ttl="1s", unique="key", group="g").enqueue(name="stale")
    future = work.using(ttl="100ms", delay="1h").enqueue(name="future")
    project.reaches(stale, "expired")
    assert future.refresh().state == "scheduled"

    os.kill(run["pid"], signal.SIGKILL)
    noted(project, "hold", 2)
    project.open_gate("go")
    started.wait(30)
    work.using(unique="key", group="g").enqueue(name="twin").wait(30)

    # With no keeper to expire it, the worker itself must not start it.
    project.client.pause(task="jobs.work")
    freeze(project, [supervisor.keeper()])
    unswept = work.using(ttl="1ms").enqueue(name="unswept")
    project.task("hold").using(timeout="10ms").enqueue(name="never")
    noted(project, "hold", 3)
    project.client.resume(task="jobs.work")
    project.reaches(unswept, "expired")
    completed(project, 2)
    assert names(project) == ["twin"]


def test_a_job_that_expired_at_its_start_does_not_run_after_its_worker_dies(sqlite_project):
    project = sqlite_project.write(BASIC + LATE)
    project.start().ready()
    project.reaches(project.task("stale").enqueue(), "expired", 10)
    assert project.ledger("ran") == []
