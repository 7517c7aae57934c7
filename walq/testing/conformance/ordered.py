"""Ordered groups: strict order, the head's place, stopping, and what may join."""

from typing import Any

import pytest

from ...base.units import Rate
from ...errors import InvalidOption
from ...storage.records import (
    FINISHED,
    SKIPS_FAILED,
    STOPS_AT_FAILURE,
    Batch,
    GroupRecord,
    Report,
    State,
    WorkerInfo,
)
from .rig import START, WORKER, Rig, job
from .unique import DEBOUNCED

STRICT: dict[str, Any] = {"group": "g", "ordered": STOPS_AT_FAILURE}
LENIENT: dict[str, Any] = {"group": "g", "ordered": SKIPS_FAILED}
BOTH = pytest.mark.parametrize("ordered", [STRICT, LENIENT], ids=["stops", "skips"])
DEATHS = pytest.mark.parametrize("death", [State.FAILED, State.EXPIRED])


def _dead_head(rig: Rig, death: State, ordered: dict[str, Any]) -> list[int]:
    """A job that has failed or expired at the head of its group, and two behind it."""
    ids = [rig.add(**ordered, ttl=5), *rig.add_many(2, **ordered)]
    if death == State.FAILED:
        rig.fail(rig.claim()[0])
    else:
        rig.tick(5)
    assert rig.states(*ids) == [death, "pending", "pending"]
    return ids


class OrderedChecks:
    @BOTH
    @pytest.mark.parametrize("serial", [False, True])
    def test_ordered_jobs_go_one_by_one_whatever_their_priority_task_or_due_time(
        self, rig: Rig, ordered: dict[str, Any], serial: bool
    ) -> None:
        jobs = [job("ab"[n % 2], priority=n * 5 % 7, run_at=START - n, **ordered) for n in range(12)]
        ids = [*rig.storage.insert(jobs[:6]).ids, *(rig.storage.insert([one]).ids[0] for one in jobs[6:])]
        rig.storage.set_group_limit("default", "g", 5)
        report = Report()
        for job_id in ids:
            assert (rig.claim(9, serial=serial, report=report), rig.claim(9, serial=serial)) == ([job_id], [])
            report = Report([rig.completed([job_id])])

    def test_ordered_groups_run_side_by_side(self, rig: Rig) -> None:
        places = [("p", "g"), ("p", "h"), ("q", "g")]
        lines = [rig.add_many(2, queue=queue, group=name, ordered=STOPS_AT_FAILURE) for queue, name in places]
        for ids in zip(*lines, strict=True):
            assert sorted(rig.claim(9)) == list(ids)
            rig.complete(*ids)

    @BOTH
    @pytest.mark.parametrize("wait", ["delay", "reschedule", "backoff", "snooze", "parent", "pause", "rate"])
    def test_a_waiting_head_keeps_its_place(self, rig: Rig, ordered: dict[str, Any], wait: str) -> None:
        rates = {"a": (Rate(1, 10.0), "shared")} if wait == "rate" else {}
        earlier = rig.add()
        assert rig.claim(rates=rates) == [earlier]
        head = rig.add(**ordered, delay=10 * (wait == "delay"), after=(earlier,) * (wait == "parent"))
        behind = rig.add_many(2, "b", **ordered, priority=9)
        match wait:
            case "reschedule":
                rig.storage.reschedule([head], START + 10)
            case "backoff" | "snooze":
                assert rig.claim(9) == [head]
                rig.report(rig.outcome(head, State.SCHEDULED, due=START + 10, attempted=wait == "backoff"))
            case "pause":
                rig.storage.set_paused("task", "a", True)
        free = rig.add("b")
        assert rig.drain(9, rates=rates) == [free]
        rig.tick(9)
        assert rig.claim(9, rates=rates) == []
        rig.tick(1)
        rig.complete(earlier)
        rig.storage.set_paused("task", "a", False)
        assert rig.drain(9, rates=rates) == [head, *behind]

    @BOTH
    @pytest.mark.parametrize("how", ["handed back", "abandoned", "evicted", "crashed"])
    def test_a_head_that_comes_back_keeps_its_place(self, rig: Rig, ordered: dict[str, Any], how: str) -> None:
        head, behind = rig.add(**ordered), rig.add("b", **ordered, priority=9)
        assert rig.claim(9) == [head]
        match how:
            case "handed back":
                rig.hand_back(head)
            case "abandoned":
                rig.ask(costs={}, report=Report(abandoned=[rig.tokens[head]]))
            case "evicted":
                rig.storage.evict(WORKER, None, [], True)
                rig.storage.register(WorkerInfo(WORKER, lease=30), START, {})
            case "crashed":
                rig.report(rig.outcome(head, State.PENDING, attempted=False, crashed=True, suspect=True))
        assert rig.drain(9) == [head, behind]

    def test_a_head_is_not_passed_by_a_worker_that_cannot_run_it(self, rig: Rig) -> None:
        head, behind = rig.add("c", **STRICT), rig.add("a", **STRICT)
        assert rig.drain(9) == []
        assert rig.drain(9, costs={"c": 0.0}) == [head]
        assert rig.drain(9) == [behind]

    def test_a_cancelled_head_holds_its_group_until_it_has_stopped_running(self, rig: Rig) -> None:
        head, behind = rig.add_many(2, **STRICT)
        rig.claim()
        rig.storage.cancel([head])
        assert rig.claim(9) == []
        rig.fail(head)
        assert (rig.states(head), rig.drain(9)) == (["cancelled"], [behind])

    @DEATHS
    @pytest.mark.parametrize("cure", ["retry", "cancel", "delete"])
    def test_a_dead_head_stops_its_group_until_it_is_dealt_with(self, rig: Rig, death: State, cure: str) -> None:
        head, *behind = _dead_head(rig, death, STRICT)
        behind.append(rig.add(**STRICT, priority=9))
        other = rig.add(group="other", ordered=STOPS_AT_FAILURE)
        rig.storage.compact()
        assert rig.drain(9) == [other]
        assert rig.storage.groups(None, None, 9) == [GroupRecord("default", "g", 1, 0, 3, head, True)]
        match cure:
            case "retry":
                rig.storage.retry([head])
                behind.insert(0, head)
            case "cancel":
                rig.storage.cancel([head])
            case "delete":
                rig.storage.delete([head], FINISHED)
        assert rig.storage.groups(None, None, 9) == [GroupRecord("default", "g", 1, 0, len(behind), behind[0])]
        assert rig.drain(9) == behind

    def test_a_job_that_expired_behind_the_head_stops_the_group_in_its_turn(self, rig: Rig) -> None:
        head, late, last = rig.add(**STRICT), rig.add(**STRICT, ttl=5), rig.add(**STRICT)
        rig.tick(5)
        assert (rig.states(late), rig.storage.groups(None, "g", 1)[0].stopped) == (["expired"], False)
        assert rig.drain(9) == [head]
        assert rig.storage.groups(None, "g", 1) == [GroupRecord("default", "g", 1, 0, 1, late, True)]
        rig.storage.retry([late])
        assert rig.drain(9) == [late, last]

    @DEATHS
    def test_a_group_that_skips_failures_goes_on_and_a_retry_joins_the_back(self, rig: Rig, death: State) -> None:
        dead, *behind = _dead_head(rig, death, LENIENT)
        assert rig.storage.groups(None, None, 9) == [GroupRecord("default", "g", 1, 0, 2, behind[0])]
        rig.storage.retry([dead])
        later = rig.add(**LENIENT)
        assert rig.drain(9) == [*behind, dead, later]

    def test_a_cancelled_job_that_is_retried_joins_the_back(self, rig: Rig) -> None:
        first, second, *rest = rig.add_many(4, **STRICT)
        rig.storage.cancel([first, second])
        rig.storage.retry([second, first])
        assert rig.drain(9) == [*rest, first, second]

    def test_a_dependent_follows_its_retried_parent_to_the_back(self, rig: Rig) -> None:
        parent = rig.add(**LENIENT)
        child, last = rig.add(**LENIENT, after=(parent,)), rig.add(**LENIENT)
        rig.fail(rig.claim()[0])
        assert rig.claim(9) == []
        rig.storage.retry([parent])
        assert rig.drain(9) == [last, parent, child]

    def test_each_job_says_whether_its_own_failure_stops_the_group(self, rig: Rig) -> None:
        lenient, strict, _ = rig.add(**LENIENT), rig.add(**STRICT), rig.add(**LENIENT)
        for job_id in (lenient, strict):
            assert rig.claim(9) == [job_id]
            rig.fail(job_id)
        assert rig.claim(9) == []

    @pytest.mark.parametrize("ordered_first", [True, False], ids=["into ordered", "into unordered"])
    @pytest.mark.parametrize("state", ["pending", "scheduled", "blocked", "running", "parked"])
    def test_mixing_is_refused_while_the_group_has_an_unfinished_job(
        self, rig: Rig, ordered_first: bool, state: str
    ) -> None:
        present, joining = (STRICT, {"group": "g"}) if ordered_first else ({"group": "g"}, STRICT)
        parent = rig.add(queue="elsewhere", delay=99)
        first = rig.add(**present, delay=9 * (state == "scheduled"), after=(parent,) * (state == "blocked"))
        if state in ("running", "parked"):
            rig.storage.set_paused("task", "a", state == "parked")
            rig.claim(9)
        assert rig.states(first) == [state.replace("parked", "pending")]
        before = rig.storage.counts()
        with pytest.raises(InvalidOption, match="group 'g'"):
            rig.storage.insert([job(), job("b", **joining)])
        assert rig.storage.counts() == before
        rig.add("b", **joining, queue="q")
        if state == "running":
            rig.complete(first)
        rig.storage.cancel([first])
        assert rig.add("b", **joining) in rig.drain(9)

    def test_mixing_is_refused_within_one_insert_and_by_a_stopped_group(self, rig: Rig) -> None:
        with pytest.raises(InvalidOption, match="group 'g'"):
            rig.storage.insert([job(**STRICT), job(group="g")])
        assert rig.storage.counts() == []
        rig.ended(State.FAILED, **STRICT)
        with pytest.raises(InvalidOption, match="group 'g'"):
            rig.add(group="g")

    def test_a_job_refused_for_mixing_leaves_no_receipt(self, rig: Rig) -> None:
        first = rig.add(**STRICT)
        with pytest.raises(InvalidOption):
            rig.storage.insert_once({"receipt": job(group="g")})
        assert rig.drain() == [first]
        assert len(rig.storage.insert_once({"receipt": job(group="g")}).ids) == 1

    @pytest.mark.parametrize("scope", ["unfinished", "waiting", "kept"])
    def test_a_duplicate_takes_no_place_in_an_ordered_group(self, rig: Rig, scope: str) -> None:
        ids = [rig.add(**STRICT, unique=key, unique_while=scope) for key in "uvw"]
        assert [rig.add(**STRICT, unique=key, unique_while=scope) for key in "vu"] == [ids[1], ids[0]]
        assert rig.drain(9) == ids

    @pytest.mark.parametrize("ahead", [0, 1], ids=["the head", "behind the head"])
    def test_a_debounced_job_keeps_its_place_in_an_ordered_group(self, rig: Rig, ahead: int) -> None:
        before = [rig.add(**STRICT) for _ in range(ahead)]
        debounced, last = rig.add(**STRICT, **DEBOUNCED, delay=5), rig.add(**STRICT)
        rig.tick(5)
        assert rig.add(**STRICT, **DEBOUNCED, delay=5, args='{"n":2}') == debounced
        assert rig.drain(9) == before
        rig.tick(5)
        assert (rig.drain(9), rig.get(debounced).args) == ([debounced, last], '{"n":2}')

    def test_a_job_debounced_into_another_ordered_group_joins_its_back(self, rig: Rig) -> None:
        moved, left = rig.add(**STRICT, **DEBOUNCED), rig.add(**STRICT)
        there = rig.add(group="h", ordered=STOPS_AT_FAILURE)
        assert rig.add(group="h", ordered=STOPS_AT_FAILURE, **DEBOUNCED) == moved
        assert sorted(rig.claim(9)) == [left, there]
        rig.complete(there)
        assert rig.claim(9) == [moved]

    @pytest.mark.parametrize("known", [True, False], ids=["placed as batch jobs", "placed as plain jobs"])
    def test_a_batch_takes_only_the_heads_of_ordered_groups(self, rig: Rig, known: bool) -> None:
        batches = {"b": Batch(size=3, wait=10)}
        x, y, z = (rig.add_many(3, "b", group=name, ordered=STOPS_AT_FAILURE, batch=known) for name in "xyz")
        assert sorted(rig.claim(batches=batches)) == [x[0], y[0], z[0]]
        rig.complete(x[0], y[0])
        rig.fail(z[0])
        early = rig.ask(batches=batches)
        assert (early.jobs, early.retry_at) == ([], START + 10)
        rig.tick(10)
        for ids in zip(x[1:], y[1:], strict=True):
            assert sorted(rig.claim(batches=batches)) == list(ids)
            rig.complete(*ids)
        assert rig.claim(batches=batches) == []

    def test_ordered_groups_are_listed_with_their_heads_and_the_stopped_first(self, rig: Rig) -> None:
        stopped = rig.ended(State.FAILED, group="z", ordered=STOPS_AT_FAILURE)
        rig.ended(State.FAILED, group="skipped", ordered=SKIPS_FAILED)
        running, _ = rig.add_many(2, group="y", ordered=SKIPS_FAILED)
        rig.claim()
        rig.storage.set_group_limit("default", "y", 5)
        delayed = rig.add(group="b", ordered=STOPS_AT_FAILURE, delay=9)
        rig.add_many(2, group="b", ordered=STOPS_AT_FAILURE)
        alone = rig.add(queue="q", group="a", ordered=STOPS_AT_FAILURE, delay=9)
        groups = [
            GroupRecord("default", "z", 1, 0, 0, stopped, True),
            GroupRecord("default", "y", 1, 1, 1, running),
            GroupRecord("default", "b", 1, 0, 2, delayed),
            GroupRecord("q", "a", 1, 0, 0, alone),
        ]
        assert [rig.storage.groups(None, None, limit) for limit in (1, 2, 3, 9)] == [groups[:n] for n in (1, 2, 3, 4)]
        assert [rig.storage.groups(group.queue, group.name, 1)[0] for group in groups] == groups
