"""Results as a table and as JSON."""

import math
import os
import platform
import sqlite3
from importlib.metadata import version
from pathlib import Path

import msgspec
from rich import box
from rich.table import Column, Table

from .cases import METHOD
from .measures import RERUN_PATIENCE
from .rounds import Row
from .systems import System


def conditions(subject: type[System], peer: type[System], rounds: int) -> dict[str, str]:
    machine = f"{len(os.sched_getaffinity(0))} CPUs, {platform.platform()}"
    return {
        "machine": f"{machine}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}",
        **{f"{kind.distribution} {version(kind.distribution)}": kind.settings for kind in (subject, peer)},
        "method": f"{METHOD} Rounds: {rounds}.",
    }


def figure(value: float, unit: str) -> str:
    if math.isinf(value):
        return f"not in {RERUN_PATIENCE} s"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def table(rows: list[Row]) -> Table:
    numbers = [Column(title, justify="right", no_wrap=True) for title in ("walq", "against", "ratio", "target")]
    shown = Table(Column("case", no_wrap=True), "work", *numbers, Column("result", no_wrap=True), box=box.MARKDOWN)
    for row in rows:
        shown.add_row(
            row.name,
            row.title,
            figure(row.figure, row.unit),
            "" if row.other is None else f"{row.other_name} {figure(row.other, row.unit)}",
            "" if row.ratio is None else f"{row.ratio:.2f}x",
            str(row.target or ""),
            {True: "[green]met", False: "[red]missed", None: ""}[row.met],
        )
    return shown


def write_json(path: Path, about: dict[str, str], rows: list[Row], failures: dict[str, str]) -> None:
    """A wait that never ended is written as null."""
    results = [
        vars(row) | {"figure": row.figure, "other": row.other, "ratio": row.ratio, "met": row.met} for row in rows
    ]
    document = {"conditions": about, "results": results, "failures": failures}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
