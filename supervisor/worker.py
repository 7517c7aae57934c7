"""A worker process: it imports the job modules after the fork, opens its own connection, and runs the engine."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

import psutil

import walq
import walq.definitions.codec  # Every worker needs it, so it is loaded once, before the fork.
from walq.base import machine
from walq.config import Config, Pool
from walq.errors import ConfigError, DatabaseBusy, StorageError
from walq.runtime import logs
from walq.storage import Settings, open_storage, url_scheme
from walq.storage.protocol import NewerSchema, OlderSchema, OldWorkers
from walq.storage.records import Outcome
from walq.storage.sql import migrating
from walq.storage.sql.database import VERSION
from walq.worker.deployment import Deployment, import_modules
from walq.worker.running.engine import Engine
from walq.worker.running.run import Run
from walq.worker.running.threads import refuse_green_threads
from walq.worker.running.watchdog import BREAK
from walq.worker.scoreboard import RECORDING, STATE, Board, Killed, Slot
from walq.worker.waiting import Waker

from . import exits, process
from .upkeep import Upkeep

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SWITCH_INTERVAL = 0.001
_LOG_TIMEOUT = 2.0
"""Longer than the supervisor's and the keeper's: a reader that is merely slow should slow jobs, and lose no line."""


class ProcessEngine(Engine):
    """An engine that has a process to itself, and so can use signals, kill, and be replaced."""

    signalled = False
    _upkeep: Upkeep | None = None
    _damage = ""

    def supervisor_pid(self) -> int:
        return os.getppid()

    def peers(self) -> Iterable[Slot]:
        pool = self.slot.pool
        return [slot for slot in self.board.slots if (slot.idle or slot.pauses_until) and slot.pool == pool]

    @cached_property
    def _process(self) -> psutil.Process:
        return psutil.Process()

    def is_worn_out(self) -> bool:
        if self.watchdog.has_been_resisted(self.client.config.kill_grace / 2):
            return True  # It will soon be killed, so whatever it began now would only be repeated.
        if self._damage:
            logs.log.warning("worker will be replaced", cause=self._damage)
            return True
        limit = self.pool.max_memory
        if limit is None or not self.claimed or (used := self._process.memory_info().rss) <= limit:
            return False
        logs.log.info("worker is over max_memory and will be replaced", bytes=used)
        return True

    def has_strays(self) -> bool:
        return bool(machine.offspring(os.getpid()))

    def kill_strays(self) -> None:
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
            self._damage = self._damage or self._upkeep.damage()

    def concluded(self, run: Run, outcome: Outcome, error: BaseException | None) -> None:
        if isinstance(error, BrokenExecutor):
            self._damage = "a pool of processes or threads is broken, and later jobs may share it"
        super().concluded(run, outcome, error)

    def survives(self, error: SystemExit | KeyboardInterrupt) -> bool:
        return not self.forked  # No signal raises either of them here.

    def excuses(self, error: BaseException) -> bool:
        # A signal sent to the whole tree also ends the programs that jobs are running.
        return self.signalled and not isinstance(error, walq.Fatal | walq.Snooze)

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

        for number in _STOP_SIGNALS:
            signal.signal(number, on_stop)
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.signal(process.WAKE, lambda *_: self.wake())
        signal.set_wakeup_fd(self.waker.writer, warn_on_full_buffer=False)
        self.watchdog.use_signals()
        os.register_at_fork(after_in_child=in_forked_child)
        self._upkeep = Upkeep(self.waker.writer, (*_STOP_SIGNALS, signal.SIGHUP, process.WAKE, BREAK))
        self.wake()


def deploy(config: Config) -> tuple[walq.Client, Deployment]:
    """Import the job modules into this process, with the config's queue as the default. Raises ConfigError."""
    client = walq.Client(config)
    os.environ["WALQ_CONFIG"] = config.path
    walq.configure(client)
    import_modules(config)
    refuse_green_threads(config)
    walq.configure(client)
    return client, Deployment(client)


def _check_database(config: Config) -> str:
    """What a start would do to the database, as words to add to the verdict. Raises StorageError."""
    path, version = None if url_scheme(config.database) else config.database, VERSION
    settings = Settings(config.durability, config.initialization, create=False, migrate=False)
    try:
        with closing(open_storage(config.database, settings)) as storage:
            storage.connect()
    except OlderSchema as older:
        version = older.version
    if path and not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        raise StorageError(f"cannot create {path}; its folder must exist, and this user must write it")
    if 0 < version < VERSION:
        return f"; a migration from schema version {version} to {VERSION} is due, once the old workers have stopped"
    return ""


def check_setup(config: Config) -> str:
    """What a worker does at boot, without creating or changing anything. Raises ConfigError."""
    with migrating.withheld():
        _, deployment = deploy(config)
    try:
        note = _check_database(config)
    except StorageError as error:
        raise config.error("database", error) from None
    for number, spool in enumerate(config.spools, 1):
        nearest = next(path for path in (Path(spool.path), *Path(spool.path).parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise config.error(f"spools.{number}.path", f"{nearest} must be a folder that this user can write")
    processes = sum(pool.processes for pool in config.pools)
    return f"{config.path} is good: {len(deployment.handlers)} tasks, {processes} worker processes{note}"


def _register(engine: ProcessEngine, config: Config, boot: float) -> None:
    trouble = logs.Trouble("reaching the database")
    while not engine.stopping and not engine.slot.order:
        try:
            engine.register(boot)
            return
        except (DatabaseBusy, walq.DiskFull, walq.CommitUnknown, OldWorkers) as error:
            # Waiting for old workers lets hosts be restarted one by one: the last restart frees them all.
            trouble.failed(error)
            engine.waker.sleep(0.5)
        except StorageError as error:
            raise config.error("database", error) from None


def _explain_breakpoint(*_: object, **__: object) -> None:
    raise RuntimeError(
        "breakpoint() needs a terminal, and a worker has none. To debug a job, call its function directly, "
        "or run it in your own process with walq.Worker().drain(). Or name a remote debugger in PYTHONBREAKPOINT"
    )


def _last_exit_handler() -> None:
    """Python is about to drop its signal handlers, after which a stop would look like a crash."""
    for number in (*_STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    walq.configure(None)  # The default client would keep the job modules, and so their open files, to the end.
    logs.stderr().finish()


def _live(
    config: Config, pool: Pool, boot: float, board: Board, slot: Slot, keeper: Waker, supervisor: Waker, drain: bool
) -> int:
    slot.pid = os.getpid()
    machine.mark_offspring()
    signal.signal(signal.SIGHUP, lambda *_: None)
    process.accept_signals()
    logs.configure(config.log, _LOG_TIMEOUT)
    atexit.register(_last_exit_handler)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _explain_breakpoint
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        client, deployment = deploy(config)
        logs.adopt_application(config.log)
        engine = ProcessEngine(client, deployment, pool, board, slot, keeper, config.lease)
        engine.draining = drain
        try:
            engine.start()
        except Exception:
            failure = config.error("modules", f"a start hook failed:\n{traceback.format_exc().rstrip()}")
            raise exits.NotYet(failure) from None
        engine.take_signals()
        slot.loaded = True
        supervisor.wake()
        while not (slot.admitted or engine.stopping or slot.order):
            engine.waker.sleep(0.25)
        _register(engine, config, boot)
    except ConfigError as error:
        slot.message = str(error)
        return os.EX_CONFIG if slot.loaded else exits.of_loading(error)
    supervisor.wake()
    gc.freeze()
    if pool.concurrency > 1:
        # The dispatcher gives up the GIL at each call to SQLite, and must get it back soon: it holds the write lock.
        sys.setswitchinterval(_SWITCH_INTERVAL)
    engine.run()
    if isinstance(engine.interrupted_by, NewerSchema):
        slot.message = str(engine.interrupted_by)
        return os.EX_CONFIG
    return 0


def main(
    config: Config, pool: Pool, boot: float, board: Board, slot: Slot, keeper: Waker, supervisor: Waker, drain: bool
) -> int:
    status = _live(config, pool, boot, board, slot, keeper, supervisor, drain)
    if slot.ending_since:  # Not from within, whose frame would keep the job modules' open files from being closed.
        process.exit_as_python(status)
    return status
