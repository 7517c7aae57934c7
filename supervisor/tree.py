"""The children that exist: workers in their slots, and the keeper."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from walq.base import machine
from walq.config import Config, Pool
from walq.runtime.logs import log
from walq.storage.sqlite import locks
from walq.worker import policy
from walq.worker.scoreboard import Board, Killed, Order, Phase, Slot, clock
from walq.worker.waiting import Waker

from . import keeper, process, worker
from .backoff import Backoff
from .services import Services
from .stalls import Stops, Suspensions

_FROZEN = 3.0
"""How long a worker may sit on the write lock: well within the time that a producer waits for it."""
_STOPPED = 2.0
"""The same for a child that is stopped, which takes a moment to be seen."""
_KEEPER_STUCK = 15.0
"""Longer than any of its waits for the database."""


@dataclass(eq=False)
class Release:
    """One reading of the config, and the workers started from it."""

    config: Config
    boot: float = field(default_factory=time.time)
    backoffs: dict[str, Backoff] = field(default_factory=dict)
    ended: Counter[str] = field(default_factory=Counter)
    """By pool: the workers that booted and have since ended."""
    last_end: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    """Why a worker last failed to boot."""
    may_pass: bool = False
    """That failure may not happen at another start."""
    admitted: bool = False
    """All of its first workers have loaded. Until then none runs a job or publishes a task."""


@dataclass
class Child:
    release: Release
    pool: Pool
    slot: Slot
    born: float = field(default_factory=clock)

    @property
    def serving(self) -> bool:
        return not self.slot.order and not self.slot.retiring


class Tree:
    def __init__(self, waker: Waker, drain: bool) -> None:
        self.board = Board(0)
        self.workers: dict[int, Child] = {}
        self.keeper = 0
        self.refusal = ""
        """Why the database can no longer be used by this version of walq."""
        self.services = Services(self.board)
        self.suspensions = Suspensions()
        self._stops = Stops(self.suspensions)
        self._waker, self._keeper_waker, self._drain = waker, Waker(), drain
        self._keeper_born = 0.0
        self._keeper_backoff = Backoff()
        self._keeper_replaced = False

    def serving(self, release: Release, pool: Pool) -> list[Child]:
        return [c for c in self.workers.values() if c.release is release and c.pool is pool and c.serving]

    def ready(self, release: Release, pool: Pool) -> int:
        return sum(child.slot.phase == Phase.READY for child in self.serving(release, pool))

    def booted(self, release: Release, pool: Pool) -> bool:
        """Whether the pool has had its full number of workers, counting those that have since been recycled."""
        return self.ready(release, pool) + release.ended[pool.name] >= pool.processes

    def working(self, release: Release, pool: Pool) -> bool:
        """Whether the pool has a worker, or is only between one and the next."""
        return bool(self.ready(release, pool)) or clock() < release.last_end.get(pool.name, float("-inf")) + 1

    def fill(self, release: Release) -> None:
        """Start the workers that the release lacks."""
        for pool in release.config.pools:
            backoff = release.backoffs.setdefault(pool.name, Backoff())
            for _ in range(pool.processes - len(self.serving(release, pool))):
                if clock() < backoff.not_before or self._is_crowded(pool):
                    break
                try:
                    self._start_worker(release, pool)
                except OSError as error:
                    log.error("cannot start a worker", cause=str(error))
                    backoff.failed(0)
        self._admit(release)

    def _is_crowded(self, pool: Pool) -> bool:
        """Whether so many of the pool's workers are slow to exit that recycling more would pile them up."""
        return sum(c.pool is pool and bool(c.slot.ending_since) for c in self.workers.values()) > pool.processes

    def _slow_to_end(self, child: Child) -> str:
        """What has taken too long in a worker that is ending, if anything."""
        slot, config, since = child.slot, child.release.config, self.suspensions.awake_since
        if since(slot.ending_since) >= config.shutdown_timeout:
            return "a stop hook, thread or exit handler outlasted shutdown_timeout"
        recycled = slot.exiting_since and not slot.order
        if recycled and since(slot.exiting_since) >= config.kill_grace and self._is_crowded(child.pool):
            return "a thread or exit handler outlasted kill_grace, while recycled workers were piling up"
        return ""

    def _admit(self, release: Release) -> None:
        pools = release.config.pools
        loaded = [child.slot for pool in pools for child in self.serving(release, pool) if child.slot.loaded]
        release.admitted |= len(loaded) >= sum(pool.processes for pool in pools)
        for slot in loaded:
            if release.admitted and not slot.admitted:
                slot.admitted = True
                process.wake(slot)

    def _empty_slot(self, config: Config) -> Slot:
        for slot in self.board.slots:
            if slot.phase == Phase.EMPTY:
                return slot
        # Enough for a reload and for dead workers that are not yet recorded. Only a keeper forked later sees them.
        self.board.slots += [Slot() for _ in range(2 * sum(pool.processes for pool in config.pools) + 2)]
        self.replace_keeper()
        self.services.kill()
        return self._empty_slot(config)

    def _start_worker(self, release: Release, pool: Pool) -> None:
        slot = self._empty_slot(release.config)
        slot.reset(random.SystemRandom().getrandbits(62))
        slot.admitted = release.admitted
        slot.pool = pool.key
        shared = (self.board, slot, self._keeper_waker, self._waker, self._drain)
        try:
            slot.pid = process.fork(
                f"worker {pool.name}", lambda: worker.main(release.config, pool, release.boot, *shared), signal.SIGKILL
            )
        except OSError:
            slot.phase = Phase.EMPTY
            raise
        self.workers[slot.pid] = Child(release, pool, slot)

    def ensure_keeper(self, config: Config) -> None:
        if self.keeper or self.refusal or clock() < self._keeper_backoff.not_before:
            return
        self._keeper_born, self._keeper_replaced = clock(), False
        shared = (self.board, self._keeper_waker, self._waker, self._drain, os.getpid())
        try:
            self.keeper = process.fork("keeper", lambda: keeper.main(config, *shared), keeper.ORPHANED)
        except OSError as error:
            log.error("cannot start the keeper", cause=str(error))
            self._keeper_backoff.failed(0)

    def watch_keeper(self, lease: float) -> None:
        """A keeper that is stopped or stuck renews no lease, while its workers run on."""
        silence = self.suspensions.awake_since(max(self.board.ticked_at, self._keeper_born))
        if self.keeper and not self._keeper_replaced and silence > min(lease / 3, 1.0):
            stuck = silence > max(lease / 2, _KEEPER_STUCK) and bool(self.board.ticked_at)
            if stuck or machine.is_stopped(self.keeper):
                log.error("keeper is not running and will be replaced", seconds=round(silence, 1))
                self.replace_keeper()

    def replace_keeper(self) -> None:
        if self.keeper:
            self._keeper_replaced = True
            process.kill_group(self.keeper)

    def dismiss_keeper(self) -> None:
        self.board.dismissed = True
        self._keeper_waker.wake()

    def reap(self) -> None:
        for pid, exit_code in process.reap(self.workers, [self.keeper, *self.services.pids]):
            self.services.ended(pid, exit_code)
            if pid in self.workers:
                self._worker_ended(self.workers.pop(pid), exit_code)
            elif pid == self.keeper:
                self.keeper = 0
                if exit_code == os.EX_CONFIG:
                    self.refusal = self.refusal or "a newer walq has migrated it. Upgrade walq here"
                elif not self._keeper_replaced and not self.board.dismissed:
                    log.error("keeper died", cause=policy.exit_cause(pid, exit_code).replace("worker", "keeper"))
                    # One that is killed from outside is needed back at once: leases hang on it.
                    if exit_code != -signal.SIGKILL:
                        self._keeper_backoff.failed(clock() - self._keeper_born)

    def _worker_ended(self, child: Child, exit_code: int) -> None:
        slot, cause = child.slot, policy.exit_cause(child.slot.pid, exit_code)
        booted, worked, message = slot.phase == Phase.READY, bool(slot.busy_at), slot.message
        expected = slot.killed == Killed.SHUTDOWN or (not exit_code and bool(slot.retiring))
        expected |= not booted and (bool(slot.order) or -exit_code in (signal.SIGTERM, signal.SIGINT))
        reason = Killed(slot.killed)
        slot.exit_code, slot.idle = exit_code, False
        # One that never booted holds no job. If it did register, its lease expires.
        slot.phase = Phase.DEAD if booted else Phase.EMPTY
        self._keeper_waker.wake()
        if booted:
            child.release.ended[child.pool.name] += 1
            child.release.last_end[child.pool.name] = clock()
        if booted and message:
            self.refusal = message
            return
        if expected:
            return
        backoff = child.release.backoffs[child.pool.name]
        if not booted:
            child.release.failure = message or str(child.release.config.error("modules", f"while booting, {cause}"))
            child.release.may_pass = exit_code in (os.EX_TEMPFAIL, -signal.SIGKILL)
            backoff.failed(0)
        else:
            log.error("worker died", cause=cause, **({"killed_for": reason.name.lower()} if reason else {}))
            # A job that kills workers is bounded by max_crashes, and must not slow the pool down.
            backoff.failed(float("inf") if worked else clock() - child.born)

    def order(self, order: Order, release: Release | None = None) -> None:
        for child in self.workers.values():
            if release in (None, child.release) and child.slot.order < order:
                child.slot.order = order
                process.wake(child.slot)
                if child.slot.phase == Phase.BOOTING:  # An import may take any time, and has no job to finish.
                    with suppress(OSError):
                        os.kill(child.slot.pid, signal.SIGTERM)

    def kill_all(self) -> None:
        for child in self.workers.values():
            process.kill_worker(child.slot, Killed.SHUTDOWN)

    def enforce_deadlines(self) -> None:
        """Kill the workers whose interrupted job has outlived its grace, or whose lease may be about to lapse."""
        suspensions = self.suspensions
        for child in self.workers.values():
            slot, watched_at = child.slot, child.slot.watched_at  # Before the deadlines, which are moved before it.
            if running := slot.running():
                due = min(
                    (
                        cell.interrupted_at + suspensions.since(max(watched_at, cell.started))
                        for cell in running
                        if cell.interrupted_at < suspensions.now
                    ),
                    default=float("inf"),
                )
                if due + child.release.config.kill_grace <= suspensions.now:
                    stopped = machine.stop_mark(slot.pid) is not None
                    process.kill_worker(slot, Killed.STOPPED if stopped else Killed.OVERDUE)
                elif (writing_since := slot.writing_since) and suspensions.awake_since(writing_since) >= _FROZEN:
                    process.kill_worker(slot, Killed.FROZEN)
                elif 0 < slot.fence_at <= clock():
                    process.kill_worker(slot, Killed.LEASE)
            elif slot.ending_since and not slot.killed and (slow := self._slow_to_end(child)):
                log.warning(slow, worker_pid=slot.pid)
                process.kill_worker(slot, Killed.SHUTDOWN)

    def end_stopped(self, config: Config) -> None:
        """A child that is stopped in mid-write holds up every writer, including the keeper that would expire it."""
        for pid, seconds in self._stops.look([*self.workers, *self.services.pids]).items():
            if seconds < _STOPPED:
                continue
            writing = locks.writer(config.database) == pid
            if writing or (seconds > config.lease and machine.is_stopped(pid)):
                log.error("a stopped process will be replaced", stopped_pid=pid, holds_write_lock=writing)
                if child := self.workers.get(pid):
                    process.kill_worker(child.slot, Killed.STOPPED)
                else:
                    process.kill_group(pid)

    def is_empty(self) -> bool:
        return all(slot.phase == Phase.EMPTY for slot in self.board.slots)
