"""The pages of a Parquet part that may be damaged: finding them, and decoding each alone.

A page's checksum covers its data, but neither its header nor the file's footer. So nothing that
those say is believed alone. Types and encodings are the format's. The footer counts only if its
chunks lie end to end, and a chunk only if its pages fill it and hold its group's number of rows.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from zlib import crc32

import pyarrow as pa
import pyarrow.parquet as pq

from runstore.history.integrity import thrift
from runstore.history.integrity.thrift import Long

MAGIC = b"PAR1"

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3  # kinds of page
_PLAIN, _RLE, _DELTA, _BY_DICTIONARY, _SPLIT = 0, 3, 5, 8, 9  # encodings
_ZSTD = 6
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_FULL_DICTIONARY = 1 << 20  # bytes, after which the writer goes on without it
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Page:
    """What a page's header says of it, and where it lies in the file."""

    header: int  # offsets in the file
    start: int
    end: int
    kind: int
    count: int  # of values
    encoding: int
    size: int  # once it is decompressed
    checksum: int

    @property
    def is_dictionary(self) -> bool:
        """Whether it holds the dictionary that the chunk's other pages refer to."""
        return self.kind == _DICTIONARY

    def syndrome(self, data: bytes) -> int:
        """Return the bits in which its data miss their checksum: 0 if they are valid."""
        return crc32(memoryview(data)[self.start : self.end]) ^ self.checksum


@dataclass
class Chunk:
    """One column of a row group."""

    end: int  # of the last page that could be found
    pages: list[Page] = field(default_factory=list)
    adds_up: bool = False

    @property
    def rows(self) -> int:
        """How many rows its data pages hold."""
        return sum(page.count for page in self.pages if not page.is_dictionary)


@dataclass(frozen=True)
class Group:
    """A row group, as far as its chunks could be found."""

    rows: int
    chunks: list[Chunk]  # fewer than the columns, where the file breaks off


def groups_in(data: bytes, columns: int) -> tuple[list[Group], bool]:
    """Find the row groups, and say whether the footer shows that they are all there are."""
    with suppress(*_MALFORMED):
        return list(_by_footer(data, columns)), True
    return list(_by_walking(data, columns)), False


def _by_footer(data: bytes, columns: int) -> Iterator[Group]:
    footer, _ = thrift.read(data, len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
    at = len(MAGIC)
    if footer[3] != sum(group[3] for group in footer[4]):
        raise ValueError("the groups do not hold the file's rows")
    for group in footer[4]:
        chunks = []
        for about in (column[3] for column in group[1]):
            if about.get(11, about[9]) != at or about[5] != group[3] or about[7] < 0:
                raise ValueError("the chunks do not lie end to end")
            chunks.append(chunk := Chunk(at))
            at += about[7]
            while chunk.end < at and _extend(chunk, data):
                pass
            chunk.adds_up = (chunk.end, chunk.rows) == (at, group[3])
        if len(chunks) != columns or at > len(data):
            raise ValueError("the file is not of this table")
        yield Group(group[3], chunks)


def _by_walking(data: bytes, columns: int) -> Iterator[Group]:
    """Find the groups without the footer. The second column's dictionary ends the first column."""
    at = len(MAGIC)
    while True:
        first = Chunk(at)
        while _extend(first, data):
            pass
        chunks, rows = [first], first.rows
        first.adds_up = rows > 0
        while chunks[-1].adds_up and len(chunks) < columns:
            chunks.append(chunk := Chunk(chunks[-1].end))
            count = 0
            while count < rows and _extend(chunk, data):
                count += 0 if chunk.pages[-1].is_dictionary else chunk.pages[-1].count
            chunk.adds_up = count == rows
        if rows:
            yield Group(rows, chunks)
        if not chunks[-1].adds_up:
            return
        at = chunks[-1].end


def _extend(chunk: Chunk, data: bytes) -> bool:
    """Add the page that follows, if there is one and it can belong to the chunk."""
    try:
        header, start = thrift.read(data, chunk.end)
        about = header[{_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}[kind := header[1]]]
        encoding, checksum = about[4 if kind == _DATA_V2 else 2], header[4] & 0xFFFFFFFF
        numbers = {"count": about[1], "encoding": encoding, "size": header[2]}
        page = Page(chunk.end, start, start + header[3], kind, checksum=checksum, **numbers)
        is_possible = all(0 <= n < 1 << 31 for n in (*numbers.values(), header[3]))
    except _MALFORMED:
        return False
    if not is_possible or page.end > len(data) or (page.is_dictionary and chunk.pages):
        return False
    chunk.pages.append(page)
    chunk.end = page.end
    return True


def values_in(data: bytes, chunk: Chunk, column: pa.Field) -> Iterator[tuple[int, pa.Array | None]]:
    """Yield each data page's count of rows, and its values unless it is damaged.

    The chunk must add up, and the column must be one that has no nulls.
    """
    physical, usual = _stored_as(column.type)
    front = [page for page in chunk.pages[:1] if page.is_dictionary]
    encodings = [_BY_DICTIONARY] if front else [usual]
    if front and front[0].size >= _FULL_DICTIONARY:
        encodings.append(_PLAIN)
    for page in chunk.pages[len(front) :]:
        values = None
        if column.type == pa.bool_():
            encodings = [_RLE if page.kind == _DATA_V2 else _PLAIN]
        if page.encoding in encodings and not any(p.syndrome(data) for p in (*front, page)):
            with suppress(pa.ArrowException, OSError):
                file = pa.BufferReader(_file_of(data, [*front, page], physical))
                read = pq.ParquetFile(file).read(use_threads=False)[0].combine_chunks()
                values = read.cast(plain_type(column)) if len(read) == page.count else None
        yield page.count, values


def plain_type(column: pa.Field) -> pa.DataType:
    """Return the type that a column is salvaged as: text, in place of a dictionary."""
    return pa.large_string() if pa.types.is_dictionary(column.type) else column.type


def _stored_as(kind: pa.DataType) -> tuple[int, int]:
    """Return Parquet's type, and the encoding that a chunk has if it has no dictionary."""
    known = {pa.bool_(): (0, _PLAIN), pa.int32(): (1, _DELTA), pa.float64(): (5, _SPLIT)}
    is_long = kind == pa.int64() or pa.types.is_timestamp(kind)
    return (2, _DELTA) if is_long else known.get(kind, (6, _PLAIN))


def _file_of(data: bytes, pages: list[Page], physical: int) -> bytes:
    """Make a Parquet file of one data page, after its dictionary if it has one."""
    pieces = []
    for page in pages:
        header: thrift.Fields = {2: page.size, 3: page.end - page.start}
        if page.is_dictionary:
            header |= {1: _DICTIONARY, 7: {1: page.count, 2: _PLAIN}}
        elif page.kind == _DATA_V2:  # which the writer leaves uncompressed if that is shorter
            packed = data.startswith(_ZSTD_MAGIC, page.start) or page.size != header[3]
            counts = {1: page.count, 2: 0, 3: page.count, 5: 0, 6: 0}
            header |= {1: _DATA_V2, 8: {**counts, 4: page.encoding, 7: packed}}
        else:
            header |= {1: _DATA, 5: {1: page.count, 2: page.encoding, 3: _RLE, 4: _RLE}}
        pieces.append(thrift.write(header) + data[page.start : page.end])
    rows, size, start = Long(pages[-1].count), Long(sum(map(len, pieces))), Long(len(MAGIC))
    about = {1: physical, 2: [_PLAIN], 3: [b"c"], 4: _ZSTD, 5: rows, 6: size, 7: size, 9: start}
    schema = [{4: b"page", 5: 1}, {1: physical, 3: 0, 4: b"c"}]
    group = {1: [{2: start, 3: about}], 2: size, 3: rows}
    footer = thrift.write({1: 1, 2: schema, 3: rows, 4: [group]})
    return b"".join([MAGIC, *pieces, footer, len(footer).to_bytes(4, "little"), MAGIC])
