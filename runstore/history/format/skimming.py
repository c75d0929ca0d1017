"""Reading a segment for its control events alone, in little memory."""

from collections.abc import Callable
from typing import BinaryIO

from msgspec.structs import replace

from runstore.history.format.commit import Cursor
from runstore.history.format.segments import Batch, Unread, read_segment
from runstore.storage.log import back_pointers
from runstore.storage.run_files import RunFiles

CHUNK_BYTES = 2 << 20  # that are decoded at a time


class Skimmer:
    """Reads what is new in one open segment, which has `size` bytes, and keeps no record."""

    def __init__(
        self, files: RunFiles, segment: Unread, file: BinaryIO, size: int, *, growing: bool
    ) -> None:
        self._files, self._segment, self._growing = files, segment, growing
        self._file, self._size = file, size

    def skip(self, cursor: Cursor) -> tuple[Batch, Cursor] | None:
        """Follow the back-pointers past the records. None if they cannot be followed."""
        salt = self._files.salt(cursor.log)
        if not (pieces := back_pointers.follow(salt, self._file, self._segment.offset, self._size)):
            return None
        kept, cursor = self._decode(cursor, b"", is_last=False)
        for piece in pieces:
            cursor = replace(cursor, offset=piece.offset)
            if piece.after and piece.after[0] >= cursor.seq:
                cursor = replace(cursor, seq=piece.after[0] + 1, time=piece.after[1])
            is_last = piece is pieces[-1]
            batch, cursor = self._decode(cursor, piece.data, is_last)
            if not is_last and (batch.damage or cursor.offset != piece.offset + len(piece.data)):
                return None
            _keep_control_events(kept, batch)
        return kept, cursor

    def stream(self, cursor: Cursor, on_batch: Callable[[Batch], None]) -> tuple[Batch, Cursor]:
        """Decode all of it, a chunk at a time, and show each to `on_batch`."""
        kept = Batch(cursor.log)
        offset, size, is_last = self._segment.offset, CHUNK_BYTES, False
        while not is_last:
            self._file.seek(offset)
            is_last = offset + size >= self._size
            data = self._file.read(min(size, max(self._size - offset, 0)))
            batch, cursor = self._decode(cursor, data, is_last)
            on_batch(batch)
            _keep_control_events(kept, batch)
            size = CHUNK_BYTES if cursor.offset > offset else 2 * size  # a large event, or damage
            offset = cursor.offset
        return kept, cursor

    def _decode(self, cursor: Cursor, data: bytes, is_last: bool) -> tuple[Batch, Cursor]:
        return read_segment(
            self._files, cursor, self._segment, data, growing=self._growing, partial=not is_last
        )


def _keep_control_events(kept: Batch, batch: Batch) -> None:
    kept.control_events += batch.control_events
    kept.damage += batch.damage
    kept.reach = max(kept.reach, batch.reach)
