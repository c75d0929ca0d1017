"""Curves as a Plotly figure: a panel for each key, and a colour for each run or group."""

import math
from collections.abc import Iterator
from html import escape
from itertools import cycle
from typing import Any

import polars as pl

from runstore.errors import needs_extra

with needs_extra("ui", "plot()"):
    from plotly import colors
    from plotly.subplots import make_subplots

_PANEL_HEIGHT = 320  # pixels
_MAX_MARKED = 30  # points; a curve with more gets no markers
_AXES = {"elapsed": "seconds since the start", "time": "time (UTC)"}


def figure(curves: pl.DataFrame, keys: list[str], x: str) -> Any:
    """Draw the frame that `Store.curves` gave, with a panel for each of `keys`."""
    across = 2 if len(keys) > 1 else 1
    down = math.ceil(len(keys) / across) or 1
    titles = list(map(_inert, keys))
    drawn = make_subplots(down, across, subplot_titles=titles, vertical_spacing=0.3 / down)
    owner = curves.columns[0]
    palette = dict(zip(curves[owner].unique(maintain_order=True), cycle(colors.qualitative.D3)))
    traces, panels, listed = [], [], set()
    for (name, key), curve in curves.group_by(owner, "key", maintain_order=True):
        for trace in _traces(curve, palette[name]):
            in_legend = trace.pop("main", False) and name not in listed
            if in_legend:
                listed.add(name)
            label = _inert(str(name))
            traces.append(trace | {"name": label, "legendgroup": label, "showlegend": in_legend})
            panels.append(divmod(keys.index(str(key)), across))
    if traces:
        drawn.add_traces(traces, [row + 1 for row, _ in panels], [col + 1 for _, col in panels])
    drawn.update_xaxes(title_text=_AXES.get(x, _inert(x)), matches="x")
    return drawn.update_layout(
        height=_PANEL_HEIGHT * down + 80,
        margin={"l": 50, "r": 20, "t": 40, "b": 40},
        legend_tracegroupgap=0,
        showlegend=True,
        template="plotly_white",
    )


def _traces(curve: pl.DataFrame, color: str) -> Iterator[dict[str, Any]]:
    def line(points: pl.DataFrame, y: pl.Series, **style: Any) -> dict[str, Any]:
        xs = points["x"].to_numpy()
        return {"x": xs, "y": y.to_numpy(), "mode": "lines", "line_color": color, **style}

    if "live" in curve.columns:
        superseded = curve.filter(~pl.col("live"))
        for (attempt,), tail in superseded.group_by("attempt", maintain_order=True):
            hint = f"%{{y}} at %{{x}}, superseded, attempt {attempt}"
            yield line(tail, tail["value"], line_dash="dot", opacity=0.6, hovertemplate=hint)
        curve = curve.filter("live")
    main = {"main": True, "mode": "lines+markers" if len(curve) <= _MAX_MARKED else "lines"}
    if "mean" in curve.columns:
        mean, spread = curve["mean"], curve["std"].fill_null(0)
        shade = "rgba({}, {}, {}, 0.2)".format(*colors.hex_to_rgb(color))
        edge = {"line_width": 0, "hoverinfo": "skip"}
        yield line(curve, mean - spread, **edge)
        yield line(curve, mean + spread, **edge, fill="tonexty", fillcolor=shade)
        hint = "%{y} at %{x}, count %{customdata}"
        yield line(curve, mean, **main, customdata=curve["count"].to_numpy(), hovertemplate=hint)
        return
    if "raw" in curve.columns:
        yield line(curve, curve["raw"], opacity=0.2, line_width=1, hoverinfo="skip")
    yield line(curve, curve["value"], **main)


def _inert(text: str) -> str:
    """Escape a label, because Plotly reads some tags in it, such as links."""
    return escape(text, quote=False)
