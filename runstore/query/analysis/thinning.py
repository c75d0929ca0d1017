"""Smoothing a curve, and choosing the few of its points that a chart needs."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Numbers = NDArray[Any]

LEAST_POINTS = 4  # both ends, and the least and the most between them


def smoothed(values: Numbers, weight: float) -> Numbers:
    """Return the exponential moving average, unbiased at the start. NaN and ±inf stay put."""
    finite, result = np.isfinite(values), values.copy()
    result[finite] = pl.Series(values[finite]).ewm_mean(alpha=1 - weight).to_numpy()
    return result


def outline(places: Numbers, values: Numbers, points: int) -> Numbers:
    """Return the indexes of at most `points` finite values, and of a non-finite one for each gap.

    `places` ascends. It is cut into equal stretches, and each keeps its first least and first
    greatest value, so a chart of that many columns looks as it would with every point.
    """
    if len(values) <= points:
        return np.arange(len(values))
    stretches = (points - 2) // 2
    if places[0] == places[-1]:
        places = np.arange(len(values))
    edges = np.linspace(float(places[0]), float(places[-1]), stretches, endpoint=False)
    starts = _distinct(np.r_[0, np.searchsorted(places, edges[1:].astype(places.dtype))])
    counts = np.diff(starts, append=len(values))
    gaps = ~np.isfinite(values)
    kept = [np.array([0, len(values) - 1]), _firsts(gaps, starts)]
    if len(kept[1]):
        values = np.where(gaps, np.nan, values)
    for extreme in (np.fmin, np.fmax):
        kept.append(_firsts(values == np.repeat(extreme.reduceat(values, starts), counts), starts))
    return _distinct(np.concatenate(kept))


def _distinct(indexes: Numbers) -> Numbers:
    """Sort indexes and drop the repeats. `np.unique` hashes them, which takes far longer."""
    rising: Numbers = np.sort(indexes)
    return rising[np.flatnonzero(np.diff(rising, prepend=-1))]


def _firsts(hits: Numbers, starts: Numbers) -> Numbers:
    """The first hit of each stretch that has one."""
    indexes = np.flatnonzero(hits)
    following = np.searchsorted(indexes, starts)
    return indexes[following[following < len(indexes)]]
