"""The walq_queue fixture: directly, and in pytest runs of their own for what a user configures and reads."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest.mock import ANY

import pytest

import walq
from walq.testing import IsolatedQueue

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.walq(config=None, now=datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture
def walq_database(database):
    return database


@pytest.fixture
def bill():
    @walq.task(name="bill")
    def bill(user: int, amount: Decimal = Decimal(5), **extra: str) -> Decimal:
        return amount * 2

    return bill


def message(assertion, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **kwargs)
    return str(caught.value)


def seconds(jobs):
    return [round((job.started_at - datetime(2030, 1, 1, tzinfo=UTC)).total_seconds()) for job in jobs]


def test_assertions_match_on_typed_arguments_defaults_and_options(walq_queue, bill):
    walq_queue.assert_not_enqueued()
    first = bill.enqueue(1, note="hi")
    second = bill.using(delay="10m", queue="slow", max_attempts=3).enqueue(2, amount=Decimal("1.50"))
    assert walq_queue.assert_enqueued_once(bill, user=1, amount=Decimal(5), note="hi").id == first.id
    assert walq_queue.assert_enqueued_once("bill", ANY, Decimal("1.5")).id == second.id
    later = bill.using(run_at=walq_queue.now + timedelta(minutes=10))
    assert walq_queue.enqueued(bill.using(delay=600, max_attempts=3)) == walq_queue.enqueued(later) == [second]
    walq_queue.assert_not_enqueued(bill.using(queue="slow"), 1)
    assert len(walq_queue.enqueued()) == 2


def test_expected_arguments_are_converted_as_stored_ones_are(walq_queue, bill):
    bill.enqueue(1, Decimal("1.50"))
    assert "but found" in message(walq_queue.assert_not_enqueued, bill, amount="1.5")
    walq_queue.assert_not_enqueued(bill, amount="2")
    with pytest.raises(walq.InvalidArguments, match="no job can have user='1'"):
        walq_queue.assert_not_enqueued(bill, user="1")


def test_failed_assertions_say_what_differs(walq_queue, bill):
    assert message(walq_queue.assert_enqueued, bill, 1) == "bill(user=1) was not enqueued. The queue is empty."
    bill.enqueue(1)
    bill.using(queue="slow").enqueue(2)
    assert message(walq_queue.assert_enqueued, bill.using(queue="slow"), 3).splitlines()[1:] == [
        "  job 2 (pending): bill(amount=Decimal('5'), user=2)",
        "    user is 2, expected 3",
        "  job 1 (pending): bill(amount=Decimal('5'), user=1)",
        "    user is 1, expected 3",
        "    the option queue is 'default', expected 'slow'",
    ]
    assert "only other tasks:\n  job 1" in message(walq_queue.assert_enqueued, walq.ref("other"))
    assert "enqueued 2 times" in message(walq_queue.assert_enqueued_once, bill)
    assert "expected no bill(user=2), but found:\n  job 2" in message(walq_queue.assert_not_enqueued, bill, 2)


def test_an_assertion_that_could_never_fail_is_refused(walq_queue, bill):
    plain = walq.task(name="plain")(lambda user: None)
    with pytest.raises(walq.InvalidOption, match="did you mean 'bill'"):
        walq_queue.assert_not_enqueued("bil")
    with pytest.raises(walq.InvalidArguments, match="usr"):
        walq_queue.assert_not_enqueued(plain, usr=1)
    with pytest.raises(walq.InvalidOption, match="after_any cannot be compared"):
        walq_queue.assert_not_enqueued(bill.using(after_any=True))


def test_jobs_run_when_the_clock_reaches_them(walq_queue, bill):
    for delay in ("1h", 0, "10m"):
        bill.using(delay=delay).enqueue(1)
    assert [job.result for job in walq_queue.drain()] == [Decimal(10)]
    assert walq_queue.advance("9m59s") == []
    assert seconds(walq_queue.advance("1s")) == [600]
    assert seconds(walq_queue.advance(datetime(2030, 3, 1, tzinfo=UTC))) == [3600]
    assert walq_queue.now == datetime(2030, 3, 1, tzinfo=UTC) and len(walq_queue.enqueued()) == 3
    with pytest.raises(walq.InvalidOption, match="before the queue's time"):
        walq_queue.advance(datetime(2030, 2, 1, tzinfo=UTC))


def test_time_without_a_worker_expires_a_job(walq_queue, bill):
    job = bill.using(ttl="1m").enqueue(1)
    walq_queue.advance("2m", run=False)
    assert walq_queue.drain() == [] and job.refresh().state == "expired"


def test_waiting_goes_through_backoff_and_a_failure_is_raised(walq_queue):
    @walq.task(max_attempts=3, backoff=walq.Backoff(base="1m", jitter=0))
    async def flaky() -> None:
        raise KeyError("gone")

    job = flaky.enqueue()
    text = message(walq_queue.drain, wait=True)
    assert "failed: KeyError: 'gone'" in text and 'raise KeyError("gone")' in text
    assert [(error.time - job.enqueued_at).total_seconds() for error in job.refresh().errors] == [0, 60, 180]
    flaky.enqueue()
    assert [job.state for job in walq_queue.drain(wait=True, allow_failures=True)] == ["failed"] * 3


def test_rates_hold_jobs_back_and_a_batch_runs_with_what_it_has(walq_queue):
    batches = []
    limited = walq.task(name="limited", rate="2/m")(lambda: None)
    gather = walq.batch_task(name="gather", size=10, wait="5m")(lambda items: batches.append(items))
    for _ in range(5):
        limited.enqueue()
    assert len(walq_queue.drain()) == 2
    assert [moment // 10 for moment in seconds(walq_queue.drain(wait=True))] == [6, 6, 12]
    gather.enqueue(1), gather.enqueue(2)
    assert len(walq_queue.drain()) == 2
    assert batches == [[1, 2]]


def test_waiting_for_a_job_that_never_ends_gives_up(walq_queue, monkeypatch):
    monkeypatch.setattr("walq.testing.isolated._MAX_STEPS", 5)

    @walq.task
    def restless() -> None:
        raise walq.Snooze("1h")

    restless.enqueue()
    assert "restless()" in message(walq_queue.drain, wait=True)


def test_a_schedule_fires_at_each_of_its_times(walq_queue):
    walq.task(name="report", schedule=walq.Cron("0 */6 * * *"))(lambda: None)
    assert [job.scheduled_for.hour for job in walq_queue.advance("1d")] == [6, 12, 18, 0]
    assert walq_queue.drain(wait=True) == []


def test_the_default_client_comes_back(client, bill):
    with IsolatedQueue() as queue:
        bill.enqueue(1)
        assert walq.get_client() is queue.client
    assert walq.get_client() is client and list(client.jobs()) == []


def test_configuring_during_a_test_takes_effect_only_after_it(client, bill):
    with IsolatedQueue() as queue:
        walq.configure(client)
        bill.enqueue(1)
        queue.assert_enqueued_once(bill)
    assert walq.get_client() is client and list(client.jobs()) == []


def test_a_project_gets_its_toml_without_its_database(pytester):
    toml = """
        database = "${A_VARIABLE_THAT_IS_NOT_SET}"
        modules = ["jobs"]
        [tasks."jobs.report"]
        queue = "reports"
        [schedules.hourly]
        task = "jobs.report"
        every = "1h"
        args = { kind = "hourly" }
    """
    pytester.makefile(".toml", queue=toml, other='modules = ["jobs"]\n[tasks."jobs.report"]\nqueue = "other"')
    pytester.makepyfile(
        jobs="import walq\n@walq.task\ndef report(kind: str): return kind",
        test_it="""
            import pytest, sys

            def test_an_unused_plugin_loads_no_worker():
                assert not [name for name in sys.modules if name.startswith(("walq.worker", "walq.storage.sql"))]

            def test_options_and_schedules(walq_queue):
                assert [(job.result, job.queue) for job in walq_queue.advance("2h")] == [("hourly", "reports")] * 2

            @pytest.mark.walq(config="other.toml")
            def test_each_test_starts_empty(walq_queue):
                import jobs
                walq_queue.assert_not_enqueued()
                assert jobs.report.enqueue("x").queue == "other"

            def test_fails(walq_queue):
                import jobs
                jobs.report.enqueue("daily")
                walq_queue.assert_enqueued(jobs.report, kind="weekly")

            @pytest.mark.walq(conifg="other.toml")
            def test_a_slip_in_the_marker(walq_queue): ...
        """,
    )
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=3, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*only the keywords config and now*", "E*kind is 'daily', expected 'weekly'"])
    result.stdout.no_fnmatch_line("*isolated.py*")
    assert not list(pytester.path.glob("*.db"))
    result = pytester.runpytest_subprocess("-o", "walq_config=missing.toml", "-k", "schedules")
    result.stdout.fnmatch_lines(["*ConfigError*missing.toml*"])
