"""Random operations on a storage, checked against a plain model of the rules.

The model leaves open what the rules leave open, which is the size of a claim and which group goes first.
It judges each job that a claim gives, and predicts everything else exactly.
"""

import itertools
import os
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from walq.base.units import Rate
from walq.options import UNLIMITED
from walq.storage import Settings, open_storage
from walq.storage.records import FINISHED, SKIPS_FAILED, STOPS_AT_FAILURE, WAITING, Outcome, State
from walq.testing.conformance.rig import Clock, Rig, job

EXAMPLES = int(os.environ.get("WALQ_MODEL_EXAMPLES", "80"))
LIMITS = {"": UNLIMITED, "one": 1, "two": 2, "free": UNLIMITED, "also free": UNLIMITED, "strict": 1, "lenient": 1}
ORDERED = {"strict": STOPS_AT_FAILURE, "lenient": SKIPS_FAILED}
RATE = Rate(3, 4.0)
RATED = "c"

pick = st.sampled_from
queues, tasks, groups = pick("ppq"), pick("aabc"), pick(["", *LIMITS])
indexes = st.lists(st.integers(0, 60), min_size=1, max_size=3)
options = st.fixed_dictionaries(
    {"task": tasks, "queue": queues, "group": groups},
    optional={"priority": pick([0, 1]), "delay": pick([-2, -1, 0, 2]), "rate_key": pick("kl"), "ttl": pick([3, 50])},
)
# What all the jobs of one example share, so that they often compete for a slot or a place.
crowding = pick(
    [
        {},
        {"queue": "p"},
        {"queue": "p", "group": "two"},
        {"queue": "p", "group": "", "priority": 0},
        {"group": "strict"},
        {"queue": "p", "group": "lenient"},
    ]
)


@dataclass(eq=False)
class Job:
    id: int
    task: str
    queue: str
    group: str
    due: float
    priority: int = 0
    rate_key: str = ""
    ttl: float | None = None
    unique: str | None = None
    unique_while: str = "unfinished"
    after_any: bool = False
    state: str = "blocked"
    holds_key: bool = True
    gave_up_key: bool = False
    slot: object = None
    start: tuple | None = None
    position: float = 0
    """In an ordered group."""
    marked: bool = False
    attempts: int = 0
    finished_at: float | None = None
    parents: set = field(default_factory=set)
    awaited: set = field(default_factory=set)
    overtaken_by: set = field(default_factory=set)
    """The groups served while this job was its own group's next, and could have gone."""

    @property
    def place(self):
        return -self.priority, self.due, self.id


class Model:
    def __init__(self, clock):
        self.clock = clock
        self.jobs, self.paused, self.overrides, self.starts = {}, set(), {}, []
        self.positions = itertools.count(1)

    def having(self, *states):
        return [j for j in self.jobs.values() if j.state in states]

    def holder(self, task, key):
        return next(
            (j for j in self.jobs.values() if key and (j.task, j.unique, j.holds_key) == (task, key, True)), None
        )

    def wait(self, j):
        j.state = "blocked" if j.awaited else "scheduled" if j.due > self.clock.now else "pending"
        j.overtaken_by.clear()

    def finish(self, j, state):
        j.state, j.finished_at, j.holds_key = state, self.clock.now, j.unique_while == "kept"
        self.tell_dependents(j, state)

    def tell_dependents(self, parent, end):
        for child in [j for j in self.jobs.values() if parent in j.awaited]:
            if end == "completed" or child.after_any:
                child.awaited.discard(parent)
                if child.state == "blocked" and not child.awaited:
                    child.due = max(child.due, self.clock.now)
                    self.wait(child)
            elif end == "cancelled" and child.state == "blocked":
                self.finish(child, "cancelled")

    def delete(self, j):
        del self.jobs[j.id]
        self.tell_dependents(j, "cancelled")
        for child in self.jobs.values():
            child.awaited.discard(j)

    def in_line(self, j):
        return j.state not in (["completed", "cancelled"] if j.group == "strict" else FINISHED)

    def join_back(self, j):
        """Its dependents in the group follow it, however many jobs lie between."""
        waiting = [j]
        for other in self.jobs.values():
            if other.state == "blocked" and not other.awaited.isdisjoint(waiting):
                waiting.append(other)
        for other in waiting:
            if (other.queue, other.group) == (j.queue, j.group):
                other.position = next(self.positions)

    def may_start(self, j, slot=None):
        group = [other for other in self.jobs.values() if (other.queue, other.group) == (j.queue, j.group)]
        if j.group in ORDERED and j is not min(filter(self.in_line, group), key=lambda other: other.position):
            return False
        running = len({r.slot for r in group if r.state == "running"} - {slot})
        recent = sum(key == j.rate_key and at > self.clock.now - RATE.window for key, at in self.starts)
        return (
            not self.paused & {("queue", j.queue), ("task", j.task)}
            and running < self.overrides.get((j.queue, j.group), LIMITS[j.group])
            and (j.task != RATED or recent < RATE.count)
        )

    def eligible(self, known, slot=None):
        return sorted(
            (j for j in self.having("pending") if j.task in known and self.may_start(j, slot)), key=lambda j: j.place
        )

    def start(self, j, known, slot):
        line = [other for other in self.eligible(known, slot) if other.queue == j.queue]
        assert j in line, "a job that may not start was given"
        assert j.priority == line[0].priority, "a higher priority was passed over"
        heads = {other.group: other for other in reversed(line) if other.priority == j.priority}
        assert heads.pop(j.group) is j, "an earlier job of the group was passed over"
        for head in heads.values():
            assert j.group not in head.overtaken_by, f"{j.group!r} had two turns before {head.group!r} had one"
            head.overtaken_by.add(j.group)
        for other in self.jobs.values():
            if (other.queue, other.group) == (j.queue, j.group):
                other.overtaken_by.clear()
        j.gave_up_key = j.holds_key and j.unique_while == "waiting"
        j.state, j.slot, j.holds_key = "running", slot or j.id, j.holds_key and not j.gave_up_key
        if j.task == RATED:
            j.start = (j.rate_key, self.clock.now)
            self.starts.append(j.start)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_database):
        super().__init__()
        clock = Clock()
        self.stack = ExitStack()
        self.storage = open_storage(self.stack.enter_context(new_database()), Settings(clock=clock))
        self.rig, self.model, self.clock = Rig(self.storage, clock), Model(clock), clock
        self.last_id, self.spent_tokens = 0, []

    def teardown(self):
        with self.stack:
            self.storage.close()

    def some(self, picks, *states):
        jobs = self.model.having(*(states or State))
        return list(dict.fromkeys(jobs[n % len(jobs)] for n in picks)) if jobs else []

    def add(self, given, parents=(), debounce=False):
        given = given | self.shared
        limits = {"group_limit": LIMITS[given["group"]], "ordered": ORDERED.get(given["group"], 0)}
        new = job(**given, **limits, after=tuple(p.id for p in parents), debounce=debounce)
        inserted = self.storage.insert([new])
        due = self.clock.now + given.pop("delay", 0)
        if holder := self.model.holder(given["task"], given.get("unique")):
            assert (list(inserted.ids), inserted.duplicates) == ([holder.id], {0})
            if debounce and holder.state in WAITING:
                moved = holder.group != new.group
                holder.due, holder.group, holder.rate_key = due, new.group, new.rate_key
                if moved and new.group in ORDERED:
                    self.model.join_back(holder)
                self.model.wait(holder)
            return
        assert not inserted.duplicates and inserted.ids[0] > self.last_id
        self.last_id = inserted.ids[0]
        j = self.model.jobs[self.last_id] = Job(self.last_id, due=due, parents=set(parents), **given)
        j.position = next(self.model.positions)
        j.awaited = {p for p in parents if p.state not in (FINISHED if j.after_any else ["completed"])}
        self.model.wait(j)
        if any(p.state == "cancelled" for p in j.awaited):
            self.model.finish(j, "cancelled")

    @initialize(backlog=st.lists(st.tuples(options, st.integers(1, 6)), min_size=4, max_size=10), shared=crowding)
    def begin(self, backlog, shared):
        self.shared = shared
        for given, copies in backlog:
            self.enqueue(given, copies)

    @rule(given=options, copies=st.integers(1, 4))
    def enqueue(self, given, copies):
        for _ in range(copies):
            self.add(given)

    @rule(given=options, key=pick("uuv"), scope=pick(["unfinished", "waiting", "kept", "debounce"]))
    def enqueue_unique(self, given, key, scope):
        held_while = scope.replace("debounce", "waiting")
        self.add(given | {"unique": key, "unique_while": held_while}, debounce=scope == "debounce")

    @rule(given=options, picks=indexes, after_any=st.booleans())
    def enqueue_dependent(self, given, picks, after_any):
        self.add(given | {"after_any": after_any}, self.some(picks))

    def claim_once(self, limit, width, known):
        """A width of 0 stands for a serial worker."""
        request = {"costs": dict.fromkeys(known, 0.0), "rates": {RATED: (RATE, "")}}
        request |= {"width": min(width, limit) or 1, "serial": not width}
        result = self.rig.ask(limit, **request)
        for _ in self.model.jobs:
            if result.jobs or result.retry_at != self.clock.now:
                break
            result = self.rig.ask(limit, **request)
        assert bool(result.jobs) == bool(self.model.eligible(known)), "a job that may start was withheld"
        assert len(result.jobs) <= limit
        started = [self.model.jobs[claimed.id] for claimed in result.jobs]
        slot = None if width else object()
        for position, j in enumerate(started):
            self.model.start(j, known, slot)
            assert not (j.unique and j.gave_up_key and position >= request["width"]), "a key was given up early"
        return started

    @rule(limit=pick([1, 2, 3, 8]), width=pick([0, 1, 2, 8]), known=pick(["abc", "abc", "a", "bc"]))
    def claim(self, limit, width, known):
        self.claim_once(1, 1, known)
        self.claim_once(limit, width, known)

    @rule(limit=pick([1, 2, 3, 8]), width=pick([0, 1, 2, 8]), rounds=st.integers(1, 6))
    def work(self, limit, width, rounds):
        for _ in range(rounds):
            for j in self.claim_once(limit, width, "abc"):
                self.end(j, "completed")

    def end(self, j, how):
        token = self.rig.tokens[j.id]
        self.spent_tokens.append((j.id, token))
        if how == "completed":
            self.rig.complete(j.id)
        elif how == "failed":
            self.rig.fail(j.id)
        elif how == "retried":
            self.rig.report(self.rig.outcome(j.id, State.SCHEDULED, due=self.clock.now + 1))
        else:
            self.rig.hand_back(j.id)
        if how != "handed back":
            j.attempts, j.ttl = j.attempts + 1, None
        elif j.task == RATED:
            self.model.starts.remove(j.start)
        if j.marked and how != "completed":
            self.model.finish(j, "cancelled")
        elif how in FINISHED:
            self.model.finish(j, how)
        else:
            if how == "handed back" and j.gave_up_key and not self.model.holder(j.task, j.unique):
                j.holds_key = True
            j.due = self.clock.now + 1 if how == "retried" else j.due
            self.model.wait(j)
        j.marked = False

    @precondition(lambda self: self.model.having("running"))
    @rule(picks=indexes, how=pick(["completed", "failed", "retried", "handed back"]))
    def record(self, picks, how):
        for j in self.some(picks, "running"):
            self.end(j, how)

    @precondition(lambda self: self.spent_tokens)
    @rule(state=pick([State.COMPLETED, State.FAILED, State.PENDING]))
    def report_with_stale_tokens(self, state):
        assert self.rig.report(*(Outcome(*claim, state, attempted=True) for claim in self.spent_tokens)) == {}

    @rule(seconds=pick([1, 2, 5]))
    def pass_time(self, seconds):
        self.rig.tick(seconds)
        self.storage.compact()
        for j in self.model.having("scheduled"):
            self.model.wait(j)
        for j in self.model.having("pending"):
            if j.ttl is not None and j.due + j.ttl <= self.clock.now:
                self.model.finish(j, "expired")

    @rule(what=pick([("queue", "p"), ("queue", "q"), ("task", "a"), ("task", "b")]), paused=pick([False, False, True]))
    def pause(self, what, paused):
        self.storage.set_paused(*what, paused)
        (self.model.paused.add if paused else self.model.paused.discard)(what)

    @rule(queue=queues, group=groups.filter(bool), limit=pick([None, 1, 3]))
    def override_limit(self, queue, group, limit):
        self.storage.set_group_limit(queue, group, limit)
        self.model.overrides[queue, group] = limit or LIMITS[group]

    @rule(index=st.integers(0, 60))
    def cancel(self, index):
        for j in self.some([index]):
            possible = j.state not in ("completed", "cancelled")
            assert self.storage.cancel([j.id]) == possible
            if j.state == "running":
                j.marked = True
            elif possible:
                self.model.finish(j, "cancelled")

    @precondition(lambda self: self.model.having("failed", "expired", "cancelled"))
    @rule(picks=indexes)
    def retry(self, picks):
        for j in self.some(picks, "failed", "expired", "cancelled"):
            needs_key = j.unique_while == "unfinished"
            possible = not (needs_key and self.model.holder(j.task, j.unique))
            assert self.storage.retry([j.id]) == possible
            if possible:
                if j.group in ORDERED and not self.model.in_line(j):
                    self.model.join_back(j)
                j.due, j.attempts, j.finished_at, j.holds_key = self.clock.now, 0, None, j.holds_key or needs_key
                self.model.wait(j)

    @rule(picks=indexes, delay=pick([-3, 0, 2]))
    def reschedule(self, picks, delay):
        chosen = self.some(picks)
        moved = [j for j in chosen if j.state in WAITING]
        assert self.storage.reschedule([j.id for j in chosen], self.clock.now + delay) == len(moved)
        for j in moved:
            j.due = self.clock.now + delay
            self.model.wait(j)

    @rule(index=st.integers(0, 60))
    def delete(self, index):
        for j in self.some([index]):
            assert self.storage.delete([j.id], [*WAITING, *FINISHED]) == (j.state != "running")
            if j.state != "running":
                self.model.delete(j)

    @rule(state=pick([State.COMPLETED, *FINISHED]), age=pick([None, 1.5]), count=pick([None, 0, 2]))
    def prune(self, state, age, count):
        while self.storage.prune(state, age, count):
            pass
        # A failed or expired dependent may yet be retried, and read its parents then.
        needed = {p for j in self.jobs_except("completed", "cancelled") for p in j.parents}
        needed |= {j for j in self.model.having("failed", "expired") if j.group == "strict"}
        newer = Counter()
        for j in sorted(self.model.having(state), key=lambda j: (j.finished_at, j.id), reverse=True):
            too_old = age is not None and j.finished_at < self.clock.now - age
            if j not in needed and (too_old or (count is not None and newer[j.queue] >= count)):
                self.model.delete(j)
            newer[j.queue] += 1

    def jobs_except(self, *states):
        return self.model.having(*(set(State) - set(states)))

    @invariant()
    def jobs_are_as_predicted(self):
        def facts(jobs):
            return [(j.id, str(j.state), j.due, j.group, j.attempts, j.finished_at) for j in jobs]

        assert facts(self.storage.get(list(range(self.last_id + 2)))) == facts(self.model.jobs.values())
        counted = {(count.queue, count.state): count.jobs for count in self.storage.counts()}
        assert counted == Counter((j.queue, j.state) for j in self.model.jobs.values())


def test_storage_follows_the_model(database, request):
    """For a longer search that also shrinks a failure, set WALQ_MODEL_EXAMPLES and pass --timeout=0."""
    on_server = "://" in database
    new_database = request.getfixturevalue("cluster").database if on_server else lambda: nullcontext(":memory:")
    run_state_machine_as_test(
        seed(EXAMPLES)(lambda: Machine(new_database)),
        settings=settings(
            max_examples=EXAMPLES // 4 if on_server else EXAMPLES,
            stateful_step_count=50,
            deadline=None,
            database=None,
            phases=[Phase.generate, Phase.shrink] if "WALQ_MODEL_EXAMPLES" in os.environ else [Phase.generate],
            suppress_health_check=[HealthCheck.too_slow],
        ),
    )
