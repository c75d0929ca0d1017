"""Summaries of live records. Those of separate pieces merge into that of the whole."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from runstore.history.format import order
from runstore.history.format.commit import KeyStats, Span
from runstore.history.format.rows import Ints, Rows
from runstore.storage.run_files import Log


def key_stats(rows: Rows, attached: Iterable[Log]) -> tuple[KeyStats, ...]:
    """Summarise sorted rows by key, rank and stream."""
    summaries: list[KeyStats] = []
    rest = rows.live
    for log in attached:
        own = rest & rows.is_of(log)
        summaries += _of_stream(rows.take(own), log.attempt)
        rest = rest & ~own
    return (*summaries, *_of_stream(rows.take(rest), 0))


def _of_stream(rows: Rows, stream: int) -> tuple[KeyStats, ...]:
    if not len(rows):
        return ()
    changes = (rows.key[1:] != rows.key[:-1]) | (rows.rank[1:] != rows.rank[:-1])
    starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
    counts = np.diff(starts, append=len(rows))

    def first_with(values: NDArray[Any], extreme: np.ufunc) -> Ints:
        """Return each group's first row with its extreme value, or its first if all are NaN."""
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), counts))
        hits = np.append(hits, len(rows))
        first = hits[np.searchsorted(hits, starts)]
        return np.where(first < starts + counts, first, starts)

    latest_attempt = np.repeat(np.maximum.reduceat(rows.attempt, starts), counts)
    last = first_with(np.where(rows.attempt == latest_attempt, rows.seq, -1), np.maximum)
    columns: list[Iterable[Any]] = [
        rows.rank[starts].tolist(),
        [rows.keys[code] for code in rows.key[starts].tolist()],
        [stream] * len(starts),
        counts.tolist(),
        rows.step[starts + counts - 1].tolist(),
        zip(rows.attempt[last].tolist(), rows.seq[last].tolist(), strict=True),
        rows.time[last].tolist(),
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
    """Return the bounds of the live rows, for each log that has some."""
    if len(rows) and rows.live.all() and not (np.ptp(rows.rank) or np.ptp(rows.attempt)):
        bounds = (rows.seq.min(), rows.seq.max(), rows.step.min(), rows.step.max())
        return (Span(*map(int, (rows.rank[0], rows.attempt[0], *bounds))),)
    by_log = []
    for rank in np.flatnonzero(np.bincount(rows.rank)).tolist():
        of_rank = rows.live & (rows.rank == rank)
        for attempt in np.flatnonzero(np.bincount(rows.attempt[of_rank])).tolist():
            own = of_rank & (rows.attempt == attempt)
            seq, step = rows.seq[own], rows.step[own]
            bounds = (seq.min(), seq.max(), step.min(), step.max())
            by_log.append(Span(rank, attempt, *map(int, bounds)))
    return tuple(by_log)


def merge(pieces: Iterable[Iterable[KeyStats]]) -> dict[tuple[str, int], KeyStats]:
    """Combine the summaries of several pieces into one for each key and rank."""
    groups: dict[tuple[str, int], list[KeyStats]] = {}
    for piece in pieces:
        for stats in piece:
            groups.setdefault((stats.key, stats.rank), []).append(stats)
    whole = {name: group[0] for name, group in groups.items()}
    split = {name: group for name, group in groups.items() if len(group) > 1}
    for name, last in zip(split, latest([*split.values()]), strict=True):
        whole[name] = _merged(split[name], last)
    return whole


def merge_streams(pieces: Iterable[Iterable[KeyStats]]) -> tuple[KeyStats, ...]:
    """Like `merge`, but streams stay apart, so that the result can be merged again."""
    whole: dict[tuple[str, int, int], KeyStats] = {}
    for piece in pieces:
        for stats in piece:
            if known := whole.get(name := (stats.key, stats.rank, stats.stream)):
                stats = _merged([known, stats], known if known.last_at > stats.last_at else stats)
            whole[name] = stats
    return tuple(whole[name] for name in sorted(whole))


def latest(groups: Sequence[Sequence[KeyStats]]) -> list[KeyStats]:
    """Pick from each group the summary whose last record is the latest."""
    if not (every := [stats for group in groups for stats in group]):
        return []
    places = order.Places(*np.array([(s.stream, *s.last_at, s.last_time) for s in every]).T)
    numbers = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return [every[index] for index in order.latest(places, by=[numbers]).tolist()]


def _merged(group: list[KeyStats], last: KeyStats) -> KeyStats:
    whole = replace(
        last,
        count=sum(stats.count for stats in group),
        top_step=max(stats.top_step for stats in group),
    )
    # A tie goes to the earlier step.
    lows = [(s.min, s.min_step) for s in group if s.min is not None]
    highs = [(-s.max, s.max_step) for s in group if s.max is not None]
    if not lows:
        return whole
    (low, low_step), (high, high_step) = min(lows), min(highs)
    return replace(whole, min=low, min_step=low_step, max=-high, max_step=high_step)
