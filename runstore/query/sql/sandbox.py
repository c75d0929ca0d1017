"""Running a query from someone who may read the views and nothing else.

There are two defences: the parsed statement is checked, and the connection is locked down.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb
import polars as pl

from runstore.errors import QueryError, suggestion

MAX_ROWS = 1000
MAX_SECONDS = 10.0
MAX_CELL = 2000  # characters
_MEMORY = "1GB"
_BATCH = 10_000  # rows

_QUERIES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE"}
_TABLE_FUNCTIONS = {"generate_series", "json_each", "json_tree", "range", "unnest"}
# These read the engine's settings or catalog, bind SQL of their own, sleep or write.
_REFUSED_FUNCTIONS = {
    *("current_setting", "format_type", "get_block_size", "getenv", "getvariable"),
    *("json_serialize_plan", "nextval", "pg_get_constraintdef", "pg_get_viewdef", "pg_sleep"),
    *("setval", "sleep_ms", "write_log"),
}
_TEXT = re.compile(r"(?:'[^']*')+")
_ONE_SELECT = "only one SELECT can be run here, and a PIVOT must list its values with IN"


@dataclass(frozen=True)
class Answer:
    """The result of a sandboxed query, cut to a size that a page can show."""

    columns: list[str]
    types: list[str]
    rows: list[tuple[str | None, ...]]  # as text, each cut at MAX_CELL
    more: bool  # whether rows were left out


def ask(connection: duckdb.DuckDBPyConnection, query: str) -> Answer:
    """Run `query` on a connection of a store, and lock that connection down for good."""
    with _running(connection, query) as relation:
        return _fetch(relation)


def whole(connection: duckdb.DuckDBPyConnection, query: str) -> Iterator[pl.DataFrame]:
    """Like `ask`, but yield every row in batches, with whole cells of text."""
    with _running(connection, query) as relation:
        names: list[str] = []
        for name in relation.columns:
            names.append(f"{name}:{len(names) + 1}" if name in names else name)
        texts = relation.project(", ".join(f"#{n + 1}::varchar" for n in range(len(names))))
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))  # in case there is no row
        for batch in texts.to_arrow_reader(_BATCH):
            yield pl.DataFrame(dict(zip(names, map(pl.Series, batch.columns), strict=True)))


@contextmanager
def _running(
    connection: duckdb.DuckDBPyConnection, query: str
) -> Iterator[duckdb.DuckDBPyRelation]:
    try:
        lock_down(connection)
        check(connection, query)
        yield connection.sql(_without_semicolons(query))
    except duckdb.InterruptException:
        raise QueryError(f"the query was stopped after {MAX_SECONDS:g} seconds") from None
    except duckdb.OutOfMemoryException:
        raise QueryError(f"the query needs more than {_MEMORY} of memory") from None
    except duckdb.Error as error:
        raise QueryError(str(error)) from None


def lock_down(connection: duckdb.DuckDBPyConnection) -> None:
    """Limit a connection's time and memory, and let it open only the files of its views."""
    connection.execute(f"""
        set python_enable_replacements = false;
        set autoload_known_extensions = false;
        set memory_limit = '{_MEMORY}';
        set max_execution_time = {round(MAX_SECONDS * 1000)};
        set temp_directory = '';
        set allowed_paths = [{", ".join(_files_in_views(connection))}];
        set enable_external_access = false;
        set lock_configuration = true;
    """)


def _files_in_views(connection: duckdb.DuckDBPyConnection) -> set[str]:
    """Return those paths as SQL. One with any of *?[ is needed escaped and plain."""
    views = connection.sql("select sql from duckdb_views() where not internal").fetchall()
    texts = (text for (sql,) in views for text in _TEXT.findall(sql))
    patterns = {text for text in texts if os.path.isabs(text[1:-1])}
    return patterns | {re.sub(r"\[([*?[])]", r"\1", pattern) for pattern in patterns}


def _without_semicolons(query: str) -> str:
    """Blank them out, since the query will be put in brackets. Offsets count bytes."""
    text = bytearray(query.encode())
    for start, _ in duckdb.tokenize(query):
        if text[start : start + 1] == b";":
            text[start] = ord(" ")
    return text.decode()


def _fetch(relation: duckdb.DuckDBPyRelation) -> Answer:
    cells = [f"left(#{number + 1}::varchar, {MAX_CELL})" for number in range(len(relation.types))]
    rows = relation.limit(MAX_ROWS + 1).project(", ".join(cells)).fetchall()
    types = list(map(str, relation.types))
    return Answer(relation.columns, types, rows[:MAX_ROWS], len(rows) > MAX_ROWS)


def check(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    """Raise `QueryError` unless `query` is one SELECT that reads nothing but the views."""
    if "\0" in query:
        raise QueryError("the query holds a NUL character")
    views = frozenset(name for (name,) in connection.sql("show tables").fetchall())
    ((tree,),) = connection.sql("select json_serialize_sql(?)", params=[query]).fetchall()
    try:
        parsed = json.loads(tree)
        if parsed["error"]:
            is_syntax = parsed["error_type"] == "parser"
            raise QueryError(_with_position(parsed, query) if is_syntax else _ONE_SELECT)
        if len(parsed["statements"]) != 1:
            raise QueryError(_ONE_SELECT if parsed["statements"] else "the query is empty")
        _walk(parsed["statements"], views)
    except RecursionError:
        raise QueryError("the query nests too deep") from None


def _with_position(error: dict[str, Any], query: str) -> str:
    """Return a syntax error's message, with its line and column where the parser gives them."""
    if "position" not in error:
        return str(error["error_message"])
    lines = query.encode()[: int(error["position"])].decode(errors="ignore").split("\n")
    return f"{error['error_message']} (line {len(lines)}, column {len(lines[-1]) + 1})"


def _walk(node: Any, tables: frozenset[str]) -> None:
    """Check a parse tree. A name not in `tables` would be looked for as a file or in a catalog."""
    if isinstance(node, list):
        for item in node:
            _walk(item, tables)
    elif isinstance(node, dict):
        _check_node(node, tables)
        for common in node.get("cte_map", {}).get("map", []):
            _walk(common["value"], tables)
            tables |= {_folded(common["key"])}
        for field, child in node.items():
            if field == "right" and node.get("type") == "RECURSIVE_CTE_NODE":
                _walk(child, tables | {_folded(node["cte_name"])})
            elif field != "cte_map":
                _walk(child, tables)


def _check_node(node: dict[str, Any], tables: frozenset[str]) -> None:
    kind = node.get("type")
    if "cte_map" in node and kind not in _QUERIES:  # as in WITH x AS (INSERT ...)
        raise QueryError(_ONE_SELECT)
    if (name := _folded(node.get("function_name", ""))) in _REFUSED_FUNCTIONS:
        raise QueryError(f"the function {name} cannot be used here")
    if kind == "BASE_TABLE":
        name = ".".join(node["qualified_name"]["path"])
        if name != node["table_name"] or _folded(name) not in tables:
            hint = suggestion(name, tables)
            raise QueryError(f"only the views can be read here, not {name!r}{hint}")
    elif kind == "TABLE_FUNCTION":
        if (name := _folded(node["function"].get("function_name", ""))) not in _TABLE_FUNCTIONS:
            raise QueryError(f"only the views can be read here, not {name}()")
    elif kind == "SHOW_REF" and not node.get("query") and node["table_name"] != '"tables"':
        raise QueryError("only SHOW TABLES, and DESCRIBE of a view, can be run here")


def _folded(name: str) -> str:
    """DuckDB ignores the case of ASCII letters alone."""
    return name.encode().lower().decode()
