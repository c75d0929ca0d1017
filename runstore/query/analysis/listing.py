"""The runs frame with the columns and the order that a user asks for."""

import polars as pl

from runstore.errors import check_known, not_found
from runstore.query.analysis.selection import STATS, Views, metric_keys


def arranged(
    store: Views, runs: pl.DataFrame, names: list[str], sort: str | None, reverse: bool
) -> pl.DataFrame:
    """Return the columns `names` of some runs, sorted by the column `sort`.

    A name is a column of `runs`, a metric for its last value, or KEY:last, :min or :max.
    """
    table = pl.DataFrame({name: _column(store, runs, name) for name in names})
    if sort is None:
        return table.reverse() if reverse else table
    return ordered(table, table[sort] if sort in names else _column(store, runs, sort), reverse)


def ordered(table: pl.DataFrame, by: pl.Series, reverse: bool) -> pl.DataFrame:
    """Sort a table by a series. NaN and nulls come last in either direction."""
    values = pl.DataFrame({"by": by.fill_nan(None) if by.dtype.is_float() else by}).with_row_index()
    order = values.sort("by", descending=reverse, nulls_last=True, maintain_order=True)
    return table[order["index"]]


def check_logged(store: Views, keys: list[str]) -> None:
    """Raise `NotFoundError` for a key that is no metric of any run."""
    check_known("no run has a metric", keys, metric_keys(store))


def _column(store: Views, runs: pl.DataFrame, name: str) -> pl.Series:
    for own in (name, {"group": "run_group"}.get(name)):
        if own in runs.columns:
            return runs[str(own)]
    known = metric_keys(store)
    key, _, stat = (name, "", "last") if name in known else name.rpartition(":")
    if key not in known or stat not in STATS:
        choices = [*runs.columns, *known, *(f"{key}:{stat}" for key in known for stat in STATS)]
        raise not_found(f"there is no column, config entry or metric {name!r}", name, choices)
    values = store.sql(f"select run_id, {stat} from summary where key = ?", [key])
    return runs.select("run_id").join(values, "run_id", "left", maintain_order="left")[stat]
