"""Text for people to read: users' own made safe to show, counts and durations."""

import re

from .units import format_duration

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows them instead of obeying."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str = "job") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float | None) -> str:
    """A difference of two clocks may be below zero, and a mean of nothing is None."""
    return "\N{EN DASH}" if seconds is None else format_duration(max(seconds, 0))
