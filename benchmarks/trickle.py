"""A producer that enqueues every few milliseconds, and notes its longest wait.

It has a process of its own, so that what the measuring process does meanwhile cannot keep the GIL from it.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import walq

from .handlers import CAPACITY, PAYLOAD, noop
from .systems.walq_sqlite import as_task
from .trial import Invalid

_GAP = 0.005


@dataclass
class Enqueues:
    stored: int = 0
    slowest: float = 0


def _produce(database: str, pipe: Connection) -> None:
    with walq.Client(database) as client:
        store = as_task(noop).using(client=client, delay="1d").enqueue
        store(CAPACITY - 1, PAYLOAD)  # Connects.
        enqueues = Enqueues(stored=1)
        pipe.send("ready")
        while not pipe.poll(_GAP):
            start = time.monotonic()
            with suppress(walq.DatabaseBusy):  # The wait that ended in a refusal counts too.
                store(CAPACITY - 1, PAYLOAD)
                enqueues.stored += 1
            enqueues.slowest = max(enqueues.slowest, time.monotonic() - start)
        pipe.send(enqueues)


@contextmanager
def producing(database: str) -> Iterator[Enqueues]:
    """What this yields is filled in when the block ends. The jobs are due tomorrow."""
    fresh = multiprocessing.get_context("spawn")  # A fork would inherit connections.
    pipe, far_end = fresh.Pipe()
    process, enqueues = fresh.Process(target=_produce, args=(database, far_end)), Enqueues()
    process.start()
    far_end.close()
    try:
        pipe.recv()
        yield enqueues
        pipe.send("stop")
        reported = pipe.recv()
        enqueues.stored, enqueues.slowest = reported.stored, reported.slowest
    except (EOFError, BrokenPipeError):
        raise Invalid("the producer failed") from None
    finally:
        process.kill()
        process.join()
        pipe.close()
