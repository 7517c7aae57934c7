"""Jobs that wait for other jobs."""

import pytest

from ...storage.records import FINISHED, WAITING, State
from .rig import START, Rig, job


class ParentChecks:
    def test_a_job_waits_for_every_parent(self, rig: Rig) -> None:
        done = rig.ended(State.COMPLETED)
        first, second = rig.add_many(2)
        inserted = rig.storage.insert([job(after=(done, first, second, first), priority=9)])
        child = inserted.records[0]
        assert (child.state, child.open_parents) == (State.BLOCKED, 2)
        assert rig.claim(9) == [first, second]
        rig.complete(first, first)
        assert (rig.claim(), rig.get(child.id).open_parents) == ([], 1)
        rig.report(rig.outcome(second, State.COMPLETED))
        assert rig.drain() == [child.id]

    def test_a_fan_in_runs_once_and_last(self, rig: Rig) -> None:
        parents = rig.add_many(200)
        child = rig.add(after=tuple(parents), group="g", priority=9)
        for _ in range(4):
            assert rig.states(child) == ["blocked"]
            rig.report(rig.streak(rig.claim(50)))
        assert rig.drain() == [child]

    def test_a_freed_job_keeps_its_delay_and_its_whole_ttl(self, rig: Rig) -> None:
        parent = rig.add()
        delayed, brief = rig.add(after=(parent,), delay=100), rig.add(after=(parent,), ttl=5)
        rig.tick(50)
        rig.complete(*rig.claim())
        rig.tick(4)
        assert rig.states(delayed, brief) == ["scheduled", "pending"]
        assert rig.get(delayed).due == START + 100

    @pytest.mark.parametrize("late", [False, True], ids=["enqueued before the end", "enqueued after the end"])
    @pytest.mark.parametrize(
        ("end", "expected"), list(zip(FINISHED, ["pending", "blocked", "cancelled", "blocked"], strict=True))
    )
    def test_the_end_of_a_parent_decides(self, rig: Rig, end: State, expected: str, late: bool) -> None:
        parent = rig.add()
        rig.claim()
        if late:
            rig.report(rig.outcome(parent, end))
        strict, lenient = rig.add(after=(parent,)), rig.add(after=(parent,), after_any=True)
        if not late:
            rig.report(rig.outcome(parent, end))
        assert rig.states(strict, lenient) == [expected, "pending"]

    def test_a_failed_parent_that_is_retried_frees_its_dependents(self, rig: Rig) -> None:
        parent = rig.ended(State.FAILED)
        child = rig.add(after=(parent,))
        rig.storage.retry([parent])
        assert rig.drain(9) == [parent, child]

    @pytest.mark.parametrize("how", ["cancel", "delete"])
    def test_losing_a_parent_cancels_the_whole_chain(self, rig: Rig, how: str) -> None:
        chain = [rig.add()]
        for _ in range(3):
            chain.append(rig.add(after=(chain[-1],)))
        cleanups = [rig.add(after=(parent,), after_any=True) for parent in (chain[0], chain[-1])]
        assert (rig.storage.cancel(chain[:1]) if how == "cancel" else rig.storage.delete(chain[:1], WAITING)) == 1
        assert rig.states(*chain[1:]) == ["cancelled"] * 3
        assert rig.drain() == cleanups

    def test_a_retried_chain_runs_in_order(self, rig: Rig) -> None:
        parent = rig.add()
        child = rig.add(after=(parent,), priority=9)
        rig.storage.cancel([parent])
        assert rig.storage.retry([child, parent]) == 2
        assert rig.drain(9) == [parent, child]

    def test_deleting_a_completed_parent_cancels_nothing(self, rig: Rig) -> None:
        done, other = rig.ended(State.COMPLETED), rig.add()
        child = rig.add(after=(done, other))
        rig.storage.delete([done], FINISHED)
        assert rig.drain() == [other, child]

    def test_retention_spares_a_parent_until_its_dependents_finish(self, rig: Rig) -> None:
        parent = rig.ended(State.COMPLETED)
        child = rig.add(after=(parent,))
        rig.tick(100)
        assert not rig.storage.prune(State.COMPLETED, 10, 0)
        assert rig.drain() == [child]
        assert rig.states(parent) == ["completed"]
        rig.storage.prune(State.COMPLETED, 10, None)
        assert rig.states(parent, child) == ["gone", "completed"]
