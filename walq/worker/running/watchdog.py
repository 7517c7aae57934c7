"""Interrupting handlers whose time is up or whose job was cancelled.

An async handler is cancelled. A plain handler gets `Interrupted` raised in it: by a signal on the main thread,
which also ends a blocking call, and otherwise at its next line of Python. One that survives this is the
supervisor's to kill.

Time in which the process was suspended is added to the deadlines. To notice it, the watchdog ticks while there are any.
"""

from __future__ import annotations

import ctypes
import resource
import signal
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType

from ... import storage
from ...client import calls
from ...errors import Interrupted
from ...runtime.current import RunState
from ..scoreboard import CANCEL_ID, DEADLINE, SUSPENSION, Slot, clock
from ..waiting import Waker

BREAK = signal.SIGRTMIN + 1
_NEVER = float("inf")
_AGAIN = 0.02
_TICK = 0.25
_SHIELDED = (storage.__name__, calls.__name__)


def _in_storage(frame: FrameType | None) -> bool:
    """An exception from nowhere could leave one of walq's own transactions half done."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_SHIELDED):
            return True
        frame = frame.f_back
    return False


class _Withdrawn(BaseException):
    pass


def _raise_in(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _sleeps() -> int:
    """How often this thread has gone to sleep."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class Watched(RunState):
    """What the watchdog reads and writes of a run."""

    cell: int
    started = deadline = interrupted_at = 0.0
    leader: Watched | None = None
    """On each run of a batch that is under way: the first."""
    thread = 0
    """The thread that is inside a plain handler right now, and so may be interrupted."""
    delivered = False


class Watchdog:
    def __init__(self, slot: Slot, active: dict[int, Watched], waker: Waker) -> None:
        self._slot, self._active, self._waker = slot, active, waker
        self._nudges: SimpleQueue[bool] = SimpleQueue()
        self._planned = _NEVER
        self._lock = threading.Lock()
        self._signalled_thread = 0
        self._any_interrupted = False
        self._thread = threading.Thread(target=self._watch, name="walq-watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._nudges.put(False)
        self._thread.join()

    def use_signals(self) -> None:
        """For a process that is walq's own."""
        self._signalled_thread = threading.get_ident()
        signal.signal(BREAK, self._on_break)

    def expect(self, deadline: float) -> None:
        if deadline < self._planned:
            self._planned = deadline
            self.nudge()

    def has_been_resisted(self, seconds: float) -> bool:
        """Whether a run is still going that long after it was interrupted."""
        if not self._any_interrupted:
            return False
        times = [run.interrupted_at for run in list(self._active.values()) if run.interrupted_at]
        self._any_interrupted = bool(times)
        return any(at < clock() - seconds for at in times)

    def nudge(self) -> None:
        """Look at the runs now. Safe in a signal handler."""
        self._nudges.put(True)

    def interrupt_all(self, reason: str) -> None:
        for run in list(self._active.values()):
            (run.leader or run).interruption = (run.leader or run).interruption or reason
        self.nudge()

    def withdraw(self) -> None:
        """Called by a thread that has left its handler, so that no exception lands on it later."""
        # Taking an exception back leaves Python 3.11 looking for one, which under a profiler or debugger never ends.
        # So another is put in its place, and caught.
        with self._lock:
            try:
                _raise_in(threading.get_ident(), _Withdrawn)
                while True:
                    pass
            except _Withdrawn:
                pass

    def _watch(self) -> None:
        sleeps = _sleeps()
        while True:
            with suppress(Empty):
                wait = None if self._planned == _NEVER else min(max(self._planned - clock(), 0), _TICK)
                if not self._nudges.get(timeout=wait):
                    return
            now, planned, self._planned = clock(), self._planned, _NEVER
            before, sleeps = sleeps, _sleeps()
            self._excuse_suspension(now, sleeps - before)
            times = [self._attend(run, now) for run in list(self._active.values())]
            self._planned = min([planned if planned > now else _NEVER, *times])

    def _excuse_suspension(self, now: float, sleeps: int) -> None:
        """A job that holds the GIL makes this thread late too, but then it keeps waking to ask for the GIL."""
        expected = _TICK + 2 * sleeps * sys.getswitchinterval()
        for run in list(self._active.values()):
            lost = now - max(self._slot.watched_at, run.started) - expected
            if lost > SUSPENSION and run.deadline and (run.leader or run).interruption is None:
                run.deadline += lost
                if self._active.get(run.cell) is run:
                    self._slot.reals[run.cell + DEADLINE] = run.deadline
        self._slot.watched_at = now

    def _attend(self, member: Watched, now: float) -> float:
        """Returns when this run next needs a look."""
        run = member.leader or member
        if run.interruption is None:
            if self._slot.words[member.cell + CANCEL_ID] == member.job.id:
                run.interruption = "cancel"
            elif 0 < member.deadline <= now:
                run.interruption = "timeout"
                self._waker.wake()  # A dispatcher that can still turn shows that no neighbour is to blame.
            else:
                return member.deadline or _NEVER
        if run.delivered:
            return _NEVER
        run.interrupted_at, self._any_interrupted = run.interrupted_at or now, True
        if coroutine := run.coroutine:
            run.delivered = True
            with suppress(RuntimeError):  # The loop has closed.
                coroutine.get_loop().call_soon_threadsafe(coroutine.cancel)
        with self._lock:
            if (thread := run.thread) and thread == self._signalled_thread:
                signal.pthread_kill(thread, BREAK)
            elif thread and not _in_storage(sys._current_frames().get(thread)):
                run.delivered = True
                _raise_in(thread, Interrupted)
        return now + _AGAIN

    def _on_break(self, _: int, frame: FrameType | None) -> None:
        for member in list(self._active.values()):
            run = member.leader or member
            here = run.thread == self._signalled_thread
            if here and run.interruption and not run.delivered and not _in_storage(frame):
                run.delivered = True
                raise Interrupted(run.interruption)
