"""The record that producers, handlers and the driver keep outside walq, and the terms that they share.

All append to one file, so the order of its records is an order in which things really happened.
A record is 32 bytes and never straddles a page, so a kill cannot tear one.
"""

import os
import struct
import time
from enum import IntEnum
from functools import cache

VARIABLE = "CHAOS_LEDGER"
UNAWARE = "CHAOS_UNAWARE"
"""Set for the supervisor that does not know the task `rare`."""
RECORD = struct.Struct("<BBHIQdd")
"""kind, task, detail, pid, n, time, value. A job is known by its task and the `n` that its producer chose."""

Kind = IntEnum(
    "Kind",
    [
        # Producers, and the operator
        "OFFER",  # About to enqueue. detail: the group or key. value: the first n of the call
        "ACK",  # value: the job's id, or 0 for a spooled file
        "DUPLICATE",  # value: the holder's id
        "REFUSED",  # Rolled back, or walq said that nothing was written
        "CANCEL",  # About to cancel
        "CANCELLED",
        "RETRY",  # About to retry a failed job
        "RETRIED",
        # Workers
        "BOOT",  # detail: its concurrency. n: its supervisor
        "START",  # detail: the attempt. value: the job's id, or 0 in a batch
        "ALIVE",
        "SAW",  # A debounced job ran with the arguments of this revision. value: the job's id
        "END",  # detail: an Ending. value: the thread
        # Faults, noted before they begin and after they end
        "KILL",  # pid: a worker, or a supervisor whose workers die with it. detail: whether its keeper is lost too
        "STOP",
        "CONTINUE",
        "OUTAGE",
        "RESTORED",  # detail: whether the database server crashed
        "PAUSED",  # The pausable task, noted once it is paused and before it is resumed
        "RESUME",
        # The database, once all is over
        "FINAL",  # detail: an index in STATES. pid: the result. value: the job's id
        "SPENT",  # detail: attempts. pid: crashes. value: the seconds from its due time to its finish
        "EFFECT",
    ],
)
Ending = IntEnum("Ending", "DONE RAISED INTERRUPTED PUT_OFF")
Task = IntEnum(
    "Task",
    "plain plain_async result slow flaky snoozes hangs crashes grouped rated unique kept parent child batched "
    "interval cron perishable delayed transfer receipt booked spooled refresh pausable step step_async rare metered "
    "debounced revision",
)
"""A debounced job's arguments change, so its `n` is its id. Each enqueue of it is a `revision`, which is no job."""
STATES = ("scheduled", "blocked", "pending", "running", "completed", "failed", "cancelled", "expired")

POOLS = {"serial": 1, "threaded": 4, "async": 16, "bulk": 1}
"""Their concurrency. Each has a queue of its name, and all but the last also share the default queue and RESULTS."""
RESULTS = "results"
"""A queue with so few jobs that retention deletes none."""
GROUP_LIMIT = 2
RATE, RATE_WINDOW = 10, 2.0
TTL = 0.3
DELAY = 0.5
DEBOUNCE = 0.1
MAX_CRASHES = 2
PERIODS = {Task.interval: 0.25, Task.cron: 1.0}
ATTEMPTS = {Task.flaky: 3, Task.hangs: 2, Task.transfer: 1000, Task.step: 2, Task.step_async: 2}

STEPS = (Task.step, Task.step_async)
"""They retry, snooze and fail, as their `n` says."""
SHARING = frozenset({Task.grouped, Task.pausable, Task.rare, Task.metered, *STEPS})
"""The tasks whose key is one of these groups."""
LIMITED, STRICT, LENIENT, NO_GROUP = range(12), range(20, 24), range(30, 34), 99


def group_options(key):
    if key == NO_GROUP:
        return {}
    if key in LIMITED:
        return {"group": f"group-{key}", "group_limit": GROUP_LIMIT}
    return {"group": f"ordered-{key}", "ordered": key in STRICT or "skip_failed"}


def must_fail(task, n):
    if task in STEPS:
        return n % 11 == 0
    return task in (Task.hangs, Task.crashes) or (task == Task.flaky and n % 4 >= ATTEMPTS[task])


def known_by(task, job, n):
    """A job's `n` in the ledger, given that of its arguments. One that no producer made has its due time."""
    return job.id if task == Task.debounced else n or round(job.scheduled_for.timestamp() * 1000)


def pack(kind, task=0, n=0, detail=0, value=0.0, pid=None, at=None):
    pid, at = os.getpid() if pid is None else pid, time.monotonic() if at is None else at
    return RECORD.pack(kind, task, detail, pid, n, at, value)


class Ledger:
    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

    def write(self, records):
        data = b"".join(records)
        if os.write(self._descriptor, data) != len(data):
            raise OSError("the ledger's disk is full")

    def note(self, *fields, **named):
        self.write([pack(*fields, **named)])

    def close(self):
        os.close(self._descriptor)


@cache
def shared():
    """The ledger of the run that started this process."""
    return Ledger(os.environ[VARIABLE])
