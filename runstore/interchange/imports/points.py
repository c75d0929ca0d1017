"""Many `Metrics` events of one number each, held in columns and framed at once."""

from dataclasses import dataclass
from itertools import repeat
from typing import Any
from zlib import crc32

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runstore import events
from runstore.storage.log import frames

ROW = np.dtype([("time", "<i8"), ("step", "<i8"), ("key", "<i4"), ("value", "<f8")])
STEPS = range(1 << 32)  # that a row may have

_FEW = 32  # rows that are framed as quickly one by one
_CHECKSUM, _CHECKED, _SEQ = 4, 8, 12  # where they start in a frame
_WIDEST = events.Metrics(2**64 - 1, STEPS[-1], (), b"")  # its time and step are all ones
_TIME = frames.HEADER_SIZE + events.encode(_WIDEST).index(b"\xff" * 8)
_STEP = frames.HEADER_SIZE + events.encode(_WIDEST).rindex(b"\xff" * 4)


@dataclass(frozen=True)
class Points:
    """Records of one number each. Each of `rows` has its key as an index into `keys`."""

    keys: list[str]
    rows: NDArray[np.void]

    @property
    def time(self) -> int:
        """The time of the last row."""
        return int(self.rows["time"][-1])

    def framed(self, salt: int, first_seq: int) -> bytes:
        """The rows as frames of a log: a template for each key, filled in by column."""
        rows = self.rows
        if len(rows) < _FEW:
            return b"".join(
                self._frame(salt, seq, *row) for seq, row in enumerate(rows.tolist(), first_seq)
            )
        used = np.flatnonzero(np.bincount(rows["key"])).tolist()
        blanks = {key: self._frame(salt, 0, _WIDEST.time, _WIDEST.step, key, 0) for key in used}
        by_row = np.empty(len(rows), object)
        for size in set(map(len, blanks.values())):
            keys = [key for key in used if len(blanks[key]) == size]
            place = np.full(used[-1] + 1, -1)
            place[keys] = range(len(keys))
            own = np.flatnonzero(place[rows["key"]] >= 0)
            table = np.frombuffer(b"".join(blanks[key] for key in keys), np.uint8)
            framed = table.reshape(-1, size)[place[rows["key"][own]]]
            _put(framed, _SEQ, own + first_seq, "<u8")
            _put(framed, _TIME, rows["time"][own], ">u8")
            _put(framed, _STEP, rows["step"][own], ">u4")
            _put(framed, size - 8, rows["value"][own], "<f8")
            sums = map(crc32, as_bytes(framed[:, _CHECKED:]), repeat(salt))
            _put(framed, _CHECKSUM, np.fromiter(sums, np.uint32, len(own)), "<u4")
            if len(own) == len(rows):
                return bytes(framed.tobytes())
            by_row[own] = np.array(as_bytes(framed), object)
        return b"".join(by_row.tolist())

    def _frame(self, salt: int, seq: int, time: int, step: int, key: int, value: float) -> bytes:
        event = events.Metrics(time, step, (self.keys[key],), np.array(value, "<f8").tobytes())
        return frames.frame(salt, seq, events.encode(event))


def gather(raw: NDArray[np.uint8], starts: NDArray[np.int64], kind: str) -> NDArray[Any]:
    """The number that stands at each of `starts`."""
    return sliding_window_view(raw, int(kind[-1]))[starts].view(kind)[:, 0]


def as_bytes(table: NDArray[np.uint8]) -> list[bytes]:
    """Each row of a table of bytes as one `bytes`."""
    rows: list[bytes] = table.view(f"V{table.shape[1]}")[:, 0].tolist()
    return rows


def _put(table: NDArray[np.uint8], at: int, numbers: NDArray[Any], kind: str) -> None:
    table[:, at : at + int(kind[-1])].view(kind)[:, 0] = numbers
