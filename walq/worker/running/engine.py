"""A worker from boot to exit: registering, running its hooks, and knowing when to stop.

The loop itself is in `serial` for one job at a time, and in `concurrent` for several.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from ... import events
from ...base import machine
from ...client import Client
from ...config import Pool
from ...errors import StorageError
from ...runtime import hooks
from ...runtime.logs import log
from ...storage.records import Outcome, State, WorkerInfo
from .. import late_options
from ..deployment import Deployment
from ..scoreboard import RECORDING, STATE, Board, Order, Phase, Slot, clock
from ..waiting import QueueListener, Waker
from . import concurrent, serial
from .announce import Notices, log_outcome
from .claims import Claims
from .conditions import Conditions
from .run import Run
from .threads import JobThreads
from .watchdog import Watchdog


class Engine:
    """As it stands, it suits threads inside an application. The supervisor's workers own their process."""

    def __init__(
        self, client: Client, deployment: Deployment, pool: Pool, board: Board, slot: Slot, keeper: Waker, lease: float
    ) -> None:
        self.client, self.deployment, self.pool, self.slot, self.lease = client, deployment, pool, slot, lease
        self.handlers, self.words, self.reals = deployment.handlers, slot.words, slot.reals
        self.board, self._keeper = board, keeper
        self.active: dict[int, Run] = {}
        self.claimed = 0
        self.stopping = self.forked = self.draining = False
        self.interrupted_by: BaseException | None = None
        self.abandoned = False
        """Give up on outcomes that cannot be recorded."""
        self.when_idle: Callable[[], bool] = lambda: False
        """Asked when there is nothing to do: whether to look again at once, instead of waiting."""
        self.waker = Waker()
        self.listener = QueueListener(client.storage, None if client.storage.remote else pool.queues, self.waker)
        self.watchdog = Watchdog(slot, self.active, self.waker)
        self.conditions = Conditions(self.handlers, lambda unmet: self._publish(unmet=unmet))
        self.claims = Claims(self, board)
        self.notices = Notices(client.storage, board, self.handlers)
        self.untidy = False
        """A job has been seen to change the process, so from now on it is put right after each."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self.threads = JobThreads()
        self._held_back: list[Run] = []
        self._boot = 0.0
        self._info = WorkerInfo(
            id=slot.worker,
            lease=lease,
            host=socket.gethostname(),
            machine=machine.identity(),
            pid=os.getpid(),
            supervisor_pid=self.supervisor_pid(),
            session=os.getsid(0),
            pool=pool.name,
            concurrency=pool.concurrency,
            queues=pool.queues,
            tasks=tuple(self.handlers),
            schedules=tuple(deployment.schedules),
        )

    # What differs in a process of walq's own

    def supervisor_pid(self) -> int:
        return os.getpid()

    def peers(self) -> Iterable[Slot]:
        """The workers of this pool that are idle or pausing."""
        return ()

    def is_worn_out(self) -> bool:
        return False

    def has_strays(self) -> bool:
        """Whether an interrupted job may have left processes behind."""
        return False

    def kill_strays(self) -> None:
        """Nothing is killed in an application's process."""

    def check_descriptors(self) -> None:
        """Called before the database is used, since a job may have closed its descriptors."""

    def tidy(self, alone: bool = True) -> None:
        """Deal with what jobs have done to the process. Unless `alone`, some are still running."""

    def concluded(self, run: Run, outcome: Outcome, error: BaseException | None) -> None:
        """A run has ended other than by completing. Called in the job's own context."""
        log_outcome(outcome, State.COMPLETED if run._committed else outcome.state, run.task, run.queue, error)

    def survives(self, error: SystemExit | KeyboardInterrupt) -> bool:
        """Whether what stopped the event loop came from a job, and not from one of the application's signals."""
        frames = traceback.walk_tb(error.__traceback__)
        return isinstance(error, SystemExit) and any(f.f_code.co_flags & inspect.CO_COROUTINE for f, _ in frames)

    def excuses(self, error: BaseException) -> bool:
        """Whether an exception came from shutting down, and not from the job."""
        if isinstance(error, KeyboardInterrupt):
            self.interrupted_by = error
            self.stop()
        return isinstance(error, KeyboardInterrupt)

    def lose_jobs(self) -> None:
        """The lease has expired, so whatever still runs here now belongs to others."""
        self.watchdog.interrupt_all("lease")

    # Life

    def loop(self) -> asyncio.AbstractEventLoop:
        """The worker's one event loop."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(self.threads)
        return self._loop

    def run_on_loop(self, awaitable: Awaitable[object]) -> None:
        """asyncio stops the loop when any task exits, though the task that awaits it gets the exception too."""
        loop = self.loop()
        future = asyncio.ensure_future(awaitable, loop=loop)
        future.add_done_callback(lambda _: loop.stop())
        while not future.done():
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                if not self.survives(error):
                    raise
            except Exception:
                self.check_descriptors()
                raise
        future.result()

    def call_hook(self, hook: Callable[[], Any]) -> None:
        if inspect.isawaitable(result := hook()):
            self.run_on_loop(result)

    def start(self) -> None:
        for hook in hooks.start_hooks:
            self.call_hook(hook)

    def register(self, boot: float | None = None) -> None:
        """Take a lease, and publish the tasks and schedules as of `boot`."""
        storage = self.client.storage
        self._boot = boot or self._boot
        self.listener.open()
        self._info = msgspec.structs.replace(self._info, started_at=self._info.started_at or storage.now())
        for name, (rule, job) in self.deployment.schedules.items():
            storage.save_schedule(rule.record(name, job, storage.now(), declared=True), self._boot)
        storage.register(self._info, self._boot, self.deployment.definitions)
        until = clock() + self.lease / 4
        while late_options.apply(storage) and clock() < until:  # The keeper sees to any that are left.
            pass
        self.slot.phase, self.board.notices = Phase.READY, True
        self._keeper.wake()

    def run(self) -> None:
        self.watchdog.start()
        if registered := self.slot.phase == Phase.READY:  # One that is stopped while booting only runs its stop hooks.
            events.emit(events.WorkerStarted(self.slot.worker, self.pool.name))
        try:
            if self.pool.concurrency == 1:
                serial.work(self)
            else:
                self.run_on_loop(concurrent.Dispatcher(self).work())
        finally:
            self.check_descriptors()
            self.slot.idle, self.slot.ending_since = False, clock()
            if registered:
                events.emit(events.WorkerStopping(self.slot.worker, self.pool.name))
            self.watchdog.stop()
            for hook in hooks.stop_hooks:
                try:
                    self.call_hook(hook)
                except Exception:
                    log.exception("stop hook failed", hook=hook.__qualname__)
            self.close()

    def close(self) -> None:
        self.listener.close()
        if self._loop is not None:
            if not self.abandoned and (left := asyncio.all_tasks(self._loop)):  # As asyncio.run ends.
                for task in left:
                    task.cancel()
                self.run_on_loop(asyncio.wait(left, timeout=self.client.config.kill_grace))
            self.run_on_loop(self._loop.shutdown_asyncgens())
            self._loop.close()

    def stop(self) -> None:
        """Start no more jobs. Safe in a signal handler."""
        self.stopping = True
        self.waker.wake()

    def refuse(self, error: StorageError) -> None:
        """Stop for good: this version of walq can no longer use the queue."""
        if not self.abandoned:
            log.error("worker is stopping", cause=str(error))
        self.interrupted_by, self.abandoned = error, True
        self.stop()

    def wake(self) -> None:
        """Something on the scoreboard or in the database has changed. Safe in a signal handler."""
        self.stopping |= self.slot.order == Order.STOP
        if self.active:
            self.watchdog.nudge()
        self.waker.wake()

    # For the loops

    def jobs_left(self) -> int:
        return sys.maxsize if self.pool.max_jobs is None else self.pool.max_jobs - self.claimed

    def may_claim(self) -> bool:
        if self._info.retiring:
            return False
        if self.stopping or self.slot.order or self._held_back or self.jobs_left() <= 0 or self.is_worn_out():
            self.slot.retiring = True
            self._info = msgspec.structs.replace(self._info, retiring=True, schedules=())
            if self.active:
                self._publish(force=True)
            return False
        return True

    def wants_notices(self) -> bool:
        """A drain looks for itself, so that it does not end before the keeper's next call."""
        return bool(self.board.notices) or (self.draining and not self.claims.last.jobs)

    def ended(self, first: Run) -> None:
        """Take in a run, or a batch of them."""
        for run in first.members or (first,):
            if run._interruption is None or run.outcome is None:
                self.claims.add(run)
            elif self._held_back or self.has_strays():
                # They may be a neighbour's. The outcome waits until they can be killed, and the worker retires.
                self._held_back.append(run)
            else:
                self._let_go(run)
        first.members = None
        if self._held_back and not self.active:
            self.slot.order = self.slot.order or Order.RETIRE
            self.kill_strays()
            while self._held_back:
                self._let_go(self._held_back.pop())

    def _let_go(self, run: Run) -> None:
        self.words[run.cell + STATE] = RECORDING
        self.claims.add(run)

    def after_claim(self) -> float | None:
        """For a claim that brought nothing: the longest time to wait before the next."""
        last = self.claims.last
        if last.evicted:
            if self.active:
                self.lose_jobs()
            with suppress(StorageError):
                self.register()
            return 0.01
        waits = [self.conditions.next_check(), last.retry_at and last.retry_at - self.client.storage.now()]
        return min((wait for wait in waits if wait is not None), default=None)

    def alert_keeper(self) -> None:
        if self.board.dozing:
            self.board.dozing = False
            self._keeper.wake()

    def _publish(self, force: bool = False, **changes: Any) -> None:
        info = msgspec.structs.replace(self._info, **changes)
        if force or info != self._info:
            with suppress(StorageError):
                self.client.storage.update_worker(info)
                self._info = info
