"""The view `metrics` as a CSV, Parquet or JSON lines file, a batch of rows at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from runstore.errors import StorageError
from runstore.query.analysis import selection
from runstore.values import output_files, spreadsheet

BATCH_ROWS = 122_880
SORT_MEMORY = 512  # MB, beyond which DuckDB sorts through temporary files
SORT_THREADS = 4  # each needs a share of that memory

_TIME = pl.col("time").dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ")
# What a spreadsheet would evaluate, and the guard itself, so that it can be taken off again.
_FORMULA = r"^(\s*[=+\-@]|[\t\r\n'])"


def write(
    connection: Any, path: Path, kind: str, run_ids: list[str] | None, keys: list[str] | None
) -> int:
    """Write the file, which appears whole or not at all, and return the number of rows."""
    test, params = selection.where(run_id=run_ids, key=keys)
    query = f"from metrics where {test} order by run_id, key, rank, step, attempt, seq"
    rows = 0

    def batches() -> Iterator[pa.Table]:
        nonlocal rows
        reader = connection.sql(query, params=params).to_arrow_reader(BATCH_ROWS)
        yield reader.schema.empty_table()  # so that a file with no rows has its columns
        for batch in reader:
            rows += len(batch)
            yield pa.Table.from_batches([batch])

    try:
        connection.execute(f"set memory_limit = '{SORT_MEMORY}MB'")
        connection.execute(f"set threads = {min(pa.cpu_count(), SORT_THREADS)}")
        output_files.write(path, WRITERS[kind](batches()))
    except duckdb.Error as error:
        raise StorageError(f"cannot export to {path}: {error}") from None
    return rows


def _csv(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    run_id, key = (pl.col(name).str.replace(_FORMULA, "'${1}") for name in ("run_id", "key"))
    quoted = pl.format('"{}"', key.str.replace_all('"', '""', literal=True))
    field = pl.when(key.str.contains(spreadsheet.NEEDS_QUOTES.pattern)).then(quoted).otherwise(key)
    for number, batch in enumerate(batches):
        frame = pl.DataFrame(batch).with_columns(run_id, _TIME, key=field)
        yield frame.write_csv(include_header=not number, quote_style="never").encode()


def _jsonl(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    # The value is spliced in, because Polars would write NaN and the infinities as null.
    names = {"NaN": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
    line = pl.concat_str(
        pl.struct("run_id", "key", "step").struct.json_encode().str.strip_suffix("}"),
        pl.lit(',"value":'),
        pl.col("value").cast(pl.String).replace(names),
        pl.lit(","),
        pl.struct(_TIME, "rank", "attempt", "seq").struct.json_encode().str.strip_prefix("{"),
        pl.lit("\n"),
    )
    for batch in filter(len, batches):
        yield pl.DataFrame(batch).select(line.str.join()).item().encode()


def _parquet(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    sink, rest = io.BytesIO(), iter(batches)
    schema = next(rest).schema
    bounded = [name for name in schema.names if name != "value"]  # statistics would hide NaN
    with pq.ParquetWriter(sink, schema, compression="zstd", write_statistics=bounded) as writer:
        for batch in rest:
            writer.write_table(batch)
            yield sink.getvalue()
            sink.seek(0)  # the writer counts its own offsets
            sink.truncate()
    yield sink.getvalue()


WRITERS: dict[str, Callable[[Iterable[pa.Table]], Iterator[bytes]]] = {
    "csv": _csv,
    "parquet": _parquet,
    "jsonl": _jsonl,
}
