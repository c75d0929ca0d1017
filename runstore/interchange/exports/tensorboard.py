"""A run as a folder with one TensorBoard event file.

TensorBoard's two loaders forget points by different rules, and neither has runstore's. So when a
record that was written is superseded, the whole file is written anew under a later name. Both
loaders then start over: one at a session's start, and the other where a tag's step goes back.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from runstore import events
from runstore.errors import needs_extra, storage_errors
from runstore.events import Media, Text
from runstore.history.state.snapshot import Snapshot
from runstore.interchange.exports import records
from runstore.interchange.exports.records import Record
from runstore.interchange.imports.formats.tfrecords import record_of
from runstore.query.cache.summary_views import text_of
from runstore.storage import fs
from runstore.storage.run_files import Log
from runstore.values import output_files
from runstore.values.config.plain import leaves

with needs_extra("tensorboard", "an export to TensorBoard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.histogram import metadata as histogram_metadata
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.plugins.text import metadata as text_metadata
    from tensorboard.util.tensor_util import make_tensor_proto

_OWN_FILE = re.compile(r"events\.out\.tfevents\.(\d{10})\.(\d{6})\.runstore")
_PIECE = 1 << 20  # bytes for one write
_GRACE = 600.0  # seconds for which an emptied file stays
_LOWEST_STEP = -(2**63)


class RunFolder:
    """Writes one run's event file, and appends to it for as long as that gives the same."""

    def __init__(self, folder: Path, keys: list[str] | None, left_out: Counter[str]) -> None:
        self._folder, self._keys, self._left_out = folder, keys, left_out
        self._file: Path | None = None  # None if it is missing, or in doubt
        self._about: object = None  # the generation, config and key names that it was written for
        self._ends: dict[Log, int] = {}
        self._live = self._written = 0  # records
        self._tops: dict[str, int] = {}  # by label: the highest step
        self._kinds: dict[str, str] = {}  # by tag, of which each has one
        self.has_rewritten = False

    def update(self, run: Snapshot) -> int:
        """Bring the folder up to date, and return the number of records in it."""
        file, self._file = self._file, None
        about = run.files.generation, events.to_json(run.metadata.config), run.metadata.key_names
        live = records.count(run, self._keys)
        with storage_errors(f"write to {self._folder}"):
            # It is empty if another export to this folder has retired it.
            is_current = file and about == self._about and fs.size_of(file)
            new = self._news(run, live) if is_current else None
            self.has_rewritten = new is None
            if file and new is not None:
                with file.open("ab") as sink:
                    sink.writelines(_framed(self._events(run, new)))
            else:
                file = self._rewrite(run)
        self._file, self._about, self._live = file, about, live
        self._ends = {log: cursor.seq for log, cursor in run.cursors.items()}
        return self._written

    def _news(self, run: Snapshot, live: int) -> list[Record] | None:
        """The records to append, or None if that would not do."""
        new = sorted(records.since(run, self._keys, self._ends), key=lambda record: record.step)
        goes_back = any(r.step < self._tops.get(r.label, _LOWEST_STEP) for r in new)
        return None if goes_back or self._live + len(new) != live else new

    def _rewrite(self, run: Snapshot) -> Path:
        names = os.listdir(self._folder) if self._folder.exists() else []
        old = {name: int("".join(m.groups())) for name in names if (m := _OWN_FILE.fullmatch(name))}
        seconds, micros = divmod(max([time.time_ns() // 1000, *old.values()]) + 1, 10**6)
        file = self._folder / f"events.out.tfevents.{seconds:010}.{micros:06}.runstore"
        self._written, self._tops = 0, {}
        self._kinds = {records.label_of(*pair): "number" for pair in run.records.stats["metrics"]}

        live = self._events(run, records.live(run, self._keys))
        output_files.write(file, _framed(chain(_opening(run), live)))
        for name in old:
            _retire(self._folder / name)
        return file

    def _events(self, run: Snapshot, some: Iterable[Record]) -> Iterator[Any]:
        for (step, wall_time), together in groupby(some, lambda r: (r.step, r.time)):
            event = Event(wall_time=wall_time, step=step)
            add = event.summary.value.add
            for record in together:
                self._tops[record.label] = step
                if type(record.value) is float and self._kinds.get(record.label) == "number":
                    add(tag=record.label, simple_value=record.value)
                    continue
                kind = records.kind_of(record.value)
                with records.unless_damaged(record, self._left_out):
                    if fields := _fields_of(run, record.value):
                        is_free = self._kinds.setdefault(record.label, kind) == kind
                        add(tag=record.label if is_free else f"{record.label}/{kind}", **fields)
                    else:
                        self._left_out[kind] += 1
            self._written += len(event.summary.value)
            yield event


def _retire(file: Path) -> None:
    """Empty an old file, and remove it later. The Python loader sticks at one that vanishes."""
    with suppress(FileNotFoundError):
        if (status := file.stat()).st_size:
            os.truncate(file, 0)
        elif time.time() - status.st_mtime > _GRACE:
            fs.remove(file)


def _opening(run: Snapshot) -> Iterator[Any]:
    began = records.began(run)
    yield Event(wall_time=began, file_version="brain.Event:2")
    yield Event(wall_time=began, step=_LOWEST_STEP, session_log=SessionLog(status=SessionLog.START))
    if config := {key: _hparam(value) for key, value in leaves(run.metadata.config)}:
        yield Event(wall_time=began, summary=hparams_pb(config, run.run_id, began))


def _hparam(value: object) -> object:
    is_exact = isinstance(value, int | float) and abs(value) <= 2**53  # and so is finite
    return value if is_exact else str(text_of(value))


def _fields_of(run: Snapshot, value: Any) -> dict[str, Any] | None:
    """Return the fields of a Summary.Value, or None if TensorBoard has no form for the value."""
    match value:
        case float():
            return {"simple_value": value}
        case Text():
            return _text(value.text)
        case Media(kind="table", meta=meta):
            rows = [meta["columns"], ["---"] * len(meta["columns"]), *meta["rows"]]
            return _text("\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows))
        case Media(kind="histogram", meta={"edges": edges, "counts": counts}):
            bins = np.column_stack([edges[:-1], edges[1:], counts]).astype(np.float64)
            metadata = histogram_metadata.create_summary_metadata(None, None)
            return {"metadata": metadata, "tensor": make_tensor_proto(bins)}
        case Media(kind="image" | "animation", meta={"width": width, "height": height}):
            image = Summary.Image(width=width, height=height)
            image.encoded_image_string = records.file_of(run, value)[1]
            return {"image": image}
        case Media(kind="audio", meta={"sample_rate": rate}):
            sound = Summary.Audio(sample_rate=rate, content_type="audio/wav")
            sound.encoded_audio_string = records.file_of(run, value)[1]
            return {"audio": sound}
    return None


def _text(text: str) -> dict[str, Any]:
    metadata = text_metadata.create_summary_metadata(None, None)
    tensor = make_tensor_proto([b""])
    tensor.string_val[0] = text.encode()  # not through NumPy, which drops trailing zero bytes
    return {"metadata": metadata, "tensor": tensor}


def _cell(value: object) -> str:
    return " ".join((text_of(value) or "").replace("|", "\\|").splitlines())


def _framed(some: Iterable[Any]) -> Iterator[bytes]:
    piece = bytearray()
    for event in some:
        piece += record_of(event.SerializeToString())
        if len(piece) >= _PIECE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
