"""What a claim is given, in what order, and how it ends."""

from typing import Any

import pytest

from ...options import UNLIMITED
from ...storage.records import Batch, Failure, Outcome, Report, State, WorkerInfo
from .rig import START, TIMEOUT, WORKER, Rig, job

SIZES = pytest.mark.parametrize("limit", [1, 3, 50])


class ClaimChecks:
    @SIZES
    @pytest.mark.parametrize("kind", ["plain", "one group", "rate keys"])
    def test_order_is_priority_then_due_time_then_enqueue(self, rig: Rig, limit: int, kind: str) -> None:
        jobs = [
            job(
                "ab"[n % 2],
                priority=n % 3 - 1,
                run_at=START - n * 7 % 5,
                group="g" if kind == "one group" else "",
                group_limit=UNLIMITED,
                rate_key="k" * (n % 7) if kind == "rate keys" else "",
            )
            for n in range(40)
        ]
        ids = rig.storage.insert(jobs).ids
        places = [(-j.placement.priority, j.placement.run_at, job_id) for j, job_id in zip(jobs, ids, strict=True)]
        assert rig.drain(limit) == [job_id for *_, job_id in sorted(places)]

    @SIZES
    @pytest.mark.parametrize("group", ["", "g"])
    def test_a_long_run_of_one_rate_key_keeps_its_place(self, rig: Rig, limit: int, group: str) -> None:
        keys = ["long"] * 30 + [f"short {n}" for n in range(6)] + ["", "long"]
        ids = rig.storage.insert([job(rate_key=key, group=group, group_limit=UNLIMITED) for key in keys]).ids
        assert rig.drain(limit) == list(ids)

    @SIZES
    @pytest.mark.parametrize("group_limit", [1, UNLIMITED])
    def test_groups_take_turns_and_the_ungrouped_are_one(self, rig: Rig, limit: int, group_limit: int) -> None:
        ids = [i for name in ("x", "", "y") for i in rig.add_many(6, group=name, group_limit=group_limit)]
        served = [rig.get(job_id).group for job_id in rig.drain(limit, width=1)]
        assert len(served) == len(ids)
        assert all(sorted(served[at : at + 3]) == ["", "x", "y"] for at in range(0, len(ids), 3))

    @SIZES
    def test_priority_comes_before_turns(self, rig: Rig, limit: int) -> None:
        rig.add_many(2), rig.add_many(2, group="low", group_limit=UNLIMITED)
        rig.add(group="high", group_limit=UNLIMITED, priority=-1)
        urgent = rig.add_many(4, group="high", group_limit=UNLIMITED, priority=1)
        order = rig.drain(limit)
        assert order[:4] == urgent
        assert [rig.get(job_id).priority for job_id in order[4:]] == [0, 0, 0, 0, -1]

    def test_queues_take_turns(self, rig: Rig) -> None:
        for queue in "pqr":
            rig.add_many(4, queue=queue)
        served = [""]
        for _ in range(6):
            served += [claimed.queue for claimed in rig.ask(last_queue=served[-1]).jobs]
        assert sorted(served[1:4]) == sorted(served[4:]) == list("pqr")
        assert sorted(claimed.queue for claimed in rig.ask(3).jobs) == list("pqr")

    @pytest.mark.parametrize("limit", [1, 7, 50])
    @pytest.mark.parametrize("named", [False, True], ids=["all queues", "named queues"])
    def test_hundreds_of_queues_take_turns(self, rig: Rig, limit: int, named: bool) -> None:
        queues = [f"queue {n:03}" for n in range(300)]
        rig.storage.insert([job(queue=queue) for queue in queues for _ in range(2 * limit)])
        served: list[str] = []
        turn: dict[str, Any] = {}
        while len(set(served)) < len(queues):
            given = rig.ask(limit, queues=queues if named else (), **turn)
            own = list(dict.fromkeys(claimed.queue for claimed in given.jobs))
            assert own
            served += own
            turn = {"last_queue": given.jobs[-1].queue, "first_queue": given.next_queue or ""}
        assert sorted(served[: len(queues)]) == queues

    @SIZES
    def test_strict_order_empties_each_queue_first(self, rig: Rig, limit: int) -> None:
        second, first = rig.add_many(4, queue="p", priority=9), rig.add_many(4, queue="q")
        assert rig.drain(limit, queues=["q", "p"], strict=True) == first + second

    def test_only_the_requested_queues_and_tasks_are_given(self, rig: Rig) -> None:
        others = [rig.add("unknown"), rig.add("unknown", group="g"), rig.add(queue="q"), rig.add(queue="q", group="g")]
        wanted = rig.add("b", group="g")
        assert rig.drain(9, queues=["default"]) == [wanted]
        assert rig.states(*others) == ["pending"] * 4

    @pytest.mark.parametrize("group_limit", [None, 1, UNLIMITED], ids=["ungrouped", "limit 1", "unlimited"])
    def test_workers_that_know_different_tasks_each_reach_their_own(self, rig: Rig, group_limit: int | None) -> None:
        rig.storage.register(WorkerInfo(WORKER + 1, lease=30), START, {})
        where: dict[str, Any] = {"group": "g", "group_limit": group_limit} if group_limit else {}
        theirs: dict[str, Any] = {"worker": WORKER + 1, "costs": {"c": 0.0}}
        for _ in range(2):
            backlog, mine = rig.add_many(700, "c", **where), rig.add_many(3, "a", **where)
            last = rig.add("c", **where)
            assert rig.dig() == mine
            rig.storage.cancel(backlog[2:])
            mine = rig.add_many(40, "a", **where, priority=1)
            assert rig.dig(**theirs) == [*backlog[:2], last]
            assert rig.dig(9) == mine

    def test_more_tasks_of_other_workers_than_a_claim_reads_hide_no_job(self, rig: Rig) -> None:
        tasks = [f"task {n}" for n in range(200)]
        rig.storage.register(WorkerInfo(WORKER + 1, lease=30), START, dict.fromkeys(tasks, "{}"))
        theirs = rig.storage.insert([job(task) for task in tasks]).ids
        mine = rig.add(priority=-1)
        assert rig.dig() == [mine]
        for at in (199, 0, 100):
            assert rig.dig(costs={tasks[at]: 0.0}) == [theirs[at]]
        assert len(rig.dig(9, costs=dict.fromkeys(tasks, 0.0))) == 197

    def test_a_claim_is_sized_by_width_budget_and_limit(self, rig: Rig) -> None:
        rig.add_many(40)
        assert len(rig.claim(9, width=1, costs={"a": 1.0}, budget=0.0)) == 1
        assert len(rig.claim(9, width=3, costs={"a": 1.0}, budget=0.0)) == 3
        assert len(rig.claim(9, width=1, costs={"a": 1.0}, budget=5.5)) == 5
        assert len(rig.claim(9, width=1, costs={"a": 1.0}, budget=99.0)) == 9

    def test_uneven_groups_fill_a_workers_width_and_a_batch(self, rig: Rig) -> None:
        urgent = rig.add_many(13, group="long", group_limit=UNLIMITED, priority=1)
        for name in "wxyz":
            rig.add(group=name)
        assert rig.claim(4) == urgent[:4]
        assert len(rig.claim(batches={"a": Batch(size=10, wait=60)})) == 10

    def test_idle_peers_are_left_a_share(self, rig: Rig) -> None:
        rig.add_many(12)
        assert len(rig.claim(50, width=1, idle_peers=3)) == 3

    def test_a_claim_and_its_completion_are_recorded(self, rig: Rig) -> None:
        ids = rig.add_many(8)
        assert rig.claim(7) == ids[:7]
        assert {(r.state, r.worker, r.attempts) for r in rig.storage.get(ids[:7])} == {(State.RUNNING, WORKER, 0)}
        rig.clock.now += 2
        report = Report([rig.completed(ids[:5]), rig.completed(ids[5:7], {ids[6]: '"six"'})])
        result = rig.ask(report=report)
        rig.storage.sync()
        assert (result.at, [claimed.id for claimed in result.jobs]) == (START + 2, ids[7:])
        records = rig.storage.get(ids[:7])
        assert {(r.state, r.attempts, r.started_at, r.finished_at) for r in records} == {
            (State.COMPLETED, 1, START + 2, START + 2)
        }
        assert [record.result for record in records] == [None] * 6 + ['"six"']

    def test_retries_keep_each_error_and_the_first_due_time(self, rig: Rig) -> None:
        job_id = rig.add()
        failures = [Failure(START, 1, "error", "one", "trace"), Failure(START + 5, 2, "timeout", "two")]
        for failure in failures:
            rig.claim()
            outcome = rig.outcome(job_id, State.SCHEDULED, due=rig.clock.now + 5, failure=failure)
            assert rig.report(outcome) == {job_id: State.SCHEDULED}
            assert (rig.claim(), rig.get(job_id).finished_at) == ([], None)
            rig.tick(5)
        (claimed,) = rig.ask().jobs
        assert (claimed.attempts, claimed.scheduled_for, claimed.due) == (2, START, START + 10)
        assert list(rig.get(job_id).errors) == failures

    @pytest.mark.parametrize("options", [{}, {"group": "g"}, {"rate_key": "k"}], ids=str)
    def test_a_job_handed_back_is_uncharged_and_keeps_its_place(self, rig: Rig, options: dict[str, Any]) -> None:
        ids = rig.add_many(3, ttl=60, **options)
        rig.clock.now += 1
        rig.hand_back(*rig.claim())
        record = rig.get(ids[0])
        assert (record.attempts, record.crashes, record.started_at, record.due, record.ttl) == (0, 0, None, START, 60)
        assert rig.drain() == ids

    def test_an_abandoned_claim_is_handed_back(self, rig: Rig) -> None:
        lost, kept = rig.add_many(2)
        rig.claim(), rig.claim()
        rig.storage.record_and_claim(WORKER, Report(abandoned=[rig.tokens[lost]]), None, TIMEOUT)
        assert rig.states(lost, kept) == ["pending", "running"]

    @pytest.mark.parametrize("since", ["handed back", "claimed again", "failed"])
    def test_a_stale_token_changes_nothing(self, rig: Rig, since: str) -> None:
        ids = rig.add_many(5)
        rig.add(after=(ids[0],))
        rig.claim(5)
        token, failure = rig.tokens[ids[0]], Failure(START, 1, "error", "late")
        completed = [rig.completed(ids), rig.completed(ids[:1], {ids[0]: "1"})]
        outcomes = [rig.outcome(ids[0], State.FAILED, failure=failure), Outcome(ids[1], token, State.PENDING)]
        rig.report(*(rig.outcome(i, State.FAILED if since == "failed" else State.PENDING) for i in ids))
        if since == "claimed again":
            assert rig.claim(5) == ids
        before = rig.storage.get(ids), rig.storage.counts(), rig.storage.run_stats(0, 60)
        assert rig.storage.record_and_claim(WORKER, Report(completed, outcomes, [token]), None, TIMEOUT).recorded == {}
        rig.storage.set_progress(ids[0], token, "[1]")
        assert (rig.storage.get(ids), rig.storage.counts(), rig.storage.run_stats(0, 60)) == before

    def test_progress_is_shown(self, rig: Rig) -> None:
        job_id = rig.add()
        rig.claim()
        rig.storage.set_progress(job_id, rig.tokens[job_id], '{"done":1}')
        assert rig.get(job_id).progress == '{"done":1}'

    def test_a_suspect_is_taken_alone_stopped_at_or_skipped(self, rig: Rig) -> None:
        suspect, *others = rig.add_many(3)
        rig.claim()
        rig.report(Outcome(suspect, rig.tokens[suspect], State.PENDING, suspect=True))
        assert (rig.get(suspect).suspect, rig.get(suspect).crashes) == (True, 0)
        stopped = rig.ask(9, suspects="stop")
        assert (stopped.jobs, stopped.suspect_next) == ([], True)
        assert rig.claim(9, suspects="skip") == others
        rig.hand_back(*others)
        ahead = rig.add(priority=1)
        assert rig.claim(9) == [ahead]
        assert [(claimed.id, bool(claimed.suspect)) for claimed in rig.ask(9).jobs] == [(suspect, True)]
        rig.hand_back(suspect)
        assert rig.claim(9) == [suspect]
        rig.report(rig.outcome(suspect, State.PENDING, attempted=False, crashed=True, suspect=False))
        assert (rig.get(suspect).crashes, rig.get(suspect).attempts) == (1, 0)
        assert rig.claim(9) == [suspect, *others]

    def test_a_batch_goes_when_it_is_full_or_has_waited(self, rig: Rig) -> None:
        batches = {"b": Batch(size=3, wait=10)}
        items = rig.add_many(2, "b")
        early = rig.ask(batches=batches)
        assert (early.jobs, early.retry_at) == ([], START + 10)
        single = rig.add("a")
        assert rig.claim(9, batches=batches) == [single]
        items += rig.add_many(2, "b")
        assert rig.claim(batches=batches) == items[:3]
        assert rig.claim(batches=batches) == []
        rig.tick(10)
        assert rig.claim(batches=batches) == items[3:]

    def test_a_batch_never_shares_a_claim(self, rig: Rig) -> None:
        first, item, last, other_item = rig.add("a"), rig.add("b"), rig.add("a"), rig.add("b")
        claims = [rig.claim(9, batches={"b": Batch(size=2, wait=10)}) for _ in range(3)]
        assert claims == [[first], [item, other_item], [last]]

    @pytest.mark.parametrize("group", ["", "g"])
    def test_batch_jobs_form_full_batches_from_behind_a_backlog(self, rig: Rig, group: str) -> None:
        batches = {"b": Batch(size=10, wait=60)}
        item, plain = job("b", batch=True, group=group, group_limit=UNLIMITED), job(group=group, group_limit=UNLIMITED)
        ids = rig.storage.insert([item, *[plain] * 100] * 25).ids
        items, given = list(ids[::101]), []
        while jobs := rig.ask(50, batches=batches).jobs:
            rig.report(rig.completed([claimed.id for claimed in jobs]))
            given.append([claimed.id for claimed in jobs])
        assert [claim for claim in given if set(claim) & set(items)] == [items[:10], items[10:20]]
        assert sum(map(len, given)) == len(ids) - 5
        rig.tick(60)
        assert rig.claim(batches=batches) == items[20:]
