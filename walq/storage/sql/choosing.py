"""Choosing a claim's jobs: queues take turns, and in each come priority, then groups in turn, then due time."""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from ...options import UNLIMITED
from ..records import Claimed, Request
from .candidates import Backlog, Scan
from .rates import Ledger

_LARGE_BYTES_PER_CLAIM = 8 * 1024 * 1024
_LAST = float("inf")
_UNREAD = "\0"
"""No group has this name. In the line, it stands for the groups and parks that were not read."""

_Place = tuple[int, float, int]
_park = attrgetter("park")


def _place(job: Claimed) -> _Place:
    return -job.priority, job.due, job.id


class Line:
    """One queue's candidates, less the jobs and parks that are `barred`, for as long as their order is certain."""

    def __init__(self, backlog: Backlog, scan: Scan, barred: Collection[int], barred_parks: Collection[int]) -> None:
        self.backlog, self._scan, self._barred, self._barred_parks = backlog, scan, barred, barred_parks
        self.taken: list[Claimed] = []
        self.cut = False
        """Whether it ended where reading deeper might have given more."""

    def jobs(self, may_start: Callable[[Claimed], bool] | None) -> Iterator[Claimed]:
        backlog = self.backlog
        if backlog.names or backlog.parks or self._barred:
            return self._in_turns(may_start)
        self.cut = len(backlog.jobs) == backlog.depth
        return iter(backlog.jobs) if may_start is None else filter(may_start, backlog.jobs)

    def _ungrouped_depth(self, job: Claimed) -> int:
        if not job.park:
            return self.backlog.depth
        return 1 if job.task in self._scan.batches and self._scan.task is None else self.backlog.park_depth

    def _certain(self, jobs: list[Claimed], depth: int) -> tuple[list[Claimed], int | None]:
        """A group's jobs in order, and the priority of the last one read if unread ones may come next."""
        by_park = [
            list(same) for park, same in groupby(sorted(jobs, key=_park), _park) if park not in self._barred_parks
        ]
        cut = [read for read in by_park if len(read) == (depth or self._ungrouped_depth(read[0]))]
        edge = min((max(map(_place, read)) for read in cut), default=None)
        usable = sorted((job for read in by_park for job in read if job.id not in self._barred), key=_place)
        if edge is None:
            return usable, None
        return [job for job in usable if _place(job) <= edge], -edge[0]

    def _groups(self) -> dict[str, tuple[list[Claimed], int | None, int, int]]:
        """For each group: its jobs, last first; the priority of any unread ones; its turn; and how many may go."""
        backlog, width = self.backlog, self._scan.width
        read: dict[str, list[Claimed]] = {name: [] for name in ("", *backlog.names)}
        for job in backlog.jobs:
            read[job.group].append(job)
        simple, groups = not (backlog.parks or self._barred), {}
        for name, turn, free, depth in zip(
            ("", *backlog.names),
            (backlog.ungrouped_turn or 0, *backlog.turns),
            (UNLIMITED, *backlog.free),
            (0, *backlog.depths),
            strict=True,
        ):
            if not (jobs := read[name]):
                continue
            if simple and name:
                if len(jobs) > 1:
                    jobs.sort(key=_place)
                unread = jobs[-1].priority if len(jobs) == depth else None
            else:
                jobs, unread = self._certain(jobs, depth)
            jobs.reverse()
            # A worker takes only as many of a limited group's slots as it can use at once.
            groups[name] = (jobs, unread, turn, min(free, width) if width and free != UNLIMITED else UNLIMITED)
        return groups

    def _in_turns(self, may_start: Callable[[Claimed], bool] | None) -> Iterator[Claimed]:
        backlog, groups = self.backlog, self._groups()
        line: list[tuple[int, float, float, str, int]] = [
            (-(jobs[-1].priority if jobs else unread or 0), 0, turn, name, quota)
            for name, (jobs, unread, turn, quota) in groups.items()
            if jobs or unread is not None
        ]
        line += [(-priority, 0, turn + 0.5, _UNREAD, 1) for priority, turn in backlog.edges]
        if len(backlog.parks) == self._scan.parks:
            line.append((-backlog.parks[-1].priority, _LAST, 0, _UNREAD, 1))
        heapq.heapify(line)
        given, width = 0, self._scan.width
        while line:
            _, served, turn, name, quota = line[0]
            if not quota and given < width:
                heapq.heappop(line)
                continue
            if not quota or name == _UNREAD or not groups[name][0]:
                # It is this group's turn, and only another look can tell whether it has a job.
                self.cut = True
                return
            jobs, unread, _, _ = groups[name]
            job = jobs.pop()
            if may_start is None or may_start(job):
                given += 1
                served, quota = given, quota - 1
                yield job
            if jobs or unread is not None:
                heapq.heapreplace(line, (-(jobs[-1].priority if jobs else unread or 0), served, turn, name, quota))
            else:
                heapq.heappop(line)


class Choice:
    """The jobs of one claim. A batch or a suspect shares a claim with nothing else, so it can only come first."""

    def __init__(self, lines: Sequence[Line], request: Request, ledger: Ledger, batch_size: int = 0) -> None:
        self.jobs: list[Claimed] = []
        self.batch: Claimed | None = None
        """The job that comes first, if it is one of a batch that has yet to be read."""
        self.suspect_next = False
        self.next_queue: str | None = None
        """A queue whose next job could not join this claim, and should come first in the next."""
        self.batch_next = False
        """Whether a batch was among the jobs that could not join."""
        self.short = False
        """Whether the worker has room to start more, and a deeper look might find them."""
        self.filled = False
        """Whether it is the worker's budget or limit that ended the claim."""
        self._request, self._ledger, self._batch_size = request, ledger, batch_size
        limit, read = batch_size or request.limit, sum(len(line.backlog.jobs) for line in lines)
        if read <= limit and not batch_size:
            limit = -(-read // (1 + request.idle_peers)) or 1
        width = batch_size or min(request.width, limit)
        self._take_turns(lines, limit, width)
        self.short &= len(self.jobs) < width

    def _take_turns(self, lines: Sequence[Line], limit: int, width: int) -> None:
        request, ledger, jobs = self._request, self._ledger, self.jobs
        costs, rates, batches = request.costs, request.rates, {} if self._batch_size else request.batches
        budget, least_left, room = request.budget, request.budget - request.latest_start, _LARGE_BYTES_PER_CLAIM

        def may_start(job: Claimed) -> bool:
            return job.task in batches or ledger.allows(job)  # A batch meets its rate in the look that reads it.

        turns = deque((line, line.jobs(may_start if ledger.in_use else None)) for line in lines)
        while turns:
            line, rest = turns[0]
            if (job := next(rest, None)) is None:
                turns.popleft()
                continue
            count = len(jobs)
            # A job gives up its "waiting" key when it is claimed, so it is never claimed to wait behind others.
            if job.suspect or job.task in batches or (job.frees_key and count >= width):
                if not count:
                    self._go_first(line, job)
                    return
                if not self._batch_size:
                    turns.popleft()
                    self.batch_next |= job.task in batches
                    if self.next_queue is None and not (job.frees_key and line.taken):
                        self.next_queue = job.queue
                continue
            late = budget < least_left
            budget -= costs[job.task]
            if job.size and not self._batch_size:
                room -= job.size
            if count and (room < 0 or ((budget < 0 or late) and count >= width)):
                self.filled = True
                return
            if job.task in rates:
                ledger.reserve(job)
            jobs.append(job)
            line.taken.append(job)
            if count + 1 == limit:
                self.filled = True
                return
            turns.rotate(-1)
        self.short = True

    def _go_first(self, line: Line, job: Claimed) -> None:
        if job.task in self._request.batches and not self._batch_size:
            self.batch = job
        elif self._request.suspects == "stop":
            self.suspect_next = True
        else:
            if job.task in self._request.rates:
                self._ledger.reserve(job)
            self.jobs.append(job)
            line.taken.append(job)
