"""A storage under test, with a clock that stands still and short ways to enqueue, claim and record."""

import json
from collections.abc import Sequence
from itertools import count
from typing import Any

from ...storage import Storage
from ...storage.records import (
    ClaimResult,
    CompletedJobs,
    Failure,
    JobRecord,
    NewJob,
    Outcome,
    Placement,
    Report,
    Request,
    State,
    WorkerInfo,
)

START = 1_800_000_000.0
"""On the hour, so that the periods of the run statistics begin with the test."""
WORKER = 1
TIMEOUT = 30.0
TASKS = ("a", "b")
"""What a claim can run unless it says otherwise."""
PUBLISHED = (*TASKS, "c")
_MOST_CLAIMS = 500


class Clock:
    def __init__(self) -> None:
        self.now = START

    def __call__(self) -> float:
        return self.now


def job(task: str = "a", **options: Any) -> NewJob:
    """A new job from the fields of NewJob and of Placement together."""
    own = {name: options.pop(name) for name in NewJob.__struct_fields__ if name in options}
    return NewJob(Placement(task, **options), **own)


class Rig:
    def __init__(self, storage: Storage, clock: Clock) -> None:
        self.storage, self.clock = storage, clock
        self.tokens: dict[int, int] = {}
        """The latest token of each job that was claimed."""
        self._next_token = count(2**40)
        definitions = {task: json.dumps({"name": task}) for task in PUBLISHED}
        storage.register(WorkerInfo(WORKER, lease=30), START - 3600, definitions)

    def add(self, task: str = "a", **options: Any) -> int:
        return self.storage.insert([job(task, **options)]).ids[0]

    def add_many(self, jobs: int, task: str = "a", **options: Any) -> list[int]:
        return list(self.storage.insert([job(task, **options)] * jobs).ids)

    def get(self, job_id: int) -> JobRecord:
        (record,) = self.storage.get([job_id])
        return record

    def states(self, *ids: int) -> list[str]:
        """In the order given, with "gone" for a job that does not exist."""
        found = {record.id: record.state.value for record in self.storage.get(ids)}
        return [found.get(job_id, "gone") for job_id in ids]

    def tick(self, seconds: float) -> None:
        """Let time pass, and do what a keeper would about due times."""
        self.clock.now += seconds
        while (more_at := self.storage.advance()) is not None and more_at <= self.clock.now:
            pass

    def ask(self, limit: int = 1, worker: int = WORKER, report: Report | None = None, **fields: Any) -> ClaimResult:
        """Claim as a worker that can start `limit` jobs at once, unless the request's `fields` say otherwise."""
        fields = {"costs": dict.fromkeys(TASKS, 0.0), "width": limit, **fields}
        request = Request(next(self._next_token), limit=limit, **fields)
        result = self.storage.record_and_claim(worker, report or Report(), request, TIMEOUT)
        self.tokens.update({claimed.id: request.token for claimed in result.jobs})
        return result

    def claim(self, limit: int = 1, **fields: Any) -> list[int]:
        return [claimed.id for claimed in self.ask(limit, **fields).jobs]

    def report(self, *ends: Outcome | CompletedJobs) -> dict[int, State]:
        completed = [end for end in ends if isinstance(end, CompletedJobs)]
        outcomes = [end for end in ends if isinstance(end, Outcome)]
        return self.storage.record_and_claim(WORKER, Report(completed, outcomes), None, TIMEOUT).recorded

    def outcome(self, job_id: int, state: State, **fields: Any) -> Outcome:
        """The end of an attempt that began and ended just now."""
        fields = {"started": self.clock.now, "finished": self.clock.now, "attempted": True} | fields
        return Outcome(job_id, self.tokens[job_id], state, **fields)

    def completed(self, ids: Sequence[int], results: dict[int, str] | None = None) -> CompletedJobs:
        first, now = self.get(ids[0]), self.clock.now
        return CompletedJobs(self.tokens[first.id], first.queue, first.task, now, now, list(ids), results or {})

    def complete(self, *ids: int) -> None:
        self.report(*(self.completed([job_id]) for job_id in ids))

    def fail(self, job_id: int, cause: str = "ValueError: no") -> None:
        self.report(self.outcome(job_id, State.FAILED, failure=Failure(self.clock.now, 1, "error", cause)))

    def hand_back(self, *ids: int) -> None:
        self.report(*(Outcome(job_id, self.tokens[job_id], State.PENDING) for job_id in ids))

    def ended(self, state: State, task: str = "a", **options: Any) -> int:
        """Add a job and bring it to a finished state. No other job of its queue may be pending."""
        job_id = self.add(task, **options)
        assert self.claim(queues=[options.get("queue", "default")]) == [job_id]
        self.report(self.outcome(job_id, state))
        return job_id

    def drain(self, limit: int = 1, **fields: Any) -> list[int]:
        """Claim and complete until nothing is given, and return the ids in the order given."""
        order: list[int] = []
        while ids := self.claim(limit, **fields):
            self.complete(*ids)
            order += ids
        return order

    def dig(self, limit: int = 1, **fields: Any) -> list[int]:
        """`drain` for jobs behind many that cannot start: like a worker, ask again after an unfinished claim."""
        order: list[int] = []
        for _ in range(_MOST_CLAIMS):
            answer = self.ask(limit, **fields)
            if not (answer.jobs or answer.unfinished):
                return order
            self.complete(*(ids := [claimed.id for claimed in answer.jobs]))
            order += ids
        raise AssertionError(f"there was no end after {_MOST_CLAIMS} claims")
