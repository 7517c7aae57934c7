"""Background jobs for Python on one SQLite file, with no broker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import events
from .client import Client
from .client.default import configure, get_client
from .client.job import Job, JobError, Progress
from .client.stats import Schedule, Stats
from .config.schedules import Cron, Every
from .definitions.prepared import Prepared
from .errors import (
    ClientClosed,
    CommitUnknown,
    ConfigError,
    Conflict,
    DatabaseBusy,
    DiskFull,
    Fatal,
    Interrupted,
    InvalidArguments,
    InvalidOption,
    JobFailed,
    JobNotFound,
    LeaseLost,
    Overloaded,
    Snooze,
    StorageError,
    WalqError,
)
from .events import off, on
from .options import Backoff
from .runtime.current import CurrentJob, current_job
from .runtime.hooks import condition, middleware, on_worker_start, on_worker_stop
from .storage.records import State
from .tasks import Task, batch_task, enqueue_many, ref, task

if TYPE_CHECKING:
    from .client.async_client import AsyncClient
    from .worker.in_process import Worker
else:

    def __getattr__(name: str) -> Any:
        # These two bring in asyncio and structlog, which a program that only enqueues need not load.
        if module := {"AsyncClient": ".client.async_client", "Worker": ".worker.in_process"}.get(name):
            return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'walq' has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "Backoff",
    "Client",
    "ClientClosed",
    "CommitUnknown",
    "ConfigError",
    "Conflict",
    "Cron",
    "CurrentJob",
    "DatabaseBusy",
    "DiskFull",
    "Every",
    "Fatal",
    "Interrupted",
    "InvalidArguments",
    "InvalidOption",
    "Job",
    "JobError",
    "JobFailed",
    "JobNotFound",
    "LeaseLost",
    "Overloaded",
    "Prepared",
    "Progress",
    "Schedule",
    "Snooze",
    "State",
    "Stats",
    "StorageError",
    "Task",
    "WalqError",
    "Worker",
    "batch_task",
    "condition",
    "configure",
    "current_job",
    "enqueue_many",
    "events",
    "get_client",
    "middleware",
    "off",
    "on",
    "on_worker_start",
    "on_worker_stop",
    "ref",
    "task",
]
