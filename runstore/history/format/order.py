"""The order in which one rank's records were logged, and so which of several is the latest.

A *stream* is records that have one order for certain, that of attempt and sequence number. A rank's
own attempts follow each other, and are stream 0. An attached attempt runs beside them, and is a
stream of its own, under its number. Only the clock can order records of different streams.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from runstore.history.format.rows import Ints, Mask, Rows
from runstore.storage.run_files import Log


class Places(NamedTuple):
    """Where and when each of some records was logged, as columns."""

    stream: Ints
    attempt: Ints
    seq: Ints
    time: Ints

    @classmethod
    def of(cls, rows: Rows, attached: Iterable[Log]) -> "Places":
        """Take them from records, given the run's attached logs."""
        stream = np.zeros(len(rows), np.int64)
        for log in attached:
            stream[rows.is_of(log)] = log.attempt
        return cls(stream, rows.attempt, rows.seq, rows.time)


def as_logged(places: Places, by: Sequence[Ints] = ()) -> Ints:
    """Return the indexes that sort records by the columns `by`, and then as they were logged."""
    groups = list(reversed(by))
    order = np.lexsort([places.seq, places.attempt, places.stream, *groups])
    if not places.stream.any():
        return order
    # A clock may go back, which must not reorder a stream. So each record counts as no later than
    # any that follows it in its stream. The offsets keep that minimum from crossing streams.
    offsets = np.cumsum(_starts([*by, places.stream], order)) * len(order)
    ticks = np.unique(places.time, return_inverse=True)[1][order]
    steady = np.minimum.accumulate((ticks + offsets)[::-1])[::-1] - offsets
    columns = [places.seq[order], places.attempt[order], steady, *(g[order] for g in groups)]
    return order[np.lexsort(columns)]


def latest(places: Places, by: Sequence[Ints] = ()) -> Ints:
    """Return the index of the latest record in each group that agrees on the columns `by`."""
    order = as_logged(places, by)
    return order[np.roll(_starts(by, order), -1)]


def _starts(columns: Sequence[Ints], order: Ints) -> Mask:
    starts = np.zeros(len(order), bool)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[order[1:]] != column[order[:-1]]
    return starts
