"""The URL's `options`, which a pooler refuses or drops. walq then sets them itself, for one transaction at a time."""

import re

from psycopg import sql

from .session import PostgresSession

REFUSES_OPTIONS = re.compile(r"unsupported startup parameter(: | in )options")
_SETTING = re.compile(r"\s*(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)\s*")


def as_statements(options: str) -> str:
    """Nothing, unless all of them are settings: `-c name=value` or `--name=value`."""
    if _SETTING.sub("", options):
        return ""
    return "".join(
        "SELECT set_config({}, {}, true); ".format(
            *map(sql.quote, (name.replace("-", "_"), re.sub(r"\\(.)", r"\1", value)))
        )
        for name, value in _SETTING.findall(options)
    )


def is_pooled(session: PostgresSession) -> bool:
    """A pooler makes up the process id that it gives at login."""
    return session.rows("SELECT pg_backend_pid()") != [(session.connection.info.backend_pid,)]
