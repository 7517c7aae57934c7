"""How often a producer uses each feature. Kept apart from the tasks, which must not be defined in the driver."""

FEATURES = {
    "bulk": 25,
    "awaited": 5,
    "result": 8,
    "slow": 1,
    "flaky": 5,
    "snoozes": 1,
    "hangs": 0.5,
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
    "ordered": 5,
}
