"""The host of a worker that has a process to itself, and so can use signals, kill, and be replaced."""

import os
import signal
import weakref
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import cached_property

import psutil

from walq.base import machine
from walq.errors import Fatal, Snooze
from walq.runtime import logs
from walq.worker.running.host import Host
from walq.worker.running.watchdog import BREAK
from walq.worker.scoreboard import RECORDING, STATE, Killed, Slot

from . import process
from .upkeep import Upkeep

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class ProcessHost(Host):
    signalled = False
    _upkeep: Upkeep | None = None
    _damage = ""
    max_memory: int | None = None

    def supervisor_pid(self) -> int:
        return os.getppid()

    def peers(self) -> Iterable[Slot]:
        pool = self.slot.pool
        return [slot for slot in self.board.slots if (slot.idle or slot.pauses_until) and slot.pool == pool]

    @cached_property
    def _process(self) -> psutil.Process:
        return psutil.Process()

    def needs_replacing(self) -> bool:
        if self.watchdog.has_been_resisted(self.client.config.kill_grace / 2):
            return True  # It will soon be killed, so whatever it began now would only be repeated.
        if self._damage:
            logs.log.warning("worker will be replaced", cause=self._damage)
            return True
        limit = self.max_memory
        if limit is None or not self.slot.busy_at or (used := self._process.memory_info().rss) <= limit:
            return False
        logs.log.info("worker is over max_memory and will be replaced", bytes=used)
        return True

    def has_child_processes(self) -> bool:
        return bool(machine.offspring(os.getpid()))

    def kill_child_processes(self) -> None:
        machine.kill_offspring(os.getpid())

    def check_descriptors(self) -> None:
        if self._upkeep and not self.forked and self._upkeep.has_lost_descriptors():
            # The keeper records the finished jobs. Any other may have done it, and is charged only once it ran alone.
            for cell in list(self.active):
                self.words[cell + STATE] = RECORDING
            logs.log.error("a job closed the worker's own file descriptors; the worker will be replaced")
            os._exit(os.EX_SOFTWARE)

    def tidy(self, alone: bool = True) -> None:
        if self._upkeep:
            self.check_descriptors()
            self.untidy |= alone and self._upkeep.restore()
            self._damage = self._damage or self._upkeep.damage(alone)

    def note_error(self, error: BaseException | None) -> None:
        if isinstance(error, BrokenExecutor):
            self._damage = "a pool of processes or threads is broken, and later jobs may share it"

    def survives(self, error: SystemExit | KeyboardInterrupt) -> bool:
        return not self.forked  # No signal raises either of them here.

    def excuses(self, error: BaseException) -> bool:
        # A signal sent to the whole tree also ends the programs that jobs are running.
        return self.signalled and not isinstance(error, Fatal | Snooze)

    def lose_jobs(self) -> None:
        process.kill_worker(self.slot, Killed.LEASE)

    def take_signals(self) -> None:
        def on_stop(*_: object) -> None:
            self.signalled = True
            self.stop()

        this = weakref.proxy(self)  # Fork handlers outlive modules, whose objects must be released at exit.

        def in_forked_child() -> None:
            with suppress(ReferenceError):
                this.forked = True
            signal.set_wakeup_fd(-1)
            for number in process.HANDLED:
                signal.signal(number, signal.SIG_DFL)

        for number in STOP_SIGNALS:
            signal.signal(number, on_stop)
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.signal(process.WAKE, lambda *_: self.wake())
        signal.set_wakeup_fd(self.waker.writer, warn_on_full_buffer=False)
        self.watchdog.use_signals()
        os.register_at_fork(after_in_child=in_forked_child)
        self._upkeep = Upkeep(self.waker.writer, (*STOP_SIGNALS, signal.SIGHUP, process.WAKE, BREAK))
        self.wake()
