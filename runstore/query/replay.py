"""A stretch of a run's events, from wherever they lie: in Parquet, or still in a log."""

import heapq
import json
from array import array
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import polars as pl
import pyarrow.parquet as pq

from runstore.errors import storage_errors, warn
from runstore.history.commit import Part
from runstore.history.snapshot import Snapshot
from runstore.history.tail import Batch
from runstore.query.times import as_datetime
from runstore.storage.layout import Log

_Numbered = tuple[int, dict[str, Any]]  # a seq, and the event's payload


class Event(NamedTuple):
    """A row of the view `events`, with its payload as a dict."""

    run_id: str
    attempt: int
    rank: int
    seq: int
    time: datetime
    type: str
    step: int | None
    payload: dict[str, Any]


def since(run: Snapshot, firsts: Mapping[Log, int]) -> Iterator[Event]:
    """Each log's events from a seq on, in order. Logs are interleaved by the clock."""
    logs = (_of_log(run, log, firsts.get(log, 0)) for log in sorted(run.cursors))
    return heapq.merge(*logs, key=lambda event: event.time)


def _of_log(run: Snapshot, log: Log, first: int) -> Iterator[Event]:
    sources: list[Iterator[_Numbered]] = []
    if any(cursor.log == log and cursor.seq > first for cursor in run.commit.cursors):
        sources.append(_archived(run, log, first))
    for batch in reversed(run.batches if run.cursors[log].seq > first else ()):
        if batch.log == log and batch.events:
            if _last_seq(batch) < first:
                break
            sources.append(_logged(batch, first))
    for seq, payload in heapq.merge(*sources, key=_seq):
        time, kind, step = as_datetime(payload["time"]), payload["type"], payload.get("step")
        yield Event(run.run_id, log.attempt, log.rank, seq, time, kind, step, payload)


def _last_seq(batch: Batch) -> int:
    lasts = [*batch.steering[-1:], *(entry for entry, _ in batch.keyed[-1:])]
    return max([*batch.calls[-4:-3], *(entry.seq for entry in lasts)])


def _logged(batch: Batch, first: int) -> Iterator[_Numbered]:
    def calls() -> Iterator[_Numbered]:
        values, end = array("d", bytes(batch.values)), 0
        for seq, time, step, shape in zip(*[iter(batch.calls)] * 4, strict=True):
            keys = batch.shapes[shape]
            start, end = end, end + len(keys)
            if seq >= first:
                yield seq, _metrics(time, step, keys, values[start:end])

    entries = sorted([*batch.steering, *(entry for entry, _ in batch.keyed)])
    others = ((e.seq, msgspec.msgpack.decode(e.body)) for e in entries if e.seq >= first)
    return heapq.merge(calls(), others, key=_seq)


def _archived(run: Snapshot, log: Log, first: int) -> Iterator[_Numbered]:
    def rows(*tables: str) -> list[pl.DataFrame]:
        parts = (part for table in tables for part in run.records.parts(table))
        return [found for part in parts if (found := _read(run, part, log, first)) is not None]

    sources: list[Iterator[_Numbered]] = []
    if numbers := rows("metrics"):
        calls = pl.concat(numbers).group_by("seq", "time", "step").agg("key", "value").sort("seq")
        sources.append((seq, _metrics(*rest)) for seq, *rest in calls.iter_rows())
    if others := rows("values", "events"):
        payloads = pl.concat(others).sort("seq").iter_rows()
        sources.append((seq, json.loads(payload)) for seq, payload in payloads)
    return heapq.merge(*sources, key=_seq)


def _read(run: Snapshot, part: Part, log: Log, first: int) -> pl.DataFrame | None:
    if fault := run.records.fault_of(part):
        warn(str(fault))
        return None
    path, numeric = run.records.path_of(part), part.table == "metrics"
    columns = ["seq", "time", "step", "key", "value"] if numeric else ["seq", "payload"]
    wanted = [("rank", "=", log.rank), ("attempt", "=", log.attempt), ("seq", ">=", first)]
    with storage_errors(f"read {path}"), path.open("rb") as source:
        found = pl.DataFrame(pq.read_table(source, columns=columns, filters=wanted))
    return found.with_columns(pl.col("time").dt.epoch("us")) if numeric else found


def _metrics(time: int, step: int, keys: Any, values: Any) -> dict[str, Any]:
    numbers = dict(sorted(zip(keys, values, strict=True)))
    return {"type": "metrics", "time": time, "step": step, "values": numbers}


def _seq(numbered: _Numbered) -> int:
    return numbered[0]
