"""The records of a TensorBoard event file: a length and a body, each with a checksum."""

import os
from collections.abc import Iterator
from pathlib import Path
from struct import Struct
from typing import BinaryIO

from google_crc32c import value as crc32c

from runstore.errors import InvalidError
from runstore.interchange.imports.report import Reading, refuse_pointer

_HEADER = Struct("<QI")
_CHECK = 4  # bytes
_SEARCHED = 1 << 20  # bytes at a time


def records(path: Path, reading: Reading) -> Iterator[tuple[int, bytes]]:
    """Where each sound record's body starts, and the body."""
    lengths: dict[bytes, int] = {}  # by the headers found sound, of which a file has few
    with path.open("rb") as file:
        read, at, size = file.read, 0, os.fstat(file.fileno()).st_size
        while at < size:
            header = read(_HEADER.size)
            length = lengths.get(header)
            if length is None:
                length = _length(header)
            if length is None:
                if at == 0:
                    refuse_pointer(header + read(100))
                if (found := _next_header(file, at + 1)) is None:
                    _report_end(path, file, at, reading)
                    return
                reading.fail(path, f"bytes {at} to {found} are damaged; the rest is imported")
                at = file.seek(found)
                continue
            lengths[header] = length
            start = at + _HEADER.size
            if start + length + _CHECK > size:
                reading.note(path, "it ends in the middle of a record, which is left out")
                return
            body = read(length)
            if _masked(body) == int.from_bytes(read(_CHECK), "little"):
                yield start, body
            else:
                reading.fail(path, f"the record at byte {at} is damaged; the rest is imported")
            at = start + length + _CHECK


def body_at(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        body = file.read(length)
        if _masked(body) != int.from_bytes(file.read(_CHECK), "little"):
            raise InvalidError(f"{path} has changed while it was imported")
    return body


def _masked(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _masked(header[:8]) == checksum else None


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
