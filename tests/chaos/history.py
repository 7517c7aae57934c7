"""From the ledger to jobs, runs and processes, in one pass; and what the faults among them may excuse.

What a SIGSTOP excuses
----------------------
A lease is renewed six times in its length, so a worker that stands still for two thirds of one may lose it.
A shorter stop excuses nothing, and nor does a stop of any other process. A longer one *catches* the runs that
the worker had under way: those open in the ledger, and, up to its free capacity, the first to appear as it wakes,
which had passed walq's last check and not yet reached the handler's first line. From the moment at which the lease
could lapse, a caught run no longer counts as holding its job, its group's slot or its unique key.
It may still commit no transaction and store no result over its successor's.
"""

import gc
from bisect import bisect_left
from dataclasses import dataclass, field

from .ledger import RECORD, STATES, Ending, Kind, Task

NEVER = float("inf")
LAPSE = 2 / 3
"""The part of a lease for which a worker must stand still to lose it."""
CUT_OFF = 1 / 2
"""The part of a lease for which a remote database must be out of reach before workers are killed to be safe."""
LATENCY = 0.5
"""The longest that a process takes from walq's last check to the handler's first line, if nobody stops it."""
RECORDING = 1.0
"""The longest that an outcome may go unrecorded, counting only time in which nothing is stopped or out of action."""
REMOTE_RECORDING = 3.0
"""The same on a server: an outcome may just miss one transaction, and each may wait 1.5 s for a lock."""


@dataclass(slots=True, eq=False)
class Process:
    pid: int
    concurrency: int = 1
    last: int = 0
    """The position of its last sign of life."""
    last_calm: float = 0.0
    open: dict = field(default_factory=dict)
    stopped_at: float = 0.0
    stopped_calm: float = 0.0
    woke_at: float = -NEVER
    lapses_at: float = NEVER
    unseen: int = 0
    """How many runs the last long stop may have caught before their first line."""
    blows: list = field(default_factory=list)
    """Kills and long stops: the time it took effect, the time it was over, and the calm time at which it began."""


@dataclass(slots=True, eq=False)
class Run:
    process: Process
    attempt: int
    start: int
    at: float
    just_woken: bool
    end: int = 0
    end_calm: float = 0.0
    ending: int = 0
    lapses_at: float = NEVER

    @property
    def until(self):
        """The last position at which it is known to have been going."""
        return self.end or self.process.last

    @property
    def late(self):
        """It was caught before its first line."""
        return self.lapses_at <= self.at


@dataclass(slots=True, eq=False)
class Job:
    task: int
    n: int
    runs: tuple = ()
    id: int = 0
    other_id: int = 0
    key: int = 0
    call: float = 0.0
    offered_at: float = 0.0
    answer: int = 0
    answered: int = 0
    answered_at: float = NEVER
    holder: int = 0
    cancel_asked: bool = False
    cancelled_at: float = NEVER
    state: str = ""
    result: int = 0
    effects: int = 0

    def __str__(self):
        runs = [
            f"pid {run.process.pid} attempt {run.attempt} at {run.at:.3f} "
            + (Ending(run.ending).name.lower() if run.ending else "unended")
            for run in self.runs[-6:]
        ]
        return f"{Task(self.task).name} n={self.n} id={self.id} {self.state or 'not stored'}, runs {runs}"

    def known_as(self, job_id):
        if job_id and self.id and job_id != self.id:
            self.other_id = int(job_id)
        self.id = self.id or int(job_id)


@dataclass
class History:
    lease: float
    remote: bool
    jobs: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)
    """Each with its job, in the order of their starts."""
    outages: list = field(default_factory=list)
    """Those that can cost a repeat: the end, the start, the calm time at the start, and whether the server crashed."""
    losses: list = field(default_factory=list)
    """The times at which a fault may have cost a worker its claims."""

    def lost_a_worker(self, since, until):
        return bisect_left(self.losses, since - self.lease) < bisect_left(self.losses, until)

    def job(self, task, n):
        return self.jobs.get(n << 8 | task)

    def explains(self, run, successor):
        """The fault, if any, that took the outcome of `run` before it could be recorded."""
        process = run.process
        recorded_by = (run.end_calm if run.end else process.last_calm) + (
            REMOTE_RECORDING if self.remote else RECORDING
        )
        for effective, over, calm in process.blows:
            if effective <= successor.at and run.at <= over and calm <= recorded_by:
                return "a kill" if over == NEVER else "a stop past the lease"
        for index in range(bisect_left(self.outages, (run.at - self.lease,)), len(self.outages)):
            over, began, calm, crashed = self.outages[index]
            if calm > recorded_by or began > successor.at:
                break
            if crashed and run.at <= over:
                return "a crash of the server"
            if process.last < successor.start:
                return "a worker cut off from the server"
        return None


def read(data, lease, remote=False):
    gc.disable()  # Millions of objects, and no garbage among them.
    try:
        return _Reader(History(lease, remote)).read(data)
    finally:
        gc.enable()


class _Reader:
    def __init__(self, history):
        self._history, self._processes, self._trees = history, {}, {}
        self._position, self._now = 0, 0.0
        self._calm = 0.0
        """A clock that stands while any process is stopped, since it may hold a lock, or the database is out."""
        self._upsets, self._outage_began = 0, (0.0, 0.0)

    def read(self, data):
        steps, jobs = {kind.value: getattr(self, f"_{kind.name.lower()}") for kind in Kind}, self._history.jobs
        for kind, task, detail, pid, n, at, value in RECORD.iter_unpack(data):
            self._position += 1
            if at > self._now:  # A writer may be held up between reading the clock and writing.
                self._calm += 0 if self._upsets else at - self._now
                self._now = at
            if task and (job := jobs.get(key := n << 8 | task)) is None:
                job = jobs[key] = Job(task, n)
            steps[kind](job if task else n, detail, pid, value)
        self._history.losses.sort()
        return self._history

    def _offer(self, job, key, pid, call):
        job.key, job.call, job.offered_at = key, call, self._now

    def _answer(self, job, kind):
        job.answer, job.answered, job.answered_at = kind, self._position, self._now

    def _ack(self, job, _, pid, job_id):
        self._answer(job, Kind.ACK)
        job.known_as(job_id)

    def _duplicate(self, job, _, pid, holder):
        self._answer(job, Kind.DUPLICATE)
        job.holder = int(holder)

    def _refused(self, job, *_):
        self._answer(job, Kind.REFUSED)

    def _cancel(self, job, *_):
        job.cancel_asked = True

    def _cancelled(self, job, *_):
        job.cancelled_at = self._now

    def _boot(self, supervisor, concurrency, pid, _):
        process = self._processes[pid] = Process(pid, concurrency)
        self._trees.pop(pid, None)  # Process ids come round again.
        killed, workers = self._trees.setdefault(supervisor, ([], []))
        workers.append(process)
        process.blows += [blow for blow in killed if self._now < blow[0] + 2 * self._history.lease]

    def _alive(self, _, detail, pid, value):
        process = self._processes[pid]
        process.last, process.last_calm = self._position, self._calm
        return process

    def _start(self, job, attempt, pid, job_id):
        process = self._alive(0, 0, pid, 0)
        run = Run(process, attempt, self._position, self._now, self._now < process.woke_at + LATENCY)
        if run.just_woken and process.lapses_at < NEVER:
            _, previous = self._history.runs[-1] if self._history.runs else (None, None)
            same_batch = job.task == Task.batched and previous and process.open and previous.process is process
            if same_batch and previous.late:
                run.lapses_at = process.lapses_at
            elif process.unseen > 0:
                run.lapses_at, process.unseen = process.lapses_at, process.unseen - 1
        process.open[job] = run
        job.runs += (run,)
        job.known_as(job_id)
        self._history.runs.append((job, run))

    def _end(self, job, ending, pid, _):
        if run := self._alive(0, 0, pid, 0).open.pop(job, None):
            run.end, run.end_calm, run.ending = self._position, self._calm, ending

    def _kill(self, _, detail, pid, value):
        blow = (self._now, NEVER, self._calm)
        killed, workers = self._trees.setdefault(pid, ([], []))
        killed.append(blow)
        for process in workers or filter(None, [self._processes.get(pid)]):
            process.blows.append(blow)
            self._history.losses.append(self._now)

    def _stop(self, _, detail, pid, value):
        self._upsets += 1
        if process := self._processes.get(pid):
            process.stopped_at, process.stopped_calm = self._now, self._calm

    def _continue(self, _, detail, pid, value):
        self._upsets -= 1
        if not (process := self._processes.get(pid)) or not process.stopped_at:
            return
        lapses_at = process.stopped_at + self._history.lease * LAPSE
        process.woke_at, process.stopped_at = self._now, 0.0
        if lapses_at <= self._now:
            process.blows.append((lapses_at, self._now + LATENCY, process.stopped_calm))
            self._history.losses.append(lapses_at)
            calls = {Task.batched if job.task == Task.batched else job for job in process.open}
            process.lapses_at, process.unseen = lapses_at, process.concurrency - len(calls)
            for run in process.open.values():
                run.lapses_at = min(run.lapses_at, lapses_at)
        else:
            process.lapses_at = NEVER

    def _outage(self, *_):
        self._upsets += 1
        self._outage_began = (self._now, self._calm)

    def _restored(self, _, crashed, pid, value):
        self._upsets -= 1
        began, calm = self._outage_began
        if self._history.remote and (crashed or self._now - began >= self._history.lease * CUT_OFF):
            self._history.outages.append((self._now, began, calm, bool(crashed)))
            self._history.losses += [began, self._now]

    def _final(self, job, state, result, job_id):
        job.state, job.result = STATES[state], result
        job.known_as(job_id)

    def _effect(self, job, *_):
        job.effects += 1
