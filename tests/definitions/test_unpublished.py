"""Jobs that are enqueued by name before any worker has published their task."""

import pytest

import walq

from ..support.harness import until


def test_they_get_the_tasks_options_under_their_own(client):
    plain = walq.ref("sync").enqueue(tenant=7)
    own = walq.ref("sync").using(priority=1, group=None, unique="mine", max_attempts=4).enqueue(tenant=7)
    later = walq.ref("sync").using(delay="1h").enqueue(tenant=8)
    aliased = walq.ref("old.sync").enqueue(tenant=9)

    @walq.task(name="sync", aliases=["old.sync"], queue="slow", priority=5, group="t{tenant}", unique="{tenant}")
    def sync(tenant: int):
        raise OSError

    assert walq.Worker(queues=["other"]).drain() == 0
    assert [(j.task, j.queue, j.priority, j.group, j.unique, j.state) for j in client.jobs()] == [
        ("sync", "slow", 5, "t7", "7", "pending"),
        ("sync", "slow", 1, None, "mine", "pending"),
        ("sync", "slow", 5, "t8", "8", "scheduled"),
        ("sync", "slow", 5, "t9", "9", "pending"),
    ]
    assert later.refresh().run_at == later.run_at
    assert [sync.enqueue(tenant).id for tenant in (7, 8, 9)] == [plain.id, later.id, aliased.id]
    walq.Worker().drain()
    assert (plain.refresh().state, own.refresh().state) == ("failed", "scheduled")


def test_a_duplicate_is_cancelled_and_its_dependents_wait_for_the_holder(client):
    ran = []

    @walq.task(name="report")
    def report(name: str):
        ran.append(name)

    first, second = walq.ref("rebuild").enqueue(account=1), walq.ref("rebuild").enqueue(account=1)
    report.using(after=second, priority=9).enqueue("second")
    report.using(after=[first, second], priority=9).enqueue("both")

    @walq.task(name="rebuild", unique="{account}")
    def rebuild(account: int):
        ran.append("rebuild")

    walq.Worker().drain()
    assert ran == ["rebuild", "second", "both"]
    assert second.refresh().state == "cancelled"
    assert f"duplicate of job {first.id}" in second.refresh().errors[0].cause


def test_a_debounced_one_keeps_the_newest_arguments(client):
    first, *_ = [walq.ref("render").enqueue(page="home", revision=n) for n in range(3)]

    @walq.task(name="render", unique="{page}", debounce="1h")
    def render(page: str, revision: int): ...

    assert walq.Worker().drain() == 0
    assert [(job.id, job.args["revision"]) for job in client.jobs("scheduled")] == [(first.id, 2)]


def test_they_count_against_the_rate_of_their_own_key(client):
    walq.enqueue_many(walq.ref("crawl").prepare(host=host) for host in "aaab")

    @walq.task(name="crawl", rate="2/h", rate_key="{host}")
    def crawl(host: str): ...

    walq.Worker().drain()
    assert [job.args["host"] for job in client.jobs("completed")] == ["a", "a", "b"]


@pytest.mark.parametrize("given", [{}, {"group": "g", "ordered": True}], ids=["by the task", "by the enqueue"])
def test_they_go_before_later_jobs_of_an_ordered_group(client, given):
    ran = []
    walq.enqueue_many(walq.ref("deliver").using(**given).prepare(n=n) for n in range(1200))

    @walq.task(name="deliver", group="g", ordered=True)
    def deliver(n: int):
        ran.append(n)

    deliver.using(priority=9).enqueue(1200)
    client.cancel(range(4, 1199))
    walq.Worker().drain()
    assert ran == [0, 1, 2, 1198, 1199, 1200]


def test_one_whose_arguments_fill_no_template_fails_with_the_cause_and_stops_no_other(client):
    bad, good = walq.ref("ship").enqueue(order={}), walq.ref("ship").enqueue(order={"id": 1})

    @walq.task(name="ship", group="{order.id}")
    def ship(order: dict): ...

    for _ in range(2):
        walq.Worker().drain()
        assert (bad.refresh().state, good.refresh().state) == ("failed", "completed")
        assert "the arguments have no order.id" in bad.refresh().errors[-1].cause
        client.retry(bad)


def test_many_of_them_never_pass_their_groups_limit_under_a_supervisor(project):
    project.write(
        """
        @walq.task(group="one", unique="{n}")
        def alone(n: int):
            os.mkdir(HERE + "/slot")
            note("ran", n=n)
            os.rmdir(HERE + "/slot")
        """,
        'processes = 3\n[log]\nlevel = "warning"',
    )
    project.client.enqueue_many(project.task("alone").prepare(n=n // 2) for n in range(1400))
    project.start()
    until(lambda: project.client.stats()["pending"] == project.client.stats()["running"] == 0, 60)
    stats = project.client.stats()
    assert (stats["completed"], stats["cancelled"], stats["failed"]) == (700, 700, 0)
    assert sorted(line["n"] for line in project.ledger("ran")) == list(range(700))


def test_no_worker_starts_a_later_job_of_an_ordered_group_while_they_are_being_placed(project):
    project.write(
        """
        @walq.task(group="g", ordered=True)
        def deliver(n: int):
            note("ran", n=n)
        """,
        'processes = 3\n[log]\nlevel = "warning"',
    )
    project.client.enqueue_many(project.task("deliver").prepare(n=n) for n in range(150))
    project.python("jobs.deliver.enqueue(150)")
    project.drain()
    assert [line["n"] for line in project.ledger("ran")] == list(range(151))
