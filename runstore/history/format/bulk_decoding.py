"""Decoding many `Metrics` frames at once with NumPy, which speeds compaction up about 1.4 times.

Frames of one shape differ only in checksum, seq, time, step and values, which lie at fixed offsets.
This module reports no damage: whatever it does not take is left to the reader of single frames.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any
from zlib import crc32

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runstore.storage.log.frames import HEADER_SIZE, MAGIC

_MIN_FRAMES = 32  # of one shape
_MAX_MISSES = 64  # frames of one size that are tried as a shape, in vain

_BEFORE_TIME = b"\x85\xa4type\xa7metrics\xa4time\xcf\x00"
_TIME = HEADER_SIZE + len(_BEFORE_TIME) - 1
_STEP_TAG = _TIME + 8 + len(b"\xa4step")
_STEP_WIDTHS = {0xCC: 1, 0xCD: 2, 0xCE: 4}
_KEYS = _STEP_TAG + 5  # past the widest step
_ONE = b"\xa6values\xc4\x08"  # what stands before a single number

# Returns, for a valid `Metrics` body, the number of its shape and the count of its values.
ShapeOf = Callable[[bytes], tuple[int, int] | None]


@dataclass(frozen=True)
class FrameRun:
    """Valid frames that lie end to end and have consecutive seqs."""

    end: int
    calls: NDArray[np.int64]  # a row for each: seq, time, step, shape
    values: NDArray[np.uint64]


def find(data: bytes, salt: int, shape_of: ShapeOf) -> dict[int, FrameRun]:
    """Decode the runs of `Metrics` frames in `data`, and return them by their first offsets."""
    raw = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(raw[:-HEADER_SIZE] == MAGIC[0])
    starts = starts[raw[starts + 1] == MAGIC[1]]
    headers = sliding_window_view(raw, HEADER_SIZE)[starts]
    sizes = _numbers(headers, 8, "<u4") + HEADER_SIZE
    seqs = _numbers(headers, 12, "<i8")
    fits = (_numbers(headers, 0, "<u4") == int.from_bytes(MAGIC, "little")) & (seqs >= 0)
    fits &= (sizes > _STEP_TAG) & (starts + sizes <= np.append(starts[1:], len(raw)))

    calls, counts = np.zeros((len(starts), 4), np.int64), np.zeros(len(starts), np.int64)
    calls[:, 0] = seqs
    numbers = []
    for group, frames in _candidates(raw, starts, sizes, fits, salt):
        size, misses = frames.shape[1], 0
        while len(group) >= _MIN_FRAMES and misses < _MAX_MISSES:
            first = frames[0].tobytes()
            width = _STEP_WIDTHS.get(first[_STEP_TAG])
            shape = width and _is_usual(first) and shape_of(first[HEADER_SIZE:])
            if not (width and shape and _ends_in_values(first, shape[1])):
                group, frames, misses = group[1:], frames[1:], misses + 1
                continue
            alike = np.ones(len(group), bool)
            for fixed in (
                slice(HEADER_SIZE, _TIME + 1),
                slice(_TIME + 8, _STEP_TAG + 1),
                slice(_STEP_TAG + 1 + width, size - 8 * shape[1]),
            ):
                alike &= (frames[:, fixed] == frames[0, fixed]).all(axis=1)
            own, taken = (group, frames) if alike.all() else (group[alike], frames[alike])
            calls[own, 1] = _numbers(taken, _TIME, ">i8")
            calls[own, 2] = _numbers(taken, _STEP_TAG + 1, f">u{width}")
            calls[own, 3], counts[own] = shape
            numbers.append((own, taken[:, -8 * shape[1] :].copy().view(np.uint64)))
            group, frames = group[~alike], frames[~alike]
            misses += len(own) < _MIN_FRAMES

    edges = np.concatenate([[0], np.cumsum(counts)])
    values = np.empty(edges[-1], np.uint64)
    for own, columns in numbers:
        values[edges[own][:, None] + np.arange(columns.shape[1])] = columns
    known, ends = counts > 0, starts + sizes
    joined = known[:-1] & known[1:] & (ends[:-1] == starts[1:]) & (seqs[:-1] + 1 == seqs[1:])
    firsts = np.flatnonzero(known & ~np.append(False, joined)).tolist()
    stops = (np.flatnonzero(known & ~np.append(joined, False)) + 1).tolist()
    return {
        int(starts[a]): FrameRun(int(ends[b - 1]), calls[a:b], values[edges[a] : edges[b]])
        for a, b in zip(firsts, stops, strict=True)
    }


def _candidates(
    raw: NDArray[np.uint8],
    starts: NDArray[np.intp],
    sizes: NDArray[np.int64],
    fits: NDArray[np.bool_],
    salt: int,
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint8]]]:
    """Yield groups of valid frames that may be of one shape: their indexes, and their bytes."""
    distinct, frequency = np.unique(sizes[fits], return_counts=True)
    for size in distinct[frequency >= _MIN_FRAMES].tolist():
        group = np.flatnonzero(fits & (sizes == size))
        frames = sliding_window_view(raw, size)[starts[group]]
        valid = _are_valid(frames, salt)
        if not valid.all():
            group, frames = group[valid], frames[valid]
        if not (len(group) and size > _KEYS + 8 and frames[0, :-8].tobytes().endswith(_ONE)):
            yield group, frames
            continue
        # With a call for each number, hundreds of keys may share a size. Each would take a pass.
        keys = frames[:, _KEYS:-8].view(f"V{size - _KEYS - 8}")[:, 0].tolist()
        hashes = np.fromiter(map(crc32, keys), np.uint32, len(keys))
        order = np.argsort(hashes, kind="stable")
        counts = np.unique(hashes, return_counts=True)[1]
        is_common = counts >= _MIN_FRAMES
        common = np.split(order[np.repeat(is_common, counts)], np.cumsum(counts[is_common])[:-1])
        for own in (*common, order[np.repeat(~is_common, counts)]):
            yield group[own], frames[own]


def _is_usual(frame: bytes) -> bool:
    """Whether its fields are where our writer puts them."""
    return frame.startswith(_BEFORE_TIME, HEADER_SIZE) and frame.startswith(b"\xa4step", _TIME + 8)


def _ends_in_values(frame: bytes, count: int) -> bool:
    tag, width = (b"\xc4", 1) if count < 32 else (b"\xc5", 2) if count < 8192 else (b"\xc6", 4)
    is_last = frame[: -8 * count].endswith(b"\xa6values" + tag + (8 * count).to_bytes(width))
    return is_last and frame.startswith(b"\xa4keys", _STEP_TAG + 1 + _STEP_WIDTHS[frame[_STEP_TAG]])


def _are_valid(frames: NDArray[np.uint8], salt: int) -> NDArray[np.bool_]:
    checked = frames[:, 8:].view(f"V{frames.shape[1] - 8}")[:, 0].tolist()
    sums = np.fromiter(map(crc32, checked, repeat(salt)), np.int64, len(frames))
    valid: NDArray[np.bool_] = sums == _numbers(frames, 4, "<u4")
    return valid


def _numbers(rows: NDArray[np.uint8], at: int, kind: str) -> NDArray[Any]:
    return rows[:, at : at + int(kind[-1])].copy().view(kind)[:, 0].astype(np.int64)
