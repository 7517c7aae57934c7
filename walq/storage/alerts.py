"""How storage logs a loss that no caller is there to hear of. `walq.logs`, once loaded, takes this over."""

from collections.abc import Callable


def _to_logging(message: str) -> None:
    import logging  # A producer otherwise does without it.

    logging.getLogger("walq").error(message)


error: Callable[[str], None] = _to_logging
