"""Back-pointers, by which a reader finds a log's control events without reading its records.

A back-pointer is a frame that says where the last control event before it lies. One stands before
and after each control event, and after each record that crosses a multiple of `SPACING` bytes. So
the end of a segment has one, and from there a chain leads through all of its control events.

It has the seq of the event before it, so other readers pass over it as a second copy of that event.
"""

from struct import Struct
from typing import BinaryIO, NamedTuple

from runstore.storage.log import frames

SPACING = 4096

_TAG = b"\xc1"  # which starts nothing in MessagePack
_BODY = Struct("<cQIq")  # the tag, how far back the target starts, its size, and a time
WINDOW = SPACING + frames.HEADER_SIZE + _BODY.size  # a segment's last bytes, which have a pointer


class Piece(NamedTuple):
    """Bytes of a segment, with the seq and time of the event before them if that was skipped."""

    offset: int
    data: bytes
    after: tuple[int, int] | None


def frame(salt: int, seq: int, time: int, at: int, target: range) -> bytes:
    """Make the pointer that stands at `at`, after the event `seq`, and is written at `time`."""
    return frames.frame(salt, seq, _BODY.pack(_TAG, at - target.start, len(target), time))


def is_pointer(body: bytes) -> bool:
    """Whether a frame's body is that of a back-pointer."""
    return len(body) == _BODY.size and body.startswith(_TAG)


def follow(salt: int, file: BinaryIO, start: int, stop: int) -> list[Piece] | None:
    """Read the control events between two offsets, and all after the last pointer, in order.

    Returns None if all of it has to be read: it has no pointers, or their chain is broken.
    """
    if (offset := stop - WINDOW) <= start:
        return None
    file.seek(offset)
    data = file.read(WINDOW)
    pointers = [found for found in frames.scan(salt, data) if is_pointer(found[3])]
    found, pieces = pointers[-1] if pointers else None, []
    while found and is_pointer(found[3]):
        within, _, seq, body = found
        _, distance, size, time = _BODY.unpack(body)
        if not 0 < size <= distance:
            break
        pieces.append(Piece(at := offset + within, data[within:], (seq, time)))
        if (end := at - distance + size) <= start:
            return pieces[::-1]
        file.seek(offset := max(at - distance, start))
        data = file.read(end - offset)
        if offset == start:
            return [Piece(start, data, None), *pieces[::-1]]
        found = next(frames.scan(salt, data), None)
        if found and found[0]:
            break
    return None
