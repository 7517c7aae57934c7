"""`walq retry`, `cancel`, `delete` and `clear`."""

from collections.abc import Callable
from typing import Annotated

import typer

from ..base.text import counted
from ..client.changes import CANCEL, DELETE, RETRY, Change, selection
from ..errors import Conflict, InvalidOption, JobNotFound
from ..storage.records import WAITING, Selection, State
from .common import Group, Json, Queue, States, Task, Yes, confirm, open_client, split_states
from .output import complain, print_json, say

Ids = Annotated[list[int] | None, typer.Argument(metavar="ID", help="The jobs, unless filters choose them.")]
Ask = Callable[[int], None] | None


def _change(change: Change, ids: list[int] | None, chosen: Selection, as_json: bool, ask: Ask = None) -> None:
    """A job that is refused is named, and does not hold up the others."""
    if bool(ids) == (chosen != Selection()):
        raise InvalidOption("give either job ids or filters (--state, --queue, --task, --group)")
    refused = False
    with open_client() as client:
        changed = 0 if ids else change.by_filter(client, chosen, ask)[1]
        for job_id in dict.fromkeys(ids or ()):
            try:
                changed += (jobs := change.by_id(client, job_id))
                if not jobs and client.get(job_id).state != State.CANCELLED:  # Only a cancel declines in silence.
                    raise Conflict(f"job {job_id} has completed, so it is too late to cancel it")
            except (Conflict, JobNotFound, InvalidOption) as error:
                complain(error)
                refused = True
    if as_json:
        print_json({change.done: changed})
    elif changed or not refused:
        say(f"{change.done} {counted(changed)}")
    if refused:
        raise typer.Exit(1)


def _command(change: Change, help_text: str) -> Callable[..., None]:
    def command(
        ids: Ids = None,
        state: States = None,
        queue: Queue = None,
        task: Task = None,
        group: Group = None,
        as_json: Json = False,
    ) -> None:
        _change(change, ids, selection(split_states(state), queue, task, group), as_json)

    command.__doc__ = help_text
    return command


retry = _command(
    RETRY,
    "Start failed or expired jobs afresh.\n\nA cancelled job is retried only by its id, or with --state cancelled.",
)
cancel = _command(CANCEL, "Cancel jobs, interrupting running ones.\n\nThe jobs that wait for them are cancelled too.")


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
    chosen = selection(split_states(state), queue, task, group)
    if State.RUNNING in chosen.states:
        raise InvalidOption("a running job cannot be deleted; cancel it first")
    _change(DELETE, ids, chosen, as_json, None if yes else lambda jobs: confirm(f"delete {counted(jobs)}"))


def clear(queue: Queue = None, yes: Yes = False, as_json: Json = False) -> None:
    """Delete all the waiting jobs.

    Those are the scheduled, blocked and pending ones. It asks first.
    """
    delete(state=list(WAITING), queue=queue, yes=yes, as_json=as_json)
