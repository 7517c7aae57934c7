"""A stopped process or a bad row holds up nothing else, and whatever stays stuck is named by doctor and /health."""

import os
import random
import signal
import sqlite3
from contextlib import closing

import pytest

import walq
from walq.inspect import health

from ..supervisor.test_metrics_server import healthy, unhealthy
from ..supervisor.test_metrics_server import port as port
from ..support import drivers
from ..support.harness import alive, until
from ..support.operating import FREE, charges
from .support import BASIC, freeze, held


def failed_checks(project):
    checks = [*health.database_checks(project.client), *health.queue_checks(project.client)]
    return {check.name: check.detail for check in checks if check.status == "failed"}


def refuse(project, condition):
    """Have the database refuse every change that would leave a job's row so."""
    project.client.storage.connect()
    if drivers.is_postgres(project.database):
        sql = f"ALTER TABLE walq_jobs ADD CONSTRAINT picky CHECK (NOT ({condition.replace('new.', '')}))"
    else:
        sql = (
            f"CREATE TRIGGER picky BEFORE UPDATE ON walq_jobs WHEN {condition} BEGIN SELECT RAISE(ABORT, 'picky'); END"
        )
    drivers.run(project.database, sql)


def test_a_worker_that_is_stopped_in_mid_write_is_replaced(sqlite_project):
    project = sqlite_project.write(
        BASIC
        + """
@walq.task
def write():
    with walq.current_job().transaction():
        if first_time("write"):
            note("writing")
            gate("never")
""",
        'lease = "10m"',
    )
    supervisor, job = project.start().ready(), project.task("write").enqueue()
    os.kill(writer := until(lambda: project.ledger("writing"))[0]["pid"], signal.SIGSTOP)
    job.wait(30)
    assert (alive(writer), charges(job)) == (False, FREE)
    assert supervisor.events("a stopped process will be replaced")[0]["holds_write_lock"]


def test_a_stopped_worker_that_holds_no_lock_is_named_and_may_go_on(sqlite_project, port):
    project = sqlite_project.write(BASIC, f'processes = 1\nlease = "10m"\n[metrics]\nport = {port}')
    project.start().ready()
    job = project.task("hold").enqueue()
    freeze(project, [worker := held(project, 1)])
    assert unhealthy(port) == f"worker {worker} is stopped\n"
    assert failed_checks(project) == {"progress": f"worker {worker} is stopped"}

    os.kill(worker, signal.SIGCONT)
    project.open_gate("1")
    assert (job.wait(30), failed_checks(project)) == (1, {})
    healthy(port)


def test_a_job_that_always_stops_its_worker_is_dead_lettered(sqlite_project):
    jobs = "@walq.task(max_crashes=1)\ndef stop(): os.kill(os.getpid(), signal.SIGSTOP)"
    project = sqlite_project.write(jobs, 'lease = "500ms"')
    project.start().ready()
    (error,) = project.reaches(project.task("stop").enqueue(), "failed").errors
    assert (error.kind, "was stopped" in error.cause) == ("crash", True)


def test_another_program_that_holds_the_write_lock_is_named(sqlite_project, port):
    project = sqlite_project.write(BASIC, f'processes = 1\nlease = "1s"\n[metrics]\nport = {port}')
    project.start().ready()
    healthy(port)
    with closing(sqlite3.connect(project.database, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert f"process {os.getpid()} (" in unhealthy(port)
        assert f"process {os.getpid()} (" in failed_checks(project)["lock"]


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("meta", ["{", '{"timeout": "soon"}'])
def test_a_job_with_malformed_meta_fails_and_nothing_dies(project, meta, published):
    project.write(BASIC, "processes = 1")
    if published:
        project.drain()
    bad, good = (project.task("quick").enqueue(n=n) for n in (1, 2))
    drivers.run(project.database, "UPDATE walq_jobs SET meta = ? WHERE id = ?", [meta, bad.id])
    supervisor = project.drain()
    assert (good.wait(0), bad.refresh().state) == (4, "failed")
    assert "`meta` column cannot be read" in bad.refresh().errors[0].cause
    assert supervisor.events("worker died") + supervisor.events("keeper died") == []


def test_a_dead_worker_is_recorded_although_its_job_has_malformed_meta(project):
    supervisor, job = project.write(BASIC, "processes = 1").start().ready(), project.task("hold").enqueue()
    worker = held(project, 1)
    drivers.run(project.database, "UPDATE walq_jobs SET meta = '[' WHERE id = ?", [job.id])
    os.kill(worker, signal.SIGKILL)
    assert [error.kind for error in project.reaches(job, "failed").errors] == ["crash", "error"]
    assert supervisor.events("keeper died") == []


def test_a_delayed_job_with_the_longest_names_runs(project):
    queue, group, key = (random.Random(n).randbytes(512).hex() for n in range(3))  # They must not compress.
    project.write(BASIC, '[tasks."jobs.quick"]\nrate = "1/100ms"').start().ready()
    task = project.task("quick").using(queue=queue, group=group, rate_key=key, delay="50ms")
    assert [job.wait(30) for job in [task.enqueue(n=n) for n in range(3)]] == [0, 1, 4]


@pytest.mark.parametrize("state", ["pending", "completed"])
def test_a_job_whose_row_the_database_refuses_fails_alone(project, state):
    project.write(BASIC, "processes = 1").drain()
    jobs = project.client.enqueue_many(project.task("quick").using(delay="100ms").prepare(n=n) for n in range(40))
    bad = jobs[25]
    refuse(project, f"new.id = {bad.id} AND new.state = '{state}'")
    project.start().ready()

    (error,) = project.reaches(bad, "failed").errors
    assert "the database refused" in error.cause and "picky" in error.cause
    assert [job.wait(30) for job in jobs if job is not bad] == [n * n for n in range(40) if n != 25]
    assert len(project.ledger("ran")) == 39 + (state == "completed")


def test_an_outcome_that_the_database_refuses_does_not_keep_a_dead_worker_unsettled(project):
    project.write(BASIC, "processes = 1").start().ready()
    job = project.task("hold").enqueue()
    worker = held(project, 1)
    refuse(project, "new.crashes > 0")
    os.kill(worker, signal.SIGKILL)
    assert "picky" in project.reaches(job, "failed").errors[0].cause
    until(lambda: worker not in [record.info.pid for record in project.client.storage.workers()])


def test_unreadable_rows_of_other_tables_hold_up_no_job_and_a_schedule_is_named(project, port):
    project.write(BASIC, f'processes = 1\nlease = "1s"\n[metrics]\nport = {port}')
    for name in ("bad", "good"):
        project.client.schedule(name, project.task("quick").prepare(n=3), walq.Every("100ms"))
    for sql in (
        "UPDATE walq_schedules SET rule = '{' WHERE name = 'bad'",
        "INSERT INTO walq_run_log (runs) VALUES ('{')",
        "INSERT INTO walq_workers (id, beat, seen_at, keeper, info) VALUES (1, 0, 0, 0, '{')",
    ):
        drivers.run(project.database, sql)
    supervisor = project.start().ready()

    assert unhealthy(port).startswith("the schedule 'bad' keeps failing: DecodeError")
    assert project.task("quick").using(delay="10ms").enqueue(n=2).wait(30) == 4
    until(lambda: len(project.ledger("ran")) > 3)
    until(lambda: "the schedule 'bad' keeps failing" in failed_checks(project).get("progress", ""))
    assert "'bad' cannot be read" in failed_checks(project)["schedules"]
    assert [(s.name, s.active) for s in project.client.schedules()] == [("bad", False), ("good", True)]

    project.client.unschedule("bad")
    healthy(port)
    until(lambda: not failed_checks(project))
    assert supervisor.events("keeper died") == []


def test_a_worker_that_cannot_claim_is_named_until_it_can(project, port):
    project.write(BASIC, f"processes = 1\n[metrics]\nport = {port}").start().ready()
    refuse(project, "new.state = 'running'")
    job = project.task("quick").enqueue(n=2)
    assert "picky" in unhealthy(port)
    until(lambda: "picky" in failed_checks(project).get("progress", ""))

    postgres = drivers.is_postgres(project.database)
    drivers.run(project.database, "ALTER TABLE walq_jobs DROP CONSTRAINT picky" if postgres else "DROP TRIGGER picky")
    assert job.wait(30) == 4
    healthy(port)
    until(lambda: not failed_checks(project))


def test_a_declared_schedule_is_not_active_once_its_workers_are_dead(project):
    supervisor = project.write('@walq.task(schedule=walq.Every("1h"))\ndef poll(): ...').start().ready()
    assert [schedule.active for schedule in project.client.schedules()] == [True]
    supervisor.kill_tree()
    assert [(schedule.active, schedule.next_at) for schedule in project.client.schedules()] == [(False, None)]
