"""The pages about the queue as a whole."""

import re

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..client.changes import selection
from ..inspect.explain import read_workers
from ..options import UNLIMITED
from ..storage.liveness import live_workers
from . import inputs
from .figures import MOST_CAUSES, MOST_GROUPS, figures_of
from .history import PERIODS
from .render import link, page


def overview(request: Request) -> Response:
    figures, query = figures_of(request), request.query_params
    history = figures.history(inputs.period(query))
    queue, task = query.get("queue"), query.get("task")
    series = history.of_queue(queue) if queue else history.of_task(task) if task else history.whole
    focus = {"queue": queue} if queue else {"task": task} if task else {}
    live = live_workers(figures.storage)
    stopped = sum(not focus or group.queue == queue for group in figures.stopped_groups())
    return page(request, "overview.html", history=history, series=series, focus=focus, workers=live, stopped=stopped)


def queues(request: Request) -> Response:
    return page(request, "queues.html", history=figures_of(request).history(inputs.period(request.query_params)))


def tasks(request: Request) -> Response:
    figures = figures_of(request)
    history = figures.history(inputs.period(request.query_params))
    names = {*figures.storage.catalog(), *history.tasks, *figures.stats().paused_tasks}
    return page(request, "tasks.html", history=history, names=sorted(names))


def groups(request: Request) -> Response:
    figures = figures_of(request)
    name = selection(group=request.query_params.get("group") or None).group
    found = figures.storage.groups(None, name, MOST_GROUPS) if name else figures.groups()
    return page(request, "groups.html", groups=found, name=name, most=MOST_GROUPS, unlimited=UNLIMITED)


def workers(request: Request) -> Response:
    return page(request, "workers.html", workers=read_workers(figures_of(request).storage))


def schedules(request: Request) -> Response:
    return page(request, "schedules.html", schedules=figures_of(request).client.schedules())


def failures(request: Request) -> Response:
    return page(request, "failures.html", causes=figures_of(request).causes(), most=MOST_CAUSES)


def search(request: Request) -> Response:
    """A job by its id, or else the tasks, queues, groups and errors whose text contains the words."""
    figures, text = figures_of(request), request.query_params.get("q", "").strip()
    if number := re.fullmatch(r"#?([0-9]{1,18})", text.replace(",", "")):
        return RedirectResponse(link(request, f"/jobs/{int(number[1])}"), 303)

    def matches(name: str) -> bool:
        return all(word in name.casefold() for word in text.casefold().split())

    names = {
        "task": {*figures.storage.catalog(), *figures.history(PERIODS["hour"]).tasks},
        "queue": set(figures.stats().queues),
        "group": {group.name for group in figures.groups()},
    }
    found = [(kind, name) for kind in names for name in sorted(names[kind]) if matches(name)]
    causes = [cause for cause in figures.causes() if matches(f"{cause.task} {cause.text}")]
    return page(request, "search.html", text=text, found=found, causes=causes)
