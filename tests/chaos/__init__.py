"""A seeded run of every feature under random faults, and a checker of what came of it: `python -m tests.chaos`."""
