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


def check_logged(store: Views, keys: list[str], *, with_stats: bool = False) -> None:
    """Raise `NotFoundError` for a key that is no metric of any run."""
    known = metric_keys(store)
    keys = [key_and_stat(key, known, "last")[0] for key in keys] if with_stats else keys
    check_known("no run has a metric", keys, known)


def key_and_stat(name: str, known: set[str], default: str) -> tuple[str, str]:
    """Split KEY:last, KEY:min or KEY:max, unless a `known` metric has that very name."""
    key, colon, stat = name.rpartition(":")
    return (key, stat) if colon and stat in STATS and name not in known else (name, default)


def results(store: Views, runs: pl.DataFrame, key: str, stat: str) -> pl.Series:
    """Return each run's last, least or greatest value of a metric, or null if it has none."""
    values = store.sql(f"select run_id, {stat} from summary where key = ?", [key])
    return runs.select("run_id").join(values, "run_id", "left", maintain_order="left")[stat]


def _column(store: Views, runs: pl.DataFrame, name: str) -> pl.Series:
    for own in (name, {"group": "run_group"}.get(name)):
        if own in runs.columns:
            return runs[str(own)]
    known = metric_keys(store)
    key, stat = key_and_stat(name, known, "last")
    if key not in known:
        choices = [*runs.columns, *known, *(f"{key}:{stat}" for key in known for stat in STATS)]
        raise not_found(f"there is no column, config entry or metric {name!r}", name, choices)
    return results(store, runs, key, stat)
