"""`walq backup`."""

from pathlib import Path
from typing import Annotated

import typer

from .common import open_client
from .output import say


def backup(file: Annotated[Path, typer.Argument(help="The copy, which must not exist yet.")]) -> None:
    """Copy the database while work goes on."""
    with open_client() as client:
        client.backup(file)
    say(f"wrote {file} ({file.stat().st_size:,} bytes)")
