"""One queue's jobs in the order they should run: by priority, then groups in turn, then due time and id."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby, islice, starmap
from operator import itemgetter

from msgspec import Struct

from ...options import UNLIMITED
from ..records import Claimed
from . import lanes
from .database import Row, Session

_COLUMNS = "j.id, j.args, j.priority, j.due, j.attempts, j.suspect, j.scheduled_for, j.ttl, j.meta, j.size"
# The additions keep the planner to the index of group names.
_CHOSEN_GROUPS = """l.queue = :queue AND l.group_name IN :chosen AND l.rate_key = ''
    AND l.not_before + 0 = 0 AND l.task || '' IN :tasks"""
_NO_EDGE = (float("inf"), 0.0, 0)


def _place(job: Claimed) -> tuple[int, float, int]:
    return -job.priority, job.due, job.id


class _Group(Struct):
    """The first jobs of one group, or of the ungrouped jobs, and how many of them may be taken."""

    turn: tuple[float, int]
    quota: int
    jobs: list[Claimed] = []
    depth: int = 0
    position: int = 0
    edge: tuple[float, float, int] = _NO_EDGE


class Lineup:
    """Reads the first `limit` jobs of a queue, for a worker that can start `width` of them at once.

    It reads an even share from each group and rate key, and at least `depth`.
    """

    def __init__(self, session: Session, queue: str, limit: int, width: int, skip_suspects: bool, depth: int) -> None:
        self.queue = queue
        self.lane_of: dict[int, int] = {}
        """By job id, for the jobs that have a lane."""
        self.stale_lanes: dict[int, str] = {}
        """Lanes that turned out to be empty, with their groups."""
        self.spent_lanes: dict[int, str] = {}
        """Groups' lanes that have only jobs whose task's rate is spent, with that task."""
        self.unread = False
        """Whether jobs that could run may lie beyond those given."""
        self.shallow = False
        """Whether reading deeper would have given more."""
        self._session, self._limit, self._width, self._depth = session, limit, width, depth
        self._wanted = "AND j.suspect = 0" if skip_suspects else ""
        self._groups: dict[str, _Group] = {"": _Group((0.0, 0), UNLIMITED, depth=limit + 1)}

    @property
    def has_groups(self) -> bool:
        return len(self._groups) > 1

    def read(self, plain_tasks: Sequence[str], lane_tasks: Sequence[str], spent: Collection[str]) -> None:
        """Of the `spent` tasks, only jobs with a rate key of their own can run."""
        ungrouped = self._groups[""]
        for task in plain_tasks:
            ungrouped.jobs += self._plain_jobs(task)
        if lane_tasks:
            group_lanes = self._read_groups(lane_tasks, spent)
            if keyed := [task for task in lane_tasks if lanes.has_keyed(self._session, self.queue, task)]:
                self._read_keyed(keyed)
            self.spent_lanes = {
                lane: task for lane, name, task in group_lanes if task in spent and not self._groups[name].jobs
            }
            self.stale_lanes = {
                lane: name for lane, name in self.stale_lanes.items() if not (name and self._groups[name].jobs)
            }
        if lane_tasks or len(plain_tasks) > 1:
            for group in self._groups.values():
                if len(group.jobs) > 1:
                    group.jobs.sort(key=_place)
                if group.edge is not _NO_EDGE:
                    group.depth = min(group.depth, bisect_right(group.jobs, group.edge, key=_place))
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

    def _open_groups(self, task: str) -> list[Row]:
        """The first groups that have room. Those passed over number no more than the running jobs."""
        limit = self._limit + 4
        while True:
            found = self._session.rows(
                f"""SELECT -l.priority, l.turn, l.tie, l.group_name, l.id, l.task,
                    {lanes.GROUP_LIMIT}, {lanes.GROUP_RUNNING}
                FROM walq_lanes AS l INDEXED BY walq_lanes_groups
                WHERE l.grouped = 1 AND l.queue = :queue AND l.task = :task AND l.not_before = 0
                ORDER BY l.priority DESC, l.turn, l.tie LIMIT :limit""",
                queue=self.queue,
                task=task,
                limit=limit,
            )
            with_room = [lane for lane in found if lane[-2] > lane[-1]]
            if len(found) < limit or len(with_room) > self._limit:
                return with_room
            limit *= 2

    def _read_groups(self, tasks: Sequence[str], spent: Collection[str]) -> list[tuple[int, str, str]]:
        """Returns the id, group and task of the lanes that were chosen."""
        chosen: dict[str, _Group] = {}
        first = sorted(lane for task in tasks for lane in self._open_groups(task))
        for _, turn, tie, name, _, _, limit, running in first:
            if len(chosen) > self._limit:
                break
            if name not in chosen:
                # A worker takes only as many of a limited group's slots as it can use at once.
                quota = limit if limit == UNLIMITED else min(limit - running, self._width)
                chosen[name] = _Group((turn, tie), quota)
        if not chosen:
            return []
        depth = min(max(self._limit // len(chosen) + 1, self._depth), max(group.quota for group in chosen.values()))
        for group in chosen.values():
            group.depth = depth
        self._groups |= chosen
        self._groups[""].turn = (lanes.ungrouped_turn(self._session, self.queue), 0)
        self._read_jobs(_CHOSEN_GROUPS, list(chosen), [task for task in tasks if task not in spent], depth)
        return [(lane[4], lane[3], lane[5]) for lane in first if lane[3] in chosen] if spent else []

    def _read_keyed(self, tasks: Sequence[str]) -> None:
        """Of each group's keyed lanes, those whose first jobs come first."""
        columns, groups = "k.group_name, -k.priority, k.turn, k.tie, k.id", [name for name in self._groups if name]
        found = [
            lane
            for task in tasks
            for lane in self._session.rows(
                f"""SELECT {columns} FROM {lanes.KEYED} AND k.queue = :queue AND k.task = :task
                AND k.group_name = '' {lanes.FIRST_OPEN} LIMIT :depth""",
                queue=self.queue,
                task=task,
                depth=self._groups[""].depth,
            )
        ]
        if groups:
            found += self._session.rows(
                f"""SELECT {columns} FROM walq_lanes AS l CROSS JOIN walq_lanes AS k WHERE {_CHOSEN_GROUPS}
                AND k.id IN EACH{{SELECT k.id FROM {lanes.KEYED_OF_GROUP} {lanes.FIRST_OPEN} LIMIT :depth}}""",
                queue=self.queue,
                chosen=groups,
                tasks=tasks,
                depth=self._groups[groups[0]].depth,
            )
        by_depth: dict[int, list[int]] = {}
        for name, own in groupby(sorted(found), key=itemgetter(0)):
            wanted = self._groups[name].depth
            first = [lane[-1] for lane in islice(own, wanted)]
            by_depth.setdefault(min(max(wanted // len(first) + 1, self._depth), wanted), []).extend(first)
        for depth, chosen in by_depth.items():
            # The order of a group's jobs is certain only up to the last one read from a lane that may have more.
            for jobs in self._read_jobs("l.id IN :chosen", chosen, tasks, depth).values():
                if len(jobs) == depth:
                    group = self._groups[jobs[0].group]
                    group.edge = min(group.edge, max(map(_place, jobs)))

    def _read_jobs(
        self, which: str, chosen: Sequence[int | str], tasks: Sequence[str], depth: int
    ) -> dict[int, list[Claimed]]:
        """Add the first jobs of some lanes to their groups, and return them by lane."""
        by_lane: dict[int, list[Claimed]] = {}
        for row in self._session.rows(
            f"""SELECT l.id, l.task, {_COLUMNS}, l.group_name, l.rate_key FROM walq_lanes AS l
            LEFT JOIN walq_jobs AS j ON j.id IN EACH{{SELECT j.id FROM {lanes.JOBS_OF_LANE} {self._wanted}
                {lanes.IN_ORDER} LIMIT :depth FOR UPDATE SKIP LOCKED}} WHERE {which}""",
            queue=self.queue,
            chosen=chosen,
            tasks=tasks,
            depth=depth,
        ):
            if row[2] is None:
                self.stale_lanes[row[0]] = row[-2]
                continue
            job = Claimed(self.queue, *row[1:])
            self.lane_of[job.id] = row[0]
            self._groups[job.group].jobs.append(job)
            by_lane.setdefault(row[0], []).append(job)
        return by_lane

    def jobs(self, admit: Callable[[Claimed], bool] | None) -> Iterator[Claimed]:
        """The jobs that `admit` lets through, for as long as their order is certain."""
        if admit is None and not self.has_groups:
            group = self._groups[""]
            self.shallow = self.unread = len(group.jobs) == group.depth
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
                self.shallow = bool(group.quota)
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
