"""Every job that may start is reached, and no other, while what holds jobs back changes under running workers."""

import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import psycopg
import pytest

import walq

from ..support import drivers
from ..support.harness import until
from .support import BASIC, assert_uncharged, completed
from .test_groups import most_at_once
from .upsets import kill_along, noted, passes_over

JOBS = (
    BASIC
    + """
@walq.task(max_crashes=100)
def visit(group: str, seconds: float):
    run = os.urandom(8).hex()
    note("start", group=group, run=run)
    gate("all full")
    time.sleep(seconds)
    note("end", run=run)

@walq.task
def wait(name: str):
    note("wait", name=name)
    gate(name)

def marker(name, **options):
    def mark(n: int = 0, group: str = ""):
        note(name, n=n, group=group, tree=os.getsid(0))
    return walq.task(name=f"jobs.{name}", **options)(mark)

common, other, ping = marker("common"), marker("other"), marker("ping")
"""
)
GROUPS = [None, "narrow", "wide", "open", "in order"]
_OPTIONS = {"wide": {"group_limit": 3}, "open": {"group_limit": "unlimited"}, "in order": {"ordered": True}}


def spread(project, tasks, count, groups=GROUPS, **options):
    """Enqueue `count` jobs of each task in each group. The tasks alternate within a group."""
    sources = [
        (project.task(task).using(group=group, **_OPTIONS.get(group, {}), **options), group or "")
        for group in groups
        for task in tasks
    ]
    return project.client.enqueue_many(task.prepare(n=n, group=group) for n in range(count) for task, group in sources)


def assert_ran_once(project, task, count, groups=GROUPS):
    runs = Counter((line["group"], line["n"]) for line in project.ledger(task))
    assert runs == {(group or "", n): 1 for group in groups for n in range(count)}


def waiters(project):
    return [line["name"] for line in project.ledger("wait")]


def test_limits_are_exact_among_serial_and_concurrent_workers_under_kills(project):
    """Most jobs are so short that a serial worker takes several of a group at once."""
    pools = '[[pools]]\nname = "serial"\nprocesses = 4\n[[pools]]\nname = "threads"\nprocesses = 2\nconcurrency = 4\n'
    supervisor = project.write(JOBS, pools).start().ready()
    limits = {"a": 1, "b": 1, "c": 2, "d": 3}
    visits = {group: project.task("visit").using(group=group, group_limit=limit) for group, limit in limits.items()}
    project.client.enqueue_many(
        visit.prepare(group=group, seconds=0.01 if n % 25 == 0 else 0.0002)
        for n in range(400)
        for group, visit in visits.items()
    )
    first = {line["run"] for line in noted(project, "start", sum(limits.values()))}
    project.open_gate("all full")
    until(lambda: first <= {line["run"] for line in project.ledger("end")}, what="the first runs to end")

    kill_along(project, [supervisor], "start", range(100, 1200, 200))
    completed(project, 1600)

    assert supervisor.events("worker died")
    assert {group: most_at_once(project, group) for group in limits} == limits


def test_supervisors_that_know_different_tasks_each_reach_their_own(project):
    project.write(JOBS + 'marker(os.environ["SIDE"])', "processes = 1")

    def start(side):
        return project.start(env=os.environ | {"SIDE": side}).ready()

    assert start("right").stop() == 0
    left, unordered = start("left"), GROUPS[:-1]
    spread(project, ["right"], 150, unordered, priority=1)
    spread(project, ["left"], 150, unordered)
    noted(project, "left", 600)

    right = start("right")
    noted(project, "right", 600)
    spread(project, ["left", "right"], 20, ["in order"])
    completed(project, 1240)
    for side, supervisor in (("left", left), ("right", right)):
        assert {line["tree"] for line in project.ledger(side)} == {supervisor.pid}
        assert len(project.ledger(side)) == 620
    both = sorted(project.ledger("left")[600:] + project.ledger("right")[600:], key=lambda line: line["at"])
    assert [(line["n"], line["event"]) for line in both] == [(n, side) for n in range(20) for side in ("left", "right")]
    assert_uncharged(project.client.jobs())


def test_a_condition_that_is_false_on_one_worker_hides_nothing_from_another(project):
    jobs = """
@walq.condition
def mounted() -> bool:
    return os.path.exists(f"{HERE}/gate-{os.getpid()}")

marker("upload", requires="mounted")
"""
    supervisor = project.write(JOBS + jobs).start().ready()
    able, unable = supervisor.workers()
    spread(project, ["upload"], 100, priority=1)
    spread(project, ["common"], 100, GROUPS[:-1])
    completed(project, 400)
    assert not project.ledger("upload")

    project.open_gate(str(able))
    completed(project, 900)
    assert_ran_once(project, "upload", 100)
    assert {line["pid"] for line in project.ledger("upload")} == {able}

    # With the able worker busy, the other meets these jobs first, and must go past them in each group.
    busy = occupy(project, able)
    spread(project, ["upload"], 20, priority=1)
    spread(project, ["other"], 20, GROUPS[:-1])
    assert {line["pid"] for line in noted(project, "other", 80)} == {unable}
    project.open_gate(busy)
    noted(project, "upload", 600)


def occupy(project, pid):
    """Give both workers a job that waits, and let go of the one that is not on `pid`. Returns the other's gate."""
    for count, name in enumerate(("one", "two"), 1):
        project.task("wait").enqueue(name=name)
        lines = noted(project, "wait", count)
    gates = {line["pid"] == pid: line["name"] for line in lines}
    project.open_gate(gates[False])
    return gates[True]


def test_a_task_that_nobody_knows_runs_after_the_reload_that_brings_it(project):
    supervisor = project.write(JOBS).start().ready()
    spread(project, ["new"], 100, priority=1)
    spread(project, ["common"], 20, GROUPS[:-1])
    completed(project, 80)
    passes_over(project)

    project.write(JOBS + 'marker("new")')
    os.kill(supervisor.pid, signal.SIGHUP)
    completed(project, 581)
    assert_ran_once(project, "new", 100)
    assert [line["n"] for line in project.ledger("new") if line["group"] == "in order"] == list(range(100))
    assert_uncharged(project.client.jobs())


@pytest.mark.parametrize("paused", [{"task": "jobs.common"}, {"queue": "side"}], ids=["task", "queue"])
def test_pauses_that_come_and_go_over_a_backlog_strand_nothing(project, paused):
    project.write(JOBS, "processes = 3").start().ready()
    client, unordered, count = project.client, GROUPS[:-1], 0
    for _ in range(8):
        client.pause(**paused)
        fresh = spread(project, ["common"], 20, queue="side", priority=1)
        count += len(fresh)
        if "task" in paused:
            for job in spread(project, ["other"], 1, unordered, queue="side"):
                job.wait(30)
        passes_over(project)
        assert {job.state for job in client.jobs(task="jobs.common", after=fresh[0].id - 1)} == {"pending"}
        before = len(project.ledger("common"))
        for _ in range(5):  # These race the claims that park jobs and close their parks.
            client.resume(**paused)
            client.pause(**paused)
        client.resume(**paused)
        noted(project, "common", before + 1)
    until(lambda: not any(client.jobs(["pending", "running"])), what="the backlog to be run")
    assert len(project.ledger("common")) == count
    assert_uncharged(client.jobs())


@pytest.mark.parametrize("paused", [{"task": "jobs.common"}, {"queue": "side"}], ids=["task", "queue"])
def test_a_resume_in_a_caller_s_transaction_takes_effect_with_its_commit(project, paused):
    project.write(JOBS).start().ready()
    remote = project.client.storage.remote
    project.client.pause(**paused)
    spread(project, ["common"], 30, queue="side")
    passes_over(project)
    connection = psycopg.connect(project.database) if remote else sqlite3.connect(project.database)
    with closing(connection), walq.Client(connection) as inside:
        for ending in (connection.rollback, connection.commit):
            passes_over(project)
            connection.execute("SELECT 1" if remote else "BEGIN IMMEDIATE")
            inside.resume(**paused)
            if remote:  # Workers go on meanwhile, and park jobs that the resume never saw.
                spread(project, ["common"], 10, queue="side")
                spread(project, ["common"], 10, queue="side" if "queue" in paused else ending.__name__)
                passes_over(project)
            assert not project.ledger("common")
            ending()
    noted(project, "common", 350 if remote else 150)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_higher_priority_that_arrives_in_a_full_group_goes_next(project, concurrency):
    project.write(JOBS, f"concurrency = {concurrency}").start().ready()
    wait = project.task("wait").using(group="g")
    project.client.enqueue_many(wait.prepare(name=name) for name in ["first", *["usual"] * 50])
    noted(project, "wait")
    passes_over(project)
    wait.using(priority=1).enqueue(name="high")
    project.reaches(wait.using(priority=2, delay=0.05).enqueue(name="higher"), "pending")
    for name in ("usual", "high", "higher", "first"):
        project.open_gate(name)
    assert [line["name"] for line in noted(project, "wait", 53)] == ["first", "higher", "high", *["usual"] * 50]


def test_a_raised_and_a_lowered_limit_apply_to_jobs_that_were_parked(project):
    project.write(JOBS, "concurrency = 4").start().ready()
    client, wait = project.client, project.task("wait").using(group="g", group_limit=2)
    client.pause(task="jobs.wait")
    jobs = client.enqueue_many(wait.prepare(name=str(n)) for n in range(10))
    passes_over(project)
    until(lambda: drivers.run(project.database, "SELECT count(*) FROM walq_jobs WHERE park <> 0") == [(10,)])
    client.resume(task="jobs.wait")

    def settles_at(started, ended):
        for n in range(ended):
            project.open_gate(str(n))
            jobs[n].wait(30)
        noted(project, "wait", started)
        passes_over(project)
        assert sorted(waiters(project)) == [str(n) for n in range(started)]

    settles_at(2, ended=0)
    client.set_group_limit("g", 5)
    settles_at(5, ended=0)
    client.set_group_limit("g", 1)
    settles_at(5, ended=4)
    settles_at(6, ended=5)
    client.set_group_limit("g", None)
    settles_at(7, ended=5)
    wait.using(group_limit=3).enqueue(name="last")
    settles_at(8, ended=5)


def test_a_spent_rate_that_many_groups_share_lets_plain_jobs_through(project):
    project.write(JOBS + 'marker("call", rate="5/h")').start().ready()
    groups = [f"g{n}" for n in range(1500)]
    spread(project, ["call"], 2, groups, priority=1)
    noted(project, "call", 5)
    spread(project, ["common"], 3, [None, *groups[::50]])
    noted(project, "common", 3 * 31)
    passes_over(project)
    assert len(project.ledger("call")) == 5


def test_groups_keep_their_turns_at_a_rate_that_they_share(project):
    project.write(JOBS + 'marker("call", rate="10/100ms")', "processes = 1").start().ready()
    groups = [f"g{n}" for n in range(40)]
    project.client.enqueue_many(
        project.task("call").using(group=group).prepare(group=group, n=n) for group in groups for n in range(4)
    )
    served = Counter()
    for line in noted(project, "call", 160):
        served[line["group"]] += 1
        # A job that is claimed and handed back has used its group's turn, so a group may fall one round behind.
        assert served[line["group"]] - min(served[group] for group in groups) <= 2, served
    assert_ran_once(project, "call", 4, groups)


@pytest.mark.parametrize(("options", "expected"), [({"debounce": 0.01}, 3), ({"unique_while": "waiting"}, 1)], ids=str)
def test_a_job_behind_a_slow_one_of_a_serial_worker_keeps_its_key(project, options, expected):
    """Only a debounced job takes the arguments of its duplicates."""
    project.write(JOBS, "processes = 1").start().ready()
    client, wait = project.client, project.task("wait")
    project.open_gate("open")
    warming = [wait.prepare(name="open"), project.task("other").prepare()] * 200  # Both now pass for short jobs.
    client.enqueue_many(warming)
    completed(project, 400)
    refresh = project.task("other").using(unique="key", **options)
    client.pause(queue="default")
    wait.enqueue(name="slow")
    job = project.reaches(refresh.enqueue(n=1), "pending")
    client.resume(queue="default")
    until(lambda: "slow" in waiters(project), what="the slow job")

    twins = [refresh.enqueue(n=2)]
    project.reaches(job, "pending")
    twins.append(refresh.enqueue(n=3))
    project.open_gate("slow")
    job.wait(30)
    passes_over(project)
    assert [(twin.id, twin.duplicate) for twin in twins] == [(job.id, True)] * 2
    assert [line["n"] for line in project.ledger("other")[200:]] == [expected]
