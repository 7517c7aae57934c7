"""`walq retry`, `cancel`, `delete` and `clear`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from ..base.text import counted
from ..client import Client
from ..client.changes import DELETE, selection
from ..errors import Conflict, InvalidOption, JobNotFound
from ..storage.records import WAITING, Selection, State
from .common import Group, Json, Queue, States, Task, Yes, confirm, filters, open_client
from .output import complain, print_json, say

Ids = Annotated[list[int] | None, typer.Argument(metavar="ID", help="The jobs, unless filters choose them.")]

_ById = Callable[[Client, int], int]
_ByFilters = Callable[..., int]


def _change(
    done: str, ids: list[int] | None, chosen: dict[str, Any], by_id: _ById, by_filters: _ByFilters, as_json: bool
) -> None:
    """A job that is refused is named, and does not hold up the others."""
    if bool(ids) == bool(chosen):
        raise InvalidOption("give either job ids or filters (--state, --queue, --task, --group)")
    refused = False
    with open_client() as client:
        changed = by_filters(client, **chosen) if chosen else 0
        for job_id in dict.fromkeys(ids or ()):
            try:
                changed += by_id(client, job_id)
            except (Conflict, JobNotFound, InvalidOption) as error:
                complain(error)
                refused = True
    if as_json:
        print_json({done: changed})
    elif changed or not refused:
        say(f"{done} {counted(changed)}")
    if refused:
        raise typer.Exit(1)


def _cancel_one(client: Client, job_id: int) -> int:
    if not (changed := client.cancel(job_id)) and client.get(job_id).state != State.CANCELLED:
        raise Conflict(f"job {job_id} has completed, so it is too late to cancel it")
    return changed


def _delete_matching(client: Client, *, yes: bool, **chosen: Any) -> int:
    """Deletes only the jobs that were counted in the question, whatever arrives while it waits for an answer."""
    wanted: Selection = selection(**chosen)
    if State.RUNNING in wanted.states:
        raise InvalidOption("a running job cannot be deleted; cancel it first")
    ask = None if yes else lambda jobs: confirm(f"delete {counted(jobs)}")
    return DELETE.by_filter(client, wanted, ask)[1]


def retry(
    ids: Ids = None,
    state: States = None,
    queue: Queue = None,
    task: Task = None,
    group: Group = None,
    as_json: Json = False,
) -> None:
    """Start failed or expired jobs afresh.

    A cancelled job is retried only by its id, or with --state cancelled.
    """
    _change("retried", ids, filters(state, queue, task, group), Client.retry, Client.retry, as_json)


def cancel(
    ids: Ids = None,
    state: States = None,
    queue: Queue = None,
    task: Task = None,
    group: Group = None,
    as_json: Json = False,
) -> None:
    """Cancel jobs, interrupting running ones.

    The jobs that wait for them are cancelled too.
    """
    _change("cancelled", ids, filters(state, queue, task, group), _cancel_one, Client.cancel, as_json)


def delete(
    ids: Ids = None,
    state: States = None,
    queue: Queue = None,
    task: Task = None,
    group: Group = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete jobs that are not running.

    The jobs that wait for them are cancelled. With filters, it asks first.
    """
    chosen = filters(state, queue, task, group)
    _change("deleted", ids, chosen, Client.delete, partial(_delete_matching, yes=yes), as_json)


def clear(queue: Queue = None, yes: Yes = False, as_json: Json = False) -> None:
    """Delete all the waiting jobs.

    Those are the scheduled, blocked and pending ones. It asks first.
    """
    delete(state=list(WAITING), queue=queue, yes=yes, as_json=as_json)
