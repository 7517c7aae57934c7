"""The `walq-supervise` command."""

import os
import sys
from typing import Annotated

import typer

from walq.config import MAX_PROCESSES, load_config
from walq.default import config_path
from walq.errors import ConfigError
from walq.logs import for_journal
from walq.text import printable

from . import services
from .supervisor import Supervisor
from .worker import check_setup

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _as_typed(path: str) -> str:
    """An absolute path that keeps any symlink through which the shell entered the current folder."""
    logical = os.environ.get("PWD", "")
    if os.path.isabs(logical) and os.path.realpath(logical) == os.getcwd() and ".." not in path.split(os.sep):
        return os.path.join(logical, path)
    return os.path.abspath(path)


@app.command()
def supervise(
    config: Annotated[
        str | None, typer.Option("--config", "-c", help="The queue.toml. Default: $WALQ_CONFIG, or ./queue.toml.")
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_PROCESSES, help="Worker processes in each pool, whatever the file says."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check the config, modules and database, and exit.")] = False,
    drain: Annotated[bool, typer.Option("--drain", help="Exit once no job is due or running.")] = False,
) -> None:
    """Run walq's workers. TERM or INT stops them gracefully; HUP reloads the config and the code."""
    try:
        settings = load_config(_as_typed(config or config_path()), processes)
        if settings.database == ":memory:":
            raise settings.error("database", "worker processes cannot share :memory:; give the path of a file")
        services.check(settings)
        if check:
            print(check_setup(settings))
        else:
            Supervisor(settings, processes, drain).run()
    except ConfigError as error:
        print(for_journal(printable(f"walq-supervise: {error}"), "error"), file=sys.stderr)
        raise typer.Exit(os.EX_CONFIG) from None


def main() -> None:
    app(prog_name="walq-supervise")
