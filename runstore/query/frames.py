"""The ready-made tables: runs, metrics and the best value of each run."""

import json
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import polars as pl

from runstore.errors import InvalidError, suggestion, warn
from runstore.query.database import Database
from runstore.query.overview import text_of
from runstore.values.config import leaves
from runstore.values.config_files import EXPONENT


def runs(database: Database) -> pl.DataFrame:
    return _with_config(database.sql("from runs order by started_at, run_id"))


def best(database: Database, key: str, mode: str) -> pl.DataFrame:
    if mode not in ("max", "min"):
        raise InvalidError(f"mode must be 'max' or 'min', not {mode!r}")
    query = f"""
        select run_id, s.{mode} as value, s.{mode}_step as step, r.config
        from summary s join runs r using (run_id)
        where s.key = ?
        order by value {"desc" if mode == "max" else "asc"} nulls last, run_id
    """
    frame = database.sql(query, [key])
    if frame.is_empty():
        _warn_if_misspelt(database, [key])
    return _with_config(frame)


def metrics(
    database: Database, keys: list[str] | None, run_ids: list[str] | None, wide: bool
) -> pl.DataFrame:
    tests, params = ["true"], list[str]()
    for column, wanted in (("key", keys), ("run_id", run_ids)):
        if wanted is not None:  # as constants, which reach the Parquet scan
            tests.append(f"{column} in ({', '.join('?' * len(wanted))})" if wanted else "false")
            params += wanted
    where = " and ".join(tests)
    query = f"from metrics where {where} order by run_id, key, rank, step, attempt, seq"
    if wide:
        query = f"""
            select run_id, step, key, arg_max(value, (attempt::bigint << 40) + seq) as value
            from metrics semi join summary using (run_id, key, rank)
            where {where}
            group by all
        """
    long = database.sql(query, params)
    if keys and long["key"].n_unique() < len(keys):
        _warn_if_misspelt(database, keys)
    return _pivot(long, keys) if wide else long


def scan_metrics(database: Database, run_ids: list[str] | None) -> pl.LazyFrame:
    sources = database.survey.gather({"metrics": None if run_ids is None else frozenset(run_ids)})
    every: pl.LazyFrame = sources["metrics"].scan()
    return every.filter("live").select(
        "run_id", "key", "step", "value", "time", "rank", "attempt", "seq"
    )


def _warn_if_misspelt(database: Database, keys: list[str]) -> None:
    """Not an error, because a live run may have yet to log them."""
    known = set(database.sql("select distinct key from summary")["key"])
    for key in keys:
        if key not in known and (hint := suggestion(key, known)):
            warn(f"no run has a metric {key!r}{hint}")


def _pivot(long: pl.DataFrame, keys: list[str] | None) -> pl.DataFrame:
    index = ["run_id", "step"]
    wanted = sorted(set(long["key"])) if keys is None else keys
    # Under their numbers at first: Polars takes "*" and "^...$" in a name for patterns.
    numbers = {key: str(number) for number, key in enumerate(wanted)}
    numbered = long.with_columns(pl.col("key").replace_strict(numbers, return_dtype=pl.String))
    wide = numbered.pivot("key", index=index, values="value").sort(index)
    columns = {name: wide[name] for name in index}
    for key, number in numbers.items():
        nulls = number not in wide.columns
        column = pl.Series([None] * len(wide), dtype=pl.Float64) if nulls else wide[number]
        columns[_free_name(key, "metric.", columns, wanted)] = column
    return pl.DataFrame(columns)


def _with_config(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace the JSON column with one typed column for each entry."""
    configs = frame["config"]
    distinct = configs.unique(maintain_order=True)
    columns = frame.drop("config").to_dict()
    if entries := _entries("\n".join(distinct)):
        rows = configs.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)
        names = {name for name, _ in entries}
        for name, column in entries:
            columns[_free_name(name, "config.", columns, names)] = column.gather(rows)
    return pl.DataFrame(columns)


@lru_cache(8)
def _entries(lines: str) -> list[tuple[str, pl.Series]]:
    """Each entry's name and its values, of configs that are a line of JSON each."""
    configs = json.loads("[" + lines.replace("\n", ",") + "]")
    values: dict[tuple[str, int], list[Any]] = {}
    for row, config in enumerate(configs):
        for key, value in _numbered(leaves(config)):
            if key not in values:
                values[key] = [None] * len(configs)
            values[key][row] = value
    return [(name, _typed(column)) for (name, _), column in values.items()]


def _numbered(entries: Iterable[tuple[str, Any]]) -> Iterable[tuple[tuple[str, int], Any]]:
    """Tell apart entries that flatten to one key, as `{"a.b": 1, "a": {"b": 2}}` do."""
    counts: dict[str, int] = {}
    for key, value in entries:
        counts[key] = counts.get(key, -1) + 1
        yield (key, counts[key]), value


def _free_name(name: str, prefix: str, taken: Collection[str], spoken_for: Collection[str]) -> str:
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
