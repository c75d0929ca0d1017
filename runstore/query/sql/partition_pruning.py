"""Partition pruning: which views a query reads, and of which runs, so that no other is opened.

DuckDB would have to open every file to learn that it holds another run. A query that is not
understood here counts as reading everything.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runstore.query.cache.run_cache import RunIds, union

_Node = dict[str, Any]

# Table functions that read no view. Others, such as query_table, can name one in a string.
_HARMLESS = {"range", "generate_series", "unnest", "json_each", "json_tree", "glob"}
_HARMLESS |= {"read_csv", "read_json", "read_parquet"}


@dataclass(frozen=True)
class Scope:
    """The views that a query reads, each with the runs that it can reach."""

    views: dict[str, RunIds]
    catalog: bool = False  # it may see more of the database than those views


def scope_of(tree: str, params: Any, views: Collection[str]) -> Scope:
    """Work out a query's scope from `tree`, which is what json_serialize_sql makes of it."""
    everything = Scope(dict.fromkeys(views), catalog=True)
    try:
        nodes = list(_walk(parsed := json.loads(tree)))
    except RecursionError:
        return everything
    if parsed["error"] or len(parsed["statements"]) != 1:
        return everything
    if isinstance(params, list):
        params = {str(number): value for number, value in enumerate(params, start=1)}
    bounds: dict[int, RunIds] = {}
    for node in nodes:
        if node.get("type") == "SELECT_NODE" and "sample" not in node:
            for table, spellings in _filtered(node.get("from_table", {})):
                bounds[id(table)] = _bound(node.get("where_clause", {}), spellings, params or {})
    defined = {entry["key"].lower() for n in nodes for entry in n.get("cte_map", {}).get("map", ())}
    read: dict[str, RunIds] = {}
    empty: dict[str, RunIds] = dict.fromkeys(views, frozenset())
    for node in nodes:
        match node.get("type"):
            case "BASE_TABLE" if "schema_name" in node or "catalog_name" in node:
                return everything
            case "BASE_TABLE" if (name := node["table_name"].lower()) in views:
                read[name] = union(read.get(name, frozenset()), bounds.get(id(node)))
            case "BASE_TABLE" if node["table_name"].lower() not in defined:
                return Scope(empty | _widened(nodes, views), catalog=True)  # a file, or a typo
            case "SHOW_REF" if "query" not in node:
                special = node.get("show_type") == "SHOW_SPECIAL"
                return Scope(empty | _widened(nodes, views), True) if special else everything
            case "TABLE_FUNCTION" if node["function"].get("function_name") not in _HARMLESS:
                return everything
    return Scope(read)


def _widened(nodes: list[_Node], views: Collection[str]) -> dict[str, RunIds]:
    """Return every view that may be read, each with all runs."""
    if any(node.get("type") == "TABLE_FUNCTION" or "schema_name" in node for node in nodes):
        return dict.fromkeys(views)
    names = (node["table_name"].lower() for node in nodes if node.get("type") == "BASE_TABLE")
    return dict.fromkeys(name for name in names if name in views)


def _walk(value: Any) -> Iterator[_Node]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            if isinstance(inner, dict | list):
                yield from _walk(inner)


def _filtered(source: _Node) -> Iterator[tuple[_Node, list[list[str]]]]:
    """Yield the tables that a WHERE filters, each with the ways to name its run_id.

    Once USING has merged that column, a bare run_id is the merged one, and no other table's.
    """
    joins = [node for node in _walk(source) if node.get("type") == "JOIN"]
    using = [join for join in joins if "run_id" in map(str.lower, join.get("using_columns", ()))]
    merged = {id(join[side]) for join in using for side in ("left", "right")}
    any_merged = using or any(join.get("ref_type") == "NATURAL" for join in joins)
    for table in _joined(source):
        bare = [["run_id"]] if id(table) in merged or not any_merged else []
        yield table, [*bare, [(table.get("alias") or table["table_name"]).lower(), "run_id"]]


def _joined(source: _Node) -> Iterator[_Node]:
    """Yield the tables whose rows reach the WHERE unchanged, whatever the others hold."""
    if "sample" in source or "column_name_alias" in source:
        return
    if source.get("type") == "BASE_TABLE":
        yield source
    elif source.get("type") == "JOIN" and "alias" not in source:
        kind = source.get("join_type")
        if source.get("ref_type") in ("REGULAR", "CROSS", "NATURAL"):
            if kind in ("INNER", "LEFT", "SEMI", "ANTI"):
                yield from _joined(source["left"])
            if kind == "INNER":
                yield from _joined(source["right"])


def _bound(test: _Node, spellings: list[list[str]], params: Mapping[str, Any]) -> RunIds:
    """Return the only runs that can pass a WHERE's `test`."""
    match test.get("type"):
        case "CONJUNCTION_AND":
            each = (_bound(child, spellings, params) for child in test["children"])
            return next((runs for runs in each if runs is not None), None)
        case "COMPARE_EQUAL":
            column, *values = sorted(
                (test["left"], test["right"]), key=lambda operand: operand["type"] != "COLUMN_REF"
            )
        case "COMPARE_IN":
            column, *values = test["children"]
        case _:
            return None
    if [name.lower() for name in column.get("column_names", ())] not in spellings:
        return None
    texts = [_text_of(value, params) for value in values]
    return frozenset(texts) if all(isinstance(text, str) for text in texts) else None


def _text_of(value: _Node, params: Mapping[str, Any]) -> Any:
    if value["type"] == "VALUE_PARAMETER":
        return params.get(value["identifier"]) if isinstance(params, Mapping) else None
    literal = value.get("literal", {})
    return literal.get("text", "") if literal.get("kind") == "STRING" else None
