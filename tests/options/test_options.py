"""What each option does, which setting of it wins, and which values are refused."""

import json
from datetime import datetime
from functools import partial

import pytest

import walq

from ..support.fake_time import at
from ..support.fake_time import client as client
from ..support.fake_time import clock as clock

AT_ONCE = walq.Backoff(base=0)


def work(user: str = "ann", fail: bool = False) -> str:
    if fail:
        raise ValueError(user)
    return user


def declare(**options):
    return walq.task(name="work", **options)(work)


def states(*jobs):
    return [job.refresh().state for job in jobs]


def test_using_beats_the_file_which_beats_the_decorator(tmp_path, database):
    config = tmp_path / "queue.toml"
    config.write_text(
        f'database = {json.dumps(database)}\nmodules = []\n[tasks."work"]\npriority = 2\nmax_attempts = 3'
    )
    task = declare(queue="code", priority=1, max_attempts=2, backoff=AT_ONCE)
    with walq.Client.from_config(config) as client:
        task = task.using(client=client)
        jobs = [task.enqueue(fail=True), task.using(priority=0, max_attempts=1).enqueue(fail=True)]
        walq.Worker(client).drain()
        assert [(job.queue, job.priority, job.refresh().attempts) for job in jobs] == [("code", 2, 3), ("code", 0, 1)]


def test_placement_is_fixed_at_enqueue_and_attempts_follow_the_deployed_code(client):
    job = declare(queue="old", priority=1).enqueue(fail=True)
    declare(queue="new", priority=2, max_attempts=3, backoff=AT_ONCE)
    walq.Worker().drain()
    job = job.refresh()
    assert (job.queue, job.priority, job.attempts) == ("old", 1, 3)


def test_using_can_lift_an_option_of_the_decorator(client):
    task = declare(group="{user}", unique="{user}", delay="1h")
    job = task.using(group=None, unique=None, delay=0).enqueue()
    assert (job.group, job.unique, job.state) == (None, None, "pending")
    assert task.using(run_at=at(5)).enqueue().run_at == at(5)
    assert task.using(run_at=at(5)).using(delay=9).enqueue("bo").run_at == at(9)


def test_keys_are_templates_on_the_task_and_plain_text_in_using(client):
    task = declare(group="g-{user}", unique="u-{user}")
    jobs = [task.enqueue(), task.enqueue("bo"), task.using(group="{user}", unique="{").enqueue()]
    assert [(job.group, job.unique) for job in jobs] == [("g-ann", "u-ann"), ("g-bo", "u-bo"), ("{user}", "{")]


BAD_ANYWHERE = [
    ({"max_attemps": 2}, "did you mean 'max_attempts'"),
    ({"max_attempts": 0}, "max_attempts: expected a whole number"),
    ({"max_crashes": True}, "max_crashes: expected a whole number"),
    ({"priority": 2**31}, "priority: expected a whole number"),
    ({"queue": " "}, "queue: expected text"),
    ({"queue": "a\0"}, "queue: .*NUL"),
    ({"delay": -1}, "delay: a duration must lie between"),
    ({"timeout": 0}, "timeout: .*longer than zero"),
    ({"ttl": "soon"}, "ttl: 'soon' is not a duration"),
    ({"backoff": {"factor": 0.5}}, "backoff.factor: expected a number"),
    ({"group_limit": 0}, 'group_limit: .*"unlimited"'),
    ({"unique": 42}, "unique: expected text"),
    ({"unique_while": "wating"}, "did you mean 'waiting'"),
    ({"debounce": "1s"}, "debounce needs a unique key"),
    ({"debounce": "1s", "unique": "a", "unique_while": "kept"}, "debounce implies"),
]


def test_bad_options_of_a_job_are_refused_with_nothing_written(client):
    for options, cause in [
        *BAD_ANYWHERE,
        ({"run_at": datetime(2030, 1, 1)}, "run_at: .*no time zone"),
        ({"run_at": at(5), "delay": 5}, "delay or run_at, not both"),
        ({"after": 404}, "after: there is no job 404"),
        ({"after": 1}, "after: there is no job 1"),
        ({"after": "first"}, "after: expected a whole number"),
        ({"rate": "1/s"}, "rate holds for a whole task"),
        ({"connection": "queue.db"}, "connection: "),
        ({"client": "queue.db"}, "client: "),
    ]:
        with pytest.raises(walq.InvalidOption, match=cause):
            declare().using(**options).enqueue()
    assert list(client.jobs()) == []


def test_bad_options_of_a_task_are_refused_by_its_first_enqueue(client):
    for options, cause in [
        *BAD_ANYWHERE,
        ({"group": "{usr}"}, "group: {usr} names no parameter; did you mean 'user'"),
        ({"unique": "{user.id}"}, "unique: the arguments have no user.id"),
        ({"rate": "fast"}, "rate: 'fast' is not a rate"),
        ({"schedule": "0 3 * * *"}, "expected walq.Cron"),
    ]:
        with pytest.raises(walq.InvalidOption, match=cause):
            declare(**options).enqueue()
    assert list(client.jobs()) == []


def test_a_worker_refuses_tasks_that_do_not_agree(client):
    declare(requires="netwrk")
    with pytest.raises(walq.ConfigError, match="no condition 'netwrk'; did you mean 'network'"):
        walq.Worker().drain()
    declare(group="{user}", group_limit=2)
    walq.task(name="other", group="{user}", group_limit=3)(work)
    with pytest.raises(walq.ConfigError, match=r"work and other give the group .* two limits"):
        walq.Worker().drain()


def test_order_is_priority_then_turns_of_groups_then_due_time(client, clock):
    ran = []
    note = walq.task(name="note", group_limit="unlimited")(lambda label: ran.append(label))
    note.using(priority=-1).enqueue("low")
    note.using(group="a", delay=2).enqueue("a2")
    for label in ["a0", "a1", "b0", "b1", "b2"]:
        note.using(group=label[0]).enqueue(label)
    note.using(priority=1).enqueue("high")
    clock.drain_at(2)
    assert (ran[0], ran[-1]) == ("high", "low")
    assert [sorted(ran[n : n + 2]) for n in (1, 3, 5)] == [["a0", "b0"], ["a1", "b1"], ["a2", "b2"]]


def test_a_job_waits_for_its_time(client, clock):
    task = declare()
    jobs = [task.using(delay="10s").enqueue(), task.using(run_at=at(20)).enqueue(), task.using(run_at=at(-5)).enqueue()]
    assert states(*jobs) == ["scheduled", "scheduled", "pending"]
    assert [clock.drain_at(seconds) for seconds in (0, 9.9, 10, 19.9, 20)] == [1, 0, 1, 0, 1]


def test_attempts_back_off_and_end_in_the_dead_letter_queue(client, clock):
    job = declare(max_attempts=4, backoff=walq.Backoff(base="10s", factor=3, max="1m", jitter=0)).enqueue(fail=True)
    assert [clock.drain_at(seconds) for seconds in (0, 9, 10, 39, 40, 99, 100, 9999)] == [1, 0, 1, 0, 1, 0, 1, 0]
    job = job.refresh()
    assert (job.state, job.attempts, job.scheduled_for) == ("failed", 4, at(0))
    assert [(error.attempt, error.time) for error in job.errors] == [(1, at(0)), (2, at(10)), (3, at(40)), (4, at(100))]
    assert all(e.cause == "ValueError: ann" and "raise ValueError(user)" in e.traceback for e in job.errors)


def test_the_default_backoff_is_spread_around_two_seconds(client):
    task = declare(max_attempts=2)
    walq.enqueue_many(task.prepare(fail=True) for _ in range(20))
    walq.Worker().drain()
    delays = {(job.run_at - at(0)).total_seconds() for job in client.jobs(state="scheduled")}
    assert len(delays) > 10 and min(delays) >= 1.5 and max(delays) <= 2.5


def test_backoff_at_its_edges():
    assert [walq.Backoff().delay(attempt, 0.5) for attempt in (1, 2, 3, 12, 5000)] == [2, 4, 8, 3600, 3600]
    assert [walq.Backoff().delay(5000, chance) for chance in (0, 1)] == [2700, 3600]
    assert (walq.Backoff(base="5s", factor=1, jitter=0).delay(99, 1), AT_ONCE.delay(5000, 1)) == (5, 0)
    with pytest.raises(walq.InvalidOption, match="jitter: expected a number from 0 to 1"):
        walq.Backoff(jitter=25)


def test_ttl_counts_from_the_due_time(client, clock):
    task = declare(ttl="10s")
    late, timely = task.enqueue(), task.using(delay="5s").enqueue()
    clock.drain_at(11)
    assert states(late, timely) == ["expired", "completed"]
    with pytest.raises(walq.JobFailed, match="ended as expired"):
        late.wait(0)
    client.retry(late)
    assert clock.drain_at(12) == 1


@pytest.mark.parametrize(
    ("scope", "expected"),
    [("unfinished", [True, True, False]), ("waiting", [True, False, False]), ("kept", [True, True, True])],
)
def test_how_long_a_unique_key_is_held(client, scope, expected):
    duplicates = []

    def probe():
        twin = once.using(delay="1h").enqueue()
        duplicates.append(twin.duplicate)
        assert twin.id == first.id if twin.duplicate else client.delete(twin)

    once = walq.task(unique="key", unique_while=scope)(probe)
    first = once.enqueue()
    probe()
    walq.Worker().drain()
    first.wait(0)
    probe()
    assert duplicates == expected
    client.delete(first)
    assert not once.enqueue().duplicate


def test_unique_keys_are_per_task_and_hold_within_one_enqueue_many(client):
    task, other = declare(unique="{user}"), walq.task(name="other", unique="{user}")(work)
    jobs = walq.enqueue_many([task.prepare(), other.prepare(), task.using(queue="b").prepare(fail=True)])
    assert [job.duplicate for job in jobs] == [False, False, True]
    assert (jobs[2].id, jobs[2].args) == (jobs[0].id, {})


def test_a_job_keeps_its_key_between_attempts_and_is_not_retried_past_a_twin(client, clock):
    task = declare(unique="{user}", max_attempts=2)
    first = task.enqueue(fail=True)
    clock.drain_at(0)
    assert task.enqueue().id == first.id
    clock.drain_at(10)
    twin = task.enqueue()
    with pytest.raises(walq.Conflict, match="twin holds its unique key"):
        client.retry(first)
    assert (client.retry(state="failed"), states(first, twin)) == (0, ["failed", "pending"])
    clock.drain_at(10)
    assert (client.retry(first), task.enqueue().id) == (1, first.id)


def test_a_job_that_gave_up_its_key_is_retried_beside_its_twin(client, clock):
    task = declare(unique="{user}", unique_while="waiting", max_attempts=2)
    first = task.enqueue(fail=True)
    clock.drain_at(0)
    twin = task.using(delay="1h").enqueue()
    assert (twin.duplicate, clock.drain_at(10), client.retry(first)) == (False, 1, 1)
    assert (states(first, twin), task.enqueue().id) == (["pending", "scheduled"], twin.id)


def test_debounce_keeps_the_last_arguments_and_pushes_the_start_back(client, clock):
    task = declare(unique="key", debounce="10s")
    first = task.enqueue("x" * 5000)
    assert clock.drain_at(9) == 0
    second = task.enqueue("last")
    assert (second.id, second.duplicate, second.run_at) == (first.id, True, at(19))
    assert [clock.drain_at(18), clock.drain_at(19), first.wait(0)] == [0, 1, "last"]


def test_a_rate_holds_per_key_and_counts_retries(client, clock):
    task = declare(rate="2/m", rate_key="{user}", max_attempts=3, backoff=AT_ONCE)
    failing = task.enqueue("ann", fail=True)
    walq.enqueue_many(task.prepare("bo") for _ in range(3))
    assert (clock.drain_at(0), failing.refresh().attempts) == (4, 2)
    assert [clock.drain_at(59), clock.drain_at(61)] == [0, 2]


def test_tasks_can_share_a_rate(client, clock):
    limited = partial(walq.task, rate="3/m", rate_key="api")
    walq.enqueue_many(task.prepare() for task in [limited(name="a")(work), limited(name="b")(work)] * 2)
    assert [clock.drain_at(0), clock.drain_at(61)] == [3, 1]


def test_jobs_wait_uncharged_while_a_condition_is_false_or_raises(client):
    answers = {}
    walq.condition(name="mounted")(lambda: answers["mounted"])
    job = declare(requires=["mounted"]).enqueue()
    assert walq.Worker().drain() == 0
    answers["mounted"] = False
    assert (walq.Worker().drain(), job.refresh().attempts) == (0, 0)
    answers["mounted"] = True
    assert walq.Worker().drain() == 1


def test_a_job_runs_after_its_parents_and_reads_their_results(client):
    @walq.task(priority=9)
    def join() -> list[str]:
        return [parent.result for parent in walq.current_job().parents]

    task = declare()
    a, b = task.enqueue("a"), task.enqueue("b")
    job = join.using(after=[b, a.id, a]).enqueue()
    assert (job.state, walq.Worker().drain(), job.wait(0)) == ("blocked", 3, ["a", "b"])
    assert join.using(after=a).enqueue().state == "pending"


@pytest.mark.parametrize("ending", ["retry", "cancel", "delete"])
def test_dependents_of_a_failed_job_wait_for_what_becomes_of_it(client, ending):
    task, divisors = declare(), [1, 0]
    parent = walq.task(lambda: 1 / divisors.pop()).enqueue()
    child = task.using(after=parent).enqueue()
    grandchild, anyway = task.using(after=child).enqueue(), task.using(after=parent, after_any=True).enqueue()
    walq.Worker().drain()
    assert states(parent, child, grandchild, anyway) == ["failed", "blocked", "blocked", "completed"]
    getattr(client, ending)(parent)
    walq.Worker().drain()
    assert states(child, grandchild) == ["completed" if ending == "retry" else "cancelled"] * 2
