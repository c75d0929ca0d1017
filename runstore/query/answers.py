"""DuckDB's results as Polars frames."""

import polars as pl
import pyarrow as pa

from runstore.errors import QueryError

_MICROSECONDS_A_DAY = 86_400_000_000


def frame_of(table: pa.Table) -> pl.DataFrame:
    columns = [_without_intervals(column) for column in table.columns]
    for name, column in zip(table.column_names, columns, strict=True):
        if not _fits_polars(column.type):
            raise QueryError(f"Polars has no type for the column {name!r}: cast it to text")
    return pl.DataFrame(pa.Table.from_arrays(columns, names=_distinct(table.column_names)))


def _without_intervals(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Polars has no intervals, and `ended_at - started_at` is one. A month counts as 30 days."""
    if column.type != pa.month_day_nano_interval():
        return column
    spans = [
        span and (span.months * 30 + span.days) * _MICROSECONDS_A_DAY + span.nanoseconds // 1000
        for span in column.to_pylist()
    ]
    return pa.array(spans, pa.duration("us"))


def _fits_polars(kind: pa.DataType) -> bool:
    if pa.types.is_union(kind) or pa.types.is_interval(kind):
        return False
    return all(_fits_polars(kind.field(i).type) for i in range(kind.num_fields))


def _distinct(names: list[str]) -> list[str]:
    """Polars refuses two columns of one name, which `select *` over a join gives."""
    result: dict[str, None] = {}
    for name in names:
        candidate, copies = name, 0
        while candidate in result:
            copies += 1
            candidate = f"{name}_{copies}"
        result[candidate] = None
    return list(result)
