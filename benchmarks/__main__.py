"""The `python -m benchmarks` command."""

import pkgutil
import signal
import time
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from . import postgres_cases, report, systems
from .cases import CASES
from .rounds import Row, run
from .trial import Invalid

_CASES = {case.name: case for case in CASES}
_CASES_BY_PEER = {"pgqueuer_asyncpg": {case.name: case for case in postgres_cases.CASES}}
_SYSTEMS = [module.name for module in pkgutil.iter_modules(systems.__path__)]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _known(name: str, choices: Collection[str]) -> str:
    if name not in choices:
        raise typer.BadParameter(f"{name!r} is not one of: {', '.join(choices)}")
    return name


def _system(name: str, choices: Collection[str]) -> type[systems.System]:
    kind: type[systems.System] = import_module(f"{systems.__name__}.{_known(name, choices)}").SYSTEM
    return kind


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {', '.join(_CASES)}.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side takes.")] = 3,
    subject: Annotated[str, typer.Option(help="walq's backend: a module of benchmarks/systems.")] = "walq_sqlite",
    peer: Annotated[str, typer.Option(help="What to compare with: a module of benchmarks/systems.")] = "huey_sqlite",
    folder: Annotated[Path, typer.Option(help="Where the databases go. Use a real disk.")] = Path("build/bench"),
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write every round to this file.")] = None,
) -> None:
    """Measure walq beside a peer. Exits 1 if a case could not be measured; a missed target is only reported."""
    offered = _CASES_BY_PEER.get(peer, _CASES)
    cases = [offered[_known(name, offered)] for name in names or offered]
    kinds = _system(subject, [name for name in _SYSTEMS if name.startswith("walq_")]), _system(peer, _SYSTEMS)
    for needed in (folder, *([json.parent] if json else [])):
        needed.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that no worker is left running.

    rows: list[Row] = []
    failures: dict[str, str] = {}
    for case in cases:
        start = time.monotonic()
        try:
            rows += run(case, *kinds, rounds, folder)
            typer.echo(f"{case.name}: measured in {time.monotonic() - start:.0f} s", err=True)
        except (Invalid, OSError) as error:
            failures[case.name] = str(error)
            typer.echo(f"{case.name}: FAILED: {error}", err=True)

    about = report.conditions(*kinds, rounds)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 170
    console.print(report.table(rows))
    for topic, text in about.items():
        typer.echo(f"{topic}: {text}")
    if json:
        report.write_json(json, about, rows, failures)
    if failures:
        typer.echo(f"Could not be measured: {', '.join(failures)}", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
