"""A schedule fires once for each due time, whoever runs, stops or dies, and whatever the wall clock does."""

import os
import signal
import time
from itertools import pairwise

import pytest

import walq
from walq.config.schedules import MOST_MISSED

from ..support.harness import until
from .upsets import kill_along, noted, passes_over

JOBS = """
@walq.task(max_crashes=100)
def tick(name: str):
    note(name, due=walq.current_job().scheduled_for.timestamp())

@walq.task
def slow(name: str):
    note(name)
    gate(name)

@walq.task
def ping(): ...
"""
HOUR, TEN_YEARS = 3600, 3653 * 86400


def table(name, rule, task="tick"):
    return f'[schedules.{name}]\ntask = "jobs.{task}"\nargs = {{ name = "{name}" }}\n{rule}\n'


def due_times(project, name):
    return [job.scheduled_for.timestamp() for job in project.client.jobs() if job.args.get("name") == name]


def ran_for(project, name):
    return sorted(line["due"] for line in project.ledger(name))


def listed(project, name):
    return next(schedule for schedule in project.client.schedules() if schedule.name == name)


class WallClock:
    """What time.time() says in the supervisors started through it, and nowhere else."""

    def __init__(self, project):
        self._project, self._site = project, project.folder / "site"
        self._site.mkdir()
        (self._site / "sitecustomize.py").write_text(
            "import os, time\n"
            "real = time.time\n"
            f"time.time = lambda: real() + float(os.readlink({str(self._site / 'shift')!r}))\n"
        )
        self._shift = 0.0
        # Ten minutes past an hour, so that no test meets a due time by chance.
        self.hour = (time.time() // HOUR + 1) * HOUR
        self.step(self.hour + 600 - time.time())

    def step(self, seconds):
        self._shift += seconds
        (self._site / "next").symlink_to(repr(self._shift))
        (self._site / "next").replace(self._site / "shift")

    def set(self, moment):
        self.step(moment - time.time() - self._shift)

    def start(self, count=1):
        environment = {**os.environ, "PYTHONPATH": str(self._site)}
        started = [self._project.start(env=environment) for _ in range(count)]
        return [supervisor.ready() for supervisor in started]


@pytest.fixture
def wall_clock(sqlite_project):
    """A database server has a clock of its own, so this goes with SQLite."""
    return WallClock(sqlite_project)


def keeper_has_looked(project):
    """A keeper releases a delayed job only after it has dealt with the schedules."""
    project.task("ping").using(delay="10ms", priority=-1).enqueue().wait(30)


def test_three_supervisors_under_kills_make_one_job_for_each_due_time(project):
    project.write(JOBS, "processes = 1\n" + table("beat", 'every = "100ms"\nmissed = "all"\noverlap = true'))
    supervisors = [supervisor.ready() for supervisor in [project.start() for _ in range(3)]]
    begun = len(project.ledger("beat"))
    kill_along(project, supervisors, "beat", range(begun + 2, begun + 12, 3), seed=1)
    supervisors[0].kill_tree()
    noted(project, "beat", len(project.ledger("beat")) + 3)

    times = due_times(project, "beat")
    assert len(times) >= 10
    assert {round(late - early, 3) for early, late in pairwise(times)} == {0.1}


def test_a_schedule_skips_visibly_while_its_last_run_is_unfinished(project):
    tables = table("alone", 'every = "50ms"', "slow") + table("crowd", 'every = "200ms"\noverlap = true', "slow")
    project.write(JOBS, "concurrency = 100\n" + tables)
    supervisor = project.start().ready()
    noted(project, "crowd", 3)
    until(lambda: listed(project, "alone").skipped >= 3)
    assert len(due_times(project, "alone")) == 1
    assert any("schedule skipped" in line and "alone" in line for line in supervisor.log.read_text().splitlines())

    project.open_gate("alone")
    noted(project, "alone", 3)


def test_a_schedule_taken_out_of_the_file_stops_and_one_made_by_a_client_stays(project):
    supervisor = project.write(JOBS, table("declared", 'every = "50ms"')).start().ready()
    project.client.schedule("made", project.task("tick").prepare(name="made"), walq.Every("50ms"))
    noted(project, "declared")

    project.write(JOBS)
    os.kill(supervisor.pid, signal.SIGHUP)
    until(lambda: not listed(project, "declared").active)
    keeper_has_looked(project)
    times = due_times(project, "declared")
    noted(project, "made", len(project.ledger("made")) + 4)

    stopped = listed(project, "declared")
    assert due_times(project, "declared") == times
    assert (stopped.next_at, stopped.last_at.timestamp()) == (None, times[-1])
    assert project.client.unschedule("made")
    times = due_times(project, "made")
    passes_over(project)
    assert due_times(project, "made") == times


def test_due_times_missed_while_stopped_follow_each_policy_and_survive_pruning(sqlite_project, wall_clock):
    project, hour = sqlite_project, wall_clock.hour
    tables = "".join(table(missed, f'cron = "@hourly"\nmissed = "{missed}"') for missed in ("once", "skip", "all"))
    project.write(JOBS, f'processes = 1\n{tables}[retention]\ncompleted = {{ age = "250ms" }}')

    def run_until_pruned(counts):
        supervisors = wall_clock.start(2)
        for name, count in counts.items():
            noted(project, name, count)
        until(lambda: not any(project.client.jobs()), what="every job to be pruned")
        return supervisors

    assert wall_clock.start()[0].stop() == 0
    wall_clock.step(3 * HOUR)
    supervisors = run_until_pruned({"once": 1, "all": 3})
    assert ran_for(project, "once") == [hour + 3 * HOUR]
    assert ran_for(project, "all") == [hour + n * HOUR for n in (1, 2, 3)]
    assert ran_for(project, "skip") == []

    wall_clock.set(hour + 4 * HOUR)
    noted(project, "skip")
    until(lambda: len(ran_for(project, "once") + ran_for(project, "all")) >= 6 and not any(project.client.jobs()))
    for supervisor in supervisors:
        supervisor.kill_tree()
    wall_clock.set(hour + 4 * HOUR + 1)
    wall_clock.start(2)
    project.task("tick").using(delay="10ms", priority=-1).enqueue(name="looked")
    noted(project, "looked")

    assert ran_for(project, "once") == [hour + 3 * HOUR, hour + 4 * HOUR]
    assert ran_for(project, "all") == [hour + n * HOUR for n in (1, 2, 3, 4)]
    assert ran_for(project, "skip") == [hour + 4 * HOUR]


def test_steps_of_the_wall_clock_kill_nobody_repeat_nothing_and_bound_the_catch_up(sqlite_project, wall_clock):
    project, hour = sqlite_project, wall_clock.hour
    tables = table("once", 'cron = "@hourly"') + table("all", 'cron = "@hourly"\nmissed = "all"')
    project.write(JOBS, f'processes = 1\nconcurrency = 3\n{tables}[retention]\ncompleted = {{ age = "forever" }}')
    supervisors = wall_clock.start(2)
    processes = [supervisor.tree() for supervisor in supervisors]
    long = project.task("slow").using(timeout="10m").enqueue(name="long")
    noted(project, "long")

    def step(seconds, once, every):
        wall_clock.step(seconds)
        until(lambda: len(list(project.client.jobs("completed", task="jobs.tick"))) >= once + every)
        keeper_has_looked(project)
        assert (len(due_times(project, "once")), len(due_times(project, "all"))) == (once, every)

    step(HOUR, 1, 1)
    step(-HOUR, 1, 1)
    step(HOUR, 1, 1)
    step(HOUR, 2, 2)
    step(TEN_YEARS, 3, 2 + MOST_MISSED)

    assert ran_for(project, "once") == [hour + HOUR, hour + 2 * HOUR, hour + 2 * HOUR + TEN_YEARS]
    assert len(set(ran_for(project, "all"))) == len(ran_for(project, "all")) == 2 + MOST_MISSED
    wall_clock.step(-TEN_YEARS)
    keeper_has_looked(project)
    project.open_gate("long")
    done = project.reaches(long, "completed")
    assert (done.attempts, done.errors, len(project.ledger("long"))) == (1, (), 1)
    assert [supervisor.tree() for supervisor in supervisors] == processes
