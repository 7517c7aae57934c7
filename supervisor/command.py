"""The `walq-supervise` command.

Every worker inherits what is imported here. So it uses argparse: typer would load pydantic into them all.
"""

import os
import sys
from argparse import ArgumentParser, Namespace

from walq.base.text import printable
from walq.client.default import config_path
from walq.config import MAX_PROCESSES, load_config
from walq.errors import ConfigError, hide_passwords
from walq.options import fields
from walq.runtime import logs

from . import services
from .exits import NotYet
from .supervisor import Supervisor
from .worker import check_setup

_LOG_TIMEOUT = 2.0
"""How long the reason for an exit waits for the reader of standard error."""


def _parse() -> Namespace:
    parser = ArgumentParser(
        "walq-supervise",
        description="Run walq's workers. TERM or INT stops them gracefully; HUP reloads the config and the code.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-c", "--config", metavar="FILE", help="The queue.toml. Default: $WALQ_CONFIG, or ./queue.toml.")
    add("--processes", metavar="N", type=int, help="Worker processes in each pool, whatever the file says.")
    add("--check", action="store_true", help="Check the config, modules and database, and exit.")
    add("--drain", action="store_true", help="Exit once no job is due or running.")
    arguments, unknown = parser.parse_known_args()
    if unknown:
        parser.error(printable(hide_passwords(f"unrecognized arguments: {' '.join(unknown)}")))
    try:
        fields.at("--processes", fields.optional(fields.whole(1, MAX_PROCESSES)), arguments.processes)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def _as_typed(path: str) -> str:
    """An absolute path that keeps any symlink through which the shell entered the current folder."""
    logical = os.environ.get("PWD", "")
    if os.path.isabs(logical) and os.path.realpath(logical) == os.getcwd() and ".." not in path.split(os.sep):
        return os.path.join(logical, path)
    return os.path.abspath(path)


def main() -> None:
    arguments = _parse()
    try:
        config = load_config(_as_typed(arguments.config or config_path()), arguments.processes)
        if config.database == ":memory:":
            raise config.error("database", "worker processes cannot share :memory:; give the path of a file")
        services.check(config)
        if arguments.check:
            print(check_setup(config))
        else:
            Supervisor(config, arguments.processes, arguments.drain).run()
    except ConfigError as error:
        logs.stderr().timeout = _LOG_TIMEOUT
        logs.stderr().msg(logs.for_journal(printable(hide_passwords(f"walq-supervise: {error}")), "error"))
        sys.exit(os.EX_TEMPFAIL if isinstance(error, NotYet) else os.EX_CONFIG)
    finally:
        logs.stderr().finish()
