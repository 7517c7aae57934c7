"""When schedules fire: through changes of the clocks, after missed times, and beside unfinished runs."""

from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

import walq

from ..support.fake_time import at
from ..support.fake_time import client as client
from ..support.fake_time import clock as clock

BERLIN, LORD_HOWE = "Europe/Berlin", "Australia/Lord_Howe"
# Berlin skips 02:00-03:00 and repeats it. Lord Howe skips 02:00-02:30, and repeats 01:30-02:00.
CHANGES = [(BERLIN, "2030-03-31"), (BERLIN, "2030-10-27"), (LORD_HOWE, "2030-10-06"), (LORD_HOWE, "2030-04-07")]
changes = pytest.mark.parametrize(("zone", "day"), CHANGES)


def midnight(zone, day, days_later=0):
    return (datetime.fromisoformat(day) + timedelta(days_later)).replace(tzinfo=ZoneInfo(zone)).timestamp()


def due_times(cron, zone, start, end):
    timing, times = walq.Cron(cron, zone).timing, [start - 1]
    while times[-1] < end:
        times.append(timing.after(times[-1], 0))
        assert times[-1] > times[-2]
    return times[1:-1]


@pytest.fixture
def fired():
    """The due times that the task "tick" has run for."""
    times = []
    walq.task(name="tick")(lambda: times.append(walq.current_job().scheduled_for))
    return times


@pytest.mark.parametrize(
    ("zone", "day", "cron", "expected"),
    [
        (*CHANGES[0], "30 2 * * *", ["03:00:00+02:00"]),
        (*CHANGES[0], "0,30 2,3 * * *", ["03:00:00+02:00", "03:30:00+02:00"]),
        (*CHANGES[0], "15 30 2 * * *", ["03:00:00+02:00"]),
        (*CHANGES[1], "30 2 * * *", ["02:30:00+02:00"]),
        (*CHANGES[1], "15 30 2 * * *", ["02:30:15+02:00"]),
        (*CHANGES[1], "0 3 * * *", ["03:00:00+01:00"]),
        (*CHANGES[2], "15 2 * * *", ["02:30:00+11:00"]),
        (*CHANGES[2], "45 2 * * *", ["02:45:00+11:00"]),
        (*CHANGES[3], "45 1 * * *", ["01:45:00+11:00"]),
        (*CHANGES[3], "0 2 * * *", ["02:00:00+10:30"]),
    ],
)
def test_a_fixed_time_fires_once_when_the_clocks_change(client, clock, fired, zone, day, cron, expected):
    clock.now = midnight(zone, day)
    client.schedule("nightly", "tick", walq.Cron(cron, zone))
    for _ in range(20):
        clock.now += 900
        walq.Worker().drain()
    assert [time.astimezone(ZoneInfo(zone)).isoformat() for time in fired] == [f"{day}T{time}" for time in expected]


@changes
def test_every_fixed_time_fires_once_a_day(zone, day):
    for minutes in range(0, 4 * 60, 5):
        times = due_times(f"{minutes % 60} {minutes // 60} * * *", zone, *(midnight(zone, day, n) for n in (-1, 2)))
        assert len({datetime.fromtimestamp(time, ZoneInfo(zone)).date() for time in times}) == len(times) == 3


@changes
@pytest.mark.parametrize(("cron", "step"), [("*/15 * * * *", 900), ("0 */10 * * * *", 600), ("0,30 * * * *", 1800)])
def test_a_frequent_rule_keeps_its_pace_when_the_clocks_change(zone, day, cron, step):
    times = due_times(cron, zone, midnight(zone, day), midnight(zone, day, 1))
    assert {later - earlier for earlier, later in pairwise(times)} == {step}


@changes
@pytest.mark.parametrize("cron", ["@hourly", "45 1 * * *", "30 2 * * *", "*/20 1,2 * * *", "7 */2 * * *"])
def test_the_next_time_is_the_same_from_any_moment_before_it(zone, day, cron):
    start, timing = midnight(zone, day), walq.Cron(cron, zone).timing
    times = due_times(cron, zone, start, midnight(zone, day, 2))
    for now in (start + 299.5 * n for n in range(60)):
        assert timing.after(now, 0) == min(time for time in times if time > now)


def test_an_interval_keeps_its_phase_and_saving_it_again_keeps_its_next_time(client, clock, fired):
    client.schedule("often", "tick", walq.Every("10s"))
    clock.drain_at(9)
    client.schedule("often", "tick", walq.Every(10))
    assert [clock.drain_at(seconds) for seconds in (13, 13, 19, 20)] == [1, 0, 0, 1]
    (listed,) = client.schedules()
    assert (fired, listed.rule, listed.task, listed.next_at) == ([at(10), at(20)], "every 10s", "tick", at(30))
    client.schedule("often", "tick", walq.Every("1m"))
    assert client.schedules()[0].next_at == at(80)
    assert [client.unschedule("often"), client.unschedule("often"), clock.drain_at(999)] == [True, False, 0]


@pytest.mark.parametrize(("missed", "hours"), [("once", [3, 4]), ("skip", [4]), ("all", [1, 2, 3, 4])])
def test_missed_times(client, clock, fired, missed, hours):
    client.schedule("hourly", "tick", walq.Cron("@hourly", missed=missed))
    clock.drain_at(3.5 * 3600)
    clock.drain_at(4 * 3600 + 1)
    assert fired == [at(hour * 3600) for hour in hours]


def test_catching_up_is_bounded_and_a_clock_set_back_repeats_nothing(client, clock, fired):
    client.schedule("minutely", "tick", walq.Cron("* * * * *", missed="all"))
    decade = 3650 * 86400
    assert [clock.drain_at(decade), clock.drain_at(decade - 3600), clock.drain_at(decade)] == [100, 0, 0]
    assert fired == [at(decade - 60 * n) for n in reversed(range(100))]


@pytest.mark.parametrize(("overlap", "waiting", "skipped"), [(False, 1, 2), (True, 3, 0)])
def test_overlap(client, clock, overlap, waiting, skipped):
    client.schedule("often", "nobody.runs_this", walq.Every("10s", overlap=overlap))
    for seconds in (10, 20, 30):
        clock.drain_at(seconds)
    assert (client.stats()["pending"], client.schedules()[0].skipped) == (waiting, skipped)


def test_a_schedule_carries_its_arguments_and_options(client, clock):
    report = walq.task(name="report")(lambda kind: kind)
    client.schedule("daily", report.using(queue="reports").prepare("sales"), walq.Every("1d"))
    clock.drain_at(86400)
    job = client.get(client.schedules()[0].last_job)
    assert (job.queue, job.result) == ("reports", "sales")


def test_a_declared_schedule_stops_when_no_worker_declares_it(client, clock):
    walq.task(name="tick", schedule=walq.Every("10s"))(lambda: None)
    assert [clock.drain_at(0), clock.drain_at(10)] == [0, 1]
    walq.task(name="tick")(lambda: None)
    assert clock.drain_at(20) == 0
    (listed,) = client.schedules()
    assert (listed.active, listed.next_at, listed.last_at) == (False, None, at(10))


def test_bad_schedules_are_refused_with_nothing_written(client):
    needy = walq.task(name="needy")(lambda kind: kind)
    for make, cause in [
        (lambda: walq.Cron("0 3 * *"), "not a cron rule"),
        (lambda: walq.Cron("0 0 30 2 *"), "not a cron rule"),
        (lambda: walq.Cron("@reboot"), "not a cron rule"),
        (lambda: walq.Cron("@daily", "Europe/Berln"), "did you mean 'Europe/Berlin'"),
        (lambda: walq.Cron("@daily", "Europe"), "not a time zone"),
        (lambda: walq.Every(0), "longer than zero"),
        (lambda: walq.Every("1s", missed="never"), "missed: "),
        (lambda: client.schedule("a", "task", "@daily"), "expected walq.Cron"),
        (lambda: client.schedule("a", walq.ref("task").using(run_at=at(1)), walq.Every(1)), "run_at"),
        (lambda: client.schedule("a", needy, walq.Every(1)), "kind"),
    ]:
        with pytest.raises(walq.WalqError, match=cause):
            make()
    assert client.schedules() == []
