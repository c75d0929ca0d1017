"""Records in columns, whether they come from a log or from Parquet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from runstore import events
from runstore.history.format.segments import Batch
from runstore.storage.run_files import Log

RecordTable = Literal["metrics", "values"]
RECORD_TABLES: tuple[RecordTable, ...] = ("metrics", "values")

Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Bounds = dict[str, tuple[int, int]]  # by column: the least and the most


class Payload:
    """A record that is not a number. One in a part has a function that reads its JSON."""

    __slots__ = ("_json", "type")

    def __init__(self, type: str, json: str | Callable[[], str]) -> None:
        self.type, self._json = type, json

    @property
    def json(self) -> str:
        """The whole event. What is read from a part is not kept, so any number fit in memory."""
        return self._json if isinstance(self._json, str) else self._json()


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Records of one table, as NumPy columns of equal length."""

    keys: list[str]  # sorted
    key: Ints  # indexes into `keys`
    rank: Ints
    step: Ints
    attempt: Ints
    seq: Ints
    time: Ints
    live: Mask
    value: NDArray[Any]  # float64 in the metrics table, `Payload` in the values table

    def __len__(self) -> int:
        return len(self.key)

    def take(self, which: Ints | Mask) -> Rows:
        """Return the rows that a mask or a list of indexes selects."""
        if which.dtype == bool and which.all():
            return self
        return replace(self, **{name: getattr(self, name)[which] for name in _COLUMNS})

    def recoded(self, keys: list[str]) -> Ints:
        """Return each row's key as an index into other `keys`, or -1 if it is not among them."""
        index = {key: i for i, key in enumerate(keys)}
        return np.array([index.get(key, -1) for key in self.keys], np.int32)[self.key]

    def renamed(self, name_of: Callable[[str], str | None]) -> Rows:
        """Give the keys other names, and drop the rows of those that get None. It does not sort."""
        names = [name_of(key) for key in self.keys]
        if names == self.keys:
            return self
        keys = sorted({name for name in names if name is not None})
        index: dict[str | None, int] = {key: i for i, key in enumerate(keys)}
        key = np.array([index.get(name, -1) for name in names], np.int32)[self.key]
        return replace(self, keys=keys, key=key).take(key >= 0)

    def is_of(self, log: Log) -> Mask:
        """Return which rows were written to this log."""
        own: Mask = (self.rank == log.rank) & (self.attempt == log.attempt)
        return own

    def with_key(self, key: str) -> Rows:
        """Return the rows of one key."""
        return self.take(self.recoded([key]) == 0)

    def within(self, bounds: Bounds) -> Rows:
        """Return the rows that lie within the bounds."""
        inside = np.ones(len(self), bool)
        for name, (least, most) in bounds.items():
            inside &= (getattr(self, name) >= least) & (getattr(self, name) <= most)
        return self.take(inside)

    def sorted(self) -> Rows:
        """Sort by key, rank and step, and in the order logged where those are equal."""
        by = [self.seq, self.attempt, self.step, self.rank, self.key]
        if _ascends(by):
            return self
        # Most runs log in rising steps, and then a stable sort by key is all that is needed.
        quick = self.take(np.argsort(_narrow(self.key, len(self.keys)), kind="stable"))
        if _ascends([quick.seq, quick.attempt, quick.step, quick.rank, quick.key]):
            return quick
        return self.take(np.lexsort(by))


_COLUMNS = [column.name for column in fields(Rows) if column.name != "keys"]


def concat(pieces: Sequence[Rows], table: RecordTable) -> Rows:
    """Join rows end to end. `table` gives the type of the values if there are no pieces."""
    if len(pieces) == 1:
        return pieces[0]
    if not pieces:
        kinds: dict[str, type] = {"live": bool, "value": float if table == "metrics" else object}
        return Rows(keys=[], **{name: np.empty(0, kinds.get(name, np.int64)) for name in _COLUMNS})
    keys = sorted({key for piece in pieces for key in piece.keys})
    pieces = [replace(piece, key=piece.recoded(keys)) for piece in pieces]
    columns = {name: np.concatenate([getattr(p, name) for p in pieces]) for name in _COLUMNS}
    return Rows(keys=keys, **columns)


def from_batches(batches: Sequence[Batch], table: RecordTable) -> Rows:
    """Collect the records that `batches` have for one table, and mark them all live."""
    convert = _metrics if table == "metrics" else _values
    return concat([rows for batch in batches if (rows := convert(batch))], table)


def _metrics(batch: Batch) -> Rows | None:
    if not batch.calls:
        return None
    seq, time, step, shape = np.frombuffer(batch.calls, np.int64).reshape(-1, 4).T
    keys = sorted({key for shape in batch.shapes for key in shape})
    index = {key: i for i, key in enumerate(keys)}
    codes = np.array([index[key] for shape in batch.shapes for key in shape], np.int32)
    sizes = np.array([len(shape) for shape in batch.shapes])
    counts = sizes[shape]
    # Row j of a call has the j-th code of its shape.
    shift = (np.cumsum(sizes) - sizes)[shape] - (np.cumsum(counts) - counts)
    key = codes[np.repeat(shift, counts) + np.arange(counts.sum())]
    # By key already, which is how most runs will sort, while there are few columns to move.
    order = np.argsort(_narrow(key, len(keys)), kind="stable")
    call = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order]
    value = np.frombuffer(batch.values, "<f8")[order]
    placed = {"step": step[call], "seq": seq[call], "time": time[call]}
    return _of_log(batch.log, keys, key=key[order], value=value, **placed)


def _values(batch: Batch) -> Rows | None:
    records = [(entry, head) for entry, head in batch.keyed if head.step is not None]
    if not records:
        return None
    keys = sorted({str(head.key) for _, head in records})
    index = {key: i for i, key in enumerate(keys)}
    key, step, seq, time = np.array(
        [(index[str(head.key)], head.step, entry.seq, head.time) for entry, head in records]
    ).T
    payloads = [Payload(head.type, events.body_to_json(entry.body)) for entry, head in records]
    value = np.array(payloads, object)
    return _of_log(batch.log, keys, key=key, step=step, seq=seq, time=time, value=value)


def _of_log(log: Log, keys: list[str], *, key: Ints, **columns: NDArray[Any]) -> Rows:
    rank, attempt = (np.full(len(key), number, np.int32) for number in log)
    live = np.ones(len(key), bool)
    return Rows(keys=keys, key=key, rank=rank, attempt=attempt, live=live, **columns)


def _narrow(codes: Ints, count: int) -> Ints:
    return codes.astype(np.uint16) if count <= 1 << 16 else codes  # NumPy radix-sorts 16 bits


def _ascends(columns: list[Ints]) -> bool:
    """Whether rows are in order, the last column counting most."""
    in_order = np.ones(max(len(columns[0]) - 1, 0), bool)
    for column in columns:
        before, after = column[:-1], column[1:]
        in_order = (before < after) | ((before == after) & in_order)
    return bool(in_order.all())
