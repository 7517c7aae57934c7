"""How often a producer uses each feature. Kept apart from the tasks, which must not be defined in the driver."""

from .ledger import PERIODS, Task

FEATURES = {
    "bulk": 25,
    "awaited": 5,
    "result": 8,
    "slow": 1,
    "flaky": 5,
    "snoozes": 1,
    "hangs": 0.2,
    "crashes": 0.05,
    "grouped": 1,
    "rated": 0.15,
    "unique": 15,
    "kept": 4,
    "family": 3,
    "batched": 3,
    "perishable": 5,
    "delayed": 3,
    "cancel": 2,
    "transfer": 10,
    "booked": 5,
    "spooled": 5,
    "refresh": 5,
    "pausable": 5,
    "retry": 0.5,
    "step": 4,
    "rare": 2,
    "metered": 0.12,
    "debounced": 4,
}
"""Tries per second."""
_TASKS = {"bulk": "plain", "awaited": "plain_async", "family": "child", "cancel": "slow", "retry": "flaky"}
_SURE = 40
"""So many tries by each of two producers that, at a fifth of the pace, the chance of none is one in ten million."""


def expected(features, seconds):
    """The tasks that a run of this length cannot fail to use."""
    sure = [name for name in features if FEATURES[name] * features.count(name) * seconds >= _SURE]
    return {Task[_TASKS.get(name, name)] for name in sure} | set(PERIODS)
