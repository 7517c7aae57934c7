"""SIGKILL of a worker, of the keeper, of the supervisor and of all three."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest

from ..support.harness import alive, until
from .support import BASIC, assert_each_ran_once, assert_uncharged, completed, enqueue_range, freeze, held


def test_a_worker_killed_in_mid_claim_is_recorded_exactly(project):
    project.write(
        BASIC
        + """
@walq.task
def step(n: int) -> str:
    if n % 101 == 100 and in_mid_claim() and first_time(n):
        note("killed", n=n)
        os.kill(os.getpid(), signal.SIGKILL)
    note("ran", n=n)
    if n % 150 == 149:
        raise ValueError(n)
    return str(n) * (200 if n % 70 == 0 else 1)  # Some results are too big for the scoreboard.
""",
        'processes = 1\nlease = "10m"',
    )
    enqueue_range(project, "step", range(1000))
    project.drain()

    killers = {line["n"] for line in project.ledger("killed")}
    assert killers
    assert_each_ran_once(project, range(1000))
    for n, job in enumerate(project.client.jobs()):
        assert (job.attempts, job.crashes) == (1, n in killers)
        if n % 150 == 149:
            assert (job.state, job.errors[-1].cause) == ("failed", f"ValueError: {n}")
        else:
            assert (job.state, job.result) == ("completed", str(n) * (200 if n % 70 == 0 else 1))


def test_workers_killed_at_random_lose_nothing_and_repeat_only_what_was_running(project):
    project.write(BASIC, 'processes = 4\nlease = "10m"\n[tasks."jobs.quick"]\nmax_crashes = 100')
    supervisor, chance, kills = project.start().ready(), random.Random(1), 12
    for start in range(0, kills * 400, 400):
        victim = chance.choice(until(supervisor.workers))
        enqueue_range(project, "quick", range(start, start + 400))
        time.sleep(chance.uniform(0, 0.01))
        os.kill(victim, signal.SIGKILL)
        until(lambda victim=victim: not alive(victim))
    completed(project, kills * 400)

    runs, jobs = Counter(line["n"] for line in project.ledger("ran")), list(project.client.jobs())
    assert [job.result for job in jobs] == [n * n for n in range(kills * 400)]
    assert [n for n, job in enumerate(jobs) if not 1 <= runs[n] <= 1 + job.crashes] == []
    assert sum(job.crashes for job in jobs) <= kills


@pytest.mark.parametrize("concurrency", [1, 4])
def test_jobs_that_kill_their_worker_are_dead_lettered_and_nobody_else_is_charged(project, concurrency):
    project.write(
        BASIC
        + """
import ctypes, resource

@walq.task(max_crashes=2)
def poison(how: str):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "SIGSEGV":
        ctypes.string_at(0)
    if how == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)
""",
        f"concurrency = {concurrency}",
    )
    poisons = {}
    for how in ("SIGSEGV", "SIGKILL", "status 0"):
        enqueue_range(project, "quick", range(50))
        poisons[how] = project.task("poison").enqueue(how=how)
    enqueue_range(project, "quick", range(50))
    project.drain()

    for how, job in poisons.items():
        job = job.refresh()
        assert (job.state, job.attempts, job.crashes) == ("failed", 0, 2)
        assert [(error.kind, how in error.cause) for error in job.errors] == [("crash", True)] * 2
    assert_uncharged(project.client.jobs(task="jobs.quick"))


def test_a_keeper_killed_over_and_over_loses_and_repeats_nothing(project):
    project.write(
        """
        @walq.task
        def uneven(n: int) -> int:
            note("ran", n=n)
            if n % 80 == 79:
                time.sleep(0.06)
            return n
        """,
        "processes = 3",
    )
    supervisor, chance, killed = project.start().ready(), random.Random(2), set()
    enqueue_range(project, "uneven", range(4000))
    while project.client.stats()["completed"] < 4000:
        time.sleep(chance.uniform(0, 0.08))
        with suppress(ProcessLookupError):
            os.kill(keeper := supervisor.keeper(), signal.SIGKILL)
            killed.add(keeper)

    assert len(killed) > 1
    assert_each_ran_once(project, range(4000))
    assert_uncharged(jobs := list(project.client.jobs()))
    assert [job.result for job in jobs] == list(range(4000))


def test_a_hand_back_is_finished_by_the_next_keeper(sqlite_project):
    project = sqlite_project.write(
        BASIC
        + """
import sqlite3

@walq.task
def step(n: int) -> int:
    note("ran", n=n)
    if n % 50 == 49 and not os.path.exists(HERE + "/once-long"):
        lock = sqlite3.connect(HERE + "/queue.db", timeout=30)
        lock.execute("BEGIN IMMEDIATE")  # The keeper can begin its hand-back, but not commit it.
        if in_mid_claim() and first_time("long"):
            note("long", n=n)
            gate("unlock")
            lock.rollback()
            gate("end")
        lock.close()
    return n
""",
        "processes = 1",
    )
    enqueue_range(project, "step", range(1000))
    supervisor = project.start().ready()
    long = until(lambda: project.ledger("long"))[0]["n"]
    for pause in (0.1, 0.0, 0.05):
        keeper = supervisor.keeper()
        time.sleep(pause)
        os.kill(keeper, signal.SIGKILL)
        until(lambda keeper=keeper: not alive(keeper))
    assert project.client.stats()["running"] >= 3

    project.open_gate("unlock")
    until(lambda: project.client.stats()["running"] == 1)
    assert [job.result for job in project.client.jobs(state="completed")] == list(range(long))
    assert project.client.stats()["pending"] == 999 - long
    project.open_gate("end")
    completed(project, 1000)
    assert_each_ran_once(project, range(1000))
    assert_uncharged(project.client.jobs())


def test_a_worker_that_dies_with_its_keeper_is_recorded_by_the_next(project):
    project.write(BASIC, 'lease = "10m"')
    supervisor, job = project.start().ready(), project.task("hold").enqueue()
    worker, keeper = held(project, 1), supervisor.keeper()
    freeze(project, [keeper])
    os.kill(worker, signal.SIGKILL)
    until(lambda: supervisor.events("worker died"))
    with suppress(ProcessLookupError):
        os.kill(keeper, signal.SIGKILL)

    project.open_gate("2")
    assert job.wait(30) == 2
    assert [error.cause for error in job.refresh().errors] == [f"worker {worker} was killed by SIGKILL"]


def test_after_the_whole_tree_dies_every_job_runs_and_none_is_charged(project):
    project.write(BASIC, 'processes = 3\nlease = "1s"')
    supervisor, job = project.start().ready(), project.task("hold").enqueue()
    held(project, 1)
    enqueue_range(project, "quick", range(3000))
    freeze(project, supervisor.tree())
    recorded = {done.args["n"] for done in project.client.jobs(state="completed")}
    supervisor.kill_tree()
    assert job.refresh().state == "running"

    project.open_gate("2")
    project.drain()
    assert job.wait(0) == 2
    assert_uncharged(project.client.jobs())
    runs = Counter(line["n"] for line in project.ledger("ran"))
    assert set(runs) == set(range(3000))
    assert [n for n in recorded if runs[n] > 1] == []


# The lock lasts for as long as the worker of any run, or its program, does.
LOCKING = """
import fcntl

@walq.task
def shell() -> str:
    with open(HERE + "/lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "beside the first run"
        if first_time("shell"):
            program = subprocess.Popen(["sleep", "300"], pass_fds=[lock.fileno()])
            note("spawned", program=program.pid)
            program.wait()
    return "alone"
"""


def test_a_killed_supervisor_leaves_no_orphan_and_its_job_never_runs_twice_at_once(project):
    project.write(BASIC + LOCKING, 'lease = "10m"')
    old, job = project.start().ready(), project.task("shell").enqueue()
    until(lambda: project.ledger("spawned"))
    project.start().ready()
    old.process.kill()

    assert job.wait(30) == "alone"
    until(lambda: not old.tree(), what="the old tree to end")
    assert_uncharged([job.refresh()])


def test_programs_left_by_a_dead_tree_end_before_their_job_runs_again(project):
    project.write(BASIC + LOCKING, 'lease = "1s"')
    old, job = project.start().ready(), project.task("shell").enqueue()
    program = until(lambda: project.ledger("spawned"))[0]["program"]
    freeze(project, own := [pid for pid in old.tree() if pid != program])
    for pid in sorted(own, key=lambda pid: pid == old.pid):
        os.kill(pid, signal.SIGKILL)
    old.wait()

    project.drain()
    assert job.wait(0) == "alone"
    assert not alive(program)


def test_workers_that_cannot_boot_are_respawned_ever_more_slowly_until_they_can(project):
    project.write(
        BASIC
        + """
if os.path.exists(HERE + "/broken"):
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    note("aborted")
    os.abort()
""",
        "processes = 1",
    )
    supervisor = project.start().ready()
    (project.folder / "broken").touch()
    os.kill(supervisor.workers()[0], signal.SIGKILL)
    until(lambda: len(project.ledger("aborted")) >= 5)
    job = project.task("quick").enqueue(n=3)
    (project.folder / "broken").unlink()

    gaps = [later["at"] - earlier["at"] for earlier, later in pairwise(project.ledger("aborted")[:5])]
    assert all(gap >= least for gap, least in zip(gaps, (0.1, 0.2, 0.4, 0.8), strict=True)), gaps
    assert job.wait(30) == 9
    assert "SIGABRT" in supervisor.events("a worker could not boot; trying again")[0]["cause"]
    assert len(supervisor.events("ready")) == 1


def test_a_job_whose_outcome_kills_the_worker_is_dead_lettered(project):
    project.write(
        """
        @walq.task
        def huge() -> str:
            return "x" * 100_000

        @walq.on(walq.events.JobCompleted)
        def run_out_of_memory(event):
            os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    job = project.task("huge").enqueue()
    project.start()
    assert project.reaches(job, "failed", timeout=15).crashes == 3
