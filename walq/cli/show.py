"""`walq show`."""

import textwrap
from typing import Annotated, Any

import typer

from ..base.text import printable
from ..client.job import Job, Progress
from ..inspect.explain import why_waiting
from ..storage.records import WAITING, State
from .common import Json, open_client
from .output import compact, moment, print_json, relative, say


def describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    total = "" if progress.total is None else f" of {progress.total:,}"
    return f"{progress.done:,}{total} {progress.note}".rstrip()


def _facts(job: Job[Any], now: float) -> dict[str, object]:
    times = {"enqueued": job.enqueued_at, "due": job.run_at, "started": job.started_at, "finished": job.finished_at}
    return {
        "job": job.id,
        "task": job.task,
        "state": job.state,
        "queue": job.queue,
        "priority": job.priority or None,
        "group": job.group,
        "ordered": "yes" if job.ordered is True else job.ordered or None,
        "unique": job.unique,
        "arguments": compact(job.args),
        **{name: f"{moment(time)} ({relative(time, now)})" for name, time in times.items() if time},
        "attempts": job.attempts,
        "crashes": job.crashes or None,
        "progress": describe_progress(job.progress) or None,
        "result": compact(job.as_dict()["result"]) if job.state == State.COMPLETED else None,
    }


def show(job_id: Annotated[int, typer.Argument(metavar="ID")], as_json: Json = False) -> None:
    """Show a job, its errors, and why it waits."""
    with open_client() as client:
        job = client.get(job_id)
        reasons, now = why_waiting(client, job), client.storage.now()
    if as_json:
        print_json(job.as_dict() | {"waiting": reasons})
        return
    label = "waiting" if job.state in WAITING else "note"
    for name, value in [*_facts(job, now).items(), *((label, reason.text) for reason in reasons)]:
        if value is not None:
            say(f"{name:<10} {value}")
    for error in job.errors:
        print()
        say(f"attempt {error.attempt}, {moment(error.time)}, {error.kind}: {error.cause}")
        if error.traceback:
            print(textwrap.indent(printable(error.traceback.rstrip()), "    "))
