"""One queue's jobs in the order they should run: by priority, then groups in turn, then due time and id."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap

from msgspec import Struct

from ...options import UNLIMITED
from ..records import Claimed
from . import lanes
from .database import Row, Session

_COLUMNS = "j.id, j.args, j.priority, j.due, j.attempts, j.suspect, j.scheduled_for, j.ttl, j.meta, j.size"


def _place(job: Claimed) -> tuple[int, float, int]:
    return -job.priority, job.due, job.id


class _Group(Struct):
    """The first jobs of one group, or of the ungrouped jobs, and how many of them may be taken."""

    turn: tuple[float, int]
    quota: int
    jobs: list[Claimed] = []
    depth: int = 0
    position: int = 0


class Lineup:
    """Reads the first `limit` jobs of a queue, for a worker that can start `width` of them at once."""

    def __init__(self, session: Session, queue: str, limit: int, width: int, skip_suspects: bool) -> None:
        self.queue = queue
        self.lane_of: dict[int, int] = {}
        """By job id, for the jobs that have a lane."""
        self.stale_lanes: set[int] = set()
        """Lanes that turned out to be empty."""
        self.unread = False
        """Whether jobs that could run may lie beyond those given."""
        self._session, self._limit, self._width = session, limit, width
        self._wanted = "AND j.suspect = 0" if skip_suspects else ""
        self._groups: dict[str, _Group] = {"": _Group((0.0, 0), UNLIMITED, depth=limit + 1)}

    @property
    def has_groups(self) -> bool:
        return len(self._groups) > 1

    def read(self, plain_tasks: Sequence[str], lane_tasks: Sequence[str]) -> None:
        ungrouped = self._groups[""]
        for task in plain_tasks:
            ungrouped.jobs += self._plain_jobs(task)
        if lane_tasks:
            self._read_lanes(lane_tasks)
        if lane_tasks or len(plain_tasks) > 1:
            for group in self._groups.values():
                group.jobs.sort(key=_place)
                del group.jobs[group.depth :]

    def _plain_jobs(self, task: str) -> Iterator[Claimed]:
        rows = self._session.rows(
            f"""SELECT {_COLUMNS} FROM walq_jobs AS j INDEXED BY walq_pending
            WHERE j.state = 'pending' AND j.queue = :queue AND j.task = :task AND j.group_name = ''
            AND j.rate_key = '' {self._wanted} {lanes.IN_ORDER} LIMIT :limit FOR UPDATE SKIP LOCKED""",
            queue=self.queue,
            task=task,
            limit=self._limit + 1,
        )
        return starmap(Claimed, map((self.queue, task).__add__, rows))

    def _first_lanes(self, task: str, grouped: int, columns: str, limit: int) -> list[Row]:
        return self._session.rows(
            f"""SELECT -l.priority, l.turn, l.tie, l.id, {columns} FROM walq_lanes AS l INDEXED BY walq_lanes_order
            WHERE l.queue = :queue AND l.task = :task AND l.grouped = :grouped AND l.not_before = 0
            ORDER BY l.priority DESC, l.turn, l.tie LIMIT :limit""",
            queue=self.queue,
            task=task,
            grouped=grouped,
            limit=limit,
        )

    def _open_groups(self, task: str) -> list[Row]:
        """The first lanes whose group has room. Those passed over number no more than the running jobs."""
        limit = self._limit + 4
        while True:
            found = self._first_lanes(task, 1, f"l.group_name, {lanes.GROUP_LIMIT}, {lanes.GROUP_RUNNING}", limit)
            with_room = [lane for lane in found if lane[-2] > lane[-1]]
            if len(found) < limit or len({lane[4] for lane in with_room}) > self._limit:
                return with_room
            limit *= 2

    def _read_lanes(self, tasks: Sequence[str]) -> None:
        keyed = sorted(lane for task in tasks for lane in self._first_lanes(task, 0, "0", self._limit + 1))
        if keyed := keyed[: self._limit + 1]:
            # Deep enough to fill the claim from all of them; `jobs` stops where one might have had more.
            depth = self._limit // len(keyed) + 2
            self._read_jobs("l.id IN :chosen", [lane[3] for lane in keyed], tasks, depth)
        chosen: dict[str, _Group] = {}
        for _, turn, tie, _, name, limit, running in sorted(x for task in tasks for x in self._open_groups(task)):
            if len(chosen) > self._limit:
                break
            if name not in chosen:
                # A worker takes only as many of a limited group's slots as it can use at once.
                quota = limit if limit == UNLIMITED else min(limit - running, self._width)
                chosen[name] = _Group((turn, tie), quota)
        if chosen:
            depth = min(self._limit // len(chosen) + 1, max(group.quota for group in chosen.values()))
            for group in chosen.values():
                group.depth = depth
            self._groups |= chosen
            self._groups[""].turn = (lanes.ungrouped_turn(self._session, self.queue), 0)
            self._read_jobs("l.queue = :queue AND l.group_name IN :chosen", list(chosen), tasks, depth)

    def _read_jobs(self, which: str, chosen: Sequence[int | str], tasks: Sequence[str], depth: int) -> None:
        rows = self._session.rows(
            f"""SELECT l.id, l.task, {_COLUMNS}, l.group_name, l.rate_key FROM walq_lanes AS l
            LEFT JOIN walq_jobs AS j ON j.id IN EACH{{SELECT j.id FROM {lanes.JOBS_OF_LANE} {self._wanted}
                {lanes.IN_ORDER} LIMIT :depth FOR UPDATE SKIP LOCKED}}
            WHERE {which} AND l.not_before + 0 = 0 AND l.task || '' IN :tasks""",
            queue=self.queue,
            chosen=chosen,
            tasks=tasks,
            depth=depth,
        )
        ungrouped: dict[int, list[Claimed]] = {}
        for row in rows:
            if row[2] is None:
                self.stale_lanes.add(row[0])
                continue
            job = Claimed(self.queue, *row[1:])
            self.lane_of[job.id] = row[0]
            self._groups[job.group].jobs.append(job)
            if not job.group:
                ungrouped.setdefault(row[0], []).append(job)
        if edges := [max(map(_place, jobs)) for jobs in ungrouped.values() if len(jobs) == depth]:
            group, edge = self._groups[""], min(edges)
            group.depth = min(group.depth, sum(_place(job) <= edge for job in group.jobs))

    def jobs(self, admit: Callable[[Claimed], bool] | None) -> Iterator[Claimed]:
        """The jobs that `admit` lets through, for as long as their order is certain."""
        if admit is None and not self.has_groups:
            group = self._groups[""]
            self.unread = len(group.jobs) == group.depth
            return iter(group.jobs)
        return self._in_turns(admit)

    def _in_turns(self, admit: Callable[[Claimed], bool] | None) -> Iterator[Claimed]:
        line = [(-g.jobs[0].priority, 0, g.turn, name) for name, g in self._groups.items() if g.jobs]
        heapq.heapify(line)
        given = 0
        while line:
            priority, served, turn, name = heapq.heappop(line)
            group = self._groups[name]
            if not group.quota and given < self._width:
                continue
            if not group.quota or group.position == len(group.jobs):
                # It is this group's turn, and only the next claim can tell whether it has a job.
                self.unread = bool(group.quota) or any(self._groups[other[3]].quota for other in line)
                return
            job = group.jobs[group.position]
            group.position += 1
            if admit is None or admit(job):
                given += 1
                served, group.quota = given, group.quota - 1
                yield job
            if group.position < len(group.jobs):
                heapq.heappush(line, (-group.jobs[group.position].priority, served, turn, name))
            elif group.position == group.depth:
                heapq.heappush(line, (priority, served, turn, name))
