"""The list of jobs, and the page of one."""

from msgspec import Struct, json
from starlette.requests import Request
from starlette.responses import Response

from ..client.job import Job
from ..inspect.explain import claimed_together, why_waiting
from ..storage import Storage
from ..storage.records import JobRecord, Selection
from . import inputs
from .figures import figures_of
from .render import page

PAGE = 50
_MOST_PARENTS = 20
_MOST_ERRORS = 20


class Page(Struct, frozen=True):
    """Jobs from the newest down, and the ids from which the neighbouring pages start."""

    jobs: list[JobRecord] = []
    newer: int | None = None
    older: int | None = None


def read_page(storage: Storage, chosen: Selection, before: int | None, after: int | None) -> Page:
    """Paged by id, so that a deep page costs no more than the first, and new jobs shift none."""
    downwards, start = after is None, before if after is None else after
    ids = storage.find(chosen, start, PAGE + 1, downwards)
    # Large jobs make a page short, so only an empty answer means the end.
    more = len(ids) > PAGE or bool(ids and storage.find(chosen, ids[-1], 1, downwards))
    if not (ids := ids[:PAGE]):
        return Page()
    newer, older = (start is not None, more) if downwards else (more, True)
    return Page(storage.get(ids)[::-1], max(ids) if newer else None, min(ids) if older else None)


def listing(request: Request) -> Response:
    figures, query = figures_of(request), request.query_params
    before, after = (inputs.job_id(query[name]) if name in query else None for name in ("before", "after"))
    chosen = inputs.chosen_jobs(figures, query)
    return page(
        request,
        "jobs.html",
        page=Page() if chosen is None else read_page(figures.storage, chosen, before, after),
        paged=before is not None or after is not None,
        filters=inputs.filters(query),
        state=chosen.states[0] if chosen and chosen.states else None,
        cause=chosen and chosen.cause,
        tasks=sorted(figures.storage.catalog()),
        progress_of=lambda record: Job(figures.client, record.id, record).progress,
        claimed_together=claimed_together,
    )


def detail(request: Request) -> Response:
    client = figures_of(request).client
    storage, job = client.storage, client.get(request.path_params["id"])
    record = job._record
    parents = storage.find(Selection(parents_of=job.id), None, _MOST_PARENTS + 1)
    return page(
        request,
        "job.html",
        job=record,
        attempts=job.attempts,
        ordered=job.ordered,
        progress=job.progress,
        errors=record.errors[::-1][:_MOST_ERRORS],
        reasons=why_waiting(client, job),
        parents=storage.get(parents[:_MOST_PARENTS]),
        more_parents=len(parents) > _MOST_PARENTS,
        worker=next((worker.info for worker in storage.workers() if worker.info.id == record.worker), None),
    )


def download(request: Request) -> Response:
    job = figures_of(request).client.get(request.path_params["id"])
    headers = {"Content-Disposition": f'attachment; filename="job-{job.id}.json"'}
    return Response(json.encode(job.as_dict()), headers=headers, media_type="application/json")
