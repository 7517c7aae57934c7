"""`walq workers`."""

from datetime import datetime

from msgspec import Struct
from rich.table import Table

from ..explain import is_live
from ..job import to_datetime
from ..storage import Storage
from ..units import format_duration
from .common import Json, open_client
from .output import console, print_json, say, table


class WorkerView(Struct, frozen=True):
    """`state` is "idle", "busy", "retiring" or "lost". No `queues` means all."""

    host: str
    pid: int
    pool: str
    queues: tuple[str, ...]
    concurrency: int
    state: str
    jobs: list[int]
    unmet: tuple[str, ...]
    started_at: datetime
    seen_at: datetime


def read_workers(storage: Storage) -> list[WorkerView]:
    views = []
    for worker in storage.workers():
        info = worker.info
        jobs = sorted(job.id for job in storage.held(info.id))
        state = "retiring" if info.retiring else "busy" if jobs else "idle"
        state = state if is_live(worker, storage.now()) else "lost"
        place = (info.host, info.pid, info.pool, info.queues, info.concurrency)
        times = (to_datetime(info.started_at), to_datetime(worker.seen_at))
        views.append(WorkerView(*place, state, jobs, info.unmet, *times))
    return sorted(views, key=lambda view: (view.host, view.pool, view.pid))


def workers_table(views: list[WorkerView], now: float) -> Table:
    rows = [
        [
            str(view.pid),
            view.host,
            view.pool,
            ", ".join(view.queues) or "all",
            view.state,
            len(view.jobs),
            *(format_duration(max(now - time.timestamp(), 0)) for time in (view.started_at, view.seen_at)),
        ]
        for view in views
    ]
    headings = ["worker", "host", "pool", "queues", "state", "jobs", "up", "seen"]
    return table(headings, rows, right=headings[-3:])


def workers(as_json: Json = False) -> None:
    """List the workers that hold a lease."""
    with open_client() as client:
        views, now = read_workers(client.storage), client.storage.now()
    if as_json:
        print_json(views)
    elif views:
        console().print(workers_table(views, now))
    else:
        say("no worker is running; start walq-supervise")
