"""Summaries of live records. Those of separate pieces merge into that of the whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from runstore.history.commit import KeyStats, Span
from runstore.history.rows import Ints, Rows


def key_stats(rows: Rows) -> tuple[KeyStats, ...]:
    """`rows` must be sorted."""
    if not rows.live.all():
        rows = rows.take(rows.live)
    if not len(rows):
        return ()
    changes = (rows.key[1:] != rows.key[:-1]) | (rows.rank[1:] != rows.rank[:-1])
    starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
    counts = np.diff(starts, append=len(rows))

    def first_with(values: NDArray[Any], extreme: np.ufunc) -> Ints:
        """Each group's first row that has its extreme value; its first row if all are NaN."""
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), counts))
        hits = np.append(hits, len(rows))
        first = hits[np.searchsorted(hits, starts)]
        return np.where(first < starts + counts, first, starts)

    latest_attempt = np.repeat(np.maximum.reduceat(rows.attempt, starts), counts)
    last = first_with(np.where(rows.attempt == latest_attempt, rows.seq, -1), np.maximum)
    columns: list[Iterable[Any]] = [
        rows.rank[starts].tolist(),
        [rows.keys[code] for code in rows.key[starts].tolist()],
        counts.tolist(),
        rows.step[starts + counts - 1].tolist(),
        zip(rows.attempt[last].tolist(), rows.seq[last].tolist(), strict=True),
        rows.step[last].tolist(),
    ]
    if rows.value.dtype != object:
        columns.append(rows.value[last].tolist())
        for extreme in (np.fmin, np.fmax):
            at = first_with(rows.value, extreme)
            absent = np.isnan(rows.value[at]).tolist()
            for column in (rows.value[at].tolist(), rows.step[at].tolist()):
                columns.append([None if no else v for v, no in zip(column, absent, strict=True)])
    return tuple(KeyStats(*fields) for fields in zip(*columns, strict=True))


def spans(rows: Rows) -> tuple[Span, ...]:
    found = []
    for rank in np.flatnonzero(np.bincount(rows.rank)).tolist():
        of_rank = rows.live & (rows.rank == rank)
        for attempt in np.flatnonzero(np.bincount(rows.attempt[of_rank])).tolist():
            own = of_rank & (rows.attempt == attempt)
            seq, step = rows.seq[own], rows.step[own]
            bounds = (seq.min(), seq.max(), step.min(), step.max())
            found.append(Span(rank, attempt, *map(int, bounds)))
    return tuple(found)


def merge(pieces: Iterable[Iterable[KeyStats]]) -> dict[tuple[str, int], KeyStats]:
    """By key and rank."""
    whole: dict[tuple[str, int], KeyStats] = {}
    for piece in pieces:
        for stats in piece:
            known = whole.get((stats.key, stats.rank))
            whole[stats.key, stats.rank] = _merged(known, stats) if known else stats
    return whole


def _merged(a: KeyStats, b: KeyStats) -> KeyStats:
    both = replace(
        max(a, b, key=lambda stats: stats.last_at),
        count=a.count + b.count,
        top_step=max(a.top_step, b.top_step),
    )
    # A tie goes to the earlier step.
    lows = [(s.min, s.min_step) for s in (a, b) if s.min is not None]
    highs = [(-s.max, s.max_step) for s in (a, b) if s.max is not None]
    if not lows:
        return both
    (low, low_step), (high, high_step) = min(lows), min(highs)
    return replace(both, min=low, min_step=low_step, max=-high, max_step=high_step)
