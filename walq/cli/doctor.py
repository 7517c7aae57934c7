"""`walq doctor`."""

import sys
from contextlib import redirect_stdout

import typer
from rich.text import Text

from ..inspect.health import Status, examine
from .common import Json
from .output import complain, console, line, print_json

_COLOURS = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "bold red"}


def doctor(as_json: Json = False) -> None:
    """Check the set-up and the queue's health.

    The status is 1 if any check fails. Warnings leave it 0.
    """
    with redirect_stdout(sys.stderr):  # Job modules may print as they are imported.
        checks = examine()
    failed = [check.name for check in checks if check.status == Status.FAILED]
    if as_json:
        print_json({"healthy": not failed, "checks": checks})
    else:
        out = console()
        for check in checks:
            status = (f"{check.status:<8}", _COLOURS[check.status])
            out.print(Text.assemble(status, f"{check.name:<12}", line(check.detail)), soft_wrap=True)
    if failed:
        complain(f"unhealthy: {', '.join(failed)}")
        raise typer.Exit(1)
