"""The loop of a worker that runs several jobs at once: plain handlers on threads, async ones on its event loop.

The dispatcher is a coroutine on that loop. A local database is called from the loop itself: on another thread,
each row read under the write lock would wait its turn for the GIL.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from ...storage.records import Outcome, State
from ..scoreboard import DONE, START_SOON, STATE, clock
from .announce import deliver
from .loop import Loop
from .run import Run

T = TypeVar("T")

_LOCK_TIMEOUT = 0.02
_RECORD_WITHIN = 0.01
"""How long small outcomes may wait while there are still jobs to start."""


class _SuspectWait:
    """A suspect must run alone. A busy worker waits a while to become empty, then works past it a while.

    The wait doubles each time, so that it ends up longer than any job.
    """

    def __init__(self) -> None:
        self._wait, self._since = 1.0, 0.0

    def stance(self, empty: bool) -> str:
        waited = clock() - self._since if self._since else 0.0
        if empty:
            self._wait, self._since = 1.0, 0.0
            return "take"
        if waited > 5 * self._wait:
            self._wait, self._since = 2 * self._wait, 0.0
        return "skip" if self._since and waited > self._wait else "stop"

    def met(self) -> None:
        self._since = self._since or clock()


@dataclass
class ConcurrentLoop(Loop):
    def __post_init__(self) -> None:
        self._loop, self._concurrency = self._host.loop(), self._registration.info.concurrency
        self._ready: deque[Run] = deque()
        self._ended: deque[Run] = deque()
        self._held = 0
        """Runs that are ready, under way, or ended and not yet taken in."""
        self._free = self._concurrency
        self._alone = False
        self._lock = threading.Lock()
        self._handoff: SimpleQueue[Run | None] = SimpleQueue()
        self._threads = self._idle_threads = 0
        self._coroutines: set[asyncio.Task[None]] = set()
        self._attention = asyncio.Event()
        self._called = False
        self._suspects = _SuspectWait()
        self._helper = ThreadPoolExecutor(1, "walq-database")
        self._context = copy_context()

    def work(self) -> None:
        self._host.run_on_loop(self._dispatch())

    async def _dispatch(self) -> None:
        try:
            while not self._host.abandoned and await self._turn():
                pass
        finally:
            for _ in range(self._threads):
                self._handoff.put(None)
            self._helper.shutdown()

    async def _turn(self) -> bool:
        """Record, claim, start and wait. Returns whether to go on."""
        host, claims = self._host, self._claims
        self._collect()
        host.tidy(alone=not self._held)
        claiming = self._may_claim()
        if not (claiming or self._held or claims.report):
            return False
        if claiming and self._wants_notices():
            deliver(await self._write(self._take_notices), host.log_off_loop)
        width = 0 if self._ready or self._alone else min(self._concurrency - self._held, host.slot.room)
        request = claims.request(width, self._suspects.stance(not self._held)) if claiming and width > 0 else None
        runs = await self._write(partial(claims.record_and_claim, request)) if request or claims.report else []
        if runs is None:
            await asyncio.sleep(claims.pause())
            return True
        if runs and claims.must_sync:
            await self._loop.run_in_executor(self._helper, claims.sync)
            if pause := claims.hold_back_if_unsynced(runs):
                await asyncio.sleep(pause)
        if runs:
            self._alone = bool(runs[0].job.suspect)
            self._held += len(runs)
            self._ready += runs
            self._start_ready()
        if claims.unsynced:
            await self._loop.run_in_executor(self._helper, claims.sync)
        if runs:
            await asyncio.sleep(claims.pacing.pause())
        elif request and not self._held and self._when_idle():
            pass
        elif claiming and host.board.notices:
            await asyncio.sleep(0)
        elif request and claims.last.suspect_next:
            self._suspects.met()
            await self._wait(0.25, listen=False)
        elif request:
            await self._wait(self._longest_wait(), listen=True)
            while not self._ended and self._may_claim() and (pause := claims.pacing.stand_back()):
                await self._wait(pause, listen=False)
        elif self._held:
            await self._wait(_RECORD_WITHIN if self._ready else 0.25, listen=False)
        return True

    async def _write(self, write: Callable[[float], T]) -> T:
        """`write` takes the seconds that it may wait for the database."""
        if self._host.client.storage.remote:
            return await self._loop.run_in_executor(self._helper, write, 1.0)
        self._host.slot.writing_since = clock()
        try:
            return write(_LOCK_TIMEOUT)
        finally:
            self._host.slot.writing_since = 0.0

    def _collect(self) -> None:
        self._called = False
        self._attention.clear()
        with self._lock:
            while self._ready and (self._host.stopping or clock() > self._ready[-1].start_by + START_SOON):
                run = self._ready.pop()
                for member in run.members or (run,):
                    member.outcome = Outcome(member.job.id, member.token, State.PENDING)
                self._ended.append(run)
        while self._ended:
            self._take_in(self._ended.popleft())
            self._held -= 1
        self._start_ready()
        self._alone &= bool(self._held)
        self._host.slot.batching = bool(self._ready)
        if self._held:
            self._host.slot.busy_at = clock()
        self._host.slot.turned_at = clock()

    async def _wait(self, seconds: float | None, listen: bool) -> None:
        host, loop, listener = self._host, self._loop, self._registration.listener
        if self._ended or (listen and (not listener.mend() or not self._may_claim())):
            await asyncio.sleep(0)
            return

        def heard() -> None:
            if not listen:
                host.waker.clear()
            if not listen or listener.wait(0):
                self._attention.set()

        descriptor = listener.fileno() if listen else host.waker.reader
        timer = None if seconds is None else loop.call_later(seconds, self._attention.set)
        loop.add_reader(descriptor, heard)
        host.slot.idle = listen
        try:
            await self._attention.wait()
        finally:
            host.slot.idle = False
            loop.remove_reader(descriptor)
            if timer:
                timer.cancel()

    def _start_ready(self) -> None:
        """On the loop: start what there is room for."""
        while True:
            with self._lock:
                if not (self._free and self._ready):
                    return
                run, self._free = self._ready.popleft(), self._free - 1
                new_thread = not run.handler.is_async and not self._idle_threads
                self._idle_threads -= not run.handler.is_async and not new_thread
            if run.handler.is_async:
                coroutine = self._loop.create_task(self._run_async(run), context=self._context.copy())
                self._coroutines.add(coroutine)
                continue
            if new_thread:
                self._threads += 1
                threading.Thread(target=self._serve, name=f"walq-job-{self._threads}", daemon=True).start()
            self._handoff.put(run)

    async def _run_async(self, run: Run) -> None:
        await run.execute_async()
        self._coroutines.discard(asyncio.current_task())
        self._ended.append(run)
        with self._lock:
            self._free += 1
        if self._ready:
            self._start_ready()
        if not self._ready or self._host.words[run.cell + STATE] != DONE:
            self._attention.set()

    def _serve(self) -> None:
        """A thread goes on to the next ready job by itself, and calls the dispatcher only when it must."""
        run = self._handoff.get()
        while run is not None:
            self._context.copy().run(run.execute)
            small = self._host.words[run.cell + STATE] == DONE
            with self._lock:
                self._ended.append(run)
                run = self._ready.popleft() if self._ready and not self._ready[0].handler.is_async else None
                if run is None:
                    self._free += 1
                    self._idle_threads += 1
            if (run is None or not small) and not self._called and not self._loop.is_closed():
                self._called = True
                self._host.check_descriptors()  # Without them, the loop would never hear the call.
                self._loop.call_soon_threadsafe(self._attend)
            run = run or self._handoff.get()

    def _attend(self) -> None:
        self._start_ready()
        self._attention.set()
