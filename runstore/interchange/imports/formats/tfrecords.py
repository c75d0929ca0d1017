"""The records of a TensorBoard event file: a length and a body, each with a checksum."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from struct import Struct
from typing import Any, BinaryIO

import numpy as np
from google_crc32c import value as crc32c
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runstore.errors import InvalidError
from runstore.interchange.imports.points import as_bytes, gather
from runstore.interchange.imports.report import Reading, refuse_pointer

_HEADER = Struct("<QI")
_CHECK = 4  # bytes
_LEAST, _MOST = 1 << 10, 1 << 20  # bytes in a block, but for a record that is larger
_SEARCHED = 1 << 20  # bytes at a time


@dataclass(frozen=True)
class Block:
    """Valid records. Their bodies lie in `data`, which stands at `offset` in the file."""

    offset: int
    data: bytes
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


def blocks(path: Path, reading: Reading) -> Iterator[Block]:
    """Yield a file's valid records in blocks, and report the damaged ones.

    The first blocks are small, for a reader that stops early or learns as it goes.
    """
    sizes: dict[bytes, int] = {}  # of whole records, by their headers, of which a file has few
    with path.open("rb") as file:
        offset, wanted, size = 0, _LEAST, os.fstat(file.fileno()).st_size
        while offset < size:
            file.seek(offset)
            data = file.read(wanted)
            if len(edges := _edges(data, sizes)) > 1:
                block = Block(offset, data, edges[:-1] + _HEADER.size, edges[1:] - _CHECK)
                yield _valid(block, path, reading)
                offset, wanted = offset + int(edges[-1]), min(2 * wanted, _MOST)
            elif whole := sizes.get(data[: _HEADER.size]):
                if offset + whole > size or len(data) < wanted:
                    reading.note(path, "it ends in the middle of a record, which is left out")
                    return
                wanted = whole
            else:
                if offset == 0:
                    refuse_pointer(data)
                if (resume := _next_header(file, offset + 1)) is None:
                    _report_end(path, file, offset, reading)
                    return
                reading.fail(path, f"bytes {offset} to {resume} are damaged; the rest is imported")
                offset = resume


def _edges(data: bytes, sizes: dict[bytes, int]) -> NDArray[np.int64]:
    """Where the whole records at the front of `data` start, and where the last one ends."""
    edges, at = [], 0
    while True:
        try:
            while True:
                edges.append(at)
                at += sizes[data[at : at + 12]]
        except KeyError:
            if (length := _length(header := data[at : at + _HEADER.size])) is None:
                return np.array(edges[:-1] if at > len(data) else edges, np.int64)
            sizes[header] = _HEADER.size + length + _CHECK
            edges.pop()


def _valid(block: Block, path: Path, reading: Reading) -> Block:
    raw, lengths = np.frombuffer(block.data, np.uint8), block.ends - block.starts
    sums = np.zeros(len(lengths), np.int64)
    for length in np.unique(lengths[lengths > 0]).tolist():
        own = np.flatnonzero(lengths == length)
        bodies = as_bytes(sliding_window_view(raw, length)[block.starts[own]])
        sums[own] = np.fromiter(map(crc32c, bodies), np.int64, len(own))
    valid = _masked(sums) == gather(raw, block.ends, "<u4")
    for start in block.starts[~valid].tolist():
        at = block.offset + start - _HEADER.size
        reading.fail(path, f"the record at byte {at} is damaged; the rest is imported")
    return Block(block.offset, block.data, block.starts[valid], block.ends[valid])


def body_at(path: Path, start: int, length: int) -> bytes:
    """Read one record's body again, and check it."""
    with path.open("rb") as file:
        file.seek(start)
        body = file.read(length)
        if _masked(crc32c(body)) != int.from_bytes(file.read(_CHECK), "little"):
            raise InvalidError(f"{path} has changed while it was imported")
    return body


def record_of(body: bytes) -> bytes:
    """Wrap a body in its length and checksums."""
    of_length, of_body = (_masked(crc32c(x)) for x in (len(body).to_bytes(8, "little"), body))
    return b"".join((_HEADER.pack(len(body), of_length), body, of_body.to_bytes(_CHECK, "little")))


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _masked(crc32c(header[:8])) == checksum else None


def _next_header(file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        data = file.read(_SEARCHED + _HEADER.size)
        at = 3 if data.strip(b"\0") else len(data)
        while (at := data.find(bytes(4), at + 1)) >= 0:  # the top half of any real length
            if _length(data[at - 4 : at + 8]) is not None:
                return start + at - 4
        if len(data) <= _SEARCHED:
            return None
        start += _SEARCHED


def _report_end(path: Path, file: BinaryIO, at: int, reading: Reading) -> None:
    file.seek(at)
    if len(file.read(_SEARCHED).rstrip(b"\0")) < _HEADER.size:
        reading.note(path, "it ends in the middle of a record, which is left out")
    elif at == 0:
        raise InvalidError("it is not a TensorBoard event file")
    else:
        reading.fail(path, f"it is damaged from byte {at} on; the rest is imported")
