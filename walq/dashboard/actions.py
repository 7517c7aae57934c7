"""Everything that changes the queue. Each action says what it did.

Names travel in the query string, since browsers rewrite line ends in form fields. Ticked ids travel in the form.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from .. import events
from ..base.text import counted
from ..client.changes import CANCEL, RETRY, Change
from ..config import schedules
from ..errors import InvalidOption
from ..storage.records import State
from . import inputs
from .figures import Figures, figures_of
from .render import message


def _change(change: Change, figures: Figures, query: QueryParams) -> str:
    """Change the jobs given by id, or all that match the filters."""
    # A mistyped or empty filter would otherwise widen the change.
    for name, value in query.multi_items():
        if name not in ("id", *inputs.FILTERS) or not value:
            raise InvalidOption(f"{name!r:.40} is empty, or is none of id, {', '.join(inputs.FILTERS)}")
        if name != "id" and ("id" in query or len(query.getlist(name)) > 1):
            raise InvalidOption(f"{name}: give either ids or filters, and each filter once")
    if ids := [inputs.job_id(text) for text in query.getlist("id")]:
        asked, changed = len(ids), change.by_id(figures.client, ids[0] if len(ids) == 1 else ids)
    elif (chosen := inputs.chosen_jobs(figures, query)) is None:
        return f"no failed job has that error {'and matches the other filters' if len(query) > 1 else 'any longer'}"
    elif not chosen.states:
        raise InvalidOption("choose some jobs, or a state")
    else:
        asked, changed = change.by_filter(figures.client, chosen)
    rest = f"; the state or unique key of {asked - changed:,} did not allow it" if changed < asked else ""
    return f"{change.done} {counted(changed)}{rest}"


def _run_now(figures: Figures, query: QueryParams) -> str:
    if len(query.multi_items()) > 1:
        raise InvalidOption("give one id, and no filter")
    job = figures.client.get(inputs.job_id(query.get("id", "")))
    if job.state != State.SCHEDULED:
        raise HTTPException(409, f"job {job.id} is {job.state}; only a scheduled job can be brought forward")
    figures.client.reschedule(job, delay=0)
    return f"job {job.id} is due now"


def _set_paused(paused: bool, figures: Figures, query: QueryParams) -> str:
    (figures.client.pause if paused else figures.client.resume)(query.get("queue"), query.get("task"))
    kind = "queue" if "queue" in query else "task"
    return f"{'paused' if paused else 'resumed'} the {kind} {query[kind]}"


def _run_schedule(figures: Figures, query: QueryParams) -> str:
    """One extra run, which leaves the schedule's own times alone."""
    name = query.get("name", "")
    record = next((record for record in figures.storage.schedules() if record.name == name), None)
    if record is None:
        raise HTTPException(404, f"there is no schedule {name!r:.100}")
    job = schedules.unpack(record)[1].job
    inserted = figures.storage.insert([replace(job, placement=replace(job.placement, delay=0.0))])
    if inserted.duplicates:
        return f"job {inserted.ids[0]} already holds the unique key of {name}, so no other was enqueued"
    events.emit(events.JobEnqueued(inserted.ids[0], job.placement.task, job.placement.queue))
    return f"enqueued job {inserted.ids[0]} for the schedule {name}"


ACTIONS: dict[str, Callable[[Figures, QueryParams], str]] = {
    "retry": partial(_change, RETRY),
    "cancel": partial(_change, CANCEL),
    "run-now": _run_now,
    "pause": partial(_set_paused, True),
    "resume": partial(_set_paused, False),
    "run-schedule": _run_schedule,
}


async def perform(request: Request) -> Response:
    if request.app.state.read_only:
        raise HTTPException(403, "this dashboard is read-only")
    if (action := ACTIONS.get(request.path_params["name"])) is None:
        raise HTTPException(404)
    figures, form = figures_of(request), await inputs.read_form(request)
    query = QueryParams([*request.query_params.multi_items(), *form.multi_items()])
    try:
        return message(request, await run_in_threadpool(action, figures, query))
    finally:
        figures.cache.clear()
