"""A run's live records as trackers want them: by step, and under one label for key and rank."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

from runstore import events
from runstore.errors import DamageError, StateError, warn
from runstore.events import Event, Media, Text
from runstore.history.format import rows as rows_
from runstore.history.format.order import as_logged
from runstore.history.format.rows import RECORD_TABLES, Payload
from runstore.history.state.snapshot import Snapshot
from runstore.query.runs import event_stream
from runstore.storage.run_files import Log
from runstore.values.media import kinds, pixels

_CHUNK = 1 << 16  # rows that are Python objects at one time


class Record(NamedTuple):
    """One logged value, under the label that a tracker will show."""

    label: str
    step: int
    time: float  # seconds since 1970
    value: float | Event | None  # None if a later version has logged it


def live(run: Snapshot, keys: list[str] | None) -> Iterator[Record]:
    """Yield the live records of those keys by step, and then in the order logged."""
    pieces = (
        rows if keys is None else rows.take(rows.recoded(keys) >= 0)
        for table in RECORD_TABLES
        for rows in run.records.live(table)
    )
    rows = rows_.concat(list(filter(len, pieces)), "metrics")
    order = as_logged(run.records.places(rows), by=[rows.step, rows.rank])
    for start in range(0, len(order), _CHUNK):
        some = rows.take(order[start : start + _CHUNK])
        columns = some.key, some.rank, some.step, some.time / 1e6, some.value
        for key, rank, step, time, value in zip(*(c.tolist() for c in columns), strict=True):
            decoded = events.from_json(value.json) if isinstance(value, Payload) else value
            yield Record(label_of(rows.keys[key], rank), step, time, decoded)


def since(run: Snapshot, keys: list[str] | None, firsts: Mapping[Log, int]) -> Iterator[Record]:
    """Yield the records from the seqs in `firsts` on, in the order logged, live or not."""
    for event in event_stream.since(run, firsts):
        payload = event.payload
        if event.type == "metrics":
            values = payload["values"]
        elif event.step is not None and "key" in payload:
            values = {payload["key"]: events.decode(events.encode(payload))}
        else:
            continue
        step, time = payload["step"], payload["time"] / 1e6
        for logged, value in values.items():
            if (key := run.metadata.key_names.shown(logged)) and (keys is None or key in keys):
                yield Record(label_of(key, event.rank), step, time, value)


def count(run: Snapshot, keys: list[str] | None) -> int:
    """Return the number of live records of those keys."""
    every = (stats for table in run.records.stats.values() for stats in table.values())
    return sum(stats.count for stats in every if keys is None or stats.key in keys)


def label_of(key: str, rank: int) -> str:
    """Return the name under which a rank's key is exported."""
    return f"{key}/rank{rank}" if rank else key


def kind_of(value: float | Event | None) -> str:
    """Return the word for a value's kind, for messages and tags."""
    if isinstance(value, Media):
        return kinds.shown(value.kind)
    if isinstance(value, float):
        return "number"
    return "text" if isinstance(value, Text) else "unknown"


def began(run: Snapshot) -> float:
    """Return when the run first started, in seconds since 1970."""
    return min((a.started.time for a in run.metadata.opened if a.started), default=0) / 1e6


def file_of(run: Snapshot, event: Media) -> tuple[str, bytes]:
    """Return a suffix and a file's content. A picture is a PNG, since browsers show no TIFF."""
    is_3d = event.kind in ("mesh", "points")
    suffix, content = kinds.file_of(event, run.blobs, ".glb" if is_3d else None)
    if suffix != ".tiff":
        return suffix, bytes(content)
    pixels.viewable(kinds.value_of(event, run.blobs)).save(buffer := io.BytesIO(), "png")
    return ".png", buffer.getvalue()


@contextmanager
def unless_damaged(record: Record, left_out: Counter[str]) -> Iterator[None]:
    """Turn damage to a record's blob into a warning, and count the record as left out."""
    try:
        yield
    except DamageError as error:
        left_out["damaged"] += 1
        warn(f"{record.label!r} at step {record.step} is left out: {error}")


def check_is_real(client: ModuleType) -> None:
    """Raise if the tracker's client is runstore's drop-in for it."""
    if client.__name__.startswith("runstore"):
        raise StateError("a drop-in stands in for the client here: export from another process")
