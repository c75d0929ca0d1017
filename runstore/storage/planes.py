"""Compressing arrays without loss, one byte plane at a time.

The low bytes of trained floats are noise, and the byte with the exponent is not. Side by side
they defeat zstd. Apart, the noise is stored as it is and the rest needs only entropy coding.

Reading main memory costs more than all else that is done with the bytes but for zstd. So they are
moved in blocks, and the caller sees each block while it is in the cache, to hash or scan it.
"""

from collections.abc import Callable, Iterator
from struct import Struct
from typing import Any

import numpy as np
import zstandard

from runstore.storage.zstd import unzstd

WIDTHS = (1, 2, 4, 8)

_LENGTH = Struct("<I")
_BLOCK = 1 << 20  # bytes. With fewer, threads would spend their time passing the GIL around.
_SAMPLE = 1 << 12  # bytes at each of eight places, which show whether a plane is worth a try
_WORTHWHILE = 0.95
# As little search for matches as zstd allows. It still finds runs, such as zeros.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, min_match=7
)


def split(data: Any, width: int, visit: Callable[[memoryview], object]) -> Any:
    """Return the planes of `data` as the rows of an array. `visit` gets each block, in order."""
    raw = np.frombuffer(data, np.uint8)
    planes = np.empty((width, count := len(raw) // width), np.uint8)
    if count:
        # Row i has the numbers that start i bytes late, all but the last. Narrowing keeps the
        # lowest byte, and is several times faster than a strided copy.
        shifted = np.ndarray((width, count - 1), f"<u{width}", raw, strides=(1, width))
        for start in range(0, count, step := _BLOCK // width):
            visit(raw.data[start * width : (start + step) * width])
            planes[:, :-1][:, start : start + step] = shifted[:, start : start + step]
        planes[:, -1] = raw[-width:]
    return planes


def encode(planes: Any) -> Iterator[bytes | memoryview]:
    """Yield the pieces of the stored form of what `split` gave."""
    compress = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress
    yield bytes([len(planes)])
    for plane in planes:
        stored: bytes | memoryview = plane.data
        places = range(0, len(plane), max(len(plane) // 8, _SAMPLE))
        sample = b"".join(stored[start : start + _SAMPLE] for start in places)
        if len(compress(sample)) < _WORTHWHILE * len(sample):
            stored = min(stored, compress(stored), key=len)
        yield _LENGTH.pack(len(stored))
        yield stored


def decode(payload: memoryview, out: memoryview, visit: Callable[[memoryview], object]) -> bool:
    """Decode into `out`. Returns False if `payload` is not the stored form of that many bytes.

    `visit` gets each block of the content, in order.
    """
    width, position, planes = payload[0] if payload else 0, 1, []
    if width not in WIDTHS or len(out) % width:
        return False
    count = len(out) // width
    for _ in range(width):
        start = position + _LENGTH.size
        position = start + int.from_bytes(payload[position:start], "little")
        plane: bytes | memoryview | None = payload[start:position]
        if position - start != count:
            plane = unzstd(payload[start:position], count)
        if plane is None or position > len(payload):
            return False
        planes.append(np.frombuffer(plane, np.uint8))
    step = _BLOCK // width
    scratch = {w: np.zeros((2, min(step, count) + 1), f"<u{w}") for w in WIDTHS if 1 < w <= width}
    for start in range(0, count, step):
        block = _join([plane[start : start + step] for plane in planes], scratch).view(np.uint8)
        visit(block.data)
        # One plain copy, which unlike a computed store need not read the memory that it fills.
        np.copyto(np.frombuffer(out, np.uint8, len(block), start * width), block)
    return position == len(payload)


def _join(planes: list[Any], scratch: dict[int, Any]) -> Any:
    """Interleave planes: each half first, since narrow numbers are quicker to move.

    `scratch` has two rows for each width, and the second starts with a zero.
    """
    if len(planes) == 1:
        return planes[0]
    half, count, rows = len(planes) // 2, len(planes[0]), scratch[len(planes)]
    low, high = rows[0, :count], rows[1, : count + 1]
    low[:] = _join(planes[:half], scratch)
    high[1:] = _join(planes[half:], scratch)
    joined = low.view(np.uint8)
    joined |= high.view(np.uint8)[half:-half]  # starting half a number early shifts them all up
    return low
