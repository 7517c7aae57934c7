"""The handler that runs a Django task: its context, its signals and, if it is async, its connections."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from traceback import format_exception
from typing import Any, cast

from ...client.default import get_client
from ...client.job import to_datetime
from ...runtime.current import current_job
from . import results
from .api import (
    Status,
    Task,
    TaskContext,
    TaskError,
    ThreadSensitiveContext,
    connections,
    normalize_json,
    signals,
    sync_to_async,
)


class _Attempt:
    """Receivers that raise are logged by Django and, like walq's own listeners, change no outcome."""

    def __init__(self, task: Task[..., Any]) -> None:
        self._job, self._client = current_job(), get_client()
        self._result = results.from_job(task, self._client.get(self._job.id))
        self._sender = type(self._result.task.get_backend())
        self.context = (TaskContext(task_result=self._result),) if task.takes_context else ()
        signals.task_started.send_robust(self._sender, task_result=self._result)

    def raised(self, error: BaseException) -> None:
        """Call this while handling the error, which Django's log and error trackers then pick up."""
        path, traceback = f"{type(error).__module__}.{type(error).__qualname__}", "".join(format_exception(error))
        self._result.errors.append(TaskError(exception_class_path=path, traceback=traceback))
        self.finish(Status.FAILED if self._job.is_final(error) else Status.READY, None)

    def finish(self, status: Status, value: Any) -> None:
        at = None if status == Status.READY else results.local(to_datetime(self._client.storage.now()))
        results.update(self._result, {"status": status, "finished_at": at, "_return_value": value})
        signals.task_finished.send_robust(self._sender, task_result=self._result)


def handler(task: Task[..., Any]) -> Callable[..., Any]:
    """A function that walq can take for the task's own."""

    def run(*args, **kwargs):  # type: ignore[no-untyped-def]
        attempt = _Attempt(task)
        try:
            value = normalize_json(task.func(*attempt.context, *args, **kwargs))
        except BaseException as error:
            attempt.raised(error)
            raise
        attempt.finish(Status.SUCCESSFUL, value)
        return value

    async def run_async(*args, **kwargs):  # type: ignore[no-untyped-def]
        # As for a request under ASGI: the job's ORM calls get a thread, and so a connection, of their own.
        async with ThreadSensitiveContext():
            try:
                attempt = await sync_to_async(_Attempt)(task)
                try:
                    value = normalize_json(await task.func(*attempt.context, *args, **kwargs))
                except BaseException as error:
                    await sync_to_async(attempt.raised)(error)
                    raise
                await sync_to_async(attempt.finish)(Status.SUCCESSFUL, value)
                return value
            finally:
                await sync_to_async(connections.close_all)()

    chosen: Any = run_async if inspect.iscoroutinefunction(task.func) else run
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(chosen, name, getattr(task.func, name))
    chosen.__signature__ = results.signature(task)
    return cast(Callable[..., Any], chosen)
