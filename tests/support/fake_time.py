"""A default client whose time moves only when a test moves it."""

from datetime import UTC, datetime, timedelta

import pytest

import walq

START = datetime(2030, 1, 1, 12, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


class Clock:
    def __init__(self):
        self.now = START.timestamp()

    def __call__(self):
        return self.now

    def drain_at(self, seconds):
        """Run what is due this long after START, and return the number of runs."""
        self.now = at(seconds).timestamp()
        return walq.Worker().drain()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def client(database, clock):
    with walq.Client(database, clock=clock) as client:
        walq.configure(client)
        yield client
