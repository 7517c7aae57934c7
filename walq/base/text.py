"""Users' text, made safe to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows them instead of obeying."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
