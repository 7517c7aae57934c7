"""The chaos checker can fail: on bugs planted in walq itself, and on a ledger with each kind of violation."""

import re

import pytest

from .chaos import checker, database, driver, history, ledger
from .chaos.ledger import Ending, Kind, Task

LEASE = 3.0
A, B, C, TREE = 11, 12, 13, 10

NO_FENCING = """
from contextlib import contextmanager
from walq.storage.sql import store

@contextmanager
def transaction(self, job, token, patience):
    with self._db.lend(patience) as session:
        yield session.connection
        session.run("UPDATE walq_jobs SET committed = 1 WHERE id = :id", id=job)

store.SqlStorage.transaction = transaction
"""
COMPLETING_BEFORE_RUNNING = """
from walq.storage.records import Outcome, Report, State
from walq.worker.run import Run

def execute(self, execute=Run.execute):
    done = Outcome(self.id, self._token, State.COMPLETED, self._job.due, self._job.due)
    self._host.client.storage.exchange(self._host.slot.worker, Report(outcomes=[done]), None, 5)
    execute(self)

Run.execute = execute
"""


@pytest.mark.parametrize(
    ("bug", "faults", "feature", "expected"),
    [
        pytest.param(NO_FENCING, "stop_tree", "transfer", "effects: its row was written 2 times", id="no fencing"),
        pytest.param(
            COMPLETING_BEFORE_RUNNING,
            "kill_worker",
            "result",
            "lost: result n=[^,]* completed, .* unended",
            id="completing before running",
        ),
    ],
)
@pytest.mark.timeout(300)
def test_a_bug_planted_in_walq_is_caught(tmp_path, monkeypatch, bug, faults, feature, expected):
    (tmp_path / "sitecustomize.py").write_text(bug)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # A bug shows only when a fault lands on a running job, so the run is repeated until one has.
    for seed in range(12):
        (folder := tmp_path / str(seed)).mkdir()
        plan = driver.Plan(seconds=3, seed=seed, lease=0.8, brief=0, faults=(faults,), features=(feature,) * 4)
        found = "\n".join(f"{kind}: {detail}" for kind, detail in driver.run(plan, folder).violations)
        assert "still outstanding" not in found, "the planted bug broke more than it was meant to"
        if re.search(expected, found):
            break
    assert re.search(expected, found)


def test_a_damaged_file_is_caught(tmp_path):
    queue = database.Sqlite(tmp_path)
    connection = database.connect(queue.location)
    connection.executescript("CREATE TABLE t (a, b); CREATE INDEX i ON t (a); INSERT INTO t VALUES (1, 2)")
    assert not queue.damage()
    connection.executescript(
        "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET sql = 'CREATE INDEX i ON t (b)' WHERE name = 'i'"
    )
    connection.close()
    assert queue.damage()


class Story:
    """A ledger written by hand, with three workers that run one job at a time."""

    def __init__(self):
        self.records, self.now = [], 100.0
        for pid in (A, B, C):
            self.note(Kind.BOOT, n=TREE if pid == A else 20, detail=1, pid=pid)

    def note(self, kind, task=0, n=0, detail=0, value=0.0, pid=1):
        self.records.append(ledger.pack(kind, task, n, detail, value, pid, self.now))
        return self.wait(0.001)

    def wait(self, seconds):
        self.now += seconds
        return self

    def offer(self, task, n=1, answer=Kind.ACK):
        self.task = task
        return self.note(Kind.OFFER, task, n, value=n).note(answer, task, n, value=n)

    def start(self, pid, n=1, attempt=1):
        return self.note(Kind.START, self.task, n, attempt, n, pid)

    def end(self, pid, n=1, ending=Ending.DONE):
        return self.note(Kind.END, self.task, n, ending, pid=pid)

    def run(self, pid, n=1):
        return self.start(pid, n).end(pid, n)

    def done(self, task, n=1):
        return self.offer(task, n).run(A, n)

    def fault(self, kind, pid=1):
        return self.note(kind, pid=pid)

    def final(self, state, result=0):
        return self.note(Kind.FINAL, self.task, 1, ledger.STATES.index(state), 1, result)

    def effect(self):
        return self.note(Kind.EFFECT, self.task, 1)

    def fired(self, *times):
        for job_id, n in enumerate(times, 1):
            self.note(Kind.START, Task.cron, n, 1, job_id, A).note(Kind.END, Task.cron, n, Ending.DONE, pid=A)
        return self

    def violations(self, remote=False):
        return {found.kind for found in checker.check(history.read(b"".join(self.records), LEASE, remote))}


def caught(story, task=Task.plain, seconds=LEASE, stopped=A):
    """A's job goes to B during a stop, and A then finishes it too."""
    story.offer(task).start(A).fault(Kind.STOP, stopped).wait(seconds).run(B)
    return story.fault(Kind.CONTINUE, stopped).end(A)


def crowd(story, task, pids):
    for n, pid in enumerate(pids, 1):
        story.offer(task, n).start(pid, n)
    for n, pid in enumerate(pids, 1):
        story.end(pid, n)
    return story


def burst(story, starts):
    for n in range(1, starts + 1):
        story.done(Task.rated, n)
    return story


def woken(story, jobs):
    """A, stopped with nothing open, starts jobs on waking that B is running."""
    story.fault(Kind.STOP, A).wait(LEASE)
    for n in range(1, jobs + 1):
        story.offer(Task.plain, n).start(B, n)
    story.fault(Kind.CONTINUE, A)
    for n in range(1, jobs + 1):
        story.run(A, n).end(B, n)
    return story


def outage(story, seconds):
    return story.done(Task.plain).fault(Kind.OUTAGE).wait(seconds).fault(Kind.RESTORED).run(B)


SOUND = {
    "a job that runs once": lambda s: s.done(Task.plain).final("completed"),
    "a retry": lambda s: s.offer(Task.flaky).start(A).end(A, ending=Ending.RAISED).start(B, attempt=2).end(B),
    "a repeat after a kill": lambda s: s.offer(Task.plain).start(A).fault(Kind.KILL, A).run(B),
    "a repeat after the supervisor's kill": lambda s: s.done(Task.plain).fault(Kind.KILL, TREE).run(B),
    "an overlap with a run stopped past its lease": caught,
    "a run stopped just before its first line": lambda s: woken(s, 1),
    "the successor's result": lambda s: caught(s, Task.result).final("completed", B),
    "a full group": lambda s: crowd(s, Task.grouped, [A, B]),
    "a rate used up": lambda s: burst(s, ledger.RATE),
    "a key used twice in turn": lambda s: s.done(Task.unique).done(Task.unique, 2),
    "a steady schedule": lambda s: s.fired(1000, 2000, 3000),
    "one effect": lambda s: s.done(Task.ordered).effect(),
}
BROKEN = {
    "never run": ("lost", lambda s: s.offer(Task.plain)),
    "completed but unfinished": ("lost", lambda s: s.offer(Task.plain).start(A).final("completed")),
    "left waiting": ("lost", lambda s: s.done(Task.plain).final("pending")),
    "cancelled unasked": ("lost", lambda s: s.offer(Task.plain).final("cancelled")),
    "half of a call": (
        "lost",
        lambda s: s.note(Kind.OFFER, Task.cron, 1, value=1).note(Kind.OFFER, Task.cron, 2, value=1).fired(1),
    ),
    "run though refused": ("phantom", lambda s: s.offer(Task.plain, answer=Kind.REFUSED).run(A)),
    "two at once": ("overlap", lambda s: s.offer(Task.plain).start(A).run(B).end(A)),
    "killed too late": (
        "overlap",
        lambda s: s.offer(Task.plain).start(A).run(B).fault(Kind.ALIVE, A).fault(Kind.KILL, A),
    ),
    "a short stop": ("overlap", lambda s: caught(s, seconds=LEASE / 2)),
    "another's stop": ("overlap", lambda s: caught(s, stopped=C)),
    "taken early in a long stop": (
        "overlap",
        lambda s: s.offer(Task.plain).start(A).fault(Kind.STOP, A).run(B).wait(LEASE).fault(Kind.CONTINUE, A).end(A),
    ),
    "a further job begun on a lapsed lease": ("overlap", lambda s: woken(s, 2)),
    "no fault": ("repeat", lambda s: s.done(Task.plain).run(B)),
    "another's kill": ("repeat", lambda s: s.done(Task.plain).fault(Kind.KILL, C).run(B)),
    "a kill long after the end": ("repeat", lambda s: s.done(Task.plain).wait(5).fault(Kind.KILL, A).run(B)),
    "a lock on a local file": ("repeat", lambda s: outage(s, 2 * LEASE)),
    "charged for a kill": (
        "repeat",
        lambda s: s.offer(Task.flaky).start(A).fault(Kind.KILL, A).start(B, attempt=2).end(B),
    ),
    "a stale result": ("fencing", lambda s: caught(s, Task.result).final("completed", A)),
    "one too many in a group": ("group", lambda s: crowd(s, Task.grouped, [A, B, C])),
    "one start too many": ("rate", lambda s: burst(s, ledger.RATE + 1)),
    "twins waiting": ("unique", lambda s: s.offer(Task.unique).offer(Task.unique, 2).run(A).run(A, 2)),
    "a kept key used again": ("unique", lambda s: s.done(Task.kept).done(Task.kept, 2)),
    "turned away for nobody": ("unique", lambda s: s.offer(Task.unique, answer=Kind.DUPLICATE)),
    "fired twice": ("schedule", lambda s: s.fired(1000, 2000, 2000)),
    "not fired": ("schedule", lambda s: s.fired(1000, 3000)),
    "written twice, even after a stop": ("effects", lambda s: caught(s, Task.transfer).effect().effect()),
    "a job without its row": ("effects", lambda s: s.done(Task.ordered)),
    "a row without its job": ("effects", lambda s: s.done(Task.transfer).effect()),
    "before its parent": ("order", lambda s: s.offer(Task.parent).done(Task.child).done(Task.parent)),
    "before its time": ("delay", lambda s: s.done(Task.delayed)),
    "after its cancel": (
        "cancel",
        lambda s: s.offer(Task.delayed).note(Kind.CANCELLED, Task.delayed, 1).wait(1).run(A),
    ),
    "after its ttl": ("ttl", lambda s: s.offer(Task.perishable).wait(5).run(A)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_ledger_passes(name):
    assert SOUND[name](Story()).violations() == set()


@pytest.mark.parametrize("name", BROKEN)
def test_a_violation_is_named(name):
    kind, tell = BROKEN[name]
    assert kind in tell(Story()).violations()


def test_only_a_long_outage_of_a_server_explains_a_repeat():
    assert outage(Story(), LEASE).violations(remote=True) == set()
    assert outage(Story(), LEASE / 4).violations(remote=True) == {"repeat"}
