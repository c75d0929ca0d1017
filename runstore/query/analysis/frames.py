"""The tables behind `Store.runs`, `best` and `metrics`, with a typed column per config entry."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any, Literal, cast

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from runstore.errors import InvalidError, warn
from runstore.history.format import columns
from runstore.query.analysis import repeats, selection
from runstore.query.cache.sources import METRICS_COLUMNS
from runstore.query.cache.summary_views import text_of
from runstore.query.sql.database import Database
from runstore.values.config.config_files import EXPONENT
from runstore.values.config.plain import leaves


class _Default(str):
    """A default argument that `is` tells from an equal one that the caller gave."""


MAX = cast(Literal["max", "min"], _Default("max"))  # the default `mode`


def runs(database: Database, choose: Callable[[pl.DataFrame], pl.DataFrame] | None) -> pl.DataFrame:
    """Return the runs, oldest first. Only those that `choose` keeps give the config columns."""
    with database.run_cache.one_look():
        table = database.run_cache.gather({"runs": None})["runs"]
        if choose:
            chosen = choose(pl.DataFrame(table.drop_columns("config")))["run_id"]
            if len(chosen):  # or else only the order is empty, so that the columns stay
                table = table.filter(pc.is_in(table["run_id"], chosen.to_arrow().cast(pa.string())))
    order = pc.sort_indices(table, [("started_at", "ascending"), ("run_id", "ascending")])
    order = order[: len(chosen)] if choose else order
    return _with_config(table.drop_columns("config"), table["config"], order)


def best(database: Database, key: str, mode: str, run_ids: list[str] | None) -> pl.DataFrame:
    """Return each run's best value of `key`, best first."""
    # Not in SQL: this is the query that is asked most, and planning would be most of its time.
    if mode not in ("max", "min"):
        raise InvalidError(f"mode must be 'max' or 'min', not {mode!r}")
    views = database.run_cache.gather({"runs": None, "summary": None, "minimized": None})
    summary, every = views["summary"].select(["run_id", mode, f"{mode}_step"]), views["runs"]
    logged = pc.is_in(views["summary"]["key"], columns.of_texts([key], pa.string()))
    table = summary.filter(logged).rename_columns(["run_id", "value", "step"])
    if not len(table):
        selection.warn_if_misspelt(database, [key])
    by_value = "value", "descending" if mode == "max" else "ascending"
    order = pc.sort_indices(table, [by_value, ("run_id", "ascending")])
    if run_ids is not None:
        table, order = _only(table, order, run_ids)
    configs = every["config"].take(pc.index_in(table["run_id"], every["run_id"]))
    ranked = _with_config(table, configs, order)
    if mode is MAX:
        warn_if_minimized(views["minimized"], key, ranked)
    return ranked


def warn_if_minimized(minimized: pa.Table, key: str, ranked: pl.DataFrame) -> None:
    """Warn if a run of `ranked` minimizes `key`, going by the summary view `minimized`."""
    if len(minimized):
        of_key = pc.is_in(minimized["key"], columns.of_texts([key], pa.string()))
        run_ids = set(minimized["run_id"].filter(of_key).to_pylist())
        if run_ids and not run_ids.isdisjoint(ranked["run_id"]):
            warn(f"these runs minimize {key!r}, and the highest comes first: pass mode='min'")


def metrics(
    database: Database, keys: list[str] | None, run_ids: list[str] | None, wide: bool
) -> pl.DataFrame:
    """Return the live points of those keys and runs: a row each, or `wide`, a column per key."""
    where, params = selection.where(key=keys, run_id=run_ids)
    rows = f"from metrics where {where}"
    if wide:
        lowest = f"from ({rows}) semi join summary using (run_id, key, rank)"
        long = repeats.latest(database, lowest, params)
    else:
        long = database.sql(f"{rows} order by run_id, key, rank, step, attempt, seq", params)
    if keys and long["key"].n_unique() < len(keys):
        selection.warn_if_misspelt(database, keys)
    return _pivot(long, keys) if wide else long


def scan_metrics(database: Database, run_ids: list[str] | None) -> pl.LazyFrame:
    """Return the view `metrics` of those runs as a lazy frame."""
    wanted = None if run_ids is None else frozenset(run_ids)
    every: pl.LazyFrame = database.run_cache.gather({"metrics": wanted})["metrics"].scan()
    return every.filter("live").select(METRICS_COLUMNS)


def _only(table: pa.Table, order: pa.Array, run_ids: list[str]) -> tuple[pa.Table, pa.Array]:
    """Filter a table and its order. If no run is left only the order is empty, so columns stay."""
    ordered = table.take(order)
    kept = ordered.filter(pc.is_in(ordered["run_id"], columns.of_texts(run_ids, pa.string())))
    return kept if len(kept) else table, columns.of_numbers(range(len(kept)), pa.int64())


def _pivot(long: pl.DataFrame, keys: list[str] | None) -> pl.DataFrame:
    index = ["run_id", "step"]
    wanted = sorted(set(long["key"])) if keys is None else keys
    # Under their numbers at first: Polars takes "*" and "^...$" in a name for patterns.
    numbers = {key: str(number) for number, key in enumerate(wanted)}
    numbered = long.with_columns(pl.col("key").replace_strict(numbers, return_dtype=pl.String))
    wide = numbered.pivot("key", index=index, values="value").sort(index)
    named = {name: wide[name] for name in index}
    for key, number in numbers.items():
        nulls = number not in wide.columns
        column = pl.Series([None] * len(wide), dtype=pl.Float64) if nulls else wide[number]
        named[free_name(key, "metric.", named, wanted)] = column
    return pl.DataFrame(named)


def _with_config(table: pa.Table, configs: pa.ChunkedArray, order: pa.Array) -> pl.DataFrame:
    """The rows in that order, with a typed column for each entry of their configs."""
    frame = pl.DataFrame(table.take(order))
    coded = pc.dictionary_encode(configs).combine_chunks()
    names, entries = _entries(tuple(coded.dictionary.to_pylist()))
    if not names:
        return frame
    entries = entries[columns.as_numpy(coded.indices.take(order))]
    taken = dict.fromkeys(table.column_names)
    for name in names:
        taken[free_name(name, "config.", taken, names)] = None
    entries.columns = list(taken)[frame.width :]
    return frame.hstack(entries)


@lru_cache(8)
def _entries(configs: tuple[str, ...]) -> tuple[list[str], pl.DataFrame]:
    """The name of each entry, and a column of its values."""
    alike: dict[tuple[str, ...], list[tuple[Any, ...]]] = {}  # rows, by the keys of their entries
    for row, config in enumerate(configs):
        if entries := list(leaves(json.loads(config))):
            keys, own = zip(*entries, strict=True)
            alike.setdefault(keys, []).append((row, *own))
    values: dict[tuple[str, int], list[Any]] = defaultdict(lambda: [None] * len(configs))
    for keys, rows in alike.items():
        for place, key in enumerate(_numbered(keys), start=1):
            column = values[key]
            for own in rows:
                column[own[0]] = own[place]
    typed = {str(number): _typed(column) for number, column in enumerate(values.values())}
    return [name for name, _ in values], pl.DataFrame(typed)


def _numbered(keys: Iterable[str]) -> Iterable[tuple[str, int]]:
    """Tell apart entries that flatten to one key, as `{"a.b": 1, "a": {"b": 2}}` do."""
    counts: dict[str, int] = {}
    for key in keys:
        counts[key] = counts.get(key, -1) + 1
        yield key, counts[key]


def free_name(name: str, prefix: str, taken: Collection[str], spoken_for: Collection[str]) -> str:
    """Prefix a column's name until it is not taken, nor a name that another column will want."""
    free = name
    while free in taken or (free != name and free in spoken_for):
        free = prefix + free
    return free


def _typed(values: list[Any]) -> pl.Series:
    """The narrowest type that loses no value, which at worst is text."""
    present = [value for value in values if value is not None]
    kinds = {type(value) for value in present}
    if kinds == {bool}:
        return pl.Series(values, dtype=pl.Boolean)
    if kinds == {int} and max(present) < 2**63:
        return pl.Series(values, dtype=pl.Int64)
    if present and all(map(_is_float, present)):
        return pl.Series([None if v is None else float(v) for v in values], dtype=pl.Float64)
    return pl.Series([text_of(value) for value in values], dtype=pl.String)


def _is_float(value: object) -> bool:
    if isinstance(value, str):
        return bool(EXPONENT.fullmatch(value))
    return type(value) is float or (type(value) is int and abs(value) <= 2**53)
