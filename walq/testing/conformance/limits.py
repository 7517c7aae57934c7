"""What holds pending jobs back: group limits, rates and pauses."""

from typing import Any

import pytest

from ...base.units import Rate
from ...options import UNLIMITED
from ...storage.records import WAITING, Batch, GroupRecord, Report, State
from .rig import START, Rig, job

RATES = {"a": (Rate(3, 10.0), "shared")}


class LimitChecks:
    def test_a_group_limit_is_reached_and_never_passed_across_tasks(self, rig: Rig) -> None:
        ids = [rig.add(task, group="g", group_limit=2) for task in "abab"]
        assert (rig.claim(9), rig.claim(9)) == (ids[:2], [])
        assert rig.claim(9, report=Report([rig.completed(ids[:1])])) == [ids[2]]
        rig.fail(ids[1])
        assert rig.claim(9) == [ids[3]]

    def test_a_group_is_a_name_within_a_queue(self, rig: Rig) -> None:
        ids = [rig.add(queue=queue, group="g") for queue in "pq"]
        assert sorted(rig.claim() + rig.claim()) == ids

    def test_full_groups_hold_up_no_other(self, rig: Rig) -> None:
        for name in range(20):
            rig.add_many(2, group=f"full {name}", priority=1)
        assert len(rig.claim(20)) == 20
        ids = [rig.add(group="other"), rig.add()]
        assert sorted(rig.drain()) == ids

    def test_a_worker_hoards_no_slots_of_a_limited_group(self, rig: Rig) -> None:
        ids = rig.add_many(5, group="g", group_limit=4)
        assert rig.claim(9, width=1) == ids[:1]
        assert rig.claim(9, width=2) == ids[1:3]

    @pytest.mark.parametrize("last", [State.COMPLETED, State.FAILED, State.PENDING])
    def test_a_serial_claim_holds_one_slot_until_its_last_job_is_recorded(self, rig: Rig, last: State) -> None:
        ids = rig.add_many(9, group="g", group_limit=2)
        serial: dict[str, Any] = {"width": 1, "serial": True}
        assert [rig.claim(3, **serial) for _ in range(3)] == [ids[:3], ids[3:6], []]
        assert rig.storage.groups(None, None, 9) == [GroupRecord("default", "g", 2, 2, 3)]
        rig.complete(ids[0])
        rig.fail(ids[1])
        assert (rig.claim(9), rig.claim(3, **serial)) == ([], [])
        rig.report(rig.completed([ids[2]]) if last == State.COMPLETED else rig.outcome(ids[2], last))
        assert (rig.claim(9), rig.claim(9)) == ([ids[2 if last == State.PENDING else 6]], [])

    def test_each_job_of_a_serial_workers_batch_takes_a_slot(self, rig: Rig) -> None:
        ids = rig.add_many(5, "b", group="g", group_limit=2, batch=True)
        assert [rig.claim(serial=True, batches={"b": Batch(5, 0)}) for _ in range(2)] == [ids[:2], []]

    def test_the_latest_limit_wins_unless_it_is_overridden(self, rig: Rig) -> None:
        rig.add_many(9, group="g", group_limit=5)
        rig.add(group="g", group_limit=2)
        assert len(rig.claim(9)) == 2
        rig.storage.set_group_limit("default", "g", 4)
        rig.add(group="g", group_limit=5)
        assert len(rig.claim(9)) == 2
        rig.storage.set_group_limit("default", "g", 1)
        assert rig.claim(9) == []
        rig.storage.set_group_limit("default", "g", None)
        assert len(rig.claim(9)) == 1

    def test_the_latest_limit_outlasts_the_wait_of_the_job_that_gave_it(self, rig: Rig) -> None:
        rig.add_many(4, "a", group="g", group_limit=5)
        rig.add("b", group="g", group_limit=2, priority=1)
        assert (len(rig.claim(9)), rig.claim(9)) == (2, [])

    def test_groups_are_listed_running_first(self, rig: Rig) -> None:
        rig.add_many(3, group="z", group_limit=2)
        rig.claim(2)
        rig.add(), rig.add(group="a"), rig.add(queue="q", group="a", group_limit=UNLIMITED)
        busy, idle = GroupRecord("default", "z", 2, 2, 1), GroupRecord("default", "a", 1, 0, 1)
        assert rig.storage.groups("default", None, 9) == [busy, idle]
        assert rig.storage.groups(None, None, 1) == [busy]
        assert set(rig.storage.groups(None, "a", 9)) == {idle, GroupRecord("q", "a", UNLIMITED, 0, 1)}

    @pytest.mark.parametrize("how", ["completed", "cancelled", "deleted", "rescheduled", "expired", "debounced"])
    def test_an_empty_group_is_not_listed(self, rig: Rig, how: str) -> None:
        options: dict[str, Any] = {"group": "g", "ttl": 5, "unique": "u", "unique_while": "waiting"}
        ids = [rig.add(**options)]
        assert len(rig.storage.groups(None, None, 9)) == 1
        match how:
            case "completed":
                rig.drain()
            case "cancelled":
                rig.storage.cancel(ids)
            case "deleted":
                rig.storage.delete(ids, WAITING)
            case "rescheduled":
                rig.storage.reschedule(ids, START + 9)
            case "expired":
                rig.tick(5)
            case "debounced":
                rig.add(**options, debounce=True, delay=9)
        assert rig.storage.groups(None, None, 9) == []

    @pytest.mark.parametrize(
        "options", [{}, {"rate_key": "k"}, {"group": "g", "group_limit": UNLIMITED}], ids=["plain", "keyed", "grouped"]
    )
    def test_a_rate_holds_in_a_sliding_window(self, rig: Rig, options: dict[str, Any]) -> None:
        ids = rig.add_many(9, **options)
        assert rig.claim(1, rates=RATES) == ids[:1]
        rig.tick(6)
        assert rig.claim(9, rates=RATES) == ids[1:3]
        rig.storage.compact()
        spent = rig.ask(9, rates=RATES)
        assert (spent.jobs, spent.retry_at) == ([], START + 10)
        rig.tick(3.5)
        assert rig.claim(9, rates=RATES) == []
        rig.tick(0.5)
        assert rig.claim(9, rates=RATES) == ids[3:4]
        rig.tick(6)
        assert rig.claim(9, rates=RATES) == ids[4:6]

    def test_a_start_is_counted_from_the_latest_moment_it_may_happen(self, rig: Rig) -> None:
        rig.add_many(4)
        assert len(rig.claim(9, rates=RATES, start_within=1.0)) == 3
        rig.tick(10.5)
        assert rig.claim(9, rates=RATES) == []
        rig.tick(0.5)
        assert len(rig.claim(9, rates=RATES)) == 1

    @pytest.mark.parametrize("group", ["", "g"])
    @pytest.mark.parametrize("key", ["hot", ""], ids=["own key", "the task's key"])
    def test_a_spent_rate_key_holds_up_no_other(self, rig: Rig, key: str, group: str) -> None:
        where: dict[str, Any] = {"group": group, "group_limit": UNLIMITED}
        hot, cold = rig.add_many(30, rate_key=key, **where), rig.add_many(2, rate_key="cold", **where)
        unrated = rig.add("b", **where)
        # A claim may come back empty from finding a key spent, if it says to ask again at once.
        given = [job_id for _ in range(9) for job_id in rig.claim(rates=RATES)]
        assert given == [*hot[:3], *cold, unrated]

    def test_tasks_share_a_rate_key_and_retries_count(self, rig: Rig) -> None:
        rates = {"a": RATES["a"], "b": RATES["a"]}
        first = rig.add("a")
        rig.claim(rates=rates)
        rig.report(rig.outcome(first, State.PENDING))
        others = rig.add_many(3, "b")
        assert rig.drain(9, rates=rates) == [first, others[0]]

    def test_a_batch_spends_a_start_for_each_job(self, rig: Rig) -> None:
        ids = rig.add_many(6)
        claims = [rig.claim(rates=RATES, batches={"a": Batch(2, 0)}) for _ in range(3)]
        assert claims == [ids[:2], ids[2:3], []]

    @pytest.mark.parametrize("group", ["", "g"])
    def test_a_batch_that_waits_for_its_rate_holds_up_no_other_job(self, rig: Rig, group: str) -> None:
        asking: dict[str, Any] = {"rates": RATES, "batches": {"a": Batch(3, 0)}}
        where: dict[str, Any] = {"group": group, "group_limit": UNLIMITED}
        hot, cold = rig.add_many(40, batch=True, **where), rig.add(rate_key="cold", batch=True, **where)
        unrated = rig.add("b", **where)
        assert rig.drain(9, **asking) == [*hot[:3], cold, unrated]
        assert rig.ask(9, **asking).retry_at == START + 10
        rig.tick(10)
        assert rig.drain(9, **asking) == hot[3:6]

    def test_batch_jobs_that_come_one_by_one_keep_their_priorities_and_delays(self, rig: Rig) -> None:
        later = rig.add(batch=True, delay=5)
        low, other, high = rig.add(batch=True), rig.add(batch=True), rig.add(batch=True, priority=1)
        assert rig.storage.breaches(9) == []
        assert rig.drain(batches={"a": Batch(2, 0)}) == [high, low, other]
        rig.tick(5)
        assert rig.drain(batches={"a": Batch(2, 0)}) == [later]

    @pytest.mark.parametrize(("kind", "name"), [("queue", "q"), ("task", "b")])
    def test_a_pause_holds_its_jobs_and_no_others(self, rig: Rig, kind: str, name: str) -> None:
        held = [rig.add("b", queue="q", priority=2), rig.add("b", queue="q", priority=1, group="g")]
        free = rig.add(group="g")
        for _ in range(2):
            rig.storage.set_paused(kind, name, True)
        assert rig.storage.paused() == [(kind, name)]
        assert rig.drain(9) == [free]
        rig.storage.set_paused(kind, name, False)
        assert (rig.storage.paused(), rig.drain(9)) == ([], held)

    @pytest.mark.parametrize("group_limit", [1, UNLIMITED])
    @pytest.mark.parametrize("groups", [6, 60])
    def test_groups_keep_taking_turns_under_one_spent_rate(self, rig: Rig, groups: int, group_limit: int) -> None:
        names = [f"group {n}" for n in range(groups)]
        rig.storage.insert([job(group=name, group_limit=group_limit) for name in names for _ in range(3)])
        served: list[str] = []
        for _ in names:
            free = rig.add("b")
            given = rig.dig(9, rates=RATES)
            assert (len(given), free in given) == (4, True)
            served += [record.group for record in rig.storage.get(given) if record.group]
            rig.tick(10)
        assert [sorted(served[at : at + groups]) for at in range(0, 3 * groups, groups)] == [sorted(names)] * 3

    def test_more_paused_queues_than_a_claim_reads_hide_no_other(self, rig: Rig) -> None:
        queues = [f"paused {n:03}" for n in range(300)]
        held = rig.storage.insert([job(queue=queue) for queue in queues]).ids
        for queue in queues:
            rig.storage.set_paused("queue", queue, True)
        free = rig.add(queue="the last")
        assert rig.dig() == [free]
        for queue in (queues[0], queues[-1]):
            rig.storage.set_paused("queue", queue, False)
        assert sorted(rig.dig()) == [held[0], held[-1]]

    @pytest.mark.parametrize("group", ["", "g"])
    def test_more_spent_rate_keys_than_a_claim_reads_all_go_on(self, rig: Rig, group: str) -> None:
        rates, keys = {"a": (Rate(1, 10.0), "")}, [f"key {n:03}" for n in range(150)]
        rig.storage.insert([job(rate_key=key, group=group, group_limit=UNLIMITED) for key in keys * 3])
        for _ in range(3):
            assert sorted(record.rate_key for record in rig.storage.get(rig.dig(20, rates=rates))) == keys
            rig.tick(10)

    @pytest.mark.parametrize("group", ["", "g"])
    @pytest.mark.parametrize("reason", ["pause", "rate", "unknown task", "batch"])
    def test_jobs_that_a_claim_has_passed_over_still_expire(self, rig: Rig, reason: str, group: str) -> None:
        task = "c" if reason == "unknown task" else "a"
        rig.add_many(3)
        rig.drain(rates=RATES)
        ids = rig.add_many(3, task, group=group, ttl=5, batch=reason == "batch")
        kept = rig.add(task, group=group)
        rig.storage.set_paused("task", task, reason == "pause")
        batches = {"a": Batch(9, 60)} if reason == "batch" else {}
        assert rig.claim(9, rates=RATES if reason == "rate" else {}, batches=batches) == []
        rig.tick(5)
        assert rig.states(*ids) == ["expired"] * 3
        rig.tick(5)
        rig.storage.set_paused("task", task, False)
        assert rig.drain(9, costs={task: 0.0}) == [kept]
