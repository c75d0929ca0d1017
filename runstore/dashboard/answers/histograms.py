"""A key's histograms over its steps, as a heat map."""

from typing import Any

import numpy as np
import polars as pl

from runstore.dashboard.questions import OfKey
from runstore.query.analysis import repeats, thinning
from runstore.query.analysis.thinning import Numbers
from runstore.store import Store

_STEPS = 100  # kept for each of the three things whose extremes must show
_FEW = 200  # steps, which are all kept
_BINS = 64


class Zoomed(OfKey):
    """A request for the steps `between` two, and the values `within` two."""

    between: tuple[float, float] | None = None
    within: tuple[float, float] | None = None


def heat_map(store: Store, asked: Zoomed) -> dict[str, Any]:
    """Return histograms on one grid of bins, each as shares of its fullest bin there.

    Thinning keeps the steps with the least value, the greatest, and the most that are not finite.
    """
    rows, params = "from histograms where run_id = ? and key = ?", [asked.run, asked.key]
    whole = "{'edges': edges, 'counts': counts, 'non_finite': coalesce(non_finite, 0)}"
    every = repeats.latest(store, rows, params, whole).sort("step").unnest("value")
    if asked.between:
        every = every.filter(pl.col("step").is_between(*asked.between))
    edges, others = pl.col("edges").list, pl.col("non_finite")
    sizes = (pl.col("counts").list.sum() + others).clip(1)
    every = every.with_columns(low=edges.first(), high=edges.last(), lost=others / sizes)
    steps = every["step"].to_numpy()
    kept = [thinning.outline(steps, every[c].to_numpy(), _STEPS) for c in ("low", "high", "lost")]
    shown = every if len(every) <= _FEW else every[np.unique(np.concatenate(kept))]
    low, high = asked.within or (min(shown["low"], default=0.0), max(shown["high"], default=1.0))
    share = np.linspace(0, 1, _BINS + 1)
    grid = low * (1 - share) + high * share  # high - low may overflow
    return {
        "steps": shown["step"].to_list(),
        "edges": grid,
        "shares": [_shares(grid, *row) for row in shown.select("edges", "counts").iter_rows()],
        **{name: shown[name].to_numpy() for name in ("low", "high", "lost")},
        "non_finite": every["non_finite"].sum(),
        "total": len(every),
    }


def _shares(grid: Numbers, edges: list[float], counts: list[int]) -> Numbers:
    """Rounded, but never to zero, so that a single outlier still shows."""
    binned = np.diff(np.interp(grid, edges, np.cumsum([0, *counts])))
    shares = np.nan_to_num(binned / (binned.max() or 1))
    return np.where(shares > 0, shares.round(3).clip(0.001), 0.0)
