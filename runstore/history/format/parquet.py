"""The three Parquet tables, and rows to and from them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runstore import events
from runstore.errors import DamageError
from runstore.history.format import columns
from runstore.history.format.commit import MAX_PLACE, Entry, Table
from runstore.history.format.payloads import PayloadReader
from runstore.history.format.rows import Bounds, Payload, RecordTable, Rows, concat
from runstore.history.format.segments import Batch
from runstore.storage.root import FIRST_FORMAT

# Small groups let a filter on the key skip more, and each costs a reader some time.
MIN_ROW_GROUP, MAX_ROW_GROUP = 30_720, 122_880
GROUP_BYTES = 1 << 20  # of payloads in a row group, which is what loading one of them reads

_TIME = pa.timestamp("us", "UTC")
_LABEL = pa.dictionary(pa.int32(), pa.string())  # in the file, a plain string


def _field(name: str, kind: pa.DataType, doc: str, nullable: bool = False) -> pa.Field:
    return pa.field(name, kind, nullable, metadata={"doc": doc})


_PLACE = [
    _field("run_id", _LABEL, "The run. A real column, so that 001234567 stays text."),
    _field("rank", pa.int32(), "The rank that logged the event."),
    _field("attempt", pa.int32(), "That rank's attempt, from 1."),
    _field("seq", pa.int64(), "The event's place in that attempt's log, from 0."),
    _field("time", _TIME, "When it was logged, by the writer's clock."),
]
_RECORD = [
    _field("key", _LABEL, "What was logged."),
    _field("step", pa.int64(), "The step that it was logged at."),
    _field("live", pa.bool_(), "False if superseded, as of the commit that names this file."),
]
_BODY = [
    _field("type", pa.string(), "The event's tag."),
    _field("payload", pa.large_string(), "The whole event as JSON, which may hold bare NaN."),
]

SCHEMAS: dict[Table, pa.Schema] = {
    "metrics": pa.schema([*_PLACE, *_RECORD, _field("value", pa.float64(), "The number.")]),
    "values": pa.schema([*_PLACE, *_RECORD, *_BODY]),
    "events": pa.schema(
        [*_PLACE, _field("step", pa.int64(), "The event's step, if it has one.", True), *_BODY]
    ),
}
_PLAIN = ("rank", "attempt", "seq", "time", "step", "live")  # alike in `Rows` and in a part
_ENCODINGS = {
    "seq": "DELTA_BINARY_PACKED",
    "time": "DELTA_BINARY_PACKED",
    "step": "DELTA_BINARY_PACKED",
    "value": "BYTE_STREAM_SPLIT",
}


def records_table(run_id: str, table: RecordTable, rows: Rows) -> pa.Table:
    """Turn records into the table `metrics` or `values`."""
    plain = {n: getattr(rows, n) for n in _PLAIN}
    if table == "metrics":
        plain["value"] = rows.value
    else:
        plain["type"] = [payload.type for payload in rows.value]
        plain["payload"] = (payload.json for payload in rows.value)
    return _table(run_id, table, plain, key=columns.of_labels(rows.key, rows.keys))


def events_table(run_id: str, batches: Sequence[Batch]) -> pa.Table:
    """Turn the control events and notes of `batches` into the table `events`."""
    notes = (entry for batch in batches for entry, head in batch.keyed if head.step is None)
    entries = sorted([*(entry for batch in batches for entry in batch.control_events), *notes])
    heads = [events.decode_head(entry.body) for entry in entries]
    plain: dict[str, Any] = {}
    plain |= {name: [getattr(e, name) for e in entries] for name in ("rank", "attempt", "seq")}
    plain |= {name: [getattr(head, name) for head in heads] for name in ("time", "type")}
    plain["payload"] = (events.body_to_json(entry.body) for entry in entries)
    steps = columns.of_values([head.step for head in heads], pa.int64())
    return _table(run_id, "events", plain, step=steps)


def of_types(rows: pa.Table, types: Collection[str]) -> pa.Table:
    """Select the rows of the table `events` that have one of these types."""
    is_wanted = np.array([kind in types for kind in rows["type"].to_pylist()], bool)
    return rows.filter(columns.of_numbers(is_wanted, pa.bool_()))


def entries_in(rows: pa.Table) -> Iterator[Entry]:
    """Turn rows of the tables `values` and `events` back into the events that they were made of."""
    for some in rows.to_batches(MIN_ROW_GROUP):
        fields = (some[name].to_pylist() for name in ("rank", "attempt", "seq", "payload"))
        for rank, attempt, seq, payload in zip(*fields, strict=True):
            yield Entry(rank, attempt, seq, events.encode(json.loads(payload)))


def add_calls(batch: Batch, rows: pa.Table) -> None:
    """Turn one log's rows of the table `metrics`, sorted by seq, back into calls of `batch`."""
    seq, time, step, value = (columns.as_numpy(rows[n]) for n in ("seq", "time", "step", "value"))
    labels = rows["key"].combine_chunks().dictionary_encode()
    keys, codes = labels.dictionary.to_pylist(), columns.as_numpy(labels.indices)
    starts = np.flatnonzero(np.diff(seq, prepend=-1))
    sizes, shapes = np.diff(starts, append=len(seq)), np.empty(len(starts), np.int64)
    for size in np.unique(sizes).tolist():
        own = sizes == size
        each = codes[starts[own, None] + np.arange(size)].view(f"V{codes.itemsize * size}")
        distinct, numbers = np.unique(each.ravel(), return_inverse=True)
        shapes[own] = numbers + len(batch.shapes)
        for shape in distinct.view(codes.dtype).reshape(-1, size).tolist():
            batch.shapes.append(tuple(keys[code] for code in shape))
    batch.calls.frombytes(
        np.column_stack([seq[starts], time[starts], step[starts], shapes]).tobytes()
    )
    batch.values += value.astype("<f8", copy=False).tobytes()


def encode(table: pa.Table, metadata: dict[str, str] | None = None) -> memoryview:
    """Return the bytes of a Parquet file that holds the table."""
    sink = pa.BufferOutputStream()
    names = table.column_names
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=[n for n in names if n not in _ENCODINGS and n != "payload"],
        column_encoding={name: _ENCODINGS[name] for name in names if name in _ENCODINGS},
        write_statistics=[name for name in bounded(table) if name != "payload"],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for some in cut_by_bytes(table, GROUP_BYTES):
            writer.write_table(some, min(max(len(table) // 16, MIN_ROW_GROUP), MAX_ROW_GROUP))
        # No later format has changed the parts.
        writer.add_key_value_metadata({"runstore.format": str(FIRST_FORMAT), **(metadata or {})})
    return memoryview(sink.getvalue()).cast("B")


def payload_bytes(table: pa.Table) -> int | None:
    """Return the size of a table's payloads, or None if it is a table of metrics."""
    has_payloads = "payload" in table.column_names
    return int(columns.sizes_of(table["payload"]).sum()) if has_payloads else None


def ends(table: pa.Table) -> tuple[tuple[int, int, int], ...]:
    """Return the rank, attempt and last seq of each log that has rows in a table."""
    rank, attempt, seq = (columns.as_numpy(table[name]) for name in ("rank", "attempt", "seq"))
    starts = np.flatnonzero(np.diff(rank, prepend=-1) | np.diff(attempt, prepend=-1))
    stretches = rank[starts], attempt[starts], np.maximum.reduceat(seq, starts)
    in_order = sorted(zip(*(column.tolist() for column in stretches), strict=True))
    return tuple({end[:2]: end for end in in_order}.values())


def cut_by_bytes(table: pa.Table, size: int) -> list[pa.Table]:
    """Cut a table after each row with which its payloads pass a multiple of `size` bytes."""
    if not payload_bytes(table):
        return [table]
    sizes = columns.sizes_of(table["payload"])
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // size, prepend=-1))
    return [table[start:stop] for start, stop in pairwise([*starts.tolist(), len(table)])]


def bounded(table: pa.Table) -> list[str]:
    """List the columns that may have statistics: engines would skip the rows of a NaN by them."""
    return [
        name
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not (column.type == pa.float64() and any(map(_may_hold_nan, column.chunks)))
    ]


def _may_hold_nan(floats: pa.Array) -> bool:
    return bool(np.isnan(columns.as_numpy(floats)).any())


def read_table(path: Path, table: Table) -> pa.Table:
    """Read a whole part, in the schema of its table."""
    labels = [field.name for field in SCHEMAS[table] if field.type == _LABEL]
    file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), read_dictionary=labels)
    return file.read(use_threads=False).cast(SCHEMAS[table])


def read_metadata(path: Path, key: str) -> bytes | None:
    """Read what `encode` was given under a key of its `metadata`."""
    value: bytes | None = (pq.read_metadata(path).metadata or {}).get(key.encode())
    return value


def groups_within(path: Path, bounds: Bounds) -> tuple[int, ...]:
    """List the row groups of a part that may have rows within the bounds, from its footer."""
    return _groups(pq.read_metadata(path), bounds)


def read_rows(
    path: Path,
    table: RecordTable,
    key: str | None = None,
    groups: Sequence[int] | None = None,
    payloads: PayloadReader | None = None,
) -> Rows:
    """Read a part's records in the file's order: all, those of one key, or some row groups.

    Their JSON is read only when it is asked for, through `payloads`.
    """
    with path.open("rb") as source:
        file = pq.ParquetFile(source, read_dictionary=["key"])
        if groups is None:
            groups = _groups(file.metadata, {} if key is None else {"key": (key.encode(),) * 2})
        names = [name for name in SCHEMAS[table].names if name not in ("run_id", "payload")]
        content = file.read_row_groups(groups, names, use_threads=False).unify_dictionaries()
    labels = content["key"].combine_chunks()
    stored = labels.dictionary.to_pylist()
    keys = sorted(stored)
    index = {label: i for i, label in enumerate(keys)}
    codes = np.array([index[label] for label in stored], np.int32)[columns.as_numpy(labels.indices)]
    if table == "metrics":
        value = columns.as_numpy(content["value"])
    else:
        read = (payloads or PayloadReader()).read
        places = ((g, row) for g in groups for row in range(file.metadata.row_group(g).num_rows))
        readers = (partial(read, path, group, row) for group, row in places)
        value = np.array(list(map(Payload, content["type"].to_pylist(), readers)), object)
    plain = {name: columns.as_numpy(content[name]) for name in _PLAIN}
    rows = Rows(keys=keys, key=codes, value=value, **plain)
    if len(rows) and not all(
        0 <= n.min() <= n.max() < MAX_PLACE for n in (rows.rank, rows.attempt)
    ):
        raise DamageError(f"{path} has a rank or attempt that no run has")
    return rows if key is None else rows.with_key(key)


def read_rank(
    path: Path,
    table: RecordTable,
    rank: int,
    key: str | None = None,
    groups: Sequence[int] | None = None,
    payloads: PayloadReader | None = None,
) -> Rows:
    """Like `read_rows`, for one rank. It holds the other ranks' rows of one row group at a time."""
    if groups is None:
        of_key = {} if key is None else {"key": (key.encode(),) * 2}
        groups = _groups(pq.read_metadata(path), {"rank": (rank, rank), **of_key})
    payloads = payloads or PayloadReader()
    each = (read_rows(path, table, key, [group], payloads) for group in groups)
    return concat([rows.take(rows.rank == rank) for rows in each], table)


def _groups(footer: pq.FileMetaData, bounds: Mapping[str, Sequence[Any]]) -> tuple[int, ...]:
    def may_hold(group: int, column: int, least: Any, most: Any) -> bool:
        own = footer.row_group(group).column(column).statistics
        return not (own and own.has_min_max) or (own.min_raw <= most and least <= own.max_raw)

    tests = [(footer.schema.names.index(name), *ends) for name, ends in bounds.items()]
    every = range(footer.num_row_groups)
    return tuple(group for group in every if all(may_hold(group, *test) for test in tests))


def _table(run_id: str, table: Table, plain: dict[str, Any], **arrays: pa.Array) -> pa.Table:
    schema = SCHEMAS[table]
    arrays["run_id"] = columns.of_labels(np.zeros(len(plain["seq"]), np.int32), [run_id])
    for name, values in plain.items():
        convert = columns.of_texts if name in ("type", "payload") else columns.of_numbers
        arrays[name] = convert(values, schema.field(name).type)
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)
