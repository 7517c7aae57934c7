"""Why a job waits, under its public name."""

from .inspect.explain import why_waiting as why_waiting
