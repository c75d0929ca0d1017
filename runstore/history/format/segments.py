"""Decoding the part of a log that no commit covers yet."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import merge
from typing import Annotated, NamedTuple

import msgspec

from runstore import events
from runstore.events import Head, Metrics
from runstore.history.format.commit import Cursor, Damage, Entry
from runstore.storage.log import back_pointers, frames
from runstore.storage.run_files import Log, RunFiles

BULK_BYTES = 256 << 10  # less is decoded as quickly frame by frame

_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63) + 1, le=2**63 - 1)]


class _Metrics(msgspec.Struct, tag="metrics", gc=False, forbid_unknown_fields=True):
    """`events.Metrics` with its keys left encoded: most calls repeat an earlier call's keys."""

    time: _Int64
    step: _Int64
    keys: msgspec.Raw
    values: bytes


_decode_metrics = msgspec.msgpack.Decoder(_Metrics).decode
_decode_keys = msgspec.msgpack.Decoder(tuple[str, ...]).decode


@dataclass
class Batch:
    """Consecutive events of one log, with the `Metrics` among them in columns."""

    log: Log
    shapes: list[tuple[str, ...]] = field(default_factory=list)  # the distinct tuples of keys
    calls: "array[int]" = field(default_factory=lambda: array("q"))  # seq, time, step, shape
    values: bytearray = field(default_factory=bytearray)
    control_events: list[Entry] = field(default_factory=list)
    keyed: list[tuple[Entry, events.Head]] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    reach: int = 0  # one past the last seq that was met, though it may have been seen before

    @property
    def events(self) -> int:
        """How many events it holds."""
        return len(self.calls) // 4 + len(self.control_events) + len(self.keyed)

    @property
    def entries(self) -> list[Entry]:
        """The events that are not `Metrics`, in order."""
        return sorted([*self.control_events, *(entry for entry, _ in self.keyed)])

    def add(self, entry: Entry, head: Head) -> None:
        """Take in an event that is not `Metrics`."""
        if head.key is None:
            self.control_events.append(entry)
        else:
            self.keyed.append((entry, head))

    def metrics(self) -> Iterator[tuple[int, Metrics]]:
        """Yield each `Metrics` event with its seq, in order."""
        end = 0
        for seq, time, step, shape in zip(*[iter(self.calls)] * 4, strict=True):
            start, end = end, end + 8 * len(keys := self.shapes[shape])
            yield seq, Metrics(time, step, keys, bytes(self.values[start:end]))

    def bodies(self) -> Iterator[tuple[int, bytes]]:
        """Yield every event as a log has it, with its seq, in order."""
        calls = ((seq, events.encode(call)) for seq, call in self.metrics())
        return merge(calls, ((entry.seq, entry.body) for entry in self.entries))


class Unread(NamedTuple):
    """The part of a segment that lies past a cursor."""

    first: int  # the segment's first seq
    until: int | None  # the next segment's, if there is one
    offset: int  # bytes into the segment


def unread(firsts: list[int], cursor: Cursor) -> list[Unread]:
    """List what is left to read of a log whose segments start at these seqs."""
    return [
        Unread(first, until, cursor.offset if first == cursor.segment else 0)
        for first, until in zip(firsts, [*firsts[1:], None], strict=False)
        if first >= cursor.segment
    ]


def read_segment(
    files: RunFiles,
    cursor: Cursor,
    segment: Unread,
    data: bytes,
    *,
    growing: bool,
    partial: bool = False,
) -> tuple[Batch, Cursor]:
    """Decode the `data` of the next segment that `unread` gave, and return the cursor after it.

    Segments may overlap, and each event is taken from the first that has it.
    """
    log, missing = cursor.log, []
    if segment.first != cursor.segment:
        if segment.first > cursor.seq:
            gone = files.segment(log, cursor.segment).name
            missing = [Damage(gone, f"it is missing; {lost(cursor.seq, segment.first)}")]
        cursor = Cursor(*log, segment.first, 0, max(cursor.seq, segment.first), cursor.time)
    name, salt = files.segment(log, segment.first).name, files.salt(log)
    batch, after = read_batch(
        name, data, cursor, salt=salt, until=segment.until, growing=growing, partial=partial
    )
    batch.damage[:0] = missing
    return batch, after


def read_batch(
    name: str,
    data: bytes,
    cursor: Cursor,
    *,
    salt: int,
    until: int | None,
    growing: bool,
    partial: bool = False,
) -> tuple[Batch, Cursor]:
    """Decode `data`, the bytes of segment `name` from `cursor` on.

    `until` is the first sequence number of the next segment, if there is one. From there on this
    one counts only while it has no gap. While a segment is `growing`, or the data is `partial` and
    stops short of its end, what follows the last valid frame is left for the next read.
    """
    batch = Batch(cursor.log)
    shapes: dict[bytes, tuple[int, int]] = {}  # encoded keys -> index, count
    position, expected, time = 0, cursor.seq, cursor.time

    def report(start: int, end: int, cost: str) -> None:
        where = f"bytes {cursor.offset + start} to {cursor.offset + end}"
        batch.damage.append(Damage(name, f"{where} are damaged; {cost}"))

    def metrics_in(body: bytes) -> tuple[_Metrics, int, int] | None:
        """Decode a `Metrics` body, with the number of its shape and the count of its values."""
        try:
            call = _decode_metrics(body)
            if (keys := bytes(call.keys)) not in shapes:
                batch.shapes.append(_decode_keys(keys))
                shapes[keys] = len(batch.shapes) - 1, len(batch.shapes[-1])
        except _UNDECODABLE:
            return None
        shape, count = shapes[keys]
        return (call, shape, count) if count and len(call.values) == 8 * count else None

    frame_runs = {}
    if len(data) >= BULK_BYTES:
        from runstore.history.format.bulk_decoding import find  # loads NumPy

        frame_runs = find(data, salt, lambda body: (m := metrics_in(body)) and m[1:])

    scanner = frames.scan(salt, data)
    while next_frame := next(scanner, None):
        start, end, seq, body = next_frame
        if seq > expected or (start != position and not frames.is_spacer(data[position:start])):
            resumes_at = seq + back_pointers.is_pointer(body)
            if until is not None and resumes_at >= until:
                break
            report(position, start, lost(expected, resumes_at))
            expected = max(expected, resumes_at)
        position, batch.reach = end, seq + 1
        if seq < expected:  # a second copy or a back-pointer, or an earlier segment has it too
            continue
        expected = seq + 1
        if frame_run := frame_runs.get(start):
            batch.calls.frombytes(frame_run.calls.tobytes())
            batch.values += frame_run.values.data
            position, expected, time = frame_run.end, seq + len(frame_run.calls), batch.calls[-3]
            scanner, batch.reach = frames.scan(salt, data, position), expected
        elif metrics := metrics_in(body):
            call, time = metrics[0], metrics[0].time
            batch.calls.extend((seq, time, call.step, metrics[1]))
            batch.values += call.values
        elif head := _head_of(body):
            batch.add(Entry(cursor.rank, cursor.attempt, seq, body), head)
            time = head.time
        else:
            report(start, end, lost(seq, seq + 1))

    if until is not None and not partial:
        if expected < until:
            report(position, len(data), lost(expected, until))
        return batch, Cursor(*cursor.log, until, 0, max(expected, until), time)
    if not (growing or partial) and not frames.is_torn(
        salt, data[position:], cursor.offset + position
    ):
        report(position, len(data), "the log's last events may be lost")
        position = len(data)
    offset = cursor.offset + position
    return batch, Cursor(*cursor.log, cursor.segment, offset, expected, time)


def _head_of(body: bytes) -> events.Head | None:
    """Decode an event's head, or return None if the body passed its checksum but is no event."""
    try:
        head = events.decode_head(body)
        events.decode(body)
    except _UNDECODABLE:
        return None
    return None if head.type == "metrics" else head


def lost(first: int, stop: int) -> str:
    """Say, for a message, that the events from `first` up to `stop` are lost."""
    if stop <= first:
        return "no event is lost"
    return f"event {first} is lost" if stop == first + 1 else f"events {first}-{stop - 1} are lost"
