"""Why a start failed, as an exit status: systemd tries again after EX_TEMPFAIL, and not after EX_CONFIG."""

import os

from walq.errors import ConfigError


class NotYet(ConfigError):
    """The workers could not boot, but may once a server that they need is up."""


def _met_outside_world(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        # Every database driver has a class of this name for a server that it cannot reach.
        if isinstance(error, OSError) or any(kind.__name__ == "OperationalError" for kind in type(error).__mro__):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def of_loading(error: ConfigError) -> int:
    """For a worker that could not import its modules or run its start hooks."""
    return os.EX_TEMPFAIL if isinstance(error, NotYet) or _met_outside_world(error) else os.EX_CONFIG
