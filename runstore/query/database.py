"""A DuckDB database in memory with the views over some runs, and running queries on it."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa

from runstore.errors import QueryError, UnsupportedError, type_name
from runstore.history import parquet
from runstore.history.commit import Table
from runstore.query import overview
from runstore.query.survey import Surveyed
from runstore.values.scalars import as_text, item_of

Connection = duckdb.DuckDBPyConnection

_JSON_HINT = "\nText in a JSON column is read with ->>, as in (config ->> '$.name') = 'adam'."
_MICROSECONDS_A_DAY = 86_400_000_000


def connect(runs: Sequence[Surveyed]) -> Connection:
    spill = Path(tempfile.gettempdir(), f"runstore-{os.urandom(8).hex()}")
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": str(spill)}
    )
    connection.execute("set global TimeZone = 'UTC'; create schema raw")
    for name in overview.VIEWS:
        table = overview.table_of(name, [row for run in runs for row in run.overview[name]])
        typed = "* replace (config::json as config)" if "config" in table.column_names else "*"
        _copy_in(connection, name, table, typed)
    for stored in parquet.SCHEMAS:
        _create_union(connection, stored, runs)
    connection.execute(files(__package__).joinpath("views.sql").read_text())
    return connection


def only_reads(connection: Connection, query: str) -> bool:
    if not isinstance(query, str):
        raise UnsupportedError(f"a query is text, not {type_name(query)}")
    if as_text(query) != query:
        raise QueryError("the query is not valid UTF-8")
    with _query_errors(), connection.cursor() as cursor:
        statements = cursor.extract_statements(query)
    if not statements:
        raise QueryError("the query is empty")
    return all(statement.type == duckdb.StatementType.SELECT for statement in statements)


def execute(connection: Connection, query: str, params: Any = None) -> pl.DataFrame:
    with _query_errors(), connection.cursor() as cursor:
        # Or else a misspelt table would be looked for among this function's variables.
        cursor.execute("set python_enable_replacements = false")
        relation = cursor.sql(query, params=_plain(params))
        if relation is None:
            return pl.DataFrame()
        table = relation.to_arrow_table()
    columns = [_without_intervals(column) for column in table.columns]
    for name, column in zip(table.column_names, columns, strict=True):
        if not _fits_polars(column.type):
            raise QueryError(f"Polars has no type for the column {name!r}: cast it to text")
    return pl.DataFrame(pa.table(columns, names=_distinct(table.column_names)))


@contextmanager
def _query_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        hint = _JSON_HINT if "Malformed JSON" in str(error) else ""
        raise QueryError(f"{error}{hint}") from None


def _plain(params: Any) -> Any:
    """DuckDB refuses NumPy's scalars, which is what frames and arrays hand out."""
    if isinstance(params, Mapping):
        return {name: _plain(value) for name, value in params.items()}
    if isinstance(params, list | tuple):
        return [_plain(value) for value in params]
    return params.to_list() if isinstance(params, pl.Series) else item_of(params)


def _copy_in(connection: Connection, name: str, table: pa.Table, select: str = "*") -> None:
    # A copy, because a registered Arrow table is not seen by the connection's cursors.
    connection.register("incoming", table)
    connection.execute(f"create table raw.{name} as select {select} from incoming")
    connection.unregister("incoming")


def _create_union(connection: Connection, table: Table, runs: Sequence[Surveyed]) -> None:
    """Make `raw.<table>` from the rows in the logs and those in Parquet."""
    schema = parquet.SCHEMAS[table]
    pieces = [run.fresh[table] for run in runs if table in run.fresh]
    labels = [name for name in ("run_id", "key") if name in schema.names]
    as_text = f"* replace ({', '.join(f'{name}::varchar as {name}' for name in labels)})"
    _copy_in(
        connection, f"fresh_{table}", pa.concat_tables(pieces or [schema.empty_table()]), as_text
    )
    selects = [f"select * from raw.fresh_{table}"]

    parts = {path: rows for run in runs for path, rows in run.parts[table].items()}
    if settled := [path for path, rows in parts.items() if rows is None]:
        selects.append(f"select * from {_scan(settled)}")
    if revised := {path: rows for path, rows in parts.items() if rows is not None}:
        counts = [len(rows) for rows in revised.values()]
        superseded = {
            "part": np.repeat(np.arange(len(revised)), counts),
            "number": np.concatenate(list(revised.values())),
        }
        _copy_in(connection, f"superseded_{table}", pa.table(superseded))
        selects.append(
            f"select p.* replace (p.live and s.number is null as live) from {_scan(revised)} p "
            f"left join raw.superseded_{table} s "
            "on s.part = p.file_index and s.number = p.file_row_number"
        )
    connection.execute(f'create view raw."{table}" as {" union all ".join(selects)}')


def _scan(paths: Iterable[Path]) -> str:
    literal = (re.sub(r"[*?[]", r"[\g<0>]", str(path)).replace("'", "''") for path in paths)
    quoted = ", ".join(f"'{path}'" for path in literal)
    return f"read_parquet([{quoted}], hive_partitioning = false)"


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
