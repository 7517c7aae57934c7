"""Housekeeping works in bounded pieces, costs nothing for what is idle, and mends admission."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from walq import storage
from walq.config.schedules import Every
from walq.storage.protocol import Breach
from walq.storage.records import FINISHED, WAITING, State, WorkerInfo
from walq.storage.sql.copying import copy
from walq.storage.sql.transitions import STEP
from walq.testing.conformance.rig import START, Clock, Rig, job
from walq.worker.keeper.leases import KnownWorkers
from walq.worker.keeper.timetable import Timetable

MANY = 12 * STEP


@contextmanager
def opened(database):
    clock = Clock()
    with closing(storage.open_storage(database, storage.Settings(clock=clock))) as queue:
        yield Rig(queue, clock)


@pytest.fixture
def rig(database):
    with opened(database) as rig:
        yield rig


@pytest.fixture
def lite(tmp_path):
    with opened(str(tmp_path / "queue.db")) as rig:
        yield rig


def run(rig, sql):
    with rig.storage.database.write() as session:
        return session.run(sql)


def rows(rig, sql):
    with rig.storage.database.read() as session:
        return session.rows(sql)


def states(rig):
    return dict(rows(rig, "SELECT state, count(*) FROM walq_jobs GROUP BY state"))


def prune(rig, state, age, count):
    while rig.storage.prune(state, age, count):
        pass


def sweep(rig):
    mended, more = [], True
    while more:
        found, more = rig.storage.mend()
        mended += found
    return mended


@contextmanager
def metered(rig, *kinds):
    """Yields the rows changed and the hundreds of SQLite's instructions run, for each transaction of these kinds."""
    database, costs = rig.storage.database, []

    def meter(begin):
        @contextmanager
        def transaction(*arguments, **options):
            with begin(*arguments, **options) as session:
                connection, ticks = session.connection, []
                before = connection.total_changes
                connection.set_progress_handler(lambda: ticks.append(1), 100)
                yield session
                connection.set_progress_handler(None, 0)
                costs.append((connection.total_changes - before, len(ticks)))

        return transaction

    with pytest.MonkeyPatch.context() as patch:
        for kind in kinds:
            patch.setattr(database, kind, meter(getattr(database, kind)))
        yield costs


@pytest.mark.parametrize("parents", [1, 300])
@pytest.mark.parametrize("how", ["complete", "fail", "cancel", "delete", "expire", "retention"])
def test_no_transaction_grows_with_the_number_of_dependents(tmp_path, how, parents):
    def dearest(dependents):
        with opened(str(tmp_path / f"{dependents}.db")) as rig:
            ids = rig.add_many(parents, ttl=5)
            lenient = how in ("fail", "expire")
            rig.storage.insert([job(after=(ids[n % parents],), after_any=lenient) for n in range(dependents)])
            if how == "retention":
                rig.storage.cancel(ids)
                rig.tick(1)
                rig.storage.retry(ids)
                rig.report(rig.completed(rig.claim(parents)))
                rig.tick(1)
            with metered(rig, "write") as costs:
                if how in ("complete", "fail"):
                    end = State.FAILED if lenient else State.COMPLETED
                    rig.report(*(rig.outcome(parent, end) for parent in rig.claim(parents)))
                elif how == "retention":
                    prune(rig, State.COMPLETED, 0, None)
                elif how != "expire":
                    rig.storage.cancel(ids) if how == "cancel" else rig.storage.delete(ids, WAITING)
                rig.tick(9 if how == "expire" else 0)
            assert "blocked" not in states(rig)
            assert rows(rig, "SELECT * FROM walq_rechecks") == []
            assert bool(rows(rig, "SELECT 1 FROM walq_edges LIMIT 1")) == (how not in ("delete", "retention"))
            assert max(changed for changed, _ in costs) < 8 * STEP
            return max(ticks for _, ticks in costs)

    assert dearest(3 * MANY) < 1.5 * dearest(MANY)


def test_a_long_chain_is_cancelled_in_pieces(lite):
    first = lite.add()
    lite.storage.insert([job(after=(parent,)) for parent in range(first, first + 3000)])
    with metered(lite, "write") as costs:
        lite.storage.cancel([first])
    assert states(lite) == {"cancelled": 3001}
    assert max(changed for changed, _ in costs) < STEP


def half_told(rig):
    """A deleted parent whose dependents are being cancelled, as a caller's transaction or a crash leaves it."""
    parent = rig.add()
    children = rig.add_many(3 * STEP, after=(parent,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.storage._housekeeping, "finish_telling", lambda: None)
        rig.storage.delete([parent], WAITING)
    assert states(rig) == {"cancelled": STEP, "blocked": 2 * STEP}
    return children


def test_a_dependent_that_is_retried_while_its_deleted_parent_is_told_runs(rig):
    last = half_told(rig)[-1]
    assert (rig.storage.cancel([last]), rig.storage.retry([last])) == (1, 1)
    rig.tick(0)
    assert states(rig) == {"cancelled": 3 * STEP - 1, "pending": 1}


def test_a_few_dependents_do_not_wait_for_anothers_very_many(rig):
    parents = rig.add_many(2)
    rig.add_many(MANY, after=(parents[0],))
    few = rig.add(after=(parents[1],))
    rig.report(rig.completed(rig.claim(2)))
    rig.storage.advance()
    assert (rig.states(few), "blocked" in states(rig)) == (["pending"], True)


def test_a_copy_of_a_half_told_server_queue_tells_the_rest(postgres_url, tmp_path):
    with opened(postgres_url) as origin, closing(storage.open_storage(str(tmp_path / "copy.db"))) as target:
        half_told(origin)
        copy(origin.storage.database, target.database)
        assert [(count.state, count.jobs) for count in target.counts()] == [("cancelled", 3 * STEP)]


def test_a_callers_transaction_leaves_the_rest_to_the_keeper(lite):
    parent = lite.add()
    lite.add_many(3 * STEP, after=(parent,))
    with closing(sqlite3.connect(lite.storage.location)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        lite.storage.on(connection).cancel([parent])
        connection.commit()
    assert states(lite)["blocked"] == 2 * STEP
    lite.tick(0)
    assert states(lite) == {"cancelled": 3 * STEP + 1}


def test_a_step_through_a_mass_costs_the_same_beside_any_number_of_priorities_and_queues(lite):
    def cost(numbers):
        lite.storage.insert([job(delay=999, priority=n, queue=f"q{n}") for n in numbers])
        lite.add_many(len(numbers) + 3 * STEP, delay=1)
        lite.clock.now += 1
        with metered(lite, "read", "write") as costs:
            lite.storage.advance()
        assert sum(changed for changed, _ in costs) <= STEP
        return sum(ticks for _, ticks in costs)

    assert cost(range(1, 500)) * 1.5 > cost(range(500, 10_000))


def test_an_idle_look_costs_the_same_beside_ten_times_the_usual_size(lite):
    timetable, known = Timetable(lite.storage), KnownWorkers(lite.storage)

    def look():
        timetable.advance(), known.workers()
        for state in FINISHED:
            prune(lite, state, 9999, 9999)

    def cost(queues, schedules):
        lite.storage.insert([job(delay=9999, queue=f"q{n}") for n in queues])
        lite.storage.cancel(lite.storage.insert([job(queue=f"q{n}") for n in queues] * 2).ids)
        with lite.storage.database.write() as session:
            session.many(
                "INSERT INTO walq_schedules (name, rule, job, next_at, declared, boot) VALUES (?, '', '', ?, ?, 0)",
                [(f"s{n}", lite.clock.now + (n / 1e4 if n % 2 else 9999), n % 2) for n in schedules],
            )
        for _ in range(3):
            lite.clock.now += 65
            look()
        with metered(lite, "read", "write") as costs, pytest.MonkeyPatch.context() as patch:
            patch.setattr(lite.storage, "workers", lambda: pytest.fail("the workers' info was read"))
            look()
        assert not any(changed for changed, _ in costs)
        return sum(ticks + 1 for _, ticks in costs)

    for worker in range(2, 34):
        lite.storage.register(WorkerInfo(worker, 30, tasks=tuple(f"task{n}" for n in range(1000))), START, {})
    assert cost(range(2), range(2)) * 1.5 > cost(range(2, 2000), range(2, 10_000))


def test_an_overdue_schedule_fires_as_soon_as_a_worker_declares_it(rig):
    timetable = Timetable(rig.storage)
    record = Every("1h").record("hourly", job(), START, declared=True)
    rig.storage.save_schedule(record, START)
    rig.clock.now = record.next_at + 1
    assert (timetable.advance(), timetable.advance(), states(rig)) == (None, None, {})
    rig.storage.register(WorkerInfo(2, 30, schedules=("hourly",)), START, {})
    assert (timetable.advance(), states(rig)) == (record.next_at + 3600, {"pending": 1})
    rig.storage.update_worker(WorkerInfo(2, 30, retiring=True))
    rig.clock.now += 3600
    assert (timetable.advance(), states(rig)) == (None, {"pending": 1})


def parked(rig, **options):
    """A job of task b, in its park, which is open."""
    rig.storage.set_paused("task", "b", True)
    job_id = rig.add("b", priority=5, **options)
    assert rig.claim() == []
    rig.storage.set_paused("task", "b", False)
    rig.storage.groups(None, None, 1)  # Applies the arrivals.
    return job_id


@pytest.mark.parametrize(
    ("in_park", "group", "damage"),
    [
        (False, "g", "DELETE FROM walq_groups"),
        (False, "g", "UPDATE walq_groups SET priority = NULL"),
        (False, "g", "UPDATE walq_groups SET priority = 4 WHERE name = 'g'"),
        (True, "", "DELETE FROM walq_parks"),
        (True, "", "UPDATE walq_parks SET priority = 4"),
        (True, "g", "DELETE FROM walq_parks"),
        (True, "g", "DELETE FROM walq_groups WHERE park > 0"),
        (True, "g", "DELETE FROM walq_groups WHERE park = 0"),
    ],
)
def test_an_unreachable_job_is_found_and_mended(rig, in_park, group, damage):
    job_id = parked(rig, group=group) if in_park else rig.add("b", priority=5, group=group)
    assert rig.storage.breaches(9) == []
    rig.storage.groups(None, None, 1)
    assert run(rig, damage)
    assert rig.storage.breaches(9) == sweep(rig) == [Breach("unreachable", "default", group, "b", job_id)]
    assert (rig.storage.breaches(9), rig.drain()) == ([], [job_id])


@pytest.mark.parametrize(
    ("options", "damage", "breach"),
    [
        ({}, "UPDATE walq_groups SET is_full = 1 WHERE name = 'g'", Breach("full", "default", "g")),
        ({"ordered": 1}, "UPDATE walq_jobs SET park = -1, place = NULL", Breach("headless", "default", "g")),
    ],
)
def test_a_stuck_group_is_found_and_mended(rig, options, damage, breach):
    ids = rig.add_many(2, group="g", **options)
    rig.storage.groups(None, None, 1)
    run(rig, damage)
    assert rig.claim() == []
    assert rig.storage.breaches(9) == sweep(rig) == [breach]
    assert (rig.storage.breaches(9), rig.drain()) == ([], ids)


def test_a_park_that_missed_its_resume_is_found_and_opened(rig):
    rig.storage.set_paused("task", "b", True)
    job_id = rig.add("b")
    assert (rig.claim(), rig.claim(), rig.storage.breaches(9)) == ([], [], [])
    run(rig, "UPDATE walq_pauses SET name = 'another'")  # To delete it would fire the server's trigger.
    assert rig.claim() == []
    assert rig.storage.breaches(9) == sweep(rig) == [Breach("closed", "default", task="b")]
    assert (rig.storage.breaches(9), rig.drain()) == ([], [job_id])


def test_rows_without_jobs_are_dropped_quietly(rig):
    rig.storage.set_paused("task", "b", True)
    ids = rig.storage.insert([job("b", group=f"g{n}") for n in range(450)]).ids
    while rig.ask().unfinished:
        pass
    kept = rig.add("b", group="kept")
    assert rig.claim() == []
    rig.storage.cancel(ids)
    rig.storage.groups(None, None, 1)
    assert rig.storage.breaches(9) == sweep(rig) == sweep(rig) == []
    assert rows(rig, "SELECT DISTINCT name FROM walq_groups WHERE name <> ''") == [("kept",)]
    rig.storage.cancel([kept])
    assert sweep(rig) == sweep(rig) == []
    assert rows(rig, "SELECT name FROM walq_groups WHERE name <> '' UNION ALL SELECT task FROM walq_parks") == []


def test_a_sweep_reaches_every_page(rig):
    rig.storage.insert([job(group=f"g{n}", queue=f"q{n % 3}", ordered=n % 2) for n in range(900)] * 2)
    rig.storage.groups(None, None, 1)
    run(rig, "DELETE FROM walq_groups")
    run(rig, "UPDATE walq_jobs SET park = -1, place = NULL WHERE ordered = 1")
    assert (len(rig.storage.breaches(7)), len(rig.storage.breaches(9999)), len(sweep(rig))) == (7, 900, 900)
    assert (rig.storage.breaches(9), len(rig.drain(500))) == ([], 1800)


def test_a_sweep_of_a_sound_queue_writes_nothing_and_reads_no_backlog(lite):
    def cost(jobs):
        for options in ({}, {"group": "g"}, {"group": "o", "ordered": 1}):
            lite.add_many(jobs, **options)
        with metered(lite, "write") as writes, metered(lite, "read") as reads:
            assert sweep(lite) == []
        assert writes == []
        return sum(ticks + 1 for _, ticks in reads)

    assert cost(2) * 1.5 > cost(5000)
