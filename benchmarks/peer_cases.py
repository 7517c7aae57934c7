"""What walq is compared with potatoq and dramatiq on: the same work as huey, with the target of not losing."""

from dataclasses import replace

from .cases import BY_NAME, Case, Target

_SHARED = ("drain-2", "drain-16", "sleep-32", "threads", "slow-sleep-32", "slow-producers", "enqueue", "latency")
_COSTS = ("idle-cpu", "idle-memory", "import")


def _not_to_lose(case: Case) -> Case:
    return replace(case, target=Target(1, at_most=case.unit != "jobs/s"), logged=None)


DRAMATIQ = [_not_to_lose(BY_NAME[name]) for name in (*_SHARED, *_COSTS)]

_BULK = BY_NAME["enqueue-many"]
# dramatiq has no bulk enqueue, and its command exits when a worker is killed.
POTATOQ = [
    *DRAMATIQ,
    _not_to_lose(BY_NAME["recovery"]),
    _not_to_lose(replace(_BULK, title="enqueue 1,000 at a time", other=_BULK.walq)),
]
