"""What keepers do: due times, ttl, retention, tallies and schedules."""

from collections import Counter

import pytest
from msgspec.structs import replace

from ...errors import InvalidOption
from ...storage.records import DURATIONS, FINISHED, Outcome, ScheduleRecord, State, Tally
from .rig import START, Rig, job

SCHEDULE = ScheduleRecord("nightly", '{"every":60}', '{"task":"a"}', START + 60, declared=True)


def _prune(rig: Rig, state: State, age: float | None, count: int | None) -> None:
    while rig.storage.prune(state, age, count):
        pass


def _runs(rig: Rig) -> Counter[str]:
    runs: Counter[str] = Counter()
    for tally in rig.storage.tallies(0, 3600):
        runs[tally.outcome] += tally.runs
    return runs


class HousekeepingChecks:
    def test_advance_says_when_there_is_more_to_do(self, rig: Rig) -> None:
        assert rig.storage.advance() is None
        job_id = rig.add(delay=5, ttl=3)
        rig.add(queue="q", run_at=START + 20)
        for now, state, next_time in [
            (4.5, "scheduled", 5),
            (5, "pending", 8),
            (7.5, "pending", 8),
            (8, "expired", 20),
        ]:
            rig.clock.now = START + now
            assert (rig.storage.advance(), rig.states(job_id)) == (START + next_time, [state])
        assert (rig.get(job_id).finished_at, rig.claim()) == (START + 8, [])

    def test_a_job_that_has_started_never_expires(self, rig: Rig) -> None:
        running, retried, unstarted = rig.add_many(3, ttl=5)
        rig.claim(3)
        rig.report(rig.outcome(retried, State.PENDING))
        rig.hand_back(unstarted)
        rig.tick(60)
        assert rig.states(running, retried, unstarted) == ["running", "pending", "expired"]

    def test_a_backlog_falls_due_expires_and_is_pruned_in_full(self, rig: Rig) -> None:
        rig.add_many(2500, delay=1, ttl=1)
        for state in (State.PENDING, State.EXPIRED):
            rig.tick(1)
            assert [(count.state, count.jobs) for count in rig.storage.counts()] == [(state, 2500)]
        _prune(rig, State.EXPIRED, None, 7)
        assert [count.jobs for count in rig.storage.counts()] == [7]

    @pytest.mark.parametrize("state", FINISHED)
    def test_pruning_by_age_takes_one_state(self, rig: Rig, state: State) -> None:
        old = [rig.ended(each) for each in FINISHED]
        young = rig.add()
        rig.tick(100)
        rig.claim()
        rig.report(rig.outcome(young, state))
        _prune(rig, state, None, None)
        assert "gone" not in rig.states(*old, young)
        _prune(rig, state, 50, None)
        assert rig.states(*old, young) == ["gone" if each == state else each for each in FINISHED] + [state]

    def test_pruning_by_count_keeps_each_queues_latest_to_finish(self, rig: Rig) -> None:
        elsewhere = rig.ended(State.COMPLETED, queue="q")
        ids = rig.add_many(4)
        for job_id in reversed(rig.claim(4)):
            rig.tick(1)
            rig.complete(job_id)
        _prune(rig, State.COMPLETED, 999, 2)
        assert rig.states(elsewhere, *ids) == ["completed"] * 3 + ["gone"] * 2

    def test_pruning_spares_a_job_that_ended_again_between_two_steps(self, rig: Rig) -> None:
        ids = rig.add_many(2500)
        rig.storage.cancel(ids)
        rig.tick(100)
        rig.storage.prune(State.CANCELLED, 50, None)
        revived = rig.storage.retry(ids[-1:])
        rig.storage.cancel(ids[-1:])
        _prune(rig, State.CANCELLED, 50, None)
        assert len(rig.storage.get(ids)) == revived

    def test_tallies_count_each_way_a_run_ends_and_never_fall(self, rig: Rig) -> None:
        ids = rig.add_many(10)
        rig.claim(10)
        rig.report(
            rig.streak(ids[:5]),
            rig.outcome(ids[5], State.FAILED),
            rig.outcome(ids[6], State.SCHEDULED, due=START + 99),
            rig.outcome(ids[7], State.SCHEDULED, due=START + 99, attempted=False),
            rig.outcome(ids[8], State.PENDING, attempted=False, crashed=True),
            Outcome(ids[9], rig.tokens[ids[9]], State.PENDING),
        )
        rig.storage.cancel([rig.add()])
        rig.add(ttl=1)
        rig.tick(61)
        expected = Counter(completed=5, failed=1, retried=1, snoozed=1, crashed=1, cancelled=1, expired=1)
        assert _runs(rig) == expected
        rig.storage.delete(ids, FINISHED)
        for hours in (3, 30, 30):
            rig.clock.now += hours * 3600
            rig.storage.compact()
            assert _runs(rig) == expected

    def test_tallies_are_summed_by_period_with_their_durations(self, rig: Rig) -> None:
        for _ in range(2):
            job_id = rig.add(queue="q")
            rig.claim()
            rig.clock.now += 5
            rig.report(rig.outcome(job_id, State.COMPLETED, started=rig.clock.now - 2))
            rig.clock.now += 55
        one = Tally(int(START), "q", "a", "completed", DURATIONS.index(2.5), 1, 2.0, 3.0)
        assert rig.storage.tallies(START, 60) == [one, replace(one, at=one.at + 60)]
        assert rig.storage.tallies(START + 60, 60) == [replace(one, at=one.at + 60)]
        assert rig.storage.tallies(START, 3600) == [replace(one, runs=2, ran=4.0, waited=6.0)]

    def test_only_a_changed_rule_moves_the_next_time(self, rig: Rig) -> None:
        rig.storage.save_schedule(SCHEDULE, START)
        assert rig.storage.schedules() == [SCHEDULE]
        rig.storage.save_schedule(replace(SCHEDULE, job="{}", next_at=START + 99), START)
        assert rig.storage.schedules() == [replace(SCHEDULE, job="{}")]
        changed = replace(SCHEDULE, rule='{"every":5}', next_at=START + 5)
        rig.storage.save_schedule(changed, START + 1)
        rig.storage.save_schedule(SCHEDULE, START)
        assert rig.storage.schedules() == [changed]
        assert [rig.storage.delete_schedule(SCHEDULE.name) for _ in range(2)] == [True, False]
        assert rig.storage.schedules() == []

    def test_a_schedule_fires_once_as_seen(self, rig: Rig) -> None:
        rig.storage.save_schedule(SCHEDULE, START)
        rig.tick(61)
        jobs = [job(run_at=SCHEDULE.next_at)]
        assert rig.storage.fire(replace(SCHEDULE, rule="{}"), START + 120, jobs, 0) is None
        inserted = rig.storage.fire(SCHEDULE, START + 120, jobs, 2)
        assert inserted is not None
        assert rig.storage.fire(SCHEDULE, START + 120, jobs, 2) is None
        fired = replace(SCHEDULE, next_at=START + 120, last_at=START + 60, last_job=inserted.ids[0], skipped=2)
        assert rig.storage.schedules() == [fired]
        assert rig.storage.fire(fired, START + 180, [], 1) is not None
        assert rig.storage.schedules() == [replace(fired, next_at=START + 180, skipped=3)]
        assert rig.drain() == list(inserted.ids)

    def test_a_schedule_whose_job_is_refused_does_not_advance(self, rig: Rig) -> None:
        rig.storage.save_schedule(SCHEDULE, START)
        with pytest.raises(InvalidOption):
            rig.storage.fire(SCHEDULE, START + 120, [job(after=(987654321,))], 0)
        assert (rig.storage.schedules(), rig.storage.counts()) == ([SCHEDULE], [])
