"""A worker process: it imports the job modules after the fork, opens its own connection, and runs the engine."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from contextlib import closing
from pathlib import Path

import walq
import walq.definitions.codec  # Every worker needs it, so it is loaded once, before the fork.
from walq.base import machine
from walq.config import Config, Pool
from walq.errors import ConfigError, DatabaseBusy, StorageError
from walq.runtime import logs
from walq.storage import Settings, open_storage, url_scheme
from walq.storage.protocol import NewerSchema, OlderSchema, OldWorkers
from walq.storage.sql import migrating
from walq.storage.sql.database import VERSION
from walq.worker.deployment import Deployment, import_modules
from walq.worker.running.engine import Engine
from walq.worker.running.threads import refuse_green_threads
from walq.worker.scoreboard import Board, Slot, clock
from walq.worker.waiting import Waker

from . import exits, process
from .host import STOP_SIGNALS, ProcessHost

_SWITCH_INTERVAL = 0.001
_LOG_TIMEOUT = 2.0
"""Longer than the supervisor's and the keeper's: a reader that is merely slow should slow jobs, and lose no line."""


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


def _register(host: ProcessHost, engine: Engine, config: Config, boot: float) -> None:
    trouble = logs.Trouble("reaching the database")
    while not host.stopping and not host.slot.order:
        try:
            engine.registration.register(boot)
            return
        except (DatabaseBusy, walq.DiskFull, walq.CommitUnknown, OldWorkers) as error:
            # Waiting for old workers lets hosts be restarted one by one: the last restart frees them all.
            trouble.failed(error)
            host.waker.sleep(0.5)
        except StorageError as error:
            raise config.error("database", error) from None


def _explain_breakpoint(*_: object, **__: object) -> None:
    raise RuntimeError(
        "breakpoint() needs a terminal, and a worker has none. To debug a job, call its function directly, "
        "or run it in your own process with walq.Worker().drain(). Or name a remote debugger in PYTHONBREAKPOINT"
    )


def _last_exit_handler() -> None:
    """Python is about to drop its signal handlers, after which a stop would look like a crash."""
    for number in (*STOP_SIGNALS, signal.SIGHUP):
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
        host = ProcessHost(client, board, slot, keeper)
        host.max_memory = pool.max_memory
        engine = Engine(host, deployment, pool, config.lease, drain)
        try:
            engine.start()
        except Exception:
            failure = config.error("modules", f"a start hook failed:\n{traceback.format_exc().rstrip()}")
            raise exits.NotYet(failure) from None
        host.take_signals()
        slot.loaded = True
        supervisor.wake()
        while not (slot.admitted or host.stopping or slot.order):
            host.waker.sleep(0.25)
        _register(host, engine, config, boot)
    except ConfigError as error:
        slot.message = str(error)
        return os.EX_CONFIG if slot.loaded else exits.of_loading(error)
    supervisor.wake()
    gc.freeze()
    if pool.concurrency > 1:
        # The dispatcher gives up the GIL at each call to SQLite, and must get it back soon: it holds the write lock.
        sys.setswitchinterval(_SWITCH_INTERVAL)
    engine.run()
    if isinstance(host.interrupted_by, NewerSchema):
        slot.message = str(host.interrupted_by)
        return os.EX_CONFIG
    return 0


def main(
    config: Config, pool: Pool, boot: float, board: Board, slot: Slot, keeper: Waker, supervisor: Waker, drain: bool
) -> int:
    status = _live(config, pool, boot, board, slot, keeper, supervisor, drain)
    if slot.ending_since:  # Not from within, whose frame would keep the job modules' open files from being closed.
        slot.exiting_since = clock()
        process.exit_as_python(status)
    return status
