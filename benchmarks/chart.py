"""Ratios as an SVG bar chart."""

import math
from html import escape
from typing import NamedTuple

_WIDTH, _LEFT, _RIGHT, _ROW, _TOP = 860, 420, 790, 22, 62
_TITLE = "How many times better walq did than each peer (log scale; left of 1x the peer wins)"
# It paints its own background, so it stays readable where the page's theme is not the browser's.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .head { font-weight: 600 } line { stroke: #8c959f }
.back { fill: #fff } .win { fill: #0969da } .loss { fill: #bc4c00 } .minor { opacity: .35 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .back { fill: #0d1117 } .win { fill: #4493f8 } .loss { fill: #f0883e }
}
"""


class Bar(NamedTuple):
    label: str
    times: float


def draw(groups: dict[str, list[Bar]]) -> str:
    powers = [0.0, *(math.log10(bar.times) for bars in groups.values() for bar in bars)]
    low, high = math.floor(min(powers)), max(math.ceil(max(powers)), 1)
    height = _TOP + _ROW * sum(len(bars) + 1 for bars in groups.values())

    def x(times: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log10(times) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{_TITLE}</title><style>{_STYLE}</style>",
        f'<rect class="back" width="{_WIDTH}" height="{height}" rx="6"/>',
        f'<text class="head" x="12" y="22">{_TITLE}</text>',
    ]
    for tick in (10.0**power for power in range(low, high + 1)):
        kind = "even" if tick == 1 else "minor"
        parts.append(f'<line class="{kind}" x1="{x(tick)}" x2="{x(tick)}" y1="{_TOP - 10}" y2="{height - 10}"/>')
        parts.append(f'<text x="{x(tick)}" y="{_TOP - 16}" text-anchor="middle">{tick:g}x</text>')
    y = _TOP
    for heading, bars in groups.items():
        parts.append(f'<text class="head" x="12" y="{y + 4}">{escape(heading)}</text>')
        for label, times in bars:
            y += _ROW
            start, end = sorted((x(1), x(times)))
            kind, shown = "win" if times >= 1 else "loss", f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
            parts.append(f'<text x="24" y="{y + 4}">{escape(label)}</text>')
            parts.append(f'<rect class="{kind}" x="{start}" y="{y - 7}" width="{end - start:.1f}" height="14"/>')
            parts.append(f'<text x="{end + 6:.1f}" y="{y + 4}">{shown}x</text>')
        y += _ROW
    return "\n".join([*parts, "</svg>\n"])
