"""Durations, sizes and rates as people write them. Each parser raises ValueError with the accepted forms."""

import re
from datetime import timedelta

import msgspec

Duration = timedelta | float | str

MAX_SECONDS = 100 * 365 * 86400.0
_MAX_TEXT = 100
_NUMBER = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    ]
    for name in names.split()
}
_BYTES = {"": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_BYTES["b"] = 1


class Rate(msgspec.Struct, frozen=True):
    """At most `count` starts in any `window` seconds."""

    count: int
    window: float

    def __str__(self) -> str:
        return f"{self.count}/{format_duration(self.window)}"


def _text(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) and len(value) <= _MAX_TEXT else ""


def parse_duration(value: object) -> float:
    """Seconds, from a timedelta, a number of seconds, or text such as "1h30m"."""
    text = _text(value)
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    seconds: float
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{part})+", text) and all(unit in _SECONDS for _, unit in re.findall(part, text)):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    else:
        raise ValueError(f'{value!r:.60} is not a duration; write seconds, or text like "500ms" or "1h30m"')
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"a duration must lie between zero and 100 years, not {value!r:.60}")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """The two largest units of a duration, such as "1h30m"."""
    if seconds < 1:
        return f"{round(seconds * 1000)}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    rest = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def parse_size(value: object) -> int:
    """Bytes, from a number or text such as "512MB". Units are powers of 1024, as in systemd."""
    if type(value) is int and value > 0:
        return value
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", _text(value))
    if match and match[2] in _BYTES and (size := int(float(match[1]) * _BYTES[match[2]])):
        return size
    raise ValueError(f'{value!r:.60} is not a size; write bytes, or text like "512MB" or "2GB"')


def parse_rate(value: object) -> Rate:
    """A rate, from text such as "100/m" or "5/10s"."""
    match = re.fullmatch(r"([0-9]{1,9})\s*/\s*(.+)", _text(value))
    if match and int(match[1]):
        try:
            if window := _SECONDS.get(match[2]) or parse_duration(match[2]):
                return Rate(int(match[1]), window)
        except ValueError:
            pass
    raise ValueError(f'{value!r:.60} is not a rate; write starts per window, like "100/m" or "5/10s"')
