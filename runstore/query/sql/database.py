"""Running SQL in DuckDB, and turning its results into Polars frames.

Each query gets only the views that it names, over only the runs that it can reach.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.resources import files
from itertools import chain, count
from typing import Any, cast

import duckdb
import polars as pl
import pyarrow as pa

from runstore.errors import QueryError, check_type
from runstore.query.cache.run_cache import RunCache, RunIds, union
from runstore.query.cache.sources import Sources
from runstore.query.sql.connections import Connection, new_database
from runstore.query.sql.partition_pruning import Scope, scope_of
from runstore.values.scalars import as_text, item_of

Register = Callable[[str, pa.Table], str]  # gives DuckDB a table, and returns its SQL

_JSON_HINT = "\nText in a JSON column is read with ->>, as in (config ->> '$.name') = 'adam'."
_RETRIES = 3
_MICROSECONDS_A_DAY = 86_400_000_000
_SINGLE_VALUES = (str, bytes, bytearray, memoryview)  # though they are sequences
_RAW = re.compile(r"\braw\.(\w+)")

# The SELECT of each view. It reads `raw.NAME`, which is a summary view or a Parquet table.
VIEWS: dict[str, str] = dict(
    re.findall(
        r"^create view (\w+) as\s(.*?);$",
        files(__package__).joinpath("views.sql").read_text(),
        re.I | re.M | re.S,
    )
)


class Database:
    """Runs SQL over the views of one store. Threads may share it."""

    def __init__(self, run_cache: RunCache) -> None:
        self.run_cache = run_cache
        self._tree = lru_cache(256)(self._parse)
        self._database_of = lru_cache(1)(lambda pid: new_database())

    def sql(self, query: str, params: Any = None) -> pl.DataFrame:
        """Run a query, with `params` for its placeholders, and return the result in one chunk."""
        return self.sql_in_chunks(query, params).rechunk()

    def sql_in_chunks(self, query: str, params: Any = None) -> pl.DataFrame:
        """Like `sql`, but it leaves the result in DuckDB's chunks, which saves a copy."""
        check_type(query, str, "a query is text")
        if as_text(query) != query:
            raise QueryError("the query is not valid UTF-8")
        params = _plain(params)
        check_type(params, list | dict | None, "params must be a list or a dict")
        with _query_errors():
            scope = scope_of(self._tree(query), params, VIEWS)
            for _ in range(0 if scope.catalog else _RETRIES):
                with suppress(duckdb.IOException):  # as when gc purges a run in mid-query
                    return self._run(query, params, scope)
            return self._run(query, params, scope)

    def connect(self) -> Connection:
        """Return a connection of the caller's own, with every view as it is now."""
        with _query_errors():
            return self._copy_of(Scope(dict.fromkeys(VIEWS)))

    def connect_for(self, query: str) -> Connection:
        """Like `connect`, but the views may lack what `query` does not read. It is not run."""
        with _query_errors():
            with self._shared.cursor() as cursor:
                scope = scope_of(_tree_of(cursor, query), None, VIEWS)
            empty: dict[str, RunIds] = dict.fromkeys(VIEWS, frozenset())
            return self._copy_of(Scope(empty | scope.views))

    @property
    def _shared(self) -> Connection:
        return self._database_of(os.getpid())  # a forked child would wait for its parent's threads

    def _run(self, query: str, params: Any, scope: Scope) -> pl.DataFrame:
        # Anything but a plain SELECT gets a database of its own, so it cannot harm the next query.
        with self._copy_of(scope) if scope.catalog else self._cursor(scope) as connection:
            # Or else a misspelt table would be looked for among this function's variables.
            connection.execute("set python_enable_replacements = false")
            relation = connection.sql(query, params=params)
            return pl.DataFrame() if relation is None else _frame_of(relation.to_arrow_table())

    def _parse(self, query: str) -> str:
        with self._shared.cursor() as cursor:
            if not cursor.extract_statements(query):
                raise QueryError("the query is empty")
            return _tree_of(cursor, query)

    def _cursor(self, scope: Scope) -> Connection:
        """Return a cursor of the shared database, with temporary views that copy nothing."""
        cursor = self._shared.cursor()

        def register(name: str, table: pa.Table) -> str:
            cursor.register(f"_{name}", _Stream(table))
            return f"_{name}"

        selects = self._selects(scope, register)
        for view in scope.views:
            select = _RAW.sub(lambda match: f"({selects[match[1]]})", definition(view, selects))
            cursor.execute(f"create temp view {view} as {select}")
        return cursor

    def _copy_of(self, scope: Scope) -> Connection:
        """Return a new database, into which the tables that are in memory are copied."""
        connection = new_database()
        connection.execute("create schema raw")

        def copy(name: str, table: pa.Table) -> str:
            # A registered table would not be seen by the connection's cursors.
            connection.register("incoming", _Stream(table))
            connection.execute(f"create table raw._{name} as from incoming")
            connection.unregister("incoming")
            return f"raw._{name}"

        for name, select in (selects := self._selects(scope, copy)).items():
            connection.execute(f'create view raw."{name}" as {select}')
        for view in scope.views:
            connection.execute(f"create view {view} as {definition(view, selects)}")
        return connection

    def _selects(self, scope: Scope, register: Register) -> dict[str, str]:
        """Return the SELECT behind each `raw.NAME` that the scope needs."""
        wanted: dict[str, RunIds] = {}
        for view, runs in scope.views.items():
            for name in raw_names([view]):
                wanted[name] = union(wanted.get(name, frozenset()), runs)
        return selects_of(self.run_cache.gather(wanted), register)


def raw_names(views: Iterable[str]) -> set[str]:
    """Return each NAME of a `raw.NAME` that these views read."""
    return {name for view in views for name in _RAW.findall(VIEWS[view])}


def selects_of(gathered: Mapping[str, Sources | pa.Table], register: Register) -> dict[str, str]:
    """Return the SELECT that each `raw.NAME` stands for. Tables in memory go to `register`.

    A table with corrected keys shows them as corrected, and `logged_NAME` has the originals.
    """
    selects = {}
    for name, sources in sorted(gathered.items()):
        selects[name] = plain = _select_of(name, sources, register)
        if isinstance(sources, Sources) and sources.corrected:
            rows = f"({_select_of(f'corrected_{name}', sources.corrected, register)}) r"
            names = f"{register(f'keys_of_{name}', sources.names())} n using (run_id, key)"
            # Two joins, since a filter on the key can pass through each, and skip row groups.
            selects[name] = (
                f"{plain} union all select r.* from {rows} anti join {names} "
                f"union all select r.* replace (shown as key) from {rows} join {names} "
                "where shown is not null"
            )
            selects[f"logged_{name}"] = f"{plain} union all from {rows}"
    return selects


def definition(view: str, selects: Mapping[str, str]) -> str:
    """Return the SELECT of a view, given those of `raw`. Only `events` has the original keys."""

    def as_logged(match: re.Match[str]) -> str:
        return f"raw.logged_{match[1]}" if f"logged_{match[1]}" in selects else match[0]

    return _RAW.sub(as_logged, VIEWS[view]) if view == "events" else VIEWS[view]


def _select_of(name: str, sources: Sources | pa.Table, register: Register) -> str:
    if not isinstance(sources, Sources):
        typed = "* replace (config::json as config)" if "config" in sources.column_names else "*"
        return f"select {typed} from {register(name, sources)}"
    selects = []
    if sources.fresh or not (sources.files or sources.packs or sources.with_deletions):
        fresh = sources.logged()
        labels = (f"{c}::varchar as {c}" for c in ("run_id", "key") if c in fresh.column_names)
        selects.append(f"select * replace ({', '.join(labels)}) from {register(name, fresh)}")
    if whole := [*sources.files, *(path for path, out in sources.packs.items() if not out)]:
        selects.append(f"select * from {scan_of(whole)}")
    for path, left_out in sources.packs.items():
        if left_out:
            test = f"run_id not in ({_literals(left_out)})"
            selects.append(f"select * from {scan_of([path])} where {test}")
    if paths := sources.with_deletions:
        selects.append(
            f"select p.* replace (p.live and s.number is null as live) from {scan_of(paths)} p "
            f"left join {register(f'superseded_{name}', sources.superseded())} s "
            "on s.part = p.file_index and s.number = p.file_row_number"
        )
    return " union all ".join(selects)


def scan_of(paths: Iterable[str]) -> str:
    """Return the SQL that reads these Parquet files. No path is taken for a pattern."""
    literal = re.sub(r"[*?[]", r"[\g<0>]", "\0".join(paths)).split("\0")
    return f"read_parquet([{_literals(literal)}], hive_partitioning = false)"


def _literals(texts: Iterable[str]) -> str:
    return ", ".join("'" + text.replace("'", "''") + "'" for text in texts)


class _Stream:
    """Wraps a PyArrow table. If DuckDB saw the table itself, it would load pandas and more."""

    def __init__(self, table: pa.Table) -> None:
        self.__arrow_c_stream__ = table.__arrow_c_stream__
        self.__arrow_c_schema__ = table.schema.__arrow_c_schema__


def _tree_of(connection: Connection, query: str) -> str:
    as_tree = "select json_serialize_sql(?, skip_null := true, skip_empty := true)"
    return str(connection.execute(as_tree, [query]).fetchall()[0][0])


@contextmanager
def _query_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        hint = _JSON_HINT if "Malformed JSON" in str(error) else ""
        raise QueryError(f"{error}{hint}") from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # which is what DuckDB makes of Ctrl-C
            raise KeyboardInterrupt from None
        raise


def _plain(params: Any) -> Any:
    """Return parameters in Python's types, because DuckDB refuses NumPy's scalars."""
    if isinstance(params, Mapping):
        return {name: _plain(value) for name, value in params.items()}
    if isinstance(params, pl.Series):
        return params.to_list()
    is_array = getattr(params, "ndim", 0) and hasattr(params, "tolist")
    if is_array or (isinstance(params, Sequence) and not isinstance(params, _SINGLE_VALUES)):
        return [_plain(value) for value in params]
    return item_of(params)


def _frame_of(table: pa.Table) -> pl.DataFrame:
    columns = [_without_intervals(column) for column in table.columns]
    for name, column in zip(table.column_names, columns, strict=True):
        if not _fits_polars(column.type):
            raise QueryError(f"Polars has no type for the column {name!r}: cast it to text")
    renamed = pa.Table.from_arrays(columns, names=_distinct(table.column_names))
    return cast(pl.DataFrame, pl.from_arrow(renamed, rechunk=False))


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
    """Number repeated names, as `select *` over a join gives, because Polars refuses them."""
    result: dict[str, None] = {}
    for name in names:
        candidates = chain([name], (f"{name}_{number}" for number in count(1)))
        result[next(free for free in candidates if free not in result)] = None
    return list(result)
