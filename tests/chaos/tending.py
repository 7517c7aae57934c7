"""Someone who looks after the ordered groups. No fault falls on them, but the database may be out of action."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import walq

from . import ledger
from .ledger import Kind, Task


class Operator:
    def __init__(self, client, book, seed):
        self._client, self._ledger, self._random = client, book, random.Random(f"{seed}/operator")
        self._skipped = set()

    @contextmanager
    def on_duty(self):
        over = threading.Event()

        def watch():
            while not over.wait(0.2):
                self.tend()

        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(watch)
            try:
                yield
            finally:
                over.set()
        watching.result()

    def tend(self):
        """Retry or cancel each head that has stopped its group, and retry once some that their groups have skipped."""
        with suppress(walq.StorageError):
            for job in [job for task in ledger.STEPS for job in self._client.jobs("failed", task=task.name)]:
                if job.id in self._skipped:
                    continue
                if lenient := job.args["key"] in ledger.LENIENT:
                    self._skipped.add(job.id)
                if self._random.random() < 0.5:
                    self._change(job, self._client.retry, Kind.RETRY, Kind.RETRIED)
                elif not lenient:
                    self._change(job, self._client.cancel, Kind.CANCEL, Kind.CANCELLED)

    def _change(self, job, change, before, after):
        self._ledger.note(before, Task[job.task], job.args["n"])
        if change([job]):
            self._ledger.note(after, Task[job.task], job.args["n"])
