"""Every exception that walq raises, and those that a handler raises to steer its job."""

import re
from datetime import timedelta
from typing import Any

from .base.units import parse_duration


class WalqError(Exception):
    """The base of every error that walq raises."""


class ConfigError(WalqError):
    """The configuration, or the code that it names, cannot be used."""


class InvalidOption(WalqError, ValueError):
    """An option of a task, job or schedule was refused. Nothing was written."""


class InvalidArguments(WalqError, TypeError, ValueError):
    """A value does not fit the task's signature, or would not come back equal from JSON."""


class JobNotFound(WalqError, LookupError):
    """No job has this id: it never existed, or was deleted."""

    def __init__(self, job_id: int) -> None:
        super().__init__(job_id)
        self.job_id = job_id

    def __str__(self) -> str:
        return f"there is no job {self.job_id}; it may have been deleted or pruned"


class JobFailed(WalqError):
    """The awaited job ended without completing. `job` is its last snapshot, a `walq.Job`."""

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        cause = f": {job.errors[-1].cause}" if job.errors and job.state == "failed" else ""
        return f"job {job.id} ({job.task}) ended as {job.state}{cause}"


class Conflict(WalqError):
    """The job is not in a state that allows the change."""


class ClientClosed(WalqError):
    """The client was used after `close()`."""


class Overloaded(WalqError):
    """An AsyncClient already has `max_pending` calls under way."""


class LeaseLost(WalqError):
    """The job was given to another worker, so this one may no longer write for it."""


class StorageError(WalqError):
    """The database refused an operation. The driver's own error is the `__cause__`."""


class DatabaseBusy(StorageError):
    """The database stayed locked or out of reach for as long as the caller could wait. Nothing was written."""


class DiskFull(StorageError):
    """There is no room for the write. Nothing was written."""


class CommitUnknown(StorageError):
    """The write may or may not have happened. walq never repeats it; look before you do."""


class Snooze(Exception):
    """Raise in a handler to run the job again after `delay`, without using up an attempt."""

    def __init__(self, delay: timedelta | float | str) -> None:
        super().__init__(delay)
        self.seconds = parse_duration(delay)


class Fatal(Exception):
    """Raise in a handler to fail the job now, whatever attempts it has left."""


class Interrupted(BaseException):
    """Raised inside a handler that has timed out or was cancelled. `except Exception` lets it pass."""


def hide_passwords(message: str) -> str:
    """For a message that may quote a database's URL, given in a place that takes none."""
    return re.sub(r"(:/+[^\s:/]*:)\S*(?=@)|\b(password=)[^\s&]+", r"\1\2***", message)
