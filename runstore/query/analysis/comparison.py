"""Comparing runs: their configs, their curves, their results over seeds, and their best steps."""

import json
from typing import Any

import polars as pl

from runstore import events
from runstore.errors import InvalidError, warn, warn_if_near
from runstore.history.checkpoints.verdicts import is_of_the_machine
from runstore.query.analysis import listing, repeats, selection
from runstore.query.analysis.frames import free_name
from runstore.query.analysis.selection import Runs, Tables, Texts
from runstore.values.config.plain import leaves
from runstore.values.scalars import checked_texts


def diff(store: Tables, runs: tuple[Runs, ...]) -> pl.DataFrame:
    """Return the config entries in which runs differ, with a column of text for each run.

    In a row with both strings and other values, the strings are in quotes.
    """
    given = [run_id for some in runs for run_id in selection.ids_in(some) or ()]
    run_ids = selection.known_ids(store, given) or []
    if len(run_ids) < 2:
        raise InvalidError("diff needs two different runs, or more")
    test, params = selection.where(run_id=run_ids)
    configs = store.sql(f"select run_id, config from runs where {test}", params)
    entries: dict[str, dict[str, list[Any]]] = {}
    for run_id, config in configs.iter_rows():
        for key, value in leaves(json.loads(config)):
            # Two entries may flatten to one key, as in {"a.b": 1, "a": {"b": 2}}.
            entries.setdefault(key, {}).setdefault(run_id, []).append(value)
    rows = [(key, *map(_as_texts(entries[key]).get, run_ids)) for key in sorted(entries)]
    names = ["key", *("run:key" if run_id == "key" else run_id for run_id in run_ids)]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return pl.DataFrame(differing, dict.fromkeys(names, pl.String), orient="row")


def _as_texts(entry: dict[str, list[Any]]) -> dict[str, str]:
    """Each run's values of one entry, as text that tells "32" from 32."""
    are_strings = all(isinstance(value, str) for values in entry.values() for value in values)
    written = str if are_strings else events.to_json
    return {run_id: ", ".join(sorted(map(written, values))) for run_id, values in entry.items()}


def diverge(store: Tables, run: str, other: str) -> pl.DataFrame:
    """Return the first point of each key at which two runs have different values."""
    rows, overlap = first_differences(store, run, other)
    if not overlap:
        warn(f"runs {run!r} and {other!r} have logged no key at the same step")
    return rows


def first_differences(store: Tables, run: str, other: str) -> tuple[pl.DataFrame, bool]:
    """Return what `diverge` does, and whether the runs have logged any key at the same step."""
    pairs = """
        with numbered as (
            select *, row_number() over (
                partition by run_id, key, rank, step order by attempt, seq
            ) as repeat
            from metrics where run_id in ($1, $2)
        ), pairs as (
            select key, step, a.value, b.value as other, rank, a.attempt, a.seq
            from (from numbered where run_id = $1) a
            join (from numbered where run_id = $2) b using (key, rank, step, repeat)
        )
    """
    first = """
        select key, step, value, other from pairs where value != other
        qualify row_number() over (partition by key order by step, rank, attempt, seq) = 1
        order by step, rank, attempt, seq, key
    """
    rows = store.sql(pairs + first, params := [run, other])
    overlap = bool(len(rows) or len(store.sql(pairs + "from pairs limit 1", params)))
    is_noise = pl.Series(list(map(is_of_the_machine, rows["key"])), dtype=pl.Boolean)
    return rows.filter(~is_noise).vstack(rows.filter(is_noise)), overlap


def seeds(
    store: Tables, key: Texts, by: Texts, stat: str, runs: Runs | None, crashed: bool
) -> pl.DataFrame:
    """Return the mean, spread and count of each key over each group of runs that agree on `by`."""
    if stat not in selection.STATS:
        raise InvalidError(f"stat must be 'last', 'min' or 'max', not {stat!r}")
    if not (names := checked_texts(key, "key")):
        raise InvalidError("seeds needs a key")
    chosen = selection.seeds_among(store, runs, crashed)
    groups = selection.grouping(chosen, by)
    # Under their numbers at first: Polars takes "*" and "^...$" in a name for patterns.
    numbered = pl.DataFrame({str(n): column for n, column in enumerate(groups.iter_columns())})
    known, value, tables = selection.metric_keys(store), pl.col("value"), []
    for number, name in enumerate(names):
        metric, own_stat = listing.key_and_stat(name, known, stat)
        warn_if_near("no run has a metric", {metric} - known, known)
        tables.append(
            numbered.with_columns(value=listing.results(store, chosen, metric, own_stat))
            .drop_nulls("value")
            .group_by(numbered.columns)
            .agg(mean=value.mean(), std=value.std(), count=pl.len().cast(pl.Int64))
            .insert_column(groups.width, pl.lit(number).alias("key"))
        )
    table = selection.in_order(pl.concat(tables))
    table = table.with_columns(key=pl.Series(names).gather(table["key"]))
    table = table.drop("key") if isinstance(key, str) else table
    stats = table.columns[groups.width :]
    table.columns = [*(f"config.{n}" if n in stats else n for n in groups.columns), *stats]
    return table


def at_best(store: Tables, key: str, mode: str, runs: Runs | None) -> pl.DataFrame:
    """Return every metric of each run at the step where `key` was best, best first."""
    if mode not in ("max", "min"):
        raise InvalidError(f"mode must be 'max' or 'min', not {mode!r}")
    test, params = selection.where(run_id=selection.known_ids(store, runs))
    peaks = f"""
        select run_id, {mode}_step as step, {mode} as score from summary
        where key = ? and {mode} is not null and {test}
    """
    rows = f"""
        from (from metrics where {test}) join ({peaks}) using (run_id, step)
        semi join summary using (run_id, key, rank)
    """
    # The best value may not be the latest at its step.
    both = "{'latest': value, 'score': score}"
    long = (
        repeats.latest(store, rows, [*params, key, *params], both)
        .unnest("value")
        .with_columns(value=pl.when(pl.col("key") == key).then("score").otherwise("latest"))
        .sort("score", "run_id", descending=[mode == "max", False])
    )
    if long.is_empty():
        selection.warn_if_misspelt(store, [key])
    wide = long.select("run_id", "step").unique(maintain_order=True)
    columns, keys = wide.to_dict(), long.partition_by("key", as_dict=True)
    for name in sorted({key, *long["key"]}, key=lambda name: (name != key, name)):
        own = keys.get((name,), long).select("run_id", "value")
        column = free_name(name, "metric.", columns, ())
        columns[column] = wide.join(own, "run_id", "left", maintain_order="left")["value"]
    return pl.DataFrame(columns)
