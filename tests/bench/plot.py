"""The latency percentiles as an SVG picture, with a panel for each protocol."""

import math
from collections.abc import Iterator
from html import escape

from bench.contenders import Contender, Kind
from bench.latency import RANKS, percentile_row
from bench.report import label
from bench.results import Results

PANEL, HEIGHT, LEFT, TOP, GAP, LEGEND = 330, 280, 56, 36, 56, 170
# Okabe and Ito's colours, which colour-blind readers can tell apart. A bare transport is drawn in
# its device's colour.
COLOURS = {"kernel": "#000000", "kernel-spinning": "#777777", "packet": "#0072b2"}
COLOURS |= {"xdp": "#009e73", "model": "#d55e00", "memory": "#d55e00"}
PEER_COLOUR = "#cc79a7"

Curves = dict[str, list[float]]


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], style: str = 'stroke="#dddddd"') -> str:
    pairs = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{pairs}" fill="none" {style}/>'


def style_of(contender: Contender) -> str:
    colour = COLOURS.get(contender.name.removeprefix("bare-"), PEER_COLOUR)
    dashes = ' stroke-dasharray="4 3"' * (contender.kind is Kind.BARE)
    return f'stroke="{colour}" stroke-width="2"{dashes}'


def curves_of(results: Results, protocol: str) -> Curves:
    rows = [results.get(percentile_row(protocol, rank), {}) for rank in RANKS]
    return {name: [row[name]["median"] for row in rows] for name in rows[0]}


def panel(left: int, curves: Curves, decades: range, styles: dict[str, str]) -> Iterator[str]:
    """Both axes are logarithmic: across, in the share of messages that are slower."""
    tails = [-math.log10(1 - rank / 100) for rank in RANKS]
    across = [left + PANEL * (tail - tails[0]) / (tails[-1] - tails[0]) for tail in tails]

    def height(time: float) -> float:
        return TOP + HEIGHT * (decades[-1] - math.log10(time)) / (len(decades) - 1)

    for time in (10.0**decade for decade in decades):
        yield line([(left, height(time)), (left + PANEL, height(time))])
        yield text(left - 6, height(time) + 4, f"{time:g}", "end")
    for x, rank in list(zip(across, RANKS, strict=True))[1:]:
        yield line([(x, TOP), (x, TOP + HEIGHT)])
        yield text(x, TOP + HEIGHT + 16, f"{rank:g}")
    yield text(left + PANEL / 2, TOP + HEIGHT + 34, "percentile")
    for name, times in curves.items():
        yield line(list(zip(across, map(height, times), strict=True)), styles[name])


def svg(results: Results, contenders: list[Contender]) -> str:
    panels = {name: curves for name in ("udp", "tcp") if (curves := curves_of(results, name))}
    logs = [math.log10(t) for curves in panels.values() for times in curves.values() for t in times]
    decades = range(math.floor(min(logs)), math.floor(max(logs)) + 2)
    styles = {each.name: style_of(each) for each in contenders}
    parts, left = [], LEFT
    for protocol, curves in panels.items():
        title = f"{protocol.upper()}, 64 bytes: half a round trip in µs"
        parts += [text(left + PANEL / 2, TOP - 14, title), *panel(left, curves, decades, styles)]
        left += PANEL + GAP
    left -= GAP // 2
    shown = [each for each in contenders if any(each.name in c for c in panels.values())]
    for y, each in zip(range(TOP + 8, TOP + HEIGHT, 20), shown, strict=False):
        parts.append(line([(left, y), (left + 24, y)], styles[each.name]))
        parts.append(text(left + 30, y + 4, label(each), "start"))
    parts.append(text(LEFT, TOP + HEIGHT + 56, "† Software cost only: no PCIe or wire.", "start"))
    size = f'width="{left + LEGEND}" height="{TOP + HEIGHT + 68}"'
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
