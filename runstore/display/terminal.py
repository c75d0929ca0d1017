"""Curves drawn in characters, for a terminal at the far end of SSH."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np
import polars as pl
from rich.text import Text

from runstore.query.analysis.thinning import Numbers
from runstore.query.analysis.times import as_datetime

_COLORS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_SYMBOLS = "*o+x#@%&"
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # the bits of a Braille cell
_BRAILLE = 0x2800
_MARGIN = 11  # columns for a number and the axis


def chart(
    curves: pl.DataFrame,
    width: int,
    height: int,
    *,
    log: bool,
    plain: bool,
    label: Callable[[str], str],
) -> Text:
    """Draw one key's curves, as `Store.curves` gave them. `label` makes a name fit to print.

    A `plain` chart is in ASCII, and tells its curves apart by their symbols, without colours.
    """
    owner, across = curves.columns[0], max(width - _MARGIN, 2)
    xs = curves["x"].to_physical().to_numpy().astype(float)
    values = curves["mean" if "mean" in curves.columns else "value"].to_numpy()
    with np.errstate(all="ignore"):
        ys = np.log10(values) if log else values
    if not (shown := np.isfinite(xs) & np.isfinite(ys)).any():
        return Text(f"There is no {'positive' if log else 'finite'} value to draw.")
    (left, right), (low, high) = ((v[shown].min(), v[shown].max()) for v in (xs, ys))
    columns = _scaled(np.where(shown, xs, np.nan), left, right, 2 * across)
    rows = _scaled(np.where(shown, ys, np.nan), high, low, 4 * height)

    bits, painter = np.zeros((height, across), int), np.zeros((height, across), int)
    styles = list(zip(curves[owner].unique(maintain_order=True), cycle(_COLORS), cycle(_SYMBOLS)))
    legend = []
    for number, (name, color, symbol) in enumerate(styles):
        own = (curves[owner] == name).to_numpy()
        for x, y in _strokes(columns[own], rows[own]):
            np.bitwise_or.at(bits, (y // 4, x // 2), _DOTS[y % 4, x % 2])
            painter[y // 4, x // 2] = number
        ending = f"  last {values[own][-1]:.6g}"
        legend.append(Text.assemble((symbol if plain else "━", color), f" {label(name)}{ending}"))

    lines = []
    for row in range(height):
        share = row / (height - 1)
        level = high * (1 - share) + low * share
        labelled = row in (0, height // 2, height - 1)
        tick = f"{10**level if log else level:.4g}" if labelled else ""
        lines.append(Text(f"{tick:>{_MARGIN - 1}}{'|' if plain else '┤' if labelled else '│'}"))
        for dots, number in zip(bits[row].tolist(), painter[row].tolist(), strict=True):
            _, color, symbol = styles[number]
            glyph = symbol if plain else chr(_BRAILLE + dots)
            lines[-1].append(glyph if dots else " ", color if dots else None)
        lines[-1].rstrip()
    first, last = (_tick(end, curves["x"].dtype) for end in (left, right))
    lines.append(Text(" " * (_MARGIN - 1) + ("+" + "-" * across if plain else "└" + "─" * across)))
    lines.append(Text(f"{'':{_MARGIN}}{first} {last:>{max(across - len(first) - 1, 0)}}"))
    lines += (Text(" " * _MARGIN) + entry for entry in legend)
    return Text("\n").join(lines)


def _scaled(values: Numbers, start: float, end: float, dots: int) -> Numbers:
    """Map `start` to 0 and `end` to the last dot. It works in halves, lest the span overflow."""
    span = end / 2 - start / 2
    share = (values / 2 - start / 2) / span if span else values * 0 + 0.5
    return share * (dots - 1)


def _strokes(columns: Numbers, rows: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
    """The dots from each point to the next, but not across a gap."""
    points = np.stack([columns, rows], axis=1)
    for start, end in zip(points, [*points[1:], points[-1]], strict=True):
        if not np.isnan(start[0]):
            end = start if np.isnan(end[0]) else end
            count = math.ceil(np.abs(end - start).max()) + 1
            dots = np.linspace(start, end, count).round().astype(int)
            yield dots[:, 0], dots[:, 1]


def _tick(x: float, kind: pl.DataType) -> str:
    if kind.is_temporal():
        return f"{as_datetime(int(x)):%Y-%m-%d %H:%M:%S}"
    return f"{x:,.0f}" if kind.is_integer() else f"{x:.6g}"
