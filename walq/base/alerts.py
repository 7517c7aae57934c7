"""How code that lies below walq's log reports an error that no caller is there to hear of."""

from typing import Any

log: Any = None
"""walq's log, in a process that has loaded it."""


def error(message: str, exc_info: bool = False, **values: object) -> None:
    import logging  # A producer otherwise does without it.

    if log:
        log.error(message, exc_info=exc_info, **values)
    else:
        text = " ".join([message, *(f"{key}={value!r}" for key, value in values.items())])
        logging.getLogger("walq").error(text, exc_info=exc_info)
