"""A missing optional extra, as an error that says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import ConfigError


class MissingExtra(ConfigError, ImportError):
    """A part of walq was used whose libraries are not installed."""


@contextmanager
def require(extra: str) -> Iterator[None]:
    """Wrap the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs {error.name}, which comes with walq's {extra!r} extra; "
            f'in walq\'s checkout, run: pip install ".[{extra}]"'
        ) from None
