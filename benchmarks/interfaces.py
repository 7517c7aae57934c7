"""Measuring walq's other ways in and out: asyncio, the in-process worker, the commands, a spool, the dashboard."""

import asyncio
import json
import secrets
import subprocess
import time
from collections.abc import Awaitable, Callable

from starlette.testclient import TestClient

import walq
from walq.dashboard import create_app
from walq.maildir import FileQueue

from . import handlers, measures
from .handlers import PAYLOAD, noop
from .systems import Workers, script
from .systems.walq_sqlite import Walq, as_task
from .trial import Invalid, Trial

_TWO = Workers(noop, 2)
_PAGES = ("/", "/queues", "/tasks", "/groups", "/workers", "/failures", "/jobs", "/jobs/1")


def _awaited(trial: Trial[Walq], store: Callable[[int], Awaitable[object]], callers: int, count: int) -> float:
    async def caller(numbers: range) -> None:
        for number in numbers:
            await store(number)

    async def timed() -> float:
        await store(count)  # Connects.
        start = time.monotonic()
        await asyncio.gather(*(caller(range(first, count, callers)) for first in range(callers)))
        return time.monotonic() - start

    seconds = asyncio.run(timed())
    trial.check_unfinished(count + 1)
    return count / seconds


def aenqueue(trial: Trial[Walq], callers: int, count: int) -> float:
    """Jobs a second from coroutines that each await one job at a time."""
    task = as_task(noop).using(client=trial.system.client)
    return _awaited(trial, lambda number: task.aenqueue(number, PAYLOAD), callers, trial.scaled(count))


def async_client(trial: Trial[Walq], callers: int, count: int) -> float:
    client, task = walq.AsyncClient(trial.system.client), as_task(noop)
    return _awaited(trial, lambda number: client.enqueue(task, number, PAYLOAD), callers, trial.scaled(count))


def in_process(trial: Trial[Walq], concurrency: int, count: int) -> float:
    """Jobs a second through `Worker.drain`, its start and stop included."""
    count = trial.scaled(count)
    trial.system.fill(noop, range(count))
    handlers.attach(trial.ledger.path)
    start = time.monotonic()
    walq.Worker(trial.system.client, concurrency=concurrency, tasks=[as_task(noop)]).drain()
    seconds = time.monotonic() - start
    trial.check_ran(count)
    trial.check_unfinished(0)
    return count / seconds


def json_lines(trial: Trial[Walq], count: int) -> float:
    """Jobs a second through one whole `walq enqueue` command."""
    count = trial.scaled(count)
    lines = "".join(f"{json.dumps({'number': number, 'payload': PAYLOAD})}\n" for number in range(count)).encode()
    config = trial.system.config(_TWO, trial.write_module(noop))
    command = [script("walq"), "--config", config, "enqueue", as_task(noop).name, "-"]
    start = time.monotonic()
    done = subprocess.run(command, input=lines, capture_output=True, env=trial.environment)
    seconds = time.monotonic() - start
    if done.returncode:
        raise Invalid(f"walq enqueue exited with status {done.returncode}\n{done.stderr.decode()}")
    trial.check_unfinished(count)
    return count / seconds


def _push(trial: Trial[Walq], count: int) -> float:
    with FileQueue(trial.folder / "spool") as spool:
        start = time.monotonic()
        for number in range(count):
            spool.push({"number": number, "payload": PAYLOAD})
        seconds = time.monotonic() - start
        if len(spool) != count:
            raise Invalid(f"the spool holds {len(spool)} files, not {count}")
    return count / seconds


def spool_push(trial: Trial[Walq], count: int) -> float:
    return _push(trial, trial.scaled(count))


def spool_drain(trial: Trial[Walq], count: int) -> float:
    """Jobs a second, from files that wait in a spool, the launch of the workers included."""
    count = trial.scaled(count)
    _push(trial, count)
    trial.system.more_config = f'[[spools]]\npath = "spool"\ntask = "{as_task(noop).name}"\n'
    trial.check_unfinished(0)
    return count / measures.from_launch(trial, count)


def dashboard(trial: Trial[Walq], count: int) -> float:
    """Milliseconds for the slowest of the main pages, each asked for once from a new app, in this process."""
    trial.system.fill(noop, range(trial.scaled(count)))
    token, waits = secrets.token_hex(), []
    app = create_app(trial.system.client, token=token)
    with TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {token}"}) as browser:
        for page in _PAGES:
            start = time.monotonic()
            status = browser.get(page).status_code
            waits.append(time.monotonic() - start)
            if status != 200:
                raise Invalid(f"the dashboard answered {page} with status {status}")
    return 1000 * max(waits)
