"""One TensorBoard event file as records. The field numbers are those of TensorBoard's messages."""

import struct
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runstore.events import Metrics, Rewound, Text
from runstore.interchange.imports import points
from runstore.interchange.imports.formats import media, tfrecords, wire
from runstore.interchange.imports.formats.wire import Message
from runstore.interchange.imports.points import Points
from runstore.interchange.imports.report import MALFORMED, Reading
from runstore.interchange.imports.source import (
    LATEST,
    UNTIMED,
    Item,
    Stored,
    Value,
    micros,
    numbers,
)
from runstore.storage.pins import BlobWriter
from runstore.values.scalars import MAX_STEP, check_key

_TIME, _STEP, _GRAPH, _SUMMARY, _SESSION_LOG = 1, 2, 4, 5, 7  # of an Event
_TAG, _SCALAR, _IMAGE, _HISTOGRAM, _AUDIO, _TENSOR, _METADATA = 1, 2, 4, 5, 6, 8, 9  # of a Value
_DTYPE, _SHAPE, _CONTENT, _FLOATS, _STRINGS = 1, 2, 4, 5, 8  # of a TensorProto
_TIME_TAG, _STEP_TAG, _SCALAR_TAG = 0x09, 0x10, 0x15  # the bytes that those fields start with
_START = 1  # the status of a SessionLog
_FLOAT32, _BFLOAT16, _FLOAT16 = 1, 14, 19

# For each type of tensor: how its content is laid out, and the field that may hold it instead.
_TENSORS = {
    _FLOAT32: ("<f4", _FLOATS),
    2: ("<f8", 6),
    3: ("<i4", 7),
    4: ("u1", 7),
    5: ("<i2", 7),
    6: ("i1", 7),
    9: ("<i8", 10),
    10: ("?", 11),
    _BFLOAT16: ("<u2", 13),
    17: ("<u2", 7),
    _FLOAT16: ("<u2", 13),
    22: ("<u4", 16),
    23: ("<i8", 17),
}
_UNBOUNDED = 1e300  # TensorFlow's outermost buckets reach to the largest float

_unpack_double, _pack_double = struct.Struct("<d").unpack, struct.Struct("<d").pack
_unpack_float = struct.Struct("<f").unpack_from


class EventFile:
    """Reads a file's records and rewinds into `items`. Keys are `prefix` + tag + `suffix`."""

    def __init__(self, path: Path, prefix: str = "", suffix: str = "") -> None:
        self.path, self._prefix, self._suffix = path, prefix, suffix
        self.items: list[Item] = []
        self.began = UNTIMED
        self.tags: set[str] = set()
        self.hparams: dict[str, Any] | None = None
        self._left_out: Counter[str] = Counter()
        self._plugins: dict[str, str] = {}  # only a tag's first value need name its plugin
        self._keys: dict[str, int] = {}  # of the `Points`, with their indexes
        # Most events are one float32 in a summary that repeats but for those four bytes. By the
        # size of such summaries: where the four are, and each one's key with zeros in their place.
        self._forms: dict[int, tuple[int, dict[bytes, int]]] = {}
        self._plain: dict[bytes, str] = {}  # the keys of values that end in their float32

    def read(self, reading: Reading, most: int | None = None) -> "EventFile":
        """Read the file, or only about its first `most` bytes."""
        for block in tfrecords.blocks(self.path, reading):
            self._read_block(block, reading)
            if most is not None and block.offset + len(block.data) > most and self.began:
                break
        if self._left_out:
            kinds = ", ".join(f"{kind} ({count})" for kind, count in self._left_out.items())
            reading.note(self.path, f"runstore has no place for: {kinds}")
        return self

    def _read_block(self, block: tfrecords.Block, reading: Reading) -> None:
        rows, summaries = self._known_in(block)
        others: dict[int, list[Item]] = {}
        for index in np.flatnonzero(rows["key"] < 0).tolist():
            start, end = int(block.starts[index]), int(block.ends[index])
            try:
                items = self._read_event(block.offset + start, block.data[start:end])
            except MALFORMED as error:
                at, items = block.offset + start, []
                reading.fail(self.path, f"the event at byte {at} is left out: {error}")
            match items:
                case [Metrics(time, step, [name], value)] if time and step in points.STEPS:
                    key = self._keys.setdefault(name, len(self._keys))
                    rows[index] = time, step, key, _unpack_double(value)[0]
                    if summaries[index] >= 0:
                        self._learn(block.data[summaries[index] : end], key)
                case _:
                    others[index] = items
        keys, done = list(self._keys), 0
        for index, items in [*others.items(), (len(rows), [])]:
            if index > done:
                self.items.append(Points(keys, rows[done:index]))
            self.items += items
            done = index + 1

    def _known_in(self, block: tfrecords.Block) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        """A row for each event, and where its summary starts. Each has -1 for what is unknown."""
        raw, starts = np.frombuffer(block.data + bytes(16), np.uint8), block.starts
        rows = np.zeros(len(starts), points.ROW)
        rows["key"] = -1
        seconds = points.gather(raw, starts + 1, "<f8")
        more = raw[starts + 9] == _STEP_TAG
        steps, at = np.zeros(len(starts), np.int64), starts + 9 + more
        for shift in range(0, 28, 7):  # a varint
            byte = raw[at]
            steps |= (more * (byte & 0x7F)).astype(np.int64) << shift
            at, more = at + more, more & (byte >= 0x80)
        usual = (raw[starts] == _TIME_TAG) & (seconds >= 1) & (seconds < LATEST) & ~more
        rows["time"], rows["step"] = np.rint(np.where(usual, seconds, 0) * 1e6), steps
        sizes = np.where(usual, block.ends - at, 0)
        for size in self._forms.keys() & np.unique(sizes).tolist():
            own, (place, keys) = np.flatnonzero(sizes == size), self._forms[size]
            with np.errstate(invalid="ignore"):  # a signalling NaN
                rows["value"][own] = points.gather(raw, at[own] + place, "<f4")
            summaries = sliding_window_view(raw, size)[at[own]]
            summaries[:, place : place + 4] = 0
            known = map(keys.get, points.as_bytes(summaries), repeat(-1))
            rows["key"][own] = np.fromiter(known, np.int32, len(own))
        return rows, np.where(usual, at, -1)

    def _learn(self, summary: bytes, key: int) -> None:
        """Remember the form of a summary of one float32, to read its like in bulk."""
        event = Message(summary)
        values = event.message(_SUMMARY).messages(1)
        if list(event.fields) != [_SUMMARY] or len(values) != 1:
            return
        raw, tensor = values[0].raw(_SCALAR), values[0].message(_TENSOR)
        if tensor.integer(_DTYPE) == _FLOAT32:
            raw = tensor.raw(_CONTENT) or tensor.packed(_FLOATS)
        if len(raw) == 4 and (at := summary.find(raw)) == summary.rfind(raw) >= 0:
            place, keys = self._forms.setdefault(len(summary), (at, {}))
            if place == at:
                keys[summary[:at] + bytes(4) + summary[at + 4 :]] = key

    def _read_event(self, start: int, body: bytes) -> list[Item]:
        event = Message(body)
        time, step = micros(event.double(_TIME)), max(event.integer(_STEP), -MAX_STEP)
        self.began = self.began or time
        if _SESSION_LOG in event and event.message(_SESSION_LOG).integer(1) == _START:
            return [Rewound(time, step - 1)]  # as purge_step writes it
        if _GRAPH in event:
            self._left_out["graphs"] += 1
        items: list[Item] = []
        for index, raw in enumerate(event.message(_SUMMARY).fields.get(1, ())):
            if key := self._plain.get(raw[:-4]):  # TF1 puts many in one event
                items.append(Metrics(time, step, (key,), _pack_double(*_unpack_float(raw[-4:]))))
                continue
            value = Message(raw)
            tag = value.text(_TAG)
            if _METADATA in value:
                self._plugins.setdefault(tag, value.message(_METADATA).message(1).text(1))
            self.tags.add(tag)
            store = partial(_store, partial(tfrecords.body_at, self.path, start, len(body)), index)
            items += self._items(value, tag, time, step, store)
            if list(value.fields) == [_TAG, _SCALAR] and raw[-5] == _SCALAR_TAG:
                self._plain[raw[:-4]] = self._prefix + tag + self._suffix
        return items

    def _items(
        self, value: Message, tag: str, time: int, step: int, store: Callable[..., Stored]
    ) -> list[Item]:
        plugin, tensor = self._plugins.get(tag, ""), value.message(_TENSOR)
        if plugin == "hparams":
            self._read_hparams(value.message(_METADATA).message(1).message(2))
            return []
        name = tag.removesuffix("/text_summary") if plugin == "text" else tag
        key = check_key(self._prefix + name + self._suffix)
        if _SCALAR in value:
            return [numbers(time, step, {key: _unpack_float(value.raw(_SCALAR))[0]})]
        if _HISTOGRAM in value:
            return [media.histogram(time, step, key, *_buckets(value.message(_HISTOGRAM)))]
        if _IMAGE in value or plugin == "images":
            return [Value(time, step, key, partial(store, _store_pictures))]
        if _AUDIO in value or plugin == "audio":  # in a tensor, each has a label after it
            sounds = range(0, len(tensor.fields.get(_STRINGS, [b""])), 2)
            return [
                Value(time, step, key, partial(store, partial(_store_sound, n))) for n in sounds
            ]
        if plugin == "text":
            return [Text(time, step, key, _text(tensor))]
        if plugin in ("", "scalars", "histograms") and tensor.integer(_DTYPE) in _TENSORS:
            array = _array(tensor)
            if plugin == "histograms":  # a row for each bucket: left, right, count
                rows = array.reshape(-1, 3).tolist() or [[0, 1, 0]]
                edges = [rows[0][0], *(row[1] for row in rows)]
                return [media.histogram(time, step, key, edges, [row[2] for row in rows])]
            if array.size == 1:
                return [numbers(time, step, {key: array.item()})]
            return [Value(time, step, key, partial(store, _store_array))]
        self._left_out[plugin or "unknown summaries"] += 1
        return []

    def _read_hparams(self, content: Message) -> None:
        if 3 not in content:  # the start of a session, which has the values
            return
        self.hparams = self.hparams or {}
        for entry in sorted(content.message(3).messages(1), key=lambda entry: entry.raw(1)):
            name, given = entry.text(1), entry.message(2)  # a google.protobuf.Value
            if 2 in given:
                number = given.double(2)
                self.hparams[name] = int(number) if number % 1 == 0 and number < 1e15 else number
            elif 3 in given:
                self.hparams[name] = given.text(3)
            else:
                self.hparams[name] = bool(given.integer(4)) if 4 in given else None


def _store(
    body: Callable[[], bytes], index: int, store: Callable[..., Stored], blob_writer: BlobWriter
) -> Stored:
    """Read a value again, which saves holding all of a file's pictures in memory."""
    return store(Message(body()).message(_SUMMARY).messages(1)[index], blob_writer)


def _store_pictures(value: Message, blob_writer: BlobWriter) -> Stored:
    files = value.message(_TENSOR).fields.get(_STRINGS, [])[2:]  # after their width and height
    return media.store_pictures(files or [value.message(_IMAGE).raw(4)], None, blob_writer)


def _store_sound(index: int, value: Message, blob_writer: BlobWriter) -> Stored:
    files = value.message(_TENSOR).fields.get(_STRINGS) or [value.message(_AUDIO).raw(4)]
    return media.store_sound(files[index], None, blob_writer)


def _store_array(value: Message, blob_writer: BlobWriter) -> Stored:
    return media.store(_array(value.message(_TENSOR)), blob_writer)


def _shape(tensor: Message) -> list[int]:
    return [axis.integer(1) for axis in tensor.message(_SHAPE).messages(2)]


def _array(tensor: Message) -> NDArray[Any]:
    code = tensor.integer(_DTYPE)
    dtype, field = _TENSORS[code]
    if _CONTENT in tensor or dtype in ("<f4", "<f8"):
        array = np.frombuffer(tensor.raw(_CONTENT) or tensor.packed(field), dtype)
    else:
        array = np.array(tensor.integers(field)).astype(dtype)
    if code == _FLOAT16:
        array = array.view("<f2")
    elif code == _BFLOAT16:
        array = (array.astype("<u4") << 16).view("<f4")
    return array.reshape(_shape(tensor)) if array.size != 1 else array


def _text(tensor: Message) -> str:
    """A matrix of strings becomes a line for each row."""
    cells, shape = list(map(wire.as_text, tensor.fields.get(_STRINGS, ()))), _shape(tensor)
    width = max(shape[-1], 1) if len(shape) > 1 else 1
    return "\n".join(" | ".join(cells[at : at + width]) for at in range(0, len(cells), width))


def _buckets(histogram: Message) -> tuple[list[float], list[float]]:
    """Edges and counts, without the empty buckets at either end."""
    least, most = histogram.double(1), histogram.double(2)
    limits, counts = (np.frombuffer(histogram.packed(field), "<f8") for field in (6, 7))
    if not len(filled := np.flatnonzero(counts)):
        return [0, 1], [0]
    edges = [least, *limits.tolist()][filled[0] : filled[-1] + 2]
    edges[0] = least if edges[0] < -_UNBOUNDED else edges[0]
    edges[-1] = most if edges[-1] > _UNBOUNDED else edges[-1]
    return edges, counts[filled[0] : filled[-1] + 1].tolist()
