"""A rate counts every start, in any window, over all workers."""

from collections import Counter

from .support import completed
from .upsets import kill_along, noted, passes_over

JOBS = """
@walq.task(rate="10/200ms", max_crashes=100)
def shared():
    note("start")
    time.sleep(0.005)

@walq.task(rate="4/200ms", rate_key="host-{host}", max_crashes=100)
def keyed(host: str):
    note("start")

@walq.task(rate="5/h", max_attempts=100, backoff=walq.Backoff(base=0))
def failing():
    note("failing")
    raise ValueError

@walq.task(rate="3/h", max_crashes=100)
def crashing():
    note("crashing")
    os.kill(os.getpid(), signal.SIGKILL)

@walq.task(rate="3/h", rate_key="api-{host}")
def read(host: str):
    note("api", host=host)

@walq.task(rate="3/h", rate_key="api-{host}", group="{host}")
def write(host: str):
    note("api", host=host)

@walq.task
def ping(): ...
"""


def shortest_window(jobs, starts):
    """The least time in which that many of the jobs started."""
    times = sorted(job.started_at.timestamp() for job in jobs)
    return min(late - early for early, late in zip(times, times[starts - 1 :], strict=False))


def test_no_sliding_window_holds_too_many_starts_with_two_supervisors_under_kills(project):
    project.write(JOBS, "concurrency = 2")
    supervisors = [supervisor.ready() for supervisor in (project.start(), project.start())]
    client = project.client
    client.enqueue_many(project.task("shared").prepare() for _ in range(50))
    client.enqueue_many(project.task("keyed").prepare(host=host) for host in "abc" for _ in range(20))

    kill_along(project, supervisors, "start", (10, 40, 70))
    completed(project, 110)

    # Jobs that start within a millisecond of each other are stored with one time.
    window = 0.2 - 0.001
    assert shortest_window(client.jobs(task="jobs.shared"), 11) >= window
    for host in "abc":
        assert shortest_window((job for job in client.jobs(task="jobs.keyed") if job.args["host"] == host), 5) >= window


def test_retries_and_crashes_spend_a_rate_and_a_restart_does_not_refill_it(project):
    supervisor = project.write(JOBS).start().ready()
    crashing = project.task("crashing").enqueue()
    noted(project, "crashing", 3)
    project.reaches(crashing, "pending")
    failing = project.task("failing").enqueue()
    noted(project, "failing", 5)
    project.reaches(failing, "pending")

    supervisor.kill_tree()
    project.start()
    passes_over(project)

    assert (len(project.ledger("crashing")), len(project.ledger("failing"))) == (3, 5)
    assert (crashing.refresh().crashes, failing.refresh().attempts) == (3, 5)


def test_tasks_share_a_key_and_spent_keys_hold_up_no_other(project):
    project.write(JOBS).start().ready()
    hosts = [f"h{n}" for n in range(20)]
    tasks = project.task("read"), project.task("write")
    project.client.enqueue_many(task.prepare(host=host) for host in hosts for _ in range(25) for task in tasks)
    completed(project, 60)

    project.task("read").using(priority=-1).enqueue(host="fresh").wait(30)
    passes_over(project)

    assert Counter(line["host"] for line in project.ledger("api")) == {**dict.fromkeys(hosts, 3), "fresh": 1}
    assert project.client.stats()["pending"] == 940
