# mypy: disable-error-code="import-untyped"
"""walq as Django's task backend, with the queue in Django's own SQLite database."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import django
from django.conf import settings
from django.db import connection, transaction

import walq

from . import handlers
from .systems import BATCH, Handler
from .systems.walq_sqlite import Walq


def noop(number: int, payload: str) -> None:
    """A Django task is named by its function's path, and a walq task already has the handler's own."""
    handlers.noop(number, payload)


_FUNCTIONS: dict[Handler, Handler] = {handlers.noop: noop}


@cache
def _task(handler: Handler) -> Any:
    database = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}
    if not settings.configured:
        backend = {"BACKEND": "walq.contrib.django.WalqBackend"}
        settings.configure(DATABASES={"default": database}, TASKS={"default": backend})
        django.setup()
    tasks = import_module("django_tasks" if django.VERSION < (6,) else "django.tasks")
    return tasks.task(_FUNCTIONS[handler])


class WalqInDjango(Walq):
    settings = "Django's Tasks API, with the queue in Django's own SQLite database"

    def _bound(self, handler: Handler) -> Any:
        task = _task(handler)
        connection.close()
        connection.settings_dict["NAME"] = self.database
        return task

    def declare(self, handler: Handler) -> object:
        task = self._bound(handler)
        import_module("walq.contrib.django.setup")
        return task

    def enqueuer(self, handler: Handler, **options: Any) -> Callable[[int, str], object]:
        walq.configure(self.client)
        self.client.stats()  # Makes the tables.
        enqueue: Callable[[int, str], object] = self._bound(handler).using(**options).enqueue
        return enqueue

    def fill(self, handler: Handler, numbers: range, **options: Any) -> None:
        enqueue = self.enqueuer(handler, **options)
        for start in range(0, len(numbers), BATCH):
            with transaction.atomic():
                for number in numbers[start : start + BATCH]:
                    enqueue(number, handlers.PAYLOAD)


SYSTEM = WalqInDjango
