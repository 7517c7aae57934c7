"""The guarantees, each checked against a history in time linear in its length."""

from collections import Counter, defaultdict, deque
from itertools import pairwise
from typing import NamedTuple

from . import ledger
from .history import LATENCY, NEVER
from .ledger import Ending, Kind, Task

_CLOCKS = 0.01
"""How far the ledger's clock and the database's may drift apart during one job."""


class Violation(NamedTuple):
    kind: str
    detail: str


def check(history, excused=None):
    """Every violation. `excused` counts the repeats and overlaps that faults explain."""
    excused, found, by_task = Counter() if excused is None else excused, [], defaultdict(list)
    for job in history.jobs.values():
        by_task[job.task].append(job)
        found += _fate(job)
        if len(job.runs) > 1:
            found += _crowding("overlap", [(job, run) for run in job.runs], 1, excused)
            found += _repeats(history, job, excused)
    found += _whole_calls(history)
    for runs in _runs_by_key(history, Task.grouped):
        found += _crowding("group", runs, ledger.GROUP_LIMIT, excused)
    for runs in _runs_by_key(history, Task.rated):
        found += _rate(runs)
    for task in (Task.unique, Task.kept):
        found += _unique(by_task[task])
    for task, period in ledger.PERIODS.items():
        found += _schedule(by_task[task], period)
    for task, rule in _RULES:
        found += [
            Violation(rule.__name__[1:], f"{what}: {job}") for job in by_task[task] if (what := rule(history, job))
        ]
    return found


def _succeeded(job):
    return any(run.ending == Ending.DONE for run in job.runs)


def _exists(job):
    return bool(job and (job.id or job.runs))


def _fate(job):
    """A job that was accepted ends as its handler's runs say it should, and no other job exists."""
    if job.other_id:
        kind = "schedule" if job.task in ledger.PERIODS else "twice stored"
        yield Violation(kind, f"also stored as job {job.other_id}: {job}")
    if not _exists(job):
        return
    if job.answer in (Kind.REFUSED, Kind.DUPLICATE):
        yield Violation("phantom", f"stored, though the answer was {Kind(job.answer).name}: {job}")
    elif not _ended_rightly(job):
        yield Violation("lost", str(job))


def _ended_rightly(job):
    if job.cancel_asked and job.state == "cancelled":
        return True
    if job.state == "expired":
        return job.task == Task.perishable and not job.runs
    if ledger.must_fail(job.task, job.n):
        # A timeout may strike before the handler's first line.
        tried = job.task == Task.hangs or any(run.attempt == ledger.ATTEMPTS.get(job.task, 1) for run in job.runs)
        return job.state == "failed" and tried
    if job.task in ledger.PERIODS and job.state in ledger.STATES[:4]:
        return True  # It fired after the driver saw the queue empty.
    # Retention deletes completed jobs. A transaction completes its job, even if the handler gets no further.
    return job.state in ("completed", "") and (_succeeded(job) or (job.task == Task.transfer and job.effects > 0))


def _whole_calls(history):
    """A call that its producer did not live to see answered stored all of its jobs, or none."""
    calls = defaultdict(list)
    for job in history.jobs.values():
        if job.call and not job.answer:
            calls[job.task, job.call].append(job)
    for jobs in calls.values():
        if 0 < (stored := sum(map(_exists, jobs))) < len(jobs):
            yield Violation("lost", f"only {stored} of the {len(jobs)} jobs of one call were stored: {jobs[0]}")


def _crowding(kind, runs, limit, excused):
    going = []
    for job, run in runs:
        going = [(other, earlier) for other, earlier in going if earlier.until > run.start]
        holders = [other for other, earlier in going if run.at < earlier.lapses_at]
        if len(holders) >= limit and not run.late:
            yield Violation(kind, f"at {run.at:.3f}, {job} began beside {[other.id for other in holders]}")
            continue
        if len(going) >= limit:
            excused[f"{kind} with a run caught by a stop past the lease"] += 1
        going.append((job, run))


def _repeats(history, job, excused):
    for run, successor in pairwise(job.runs):
        failed = run.ending == Ending.RAISED or job.task == Task.hangs
        if failed and run.attempt + 1 == successor.attempt <= ledger.ATTEMPTS.get(job.task, 1):
            continue
        if run.ending == Ending.PUT_OFF and successor.attempt == run.attempt:
            continue
        if successor.late:
            excused["repeat after a stop past the lease"] += 1
        elif (successor.attempt <= run.attempt or run.late) and (fault := history.explains(run, successor)):
            excused[f"repeat after {fault}"] += 1
        else:
            yield Violation("repeat", f"no fault explains the run at {successor.at:.3f}: {job}")


def _runs_by_key(history, task):
    runs = defaultdict(list)
    for job, run in history.runs:
        if job.task == task:
            runs[job.key].append((job, run))
    return runs.values()


def _rate(runs):
    """A start that is noted as its worker wakes may have been made before the stop, so its time is unknown."""
    recent = deque(maxlen=ledger.RATE)
    for job, run in runs:
        if not run.just_woken:
            if len(recent) == ledger.RATE and run.at - recent[0] < ledger.RATE_WINDOW - LATENCY:
                yield Violation("rate", f"{ledger.RATE + 1} starts in {run.at - recent[0]:.3f} s, the last {job}")
            recent.append(run.at)


def _unique(jobs):
    """A job surely holds its key from the first sign of it to the end of its last sound run, or for good if kept."""
    spans, keys = [], {job.id: job.key for job in jobs if job.id}
    for job in jobs:
        if job.holder and keys.get(job.holder) != job.key:
            yield Violation("unique", f"turned away for job {job.holder}, which never had its key: {job}")
        first = min([job.answered if job.answer == Kind.ACK else NEVER, *(run.start for run in job.runs)])
        last = max((run.until for run in job.runs if run.lapses_at == NEVER), default=0)
        if first < (last := NEVER if job.task == Task.kept else last):
            spans.append((first, last, job))
    holders = {}
    for first, last, job in sorted(spans, key=lambda span: span[0]):  # They are all but in order already.
        until, holder = holders.get(job.key, (0, None))
        if first < until:
            yield Violation("unique", f"{job} was stored while its key was held by {holder}")
        if last > until:
            holders[job.key] = (last, job)


def _schedule(jobs, period):
    for earlier, later in pairwise(sorted(jobs, key=lambda job: job.n)):
        if abs((gap := (later.n - earlier.n) / 1000) - period) > _CLOCKS:
            yield Violation("schedule", f"due {gap} s after the one before, not {period} s: {later}")


def _effects(history, job):
    if job.effects != _exists(job):
        return f"its row was written {job.effects} times"
    if job.task == Task.transfer and _exists(history.job(Task.receipt, job.n)) != bool(job.effects):
        return "its row and the job that it enqueued did not commit together"


def _fencing(history, job):
    """The stored result is that of the last run to be given the job."""
    last = max((index for index, run in enumerate(job.runs) if not run.late), default=0)
    owners = [run.process.pid for run in job.runs[last:] if run.ending == Ending.DONE]
    return job.state == "completed" and job.result not in owners and f"it has the result of pid {job.result}"


def _order(history, job):
    ends = [run.end for run in history.job(Task.parent, job.n).runs if run.ending == Ending.DONE]
    return job.runs and job.runs[0].start < min(ends, default=NEVER) and "it began before its parent completed"


def _delay(history, job):
    return job.runs and job.runs[0].at < job.offered_at + ledger.DELAY - _CLOCKS and "it began before it was due"


def _cancel(history, job):
    in_time = job.cancelled_at < job.offered_at + ledger.DELAY - _CLOCKS
    return in_time and job.runs and "it ran, though it was cancelled before it was due"


def _ttl(history, job):
    """A job whose worker was lost before the handler's first line may have started, for all walq knows."""
    if not job.runs or job.runs[0].just_woken or job.runs[0].at <= job.answered_at + ledger.TTL + LATENCY:
        return None
    return not history.lost_a_worker(job.offered_at, job.runs[0].at) and "it began after its ttl"


_RULES = [
    (Task.transfer, _effects),
    (Task.ordered, _effects),
    (Task.result, _fencing),
    (Task.child, _order),
    (Task.delayed, _delay),
    (Task.delayed, _cancel),
    (Task.perishable, _ttl),
]
