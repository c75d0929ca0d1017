"""Getting back what a damaged part still holds, and never a value that it did not."""

import json
from collections.abc import Iterator
from itertools import islice
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from runstore.errors import DamageError
from runstore.history.format import parquet, parts
from runstore.history.format.commit import Commit, Part, Table
from runstore.history.format.rows import Payload, Rows
from runstore.history.integrity import pages
from runstore.storage.blobs import digest_of
from runstore.storage.run_files import Log

_HASHED = 4 << 30  # bytes, at most, in the search for one wrong byte
_HEADER = 4500  # bytes of a page's header, with the statistics of the longest keys

# What CRC-32 adds for a low byte, by the top byte of that. It lets the sum run backwards.
_ADDED = [crc32(bytes([byte])) ^ crc32(b"\0") for byte in range(256)]
_BACKWARDS = {added >> 24: (added, byte) for byte, added in enumerate(_ADDED)}


def corrected(data: bytes, part: Part) -> bytearray | None:
    """Return the file as it was written, if its only damage is one wrong byte in a page."""
    trial = bytearray(data)
    for offset, bits in islice(_suspects(data, part.table), _HASHED // (len(data) + 1)):
        trial[offset] ^= bits
        if digest_of(trial) == part.digest:
            return trial
        trial[offset] ^= bits
    return None


def _suspects(data: bytes, table: Table) -> Iterator[tuple[int, int]]:
    groups, _ = pages.groups_in(data, len(parquet.SCHEMAS[table]))
    chunks = [chunk for group in groups for chunk in group.chunks]
    broken = [chunk for chunk in chunks if not chunk.adds_up]
    failing = [page for chunk in chunks for page in chunk.pages if page.syndrome(data)]
    if len(broken) > 1 or len(failing) > 1:
        return
    for page in failing:
        # Run backwards, the difference of the checksums shrinks to one byte where that went in.
        rest = page.syndrome(data)
        for offset in range(page.end - 1, page.start - 1, -1):
            added, byte = _BACKWARDS[rest >> 24]
            if (rest := (rest ^ added) << 8 | byte) < 256:
                yield offset, rest
    headers = [page for chunk in broken or chunks for page in chunk.pages]
    spans = [(page.header, page.start) for page in (*failing, *headers)]
    for start, end in [*((chunk.end, chunk.end + _HEADER) for chunk in broken), *spans]:
        yield from ((at, 1 << bit) for at in range(start, min(end, len(data))) for bit in range(8))


def no_rows(table: Table) -> pa.Table:
    """Return an empty table with the columns that `valid_rows` gives."""
    _, *columns = parquet.SCHEMAS[table]
    return pa.schema([(c.name, pages.plain_type(c)) for c in columns]).empty_table()


def valid_rows(data: bytes, table: Table, run_id: str) -> tuple[pa.Table, bool]:
    """Return the rows whose values all lie in valid pages, and whether the file is whole.

    They have no `run_id`. Raises if the file is seen to be another run's.
    """
    label, *columns = parquet.SCHEMAS[table]
    schema = no_rows(table).schema
    groups, whole = pages.groups_in(data, 1 + len(columns))
    total = sum(group.rows for group in groups)
    unpacked = sum(page.size for group in groups for chunk in group.chunks for page in chunk.pages)
    if parts.is_a_bomb(total, unpacked, len(data)):
        return schema.empty_table(), False
    tables = [schema.empty_table()]
    for group in groups:
        first, *chunks = group.chunks
        for _, ids in pages.values_in(data, first, label) if first.adds_up else ():
            if ids is not None and (others := set(ids.unique().to_pylist()) - {run_id}):
                raise DamageError(f"it holds run {min(others)!r}: the folder must have that name")
        stored = [pair for pair in zip(chunks, columns, strict=False) if not pair[1].nullable]
        if len(chunks) < len(columns) or not all(chunk.adds_up for chunk, _ in stored):
            continue
        is_valid, arrays = np.ones(group.rows, bool), {}
        for chunk, column in stored:
            pieces, start, kind = [], 0, pages.plain_type(column)
            for count, values in pages.values_in(data, chunk, column):
                is_valid[start : start + count] &= values is not None
                pieces.append(pa.nulls(count, kind) if values is None else values)
                start += count
            arrays[column.name] = pa.chunked_array(pieces, kind)
        kept = pa.table(arrays).filter(is_valid)
        if table == "events":  # the one column with nulls repeats a field of the payload
            steps = [json.loads(payload).get("step") for payload in kept["payload"].to_pylist()]
            kept = kept.append_column("step", pa.array(steps, pa.int64()))
        tables.append(kept.select(schema.names))
    rows = pa.concat_tables(tables)
    return rows, whole and len(rows) == total


def events_of(tables: list[pa.Table]) -> dict[Log, NDArray[np.int64]]:
    """Return the seqs that the rows have, ascending, by log."""
    places = [table.select(["rank", "attempt", "seq"]) for table in tables if len(table)]
    if not places:
        return {}
    logs = pa.concat_tables(places).group_by(["rank", "attempt"]).aggregate([("seq", "distinct")])
    columns = (logs["rank"].to_pylist(), logs["attempt"].to_pylist(), logs["seq_distinct"])
    return {Log(r, a): np.sort(seqs.values.to_numpy()) for r, a, seqs in zip(*columns, strict=True)}


def are_covered(rows: pa.Table, commit: Commit) -> bool:
    """Whether the rows all lie before the commit's cursors."""
    ends = {cursor.log: cursor.seq for cursor in commit.cursors}
    return all(
        0 <= seqs[0] <= seqs[-1] < ends.get(log, 0) for log, seqs in events_of([rows]).items()
    )


def distinct(rows: pa.Table) -> pa.Table:
    """Sort rows as in a part, and keep each once. It is live only if all its copies are."""
    order = ["rank", "attempt", "seq"]
    if "key" in rows.column_names:
        order = ["key", "rank", "step", "attempt", "seq", "live"]
    rows = rows.sort_by([(name, "ascending") for name in order])
    is_first = np.arange(len(rows)) == 0
    for column in (rows[name] for name in order if name != "live" and len(rows) > 1):
        is_first[1:] |= pc.not_equal(column[1:], column[:-1]).to_numpy()
    return rows.filter(is_first)


def as_records(rows: pa.Table) -> Rows:
    """Convert salvaged rows of the table `metrics` or `values` into records."""
    keys = sorted(rows["key"].unique().to_pylist())
    codes = pc.index_in(rows["key"], pa.array(keys, pa.large_string())).to_numpy()
    if "value" in rows.column_names:
        value = rows["value"].to_numpy()
    else:
        bodies = map(Payload, rows["type"].to_pylist(), rows["payload"].to_pylist())
        value = np.array(list(bodies), object)
    plain = {name: rows[name].to_numpy() for name in ("rank", "step", "attempt", "seq", "live")}
    time = rows["time"].to_numpy().view(np.int64)
    return Rows(keys=keys, key=codes, time=time, value=value, **plain)
