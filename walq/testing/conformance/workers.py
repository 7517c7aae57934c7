"""Leases, the catalog, a handler's transaction, and wake-ups."""

import select
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from ...errors import LeaseLost
from ...storage import KEEPER, Listener
from ...storage.protocol import QUIET
from ...storage.records import Failure, Held, Notice, ScheduleRecord, State, WorkerInfo, WorkerRecord
from .rig import START, TIMEOUT, WORKER, Rig, job


def _record(rig: Rig, worker: int = WORKER) -> WorkerRecord:
    (record,) = [record for record in rig.storage.workers() if record.info.id == worker]
    return record


def _hears(listener: Listener) -> bool:
    """The descriptor may first become readable for another queue's notification."""
    deadline = time.monotonic() + TIMEOUT
    while (left := deadline - time.monotonic()) > 0 and select.select([listener], [], [], left)[0]:
        if listener.clear():
            return True
    return False


class WorkerChecks:
    def test_a_worker_is_listed_as_it_was_last_described(self, rig: Rig) -> None:
        info = WorkerInfo(2**60, 5.0, host="h", pid=7, queues=("q",), tasks=("a",))
        rig.storage.register(info, START, {})
        assert (_record(rig, info.id).info, _record(rig, info.id).seen_at) == (info, START)
        retiring = replace(info, retiring=True, unmet=("network",))
        rig.storage.update_worker(retiring)
        rig.storage.update_worker(WorkerInfo(3, 5.0))
        assert {record.info for record in rig.storage.workers()} == {WorkerInfo(WORKER, 30), retiring}

    def test_heartbeats_and_claims_renew_a_lease(self, rig: Rig) -> None:
        rig.storage.register(WorkerInfo(2, 5.0), START, {})
        first, bystander = _record(rig), _record(rig, 2)
        rig.clock.now += 1
        rig.storage.heartbeat([WORKER, 99], 1234, TIMEOUT)
        second = _record(rig)
        rig.clock.now += 1
        rig.add(), rig.claim()
        third = _record(rig)
        assert first.beat < second.beat < third.beat
        assert (second.seen_at, second.keeper_pid, third.seen_at) == (START + 1, 1234, START + 2)
        assert set(rig.storage.workers()) == {third, bystander}

    def test_a_heartbeat_replaces_the_trouble(self, rig: Rig) -> None:
        for trouble in ("one\ntwo", ""):
            rig.storage.heartbeat([WORKER], 1234, TIMEOUT, trouble)
            assert _record(rig).trouble == trouble

    def test_how_strongly_a_job_is_suspected_is_kept(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.claim()
        rig.report(rig.outcome(job_id, State.PENDING, attempted=False, suspect=3))
        assert (rig.get(job_id).suspect, rig.claim(suspects="skip")) == (True, [])
        assert [claimed.suspect for claimed in rig.ask(1).jobs] == [3]
        assert [held.suspect for held in rig.storage.held(WORKER)] == [3]

    def test_the_latest_boot_decides_the_catalog(self, rig: Rig) -> None:
        rig.storage.register(WorkerInfo(2, 5.0), START - 5, {"a": '"old"', "b": '"old"'})
        rig.storage.register(WorkerInfo(3, 5.0), START, {"a": '"new"'})
        rig.storage.register(WorkerInfo(4, 5.0), START - 5, {"a": '"old"', "c": '"old"'})
        assert rig.storage.catalog() == {"a": '"new"', "b": '"old"', "c": '"old"'}

    def test_held_lists_one_workers_jobs(self, rig: Rig) -> None:
        rig.storage.register(WorkerInfo(2, 5.0), START, {})
        mine, _ = rig.add_many(2, meta='{"m":1}')
        rig.claim(), rig.claim(worker=2)
        rig.storage.cancel([mine])
        assert rig.storage.held(WORKER) == [
            Held(mine, rig.tokens[mine], "default", "a", 0, 0, False, True, START, '{"m":1}')
        ]

    def test_eviction_records_outcomes_and_hands_back_the_rest(self, rig: Rig) -> None:
        rig.storage.register(WorkerInfo(2, 5.0), START, {})
        ids = done, crashed, unstarted, _ = rig.add_many(4, group="g", group_limit=4)
        rig.claim(3, worker=2), rig.claim()
        outcomes = [
            rig.outcome(done, State.COMPLETED, result="1"),
            rig.outcome(crashed, State.FAILED, attempted=False, crashed=True),
        ]
        recorded = rig.storage.evict(2, None, outcomes, lost=True)
        assert recorded == {done: State.COMPLETED, crashed: State.FAILED, unstarted: State.PENDING}
        assert rig.states(*ids) == ["completed", "failed", "pending", "running"]
        assert [(r.attempts, r.crashes) for r in rig.storage.get(ids[:3])] == [(1, 0), (0, 1), (0, 0)]
        assert rig.storage.evict(2, None, outcomes, lost=True) == {}
        assert sum(t.runs for t in rig.storage.run_stats(0, 60) if t.outcome == "worker_lost") == 1
        refused = rig.ask(worker=2)
        assert (refused.evicted, refused.jobs, rig.storage.held(2)) == (True, [], [])
        assert rig.claim() == [unstarted]

    def test_failures_and_expiries_that_no_worker_saw_are_each_told_once(self, rig: Rig) -> None:
        seen, dead, retried, _ = rig.add_many(4)
        rig.claim(4)
        rig.fail(seen)
        rig.storage.cancel([rig.add()])
        assert not rig.storage.has_notices()
        failure = Failure(START, 2, "timeout", "too slow")
        outcomes = [
            rig.outcome(dead, State.FAILED, failure=failure),
            rig.outcome(retried, State.SCHEDULED, failure=failure, due=START + 30),
        ]
        for _ in range(2):
            rig.storage.evict(WORKER, None, outcomes, lost=True)
        late = rig.add(ttl=5, queue="q")
        rig.tick(5)
        assert rig.storage.has_notices()
        assert rig.storage.take_notices(["a"], TIMEOUT) == [
            Notice(dead, "a", "default", State.FAILED, 2, "too slow"),
            Notice(retried, "a", "default", State.SCHEDULED, 2, "too slow", 30),
            Notice(late, "a", "q", State.EXPIRED),
        ]
        assert (rig.storage.has_notices(), rig.storage.take_notices(["a"], TIMEOUT)) == (False, [])

    def test_a_notice_waits_a_while_for_a_worker_that_knows_its_task(self, rig: Rig) -> None:
        published, unknown = rig.add("b", ttl=1), rig.add("nobody's", ttl=1)
        for seconds, expected in [(1, [unknown]), (59, []), (1, [published])]:
            rig.tick(seconds)
            assert [notice.job for notice in rig.storage.take_notices(["a"], TIMEOUT)] == expected

    def test_a_worker_that_has_shown_life_since_is_not_evicted(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.claim()
        seen = _record(rig).beat
        rig.storage.heartbeat([WORKER], 1, TIMEOUT)
        assert rig.storage.evict(WORKER, seen, [rig.outcome(job_id, State.FAILED)], lost=True) is None
        assert rig.states(job_id) == ["running"]
        assert rig.storage.evict(WORKER, _record(rig).beat, [], lost=False) == {job_id: State.PENDING}
        assert (rig.storage.workers(), rig.storage.run_stats(0, 60)) == ([], [])

    @pytest.mark.parametrize("later", ["failure", "eviction", "cancel"])
    def test_a_committed_transaction_completes_the_job_whatever_follows(self, rig: Rig, later: str) -> None:
        job_id = rig.add()
        rig.claim()
        with rig.storage.transaction(job_id, rig.tokens[job_id]) as connection:
            (follower,) = rig.storage.on(connection).insert([job()]).ids
        if later == "cancel":
            rig.storage.cancel([job_id])
        if later == "eviction":
            rig.storage.evict(WORKER, None, [], lost=True)
        else:
            rig.fail(job_id)
        assert rig.states(job_id, follower) == ["completed", "pending"]

    def test_a_transaction_that_raises_leaves_nothing(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.claim()
        with pytest.raises(ZeroDivisionError), rig.storage.transaction(job_id, rig.tokens[job_id]) as connection:
            borrowed = rig.storage.on(connection)
            assert len(borrowed.get(borrowed.insert([job(group="g")]).ids)) == 1
            borrowed.close()
            raise ZeroDivisionError
        rig.fail(job_id)
        assert [(count.state, count.jobs) for count in rig.storage.counts()] == [(State.FAILED, 1)]

    def test_a_transaction_with_a_stale_token_is_rolled_back(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.hand_back(*rig.claim())
        stale = rig.tokens[job_id]
        rig.claim()
        with pytest.raises(LeaseLost), rig.storage.transaction(job_id, stale) as connection:
            rig.storage.on(connection).insert([job()])
        rig.fail(job_id)
        assert [(count.state, count.jobs) for count in rig.storage.counts()] == [(State.FAILED, 1)]

    @pytest.mark.parametrize(("queues", "notified"), [([], "q"), (["q"], "q"), (["p", "q"], "q"), ([KEEPER], KEEPER)])
    def test_a_notification_is_heard_until_it_is_cleared(self, rig: Rig, queues: list[str], notified: str) -> None:
        with closing(rig.storage.listen(queues)) as listener:
            listener.clear()
            time.sleep(QUIET)
            rig.add(queue="q", delay=5 if notified == KEEPER else 0)
            assert _hears(listener)
            assert not listener.clear()

    def test_new_work_notifies(self, rig: Rig) -> None:
        with closing(rig.storage.listen(["q"])) as worker, closing(rig.storage.listen([KEEPER])) as keeper:
            time.sleep(QUIET)
            worker.clear(), keeper.clear()
            rig.add(queue="q", delay=5)
            assert _hears(keeper)
            rig.tick(5)
            assert _hears(worker)
            time.sleep(QUIET)  # Within it, a remote storage may leave the notification out.
            rig.add(queue="q")
            assert _hears(worker)

    def test_moving_a_schedule_earlier_notifies_the_keepers(self, rig: Rig) -> None:
        rig.storage.save_schedule(seen := ScheduleRecord("s", "{}", "{}", START + 60), START)
        with closing(rig.storage.listen([KEEPER])) as keeper:
            time.sleep(QUIET)
            keeper.clear()
            rig.storage.fire(seen, START + 1, [], 0)
            assert _hears(keeper)

    def test_changed_never_misses_a_commit_on_a_lent_connection(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.claim()
        rig.storage.changed()
        with rig.storage.transaction(job_id, rig.tokens[job_id]) as connection:
            rig.storage.on(connection).insert([job()])
        assert rig.storage.changed()
