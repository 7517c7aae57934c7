"""Why a job waits, under its public name."""

from .inspect.explain import why_waiting

__all__ = ["why_waiting"]
