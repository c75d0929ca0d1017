"""Ordering a view's rows that share a key and a step, by the rule in `history.format.order`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from runstore.history.format import order
from runstore.history.format.rows import Ints
from runstore.query.analysis.selection import Views, where

PLACE_COLUMNS = "if(attached, attempt, 0) as stream, attempt, seq, epoch_us(time) as logged_at"


def joined_to_attempts(rows: str, run_ids: Iterable[str]) -> tuple[str, list[Any]]:
    """Return a FROM clause, and its last parameters, from which `PLACE_COLUMNS` can be selected."""
    test, params = where(run_id=sorted(set(run_ids)))
    attempts = f"select run_id, rank, attempt, attached from attempts where {test}"
    return f"({rows}) left join ({attempts}) using (run_id, rank, attempt)", params


def places_in(columns: Mapping[str, Ints]) -> order.Places:
    """Pick out the fetched `PLACE_COLUMNS`."""
    return order.Places(*(columns[name] for name in ("stream", "attempt", "seq", "logged_at")))


def latest(store: Views, rows: str, params: Sequence[Any], value: str = "value") -> pl.DataFrame:
    """Return `run_id, key, step, value` of the latest record at each step, of the lowest rank.

    `rows` is a query for records of a view, and `value` an expression of its columns.
    """
    series = "run_id, key, step"
    query = f"select {series}, any_value({value}) as value, count(*) n from ({rows}) group by all"
    steps = store.sql(query, params)
    if not (repeating := steps.filter(pl.col("n") > 1)["run_id"].unique().to_list()):
        return steps.drop("n")  # as is usual, and then the order need not be fetched
    source, more = joined_to_attempts(rows, repeating)
    query = f"""
        select {series}, {value} as value, {PLACE_COLUMNS},
            dense_rank() over (order by {series}) as number
        from {source} qualify rank = min(rank) over (partition by {series})
    """
    every = store.sql(query, [*params, *more])
    columns = {c.name: c.to_numpy() for c in every.select(pl.selectors.integer()).iter_columns()}
    chosen = order.latest(places_in(columns), by=[columns["number"]])
    return every.select("run_id", "key", "step", "value")[chosen]
