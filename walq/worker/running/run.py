"""One run of one job: starting it on the scoreboard, calling its handler, and deciding its outcome."""

from __future__ import annotations

import math
import os
import threading
from contextlib import ExitStack, suppress
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from ... import events
from ...base.units import format_duration
from ...client.base import running
from ...errors import DatabaseBusy, Fatal, InvalidArguments, StorageError
from ...options import Meta, Options
from ...runtime import hooks
from ...runtime.current import CurrentJob
from ...storage.protocol import CutShort
from ...storage.records import Claimed, Failure, Outcome, State
from .. import policy
from ..scoreboard import DEADLINE, DONE, FINISHED, HELD, RECORDING, RUNNING, STARTED, STATE, clock

if TYPE_CHECKING:
    import asyncio

    from .engine import Engine

_started = events.listeners[events.JobStarted]
_completed = events.listeners[events.JobCompleted]
_wrappers = hooks.wrappers
_ident = threading.get_ident

_DEPLOY_SECONDS = 15 * 60.0
"""How long after it was first due a job may wait for the code that it was enqueued for."""


class Run(CurrentJob):
    """A run ends with an `outcome`, or with `finished` set and none, which means that it completed."""

    _host: Engine
    started = finished = deadline = interrupted_at = 0.0
    result: str | None = None
    outcome: Outcome | None = None
    members: list[Run] | None = None
    """On the first run of a batch: all of them."""
    leader: Run | None = None
    """On each run of a batch that is under way: the first."""
    _running: list[Run]
    thread = 0
    """The thread that is inside a plain handler right now, and so may be interrupted."""
    coroutine: asyncio.Task[Any] | None = None
    delivered = False

    def __init__(self, host: Engine, job: Claimed, token: int, cell: int, start_by: float) -> None:
        self._host, self._client, self._job, self._token = host, host.client, job, token
        self.cell, self.start_by, self.handler = cell, start_by, host.handlers[job.task]

    @property
    def options(self) -> Options:
        meta = self._job.meta
        return self.handler.options if meta is None else Meta.read(meta).over(self.handler.options)

    def execute(self) -> None:
        """Run a plain handler. Call this in a context of the job's own."""
        if (arguments := self._begin() if self.members is None else self._begin_batch()) is None:
            return
        value = error = None
        try:
            try:
                self.thread = _ident()
                if _wrappers:
                    with self._middleware():
                        self._encode(value := self.handler.function(*arguments[0], **arguments[1]))
                else:
                    value = self.handler.function(*arguments[0], **arguments[1])
            finally:
                self.thread = 0
                if self._interruption is not None:
                    self._host.watchdog.withdraw()
        except BaseException as raised:
            error = raised
        self._end(value, error)

    async def execute_async(self) -> None:
        """Run an async handler, as an asyncio task of the job's own."""
        import asyncio

        if (arguments := self._begin() if self.members is None else self._begin_batch()) is None:
            return
        value = error = None
        self.coroutine = asyncio.current_task()
        try:
            if _wrappers:
                with self._middleware():
                    self._encode(value := await self.handler.function(*arguments[0], **arguments[1]))
            else:
                value = await self.handler.function(*arguments[0], **arguments[1])
        except BaseException as raised:
            error = raised
        self.coroutine = None
        if self._interruption is not None:
            await self._host.threads.outlast(self)
        self._end(value, error)

    def _middleware(self) -> ExitStack:
        with ExitStack() as stack:
            for wrapper in _wrappers:
                stack.enter_context(wrapper(self))
            return stack.pop_all()

    def _begin(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The handler's arguments, or None if the job is not to run after all."""
        host, job, cell = self._host, self._job, self.cell
        # Mark first, read the clock second: see the scoreboard.
        host.words[cell + STATE] = RUNNING
        now = clock()
        if now > self.start_by or host.stopping:
            host.words[cell + STATE] = HELD
            self.outcome = Outcome(job.id, self._token, State.PENDING)
            return None
        self.started = now
        if job.ttl is not None and host.client.storage.now() > job.due + job.ttl:
            self._conclude(Outcome(job.id, self._token, State.EXPIRED))
            return None
        host.reals[cell + STARTED] = now  # Only now, so that an expired job keeps its ttl if this worker dies.
        try:
            timeout = (self.handler.options if job.meta is None else self.options).timeout
            arguments = self.handler.decode(job.args)
        except Exception as error:
            if not (isinstance(error, InvalidArguments) and self._wait_for_newer_code(error)):
                self._refuse(error)
            return None
        host.active[cell] = self
        if timeout is not None:
            self.deadline = host.reals[cell + DEADLINE] = now + timeout
            host.watchdog.expect(self.deadline)
        running.set(self)
        if _started:
            events.emit(events.JobStarted(job.id, job.task, job.queue, job.attempts + 1))
        return arguments

    def _begin_batch(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        begun = [(run, arguments[0][0]) for run in self.members or () if (arguments := run._begin())]
        if not begun:
            return None
        self._running = [run for run, _ in begun]
        self._batch = [run._job for run in self._running]
        for run in self._running:
            run.leader = self
        running.set(self)
        return ([item for _, item in begun],), {}

    def _end(self, value: Any, error: BaseException | None) -> None:
        if self._host.forked:  # The handler forked, and this is its child coming back.
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else bool(error))
        if self._progress is not None:
            self._store_progress()
        if self._batch is None:
            self._finish(value, error)
            return
        if isinstance(value, CoroutineType):
            value.close()
            error = Fatal("the handler returned a coroutine, so it never ran; make its wrapper an async def")
        for index, run in enumerate(self._running):
            run._interruption, run.leader = self._interruption, None
            run._finish(None, error or (self._failed_items or {}).get(index))

    def _finish(self, value: Any, error: BaseException | None) -> None:
        host, job, cell = self._host, self._job, self.cell
        del host.active[cell]
        if error is not None or self._interruption is not None:
            self._conclude(self._outcome_of(error), error)
            return
        if value is not None and self.result is None and self._refusal is None:
            self._encode(value)
        if self._refusal is not None:
            self._refuse(self._refusal)
            return
        fits = self.result is None or host.slot.put_result(cell, self.result)
        self.finished = host.reals[cell + FINISHED] = clock()
        host.words[cell + STATE] = DONE if fits else RECORDING
        if _completed:
            seconds = round(self.finished - self.started, 6)
            events.emit(events.JobCompleted(job.id, job.task, job.queue, job.attempts + 1, seconds))

    def _encode(self, value: Any) -> None:
        """Done before any middleware ends, so that a trace can show a result that is refused."""
        try:
            if value is not None and self._batch is None:
                self.result = self.handler.codec.encode_result(value)
        except Exception as refusal:
            self._refusal = refusal

    def _times(self) -> tuple[float, float]:
        now = self._host.client.storage.now()
        return now - (clock() - self.started), now

    def _wait_for_newer_code(self, error: InvalidArguments) -> bool:
        """Producers are often deployed before workers. The job goes back unstarted, which costs it nothing."""
        job, now, first_due = self._job, self._host.client.storage.now(), self.scheduled_for.timestamp()
        if (left := first_due + _DEPLOY_SECONDS - now) <= 0 or not self.handler.codec.needs_newer_code(job.args):
            return False
        due = now + min(max((now - first_due) / 2, 1.0), 60.0)
        if job.ttl is not None and due > first_due + job.ttl:
            self._conclude(Outcome(job.id, self._token, State.EXPIRED))
            return True
        cause = f"{policy.describe(error)[0]}; it waits up to {format_duration(math.ceil(left))} more for newer code"
        failure = Failure(now, self.attempt, "error", cause)
        self._conclude(Outcome(job.id, self._token, State.SCHEDULED, due=due, failure=failure))
        return True

    def _refuse(self, error: Exception) -> None:
        """Arguments or a result that do not fit would not fit next time either."""
        started, now = self._times()
        cause, trace = policy.describe(error)
        failure = Failure(now, self.attempt, "error", cause, "" if isinstance(error, InvalidArguments) else trace)
        self._conclude(policy.charged(self.id, self._token, started, failure, self.handler.options, fatal=True), error)

    def _outcome_of(self, error: BaseException | None) -> Outcome:
        (started, now), options = self._times(), self.options
        if self._interruption == "timeout":
            trace = policy.describe(error)[1] if error else ""
            failure = Failure(now, self.attempt, "timeout", policy.timeout_cause(options), trace)
            outcome = policy.charged(self.id, self._token, started, failure, options)
            return self._excused_as_busy(outcome) if self._locked_out else outcome
        if error is None or self._interruption is not None or self._host.excuses(error):
            # Storage knows whether the job was cancelled. Any other interruption costs it nothing.
            return Outcome(self.id, self._token, State.PENDING, started, now)
        error = policy.unwrapped(error)
        outcome = policy.raised(self.id, self._token, self.attempt, started, now, error, options)
        return (
            self._excused_as_busy(outcome, isinstance(error, CutShort)) if isinstance(error, DatabaseBusy) else outcome
        )

    def _excused_as_busy(self, outcome: Outcome, cut_short: bool = False) -> Outcome:
        earlier: list[Failure] = []
        # A server that is out of reach is never the job's doing.
        if cut_short or not self._host.client.storage.remote:
            with suppress(StorageError):
                earlier = [failure for job in self._host.client.storage.get([self.id]) for failure in job.errors]
        return policy.excused_as_busy(outcome, earlier)

    def _conclude(self, outcome: Outcome, error: BaseException | None = None) -> None:
        self.outcome, self.finished = outcome, clock()
        # An interrupted job stays RUNNING, and due to be killed, until the engine has dealt with its children.
        if self._interruption is None:
            self._host.words[self.cell + STATE] = RECORDING
        self._host.concluded(self, outcome, error)
