"""One claim: choose jobs from the eligible queues and tasks, and put them under the worker's token.

Eligibility is decided per task and per lane, so jobs that cannot run are never read and never written.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from ..records import Claimed, Exchange, Request
from . import lanes
from .database import Session
from .lineup import Lineup
from .rates import Ledger

_LARGE_BYTES_PER_CLAIM = 8 * 1024 * 1024
_PENDING = "walq_jobs INDEXED BY walq_pending WHERE state = 'pending'"

# Steps through the index from one queue and task to the next, whatever number of jobs lies between.
_OCCUPIED = f"""
WITH RECURSIVE q (name) AS (
    SELECT min(queue) FROM {_PENDING}
    UNION ALL SELECT (SELECT min(queue) FROM {_PENDING} AND queue > q.name) FROM q WHERE q.name IS NOT NULL
), t (q, name) AS (
    SELECT q.name, (SELECT min(task) FROM {_PENDING} AND queue = q.name) FROM q WHERE q.name IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM walq_pauses AS p WHERE p.kind = 'queue' AND p.name = q.name)
    UNION ALL SELECT t.q, (SELECT min(task) FROM {_PENDING} AND queue = t.q AND task > t.name)
        FROM t WHERE t.name IS NOT NULL
)
SELECT t.q, t.name,
    (SELECT group_name || rate_key FROM {_PENDING} AND queue = t.q AND task = t.name
        ORDER BY group_name, rate_key LIMIT 1) = '',
    (SELECT group_name || rate_key FROM {_PENDING} AND queue = t.q AND task = t.name
        ORDER BY group_name DESC, rate_key DESC LIMIT 1) <> ''
FROM t WHERE t.name IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM walq_pauses AS p WHERE p.kind = 'task' AND p.name = t.name)"""

Tasks = tuple[list[str], list[str]]
"""The tasks of a queue that have pending jobs: without a lane, and with one."""


class Claim:
    def __init__(self, session: Session, request: Request, result: Exchange) -> None:
        self._session, self._request, self._result, self._now = session, request, result, result.at
        self._ledger = Ledger(session, self._now)
        self._lanes_locked = False
        self._lineups: dict[str, Lineup] = {}
        self._closed: dict[int, float] = {}
        self._spent: dict[str, float] = {}
        self._admitted: list[Claimed] = []

    def make(self, worker: int) -> None:
        queues = self._eligible()
        jobs = self._choose(queues) if queues else []
        if jobs and not self._session.run(
            "UPDATE walq_workers SET beat = beat + 1, seen_at = :now WHERE id = :id", id=worker, now=self._now
        ):
            self._result.evicted = True
            return
        if jobs:
            self._take(worker, jobs)
        if self._lanes_locked:
            self._update_lanes(jobs)
        self._result.jobs = jobs

    def _lock_lanes(self) -> None:
        if not self._lanes_locked:
            self._session.lock_lanes()
            self._lanes_locked = True
            self._retry_at(lanes.reopen(self._session, self._now))

    def _retry_at(self, time: float | None) -> None:
        if time is not None and (self._result.retry_at is None or time < self._result.retry_at):
            self._result.retry_at = time

    def _eligible(self) -> dict[str, Tasks]:
        """The queues that have something for this worker, in the order to serve them."""
        request = self._request
        found: dict[str, Tasks] = {}
        for queue, task, plain, laned in self._session.rows(_OCCUPIED):
            if task not in request.costs or (request.queues and queue not in request.queues):
                continue
            if task in request.batches and not self._gathered(queue, task):
                continue
            if laned or task in request.rates:
                self._lock_lanes()
            if task in request.rates and (until := self._spent_until(task)):
                # The task's own key is spent. That leaves only jobs with keys of their own.
                plain, laned = False, laned and lanes.has_keyed(self._session, queue, task)
                self._spent[task] = until
                self._retry_at(until)
            if plain:
                found.setdefault(queue, ([], []))[0].append(task)
            if laned:
                found.setdefault(queue, ([], []))[1].append(task)
        if len(found) < 2:
            return found
        if request.strict and request.queues:
            return {queue: found[queue] for queue in request.queues if queue in found}
        return dict(sorted(found.items(), key=lambda item: (item[0] <= request.last_queue, item[0])))

    def _spent_until(self, task: str) -> float | None:
        rate, key = self._request.rates[task]
        return self._ledger.closed_until(key, rate)

    def _gathered(self, queue: str, task: str) -> bool:
        self._lock_lanes()  # Otherwise jobs that another claim is taking would be counted.
        batch = self._request.batches[task]
        ((count, first),) = self._session.rows(
            f"""SELECT count(*), min(due) FROM
            (SELECT due FROM {_PENDING} AND queue = :queue AND task = :task LIMIT :size) AS first""",
            queue=queue,
            task=task,
            size=batch.size,
        )
        if 0 < count < batch.size and first + batch.wait > self._now:
            self._retry_at(first + batch.wait)
            return False
        return bool(count)

    def _line_up(self, queue: str, tasks: Tasks, limit: int, width: int, depth: int) -> Iterator[Claimed]:
        lineup = Lineup(self._session, queue, limit, width, self._request.suspects == "skip", depth)
        self._lineups[queue] = lineup
        lineup.read(*tasks, self._spent)
        self._closed |= {lane: self._spent[task] for lane, task in lineup.spent_lanes.items()}
        rated = any(task in self._request.rates for names in tasks for task in names)
        return lineup.jobs(self._admit if rated else None)

    def _rate_key(self, job: Claimed) -> str:
        return job.rate_key or self._request.rates[job.task][1]

    def _admit(self, job: Claimed) -> bool:
        if job.task not in self._request.rates:
            return True
        until = self._ledger.closed_until(self._rate_key(job), self._request.rates[job.task][0])
        if until is None:
            self._ledger.reserve(self._rate_key(job), job.id)
            self._admitted.append(job)
        elif lane := self._lineups[job.queue].lane_of.get(job.id):
            self._closed[lane] = until
        self._retry_at(until)
        return until is None

    def _release_rates(self, keep: list[Claimed]) -> None:
        """Give back what was reserved for jobs that were admitted and then not taken."""
        kept = {job.id for job in keep}
        for job in self._admitted:
            if job.id not in kept:
                self._ledger.release(self._rate_key(job), job.id)
                self._closed.clear()
        self._admitted = [job for job in self._admitted if job.id in kept]

    def _candidates(self, queues: dict[str, Tasks], limit: int, width: int) -> list[Claimed]:
        """Up to one job more than `limit`. Groups are read deeper until there are `width`, or no more."""
        depth = 1
        while True:
            self._release_rates([])
            line = self._take_turns(queues, limit, width, depth)
            shallow = any(lineup.shallow and queues[q][1] for q, lineup in self._lineups.items() if q in queues)
            if len(line) >= width or not shallow or depth >= width:
                return line
            depth *= 4

    def _take_turns(self, queues: dict[str, Tasks], limit: int, width: int, depth: int) -> list[Claimed]:
        strict = self._request.strict
        share = limit if strict else max(-(-limit // len(queues)), width)
        line: list[Claimed] = []
        turns: deque[Iterator[Claimed]] = deque()
        for queue, tasks in queues.items():
            if first := next(jobs := self._line_up(queue, tasks, share, width, depth), None):
                line.append(first)
                turns.append(jobs)
            if turns and (strict or len(line) > limit):
                break
        while len(turns) > 1 and len(line) <= limit:
            if job := next(jobs := turns.popleft(), None):
                line.append(job)
                turns.append(jobs)
        if turns:
            line += islice(turns[0], limit + 1 - len(line))
        return line

    def _fitting(self, candidates: list[Claimed]) -> int:
        """How many of the candidates go into this claim."""
        request, first = self._request, candidates[0]
        if first.suspect:
            self._result.suspect_next = request.suspects == "stop"
            return 0 if self._result.suspect_next else 1
        limit = request.limit
        if len(candidates) <= limit:
            limit = -(-len(candidates) // (1 + request.idle_peers))
        costs, batches, budget, room = request.costs, request.batches, request.budget, _LARGE_BYTES_PER_CLAIM
        for count, job in enumerate(candidates[:limit]):
            budget -= costs[job.task]
            if job.size:
                room -= job.size
            if count and (job.suspect or room < 0 or job.task in batches or (budget < 0 and count >= request.width)):
                return count
        return limit

    def _choose(self, queues: dict[str, Tasks]) -> list[Claimed]:
        candidates = self._candidates(queues, self._request.limit, min(self._request.width, self._request.limit))
        if not candidates:
            jobs = []
        elif (batch := self._request.batches.get((first := candidates[0]).task)) and not first.suspect:
            plain, laned = ([task for task in names if task == first.task] for names in queues[first.queue])
            line = self._candidates({first.queue: (plain, laned)}, batch.size, batch.size)
            jobs = [job for job in line[: batch.size] if not job.suspect]
        else:
            jobs = candidates[: self._fitting(candidates)]
        if self._admitted:
            self._release_rates(jobs)
        if jobs:
            # Pass the wake-up on for whatever is left.
            cut = len(candidates) > self._request.limit
            left = {job.queue for job in (candidates if cut else candidates[len(jobs) :])}
            self._session.rings |= left | {q for q in queues if q not in self._lineups or self._lineups[q].unread}
        elif self._closed or any(lineup.stale_lanes for lineup in self._lineups.values()):
            self._retry_at(self._now + (0 if self._closed else 0.05))
        return jobs

    def _take(self, worker: int, jobs: list[Claimed]) -> None:
        self._session.run(
            """UPDATE walq_jobs SET state = 'running', token = :token, worker = :worker, started_at = :now,
                unique_held = CASE WHEN unique_while = 'waiting' THEN 0 ELSE unique_held END
            WHERE id IN :ids""",
            token=self._request.token,
            worker=worker,
            now=self._now,
            ids=[job.id for job in jobs],
        )
        if large := {job.id: job for job in jobs if job.size}:
            for job_id, args in self._session.rows(
                "SELECT job, args FROM walq_payloads WHERE job IN :ids", ids=list(large)
            ):
                large[job_id].args = args

    def _update_lanes(self, jobs: list[Claimed]) -> None:
        self._ledger.record(self._request.token, self._now + self._request.start_within)
        for queue, lineup in self._lineups.items():
            taken = [job for job in jobs if job.queue == queue]
            served = {lineup.lane_of[job.id] for job in taken if job.id in lineup.lane_of}
            lanes.refresh(self._session, list(served.union(lineup.stale_lanes)))
            if taken and lineup.has_groups:
                last_turns = dict.fromkeys(job.group for job in reversed(taken))
                lanes.send_to_back(self._session, queue, list(reversed(last_turns)))
        lanes.close_until(self._session, [(until, lane) for lane, until in self._closed.items()])
