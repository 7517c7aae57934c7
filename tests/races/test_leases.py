"""A living worker keeps its job however long it takes, and one that has lost it can change nothing.

A second supervisor stands by in most of these, since only another tree's keeper would take a job away.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support.harness import alive, until
from .support import BASIC, assert_uncharged, freeze, held, outlast

SHORT = 'processes = 1\nlease = "1s"'


def test_a_job_of_five_leases_runs_once_even_while_its_supervisor_stops(project):
    project.write(
        BASIC
        + """
import ctypes

@walq.task
def hog():
    note("hogging")
    ctypes.PyDLL(None).system(f"until [ -e '{HERE}/gate-1' ]; do sleep 0.05; done".encode())  # Keeps the GIL.
""",
        'processes = 1\nlease = "1s"\nshutdown_timeout = "100s"',
    )
    stopping, first = project.start().ready(), project.task("hold").enqueue()
    held(project, 1)
    second = project.task("hog").enqueue()
    draining = project.start("--drain")
    until(lambda: project.ledger("hogging"))
    stopping.process.terminate()
    project.start().ready()

    outlast(project, leases=5)
    assert (stopping.process.poll(), draining.process.poll()) == (None, None)
    project.open_gate("1")
    assert (stopping.wait(), draining.wait()) == (0, 0)
    assert (len(project.ledger("held")), len(project.ledger("hogging"))) == (1, 1)
    assert_uncharged([first.refresh(), second.refresh()])


WRITERS = """
import os

def write():
    jobs.note("writing")
    while not os.path.exists("gate-writers"):
        jobs.quick.using(delay="1h").enqueue(0)

jobs.hold.enqueue()
for _ in range(16):
    if not os.fork():
        status = 1
        try:
            write()
            status = 0
        finally:
            os._exit(status)
print([os.wait()[1] for _ in range(16)])
"""


def test_a_lease_is_kept_beside_sixteen_processes_writing_flat_out(project):
    project.write(BASIC, SHORT)
    supervisors = [project.start(), project.start()]
    for supervisor in supervisors:
        supervisor.ready()
    with ThreadPoolExecutor() as threads:
        statuses = threads.submit(project.python, WRITERS)
        try:
            held(project, 1)
            until(lambda: len(project.ledger("writing")) == 16)
            outlast(project, leases=3)
        finally:
            project.open_gate("writers")
    assert statuses.result().strip() == str([0] * 16)

    project.open_gate("1")
    (job,) = project.client.jobs(task="jobs.hold")
    assert job.wait(30) == 1
    assert len(project.ledger("held")) == 1
    assert [line for s in supervisors for line in s.events("lease expired") + s.events("worker died")] == []


@pytest.mark.parametrize("stale_error", [False, True], ids=["result", "error"])
def test_the_outcome_of_a_worker_that_wakes_too_late_is_refused(project, stale_error):
    project.write(BASIC, SHORT)
    old, job = project.start().ready(), project.task("hold").enqueue(stale_error=stale_error)
    sleeper = held(project, 1)
    freeze(project, old.tree())
    project.start()
    held(project, 2)

    # Only the worker wakes, so no keeper kills it first. It must report before it can take the next job.
    project.open_gate("1")
    following = project.task("quick").enqueue(n=1)
    os.kill(sleeper, signal.SIGCONT)
    following.wait(30)
    assert project.ledger("ran")[0]["pid"] == sleeper
    now = job.refresh()
    assert (now.state, now.result, now.errors) == ("running", None, ())

    project.open_gate("2")
    assert job.wait(30) == 2
    assert_uncharged([job.refresh()])


def test_a_tree_that_wakes_kills_the_worker_whose_job_went_to_another(project):
    project.write(BASIC, SHORT)
    old, job = project.start().ready(), project.task("hold").enqueue()
    sleeper = held(project, 1)
    freeze(project, old.tree())
    project.start()
    held(project, 2)

    old.signal_tree(signal.SIGCONT)
    until(lambda: not alive(sleeper))
    assert project.task("quick").enqueue(n=2).wait(30) == 4
    project.open_gate("2")
    assert job.wait(30) == 2
    assert_uncharged([job.refresh()])


def test_a_stopped_worker_is_killed_before_its_job_goes_to_a_neighbour(project):
    project.write(BASIC, 'lease = "500ms"')
    project.start().ready()
    job = project.task("hold").enqueue()
    freeze(project, [sleeper := held(project, 1)])

    held(project, 2)
    assert not alive(sleeper)
    project.open_gate("2")
    assert job.wait(30) == 2
    assert_uncharged([job.refresh()])


def test_a_stopped_keeper_is_replaced_before_its_leases_lapse(project):
    project.write(BASIC, SHORT)
    supervisor, job = project.start().ready(), project.task("hold").enqueue()
    held(project, 1)
    project.start().ready()
    os.kill(supervisor.keeper(), signal.SIGSTOP)

    outlast(project, leases=1.5)
    assert len(project.ledger("held")) == 1
    project.open_gate("1")
    assert job.wait(30) == 1
