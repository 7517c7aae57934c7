"""What a request asks for, checked."""

import re

from msgspec.structs import replace
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..client import changes
from ..errors import InvalidOption
from ..options import MAX_ID
from ..storage.records import Selection, State
from .figures import Figures
from .history import PERIODS, Period

FILTERS = (*changes.FILTERS, "error")
_LARGEST_FORM = 64 * 1024


async def read_form(request: Request) -> QueryParams:
    """Starlette's own parser would read a body of any size, from someone who has not yet signed in."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            raise HTTPException(413, "the form is too large")
    return QueryParams(body)


def job_id(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) > MAX_ID:
        raise InvalidOption(f"{text!r:.40} is not a job id")
    return int(text)


def period(query: QueryParams) -> Period:
    if (name := query.get("period", "hour")) not in PERIODS:
        raise InvalidOption(f"period: expected {' or '.join(PERIODS)}, not {name!r:.40}")
    return PERIODS[name]


def filters(query: QueryParams) -> dict[str, str]:
    return {name: query[name] for name in FILTERS if query.get(name)}


def chosen_jobs(figures: Figures, query: QueryParams) -> Selection | None:
    """None if the filters name an error that no failed job has any longer, or that the others rule out."""
    given = filters(query)
    key = given.pop("error", None)
    chosen = changes.selection(**given)
    if key is None:
        return chosen
    for cause in figures.causes():
        if cause.key == key and chosen.task in (None, cause.task) and chosen.states in ((), (State.FAILED,)):
            return replace(chosen, states=(State.FAILED,), task=cause.task, cause=cause.text)
    return None
