"""Compressing arrays without loss, one byte plane at a time.

The low bytes of trained floats are noise, and the byte with the exponent is not. Side by side
they defeat zstd. Apart, the noise is stored as it is and the rest needs only entropy coding.
"""

from collections.abc import Iterator
from struct import Struct
from typing import Any

import numpy as np
import zstandard

from runstore.storage.zstd import unzstd

WIDTHS = (1, 2, 4, 8)

_LENGTH = Struct("<I")
_BLOCK = 1 << 18  # elements that are moved at a time, so that the work stays in the cache
_SAMPLE = 1 << 12  # bytes at each of eight places, which show whether a plane is worth a try
_WORTHWHILE = 0.95
# As little search for matches as zstd allows. It still finds runs, such as zeros.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, min_match=7
)


def encode(data: Any, width: int) -> Iterator[bytes | memoryview]:
    """Yield the pieces of the stored form. Each may be overwritten when the next is asked for."""
    raw = np.frombuffer(data, np.uint8)
    plane = np.empty(len(raw) // width, np.uint8)
    compress = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress
    yield bytes([width])
    for byte in range(width):
        # Narrowing keeps the lowest byte, and is several times faster than a strided copy.
        plane[:-1] = raw[byte : byte - width].view(f"<u{width}")
        plane[-1:] = raw[byte - width :][:1]
        stored: bytes | memoryview = plane.data
        places = range(0, len(plane), max(len(plane) // 8, _SAMPLE))
        sample = b"".join(stored[start : start + _SAMPLE] for start in places)
        if len(compress(sample)) < _WORTHWHILE * len(sample):
            stored = min(stored, compress(stored), key=len)
        yield _LENGTH.pack(len(stored))
        yield stored


def decode(payload: memoryview, out: memoryview) -> bool:
    """Decode into `out`. Returns False if `payload` is not the stored form of that many bytes."""
    width, position, planes = payload[0] if payload else 0, 1, []
    if width not in WIDTHS or len(out) % width:
        return False
    items = np.frombuffer(out, f"<u{width}")
    for _ in range(width):
        start = position + _LENGTH.size
        position = start + int.from_bytes(payload[position:start], "little")
        plane: bytes | memoryview | None = payload[start:position]
        if position - start != len(items):
            plane = unzstd(payload[start:position], len(items))
        if plane is None or position > len(payload):
            return False
        planes.append(np.frombuffer(plane, np.uint8))
    for start in range(0, len(items), _BLOCK):
        pieces = [plane[start : start + _BLOCK] for plane in planes]
        _join(pieces, items[start : start + _BLOCK])
    return position == len(payload)


def _join(planes: list[Any], out: Any) -> None:
    """Interleave planes into `out`: each half first, since narrow numbers are quicker to move."""
    if len(planes) == 1:
        out[:] = planes[0]
        return
    half = len(planes) // 2
    low, high = planes[0], planes[-1]
    if half > 1:
        low, high = np.empty((2, len(out)), f"<u{half}")
        _join(planes[:half], low)
        _join(planes[half:], high)
    np.multiply(high, out.dtype.type(1 << 8 * half), out=out, dtype=out.dtype.type)
    out |= low
