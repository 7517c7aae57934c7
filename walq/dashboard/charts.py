"""The geometry of charts. Each step is one unit wide, and the plot is 100 units high."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from ..base.text import duration
from .formats import short
from .history import Series

_ROUND_COUNTS = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30)
_ROUND_SECONDS = (0.002, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 10, 20, 30, 60, 120, 240, 600, 1200, 1800)


class Chart(Struct, frozen=True):
    """`paths` are SVG outlines by style, `ticks` run from the top down, and `readings` put each step in words."""

    paths: dict[str, str]
    ticks: list[str]
    readings: list[str]
    empty: bool


def round_up(value: float) -> int:
    """A round number, no less than the value, whose half is whole."""
    scale = 1
    while _ROUND_COUNTS[-1] * scale < value:
        scale *= 10
    return next(n * scale for n in _ROUND_COUNTS if n * scale >= value)


def _ticks(top: float, label: Callable[[float], str]) -> list[str]:
    return [label(top), label(top / 2), "0"]


def bars(series: Series, *outcomes: str) -> Chart:
    stacks = [[runs[outcome] for outcome in outcomes] for runs in series.steps]
    highest = max(map(sum, stacks))
    top, paths = round_up(highest), dict.fromkeys(outcomes, "")
    for x, stack in enumerate(stacks):
        base = 100.0
        for outcome, value in zip(outcomes, stack, strict=True):
            if value:
                height = 100 * value / top
                paths[outcome] += f"M{x + 0.15:.2f} {base:.2f}v{-height:.2f}h.7v{height:.2f}z"
                base -= height
    readings = [", ".join(f"{n:,} {outcome}" for outcome, n in zip(outcomes, stack, strict=True)) for stack in stacks]
    return Chart(paths, _ticks(top, short), readings, not highest)


def _curve(values: Sequence[float], top: float) -> dict[str, str]:
    line = "L".join(f"{x + 0.5} {100 - 100 * value / top:.1f}" for x, value in enumerate(values))
    return {"area": f"M.5 100L{line}V100z", "line": f"M{line}"}


def waiting(series: Series) -> Chart:
    waits = [runs.mean_wait for runs in series.steps]
    values = [wait or 0.0 for wait in waits]
    longest = max(values)
    top = next((top for top in _ROUND_SECONDS if top >= longest), 3600 * round_up(longest / 3600))
    readings = ["no runs" if wait is None else f"waited {duration(wait)} on average" for wait in waits]
    return Chart(_curve(values, top), _ticks(top, duration), readings, not series.total.runs)


def sparkline(series: Series) -> dict[str, str]:
    # The step under way would always look like a fall.
    values = [runs.runs for runs in series.steps[:-1]]
    return _curve(values, max(*values, 1))
