"""Reading a run's events back, from Parquet and logs alike: from some seq, or up to some time."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from runstore import events
from runstore.errors import NotFoundError, storage_errors, warn, warn_if_near
from runstore.history.format import parquet
from runstore.history.format.commit import Commit, Cursor, Part
from runstore.history.format.rows import concat
from runstore.history.format.segments import Batch
from runstore.history.state.liveness import Liveness
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.replay import Archive
from runstore.history.state.snapshot import Snapshot
from runstore.query.analysis.times import as_datetime
from runstore.storage import regular
from runstore.storage.run_files import Log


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
    """Yield each log's events from its seq in `firsts` on. Logs are interleaved by the clock."""
    newer = (log for log, cursor in sorted(run.cursors.items()) if cursor.seq > firsts.get(log, 0))
    logs = (_of_log(run, log, firsts.get(log, 0)) for log in newer)
    return heapq.merge(*logs, key=lambda event: event.time)


def until(run: Snapshot, time: int) -> Snapshot:
    """Return the run as a reader saw it at `time`. Each log ends before its first later event."""
    batches, cursors, liveness = [], {}, {}
    for log, attempt in run.metadata.attempts.items():
        goes_on = run.status_of(attempt) == "running"
        for batch in _batches(run, log, 0):
            places = _places(batch)
            later = np.flatnonzero(places[:, 1] > time)
            if len(kept := places[: later[0]] if len(later) else places):
                seq, last_time = kept[-1].tolist()
                batches.append(_through(batch, seq))
                cursors[log] = Cursor(*log, seq=seq + 1, time=last_time)
            if len(later):
                goes_on = True
                break
        if log in cursors:
            liveness[log] = Liveness.ALIVE if goes_on else Liveness.DEAD
    metadata = RunMetadata.of(
        cursors, (entry for batch in batches for entry in batch.control_events)
    )
    if not metadata.opened:
        raise NotFoundError(f"run {run.run_id!r} had not started by {as_datetime(time)}")
    bare = replace(run, commit=Commit(), latest_records=None)
    return replace(
        bare, batches=tuple(batches), cursors=cursors, metadata=metadata, liveness=liveness
    )


def metrics(run: Snapshot, keys: list[str] | None) -> pl.DataFrame:
    """Return a snapshot's rows of the view `metrics`. The snapshot may be of the past."""
    known = {key for key, _ in run.records.stats["metrics"]}
    warn_if_near(f"run {run.run_id!r} has no metric", keys or (), known)
    wanted: Sequence[str | None] = [None] if keys is None else keys
    rows = concat([own for key in wanted for own in run.records.live("metrics", key)], "metrics")
    table = pl.DataFrame(parquet.records_table(run.run_id, "metrics", rows.sorted()))
    labels = pl.col("run_id", "key").cast(pl.String)
    return table.select(labels, "step", "value", "time", "rank", "attempt", "seq")


def _of_log(run: Snapshot, log: Log, first: int) -> Iterator[Event]:
    for batch in _batches(run, log, first):
        others = ((e.seq, msgspec.msgpack.decode(e.body)) for e in batch.entries)
        for seq, payload in heapq.merge(_calls(batch), others, key=lambda pair: pair[0]):
            if seq >= first:
                time, kind, step = payload["time"], payload["type"], payload.get("step")
                place = run.run_id, log.attempt, log.rank, seq
                yield Event(*place, as_datetime(time), kind, step, payload)


def _batches(run: Snapshot, log: Log, first: int) -> Iterator[Batch]:
    """Yield a log's batches in order, from the one that holds the event `first`."""
    if any(cursor.log == log and cursor.seq > first for cursor in run.commit.cursors):
        yield Archive(run, partial(_read, run)).since({log: first})[log]
    fresh = (batch for batch in reversed(run.batches) if batch.log == log and batch.events)
    yield from reversed(list(takewhile(lambda batch: _last_seq(batch) >= first, fresh)))


def _last_seq(batch: Batch) -> int:
    lasts = [*batch.control_events[-1:], *(entry for entry, _ in batch.keyed[-1:])]
    return max([*batch.calls[-4:-3], *(entry.seq for entry in lasts)])


def _calls(batch: Batch) -> Iterator[tuple[int, dict[str, Any]]]:
    for seq, call in batch.metrics():
        values = np.frombuffer(call.values, "<f8").tolist()
        numbers = dict(sorted(zip(call.keys, values, strict=True)))
        yield seq, {"type": "metrics", "time": call.time, "step": call.step, "values": numbers}


def _places(batch: Batch) -> NDArray[np.int64]:
    """The seq and time of each event, in order."""
    others = [(entry.seq, events.decode_head(entry.body).time) for entry in batch.entries]
    calls = np.array(batch.calls, np.int64).reshape(-1, 4)
    every = np.concatenate([calls[:, :2], np.array(others, np.int64).reshape(-1, 2)])
    return every[np.argsort(every[:, 0])]


def _through(batch: Batch, last: int) -> Batch:
    calls = batch.calls[: 4 * bisect_right(batch.calls[::4], last)]
    size = 8 * sum(len(batch.shapes[shape]) for shape in calls[3::4])
    control_events = [entry for entry in batch.control_events if entry.seq <= last]
    keyed = [(entry, head) for entry, head in batch.keyed if entry.seq <= last]
    return Batch(batch.log, batch.shapes, calls, batch.values[:size], control_events, keyed)


def _read(run: Snapshot, part: Part) -> bytes | None:
    if error := run.records.error_in(part):
        warn(str(error))
        return None
    with storage_errors(f"read {(path := run.records.path_of(part))}"):
        return regular.read(path)
