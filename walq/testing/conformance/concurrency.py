"""One storage used from many threads, and from a forked child."""

import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from ...base.units import Rate
from ...storage.records import ScheduleRecord, WorkerInfo
from .rig import START, TIMEOUT, Rig, job

THREADS = 6
T = TypeVar("T")


def _race(rig: Rig, work: Callable[[int], T]) -> list[T]:
    """Run `work` on several threads at once, each given the id of its own worker."""
    workers, barrier = range(100, 100 + THREADS), threading.Barrier(THREADS)

    def run(worker: int) -> T:
        barrier.wait(TIMEOUT)
        return work(worker)

    for worker in workers:
        rig.storage.register(WorkerInfo(worker, 30), START, {})
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, workers))


class ConcurrencyChecks:
    def test_racing_threads_run_each_job_once(self, rig: Rig) -> None:
        def work(worker: int) -> tuple[list[int], list[int]]:
            added = [rig.add(group=f"g{n % 3}" if n % 2 else "") for n in range(12)]
            return added, rig.drain(4, worker=worker)

        added, ran = (sorted(chain(*lists)) for lists in zip(*_race(rig, work), strict=True))
        assert len(set(added)) == 12 * THREADS
        assert sorted(ran + rig.drain()) == added

    def test_racing_claims_pass_no_group_limit_and_no_rate(self, rig: Rig) -> None:
        rig.add_many(20, "a", group="g", group_limit=3), rig.add_many(20, "b")
        rates = {"b": (Rate(4, 60.0), "b")}
        _race(rig, lambda worker: [rig.claim(worker=worker, rates=rates) for _ in range(3)])
        while rig.claim(rates=rates):
            pass
        assert sorted(record.task for record in rig.storage.get(list(rig.tokens))) == list("aaabbbb")

    def test_racing_inserts_make_one_job_per_key(self, rig: Rig) -> None:
        answers = _race(rig, lambda _: [rig.storage.insert([job(unique=str(key))]) for key in range(8)])
        for same_key in zip(*answers, strict=True):
            assert len({inserted.ids[0] for inserted in same_key}) == 1
            assert sum(not inserted.duplicates for inserted in same_key) == 1

    def test_parents_that_complete_at_once_free_their_dependent(self, rig: Rig) -> None:
        parents = rig.add_many(THREADS)
        child = rig.add(after=tuple(parents))
        rig.claim(THREADS)
        _race(rig, lambda worker: rig.complete(parents[worker % THREADS]))
        assert rig.drain() == [child]

    def test_racing_keepers_fire_a_schedule_once(self, rig: Rig) -> None:
        seen = ScheduleRecord("s", "{}", "{}", START)
        rig.storage.save_schedule(seen, START)
        answers = _race(rig, lambda _: rig.storage.fire(seen, START + 60, [job()], 0))
        assert (answers.count(None), len(rig.drain())) == (THREADS - 1, 1)

    def test_it_works_on_both_sides_of_a_fork(self, rig: Rig) -> None:
        def in_child() -> None:
            assert rig.states(before, rig.add("child")) == ["pending", "pending"]

        before = rig.add()
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(TIMEOUT)
        assert child.exitcode == 0
        after = rig.add()
        assert rig.drain() == [before, after]
