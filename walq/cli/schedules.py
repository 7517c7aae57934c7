"""`walq schedules`."""

from typing import Annotated

import typer

from ..errors import Conflict, InvalidOption
from ..inspect.health import next_by_rule
from ..options import fields
from ..storage import Storage
from .common import Json, open_client
from .output import console, moment, print_json, relative, say, table


def _reset(storage: Storage, name: str) -> None:
    records = {record.name: record for record in storage.schedules()}
    if name not in records:
        raise InvalidOption(f"there is no schedule {name!r}; {fields.suggest(name, records)}")
    if storage.fire(records[name], next_by_rule(records[name], storage.now()), [], 0) is None:
        raise Conflict(f"the schedule {name!r} has just fired or changed; look again")


def schedules(
    reset: Annotated[
        str | None, typer.Option(metavar="NAME", help="First move this one to its rule's next time from now.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the schedules and their next times."""
    with open_client() as client:
        if reset is not None:
            _reset(client.storage, reset)
        found, now = client.schedules(), client.storage.now()
    if as_json:
        print_json(found)
    elif found:
        rows = [
            [
                s.name,
                s.task,
                s.rule,
                moment(s.next_at) or ("no live worker declares it" if s.task else "never"),
                relative(s.last_at, now),
                s.skipped,
            ]
            for s in found
        ]
        console().print(table(["schedule", "task", "rule", "next", "last", "skipped"], rows, right=["skipped"]))
    else:
        say("there are no schedules")
