"""Choosing runs: by their ids, by their labels and config, and in groups of seeds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, get_args

import polars as pl

from runstore import errors, events
from runstore.errors import (
    InvalidError,
    check_type,
    suggestion,
    warn_if_near,
)
from runstore.query.cache.summary_views import number_in, text_of
from runstore.values.config.plain import leaves, plain_config
from runstore.values.scalars import checked_texts

Texts = str | Iterable[str]
Runs = Texts | pl.DataFrame | pl.LazyFrame

STATUSES = ("queued", "running", *get_args(events.Ending), "crashed")
DIED = ("crashed", "failed")
STATS = ("last", "min", "max")

_MAX_NAMED = 200  # runs in a query's text; with more, planning it costs more than reading all


class Views(Protocol):
    """Anything that runs SQL over a store's views: a `Store` or a `Database`."""

    def sql(self, query: str, params: Sequence[Any] | None = None) -> pl.DataFrame:
        """Run a query, as `Store.sql` does."""


class Tables(Views, Protocol):
    """A store that also gives the runs frame."""

    def runs(self) -> pl.DataFrame:
        """Return a row for each run, as `Store.runs` does."""


def ids_in(runs: Runs | None) -> list[str] | None:
    """Return the ids in a `runs=` argument, or None for all runs."""
    if isinstance(runs, pl.LazyFrame):
        runs = runs.collect()
    if (columns := getattr(runs, "columns", None)) is not None:  # pandas' frames serve too
        if "run_id" not in columns:
            raise InvalidError("a frame of runs needs the column run_id")
        frame: Any = runs
        return checked_texts(frame["run_id"], "run_id")
    return checked_texts(runs, "runs")


def known_ids(store: Views, runs: Runs | None) -> list[str] | None:
    """Like `ids_in`, but raise for an id that does not exist, so that a typo is noticed."""
    if run_ids := ids_in(runs):
        test, params = where(run_id=run_ids if len(run_ids) <= _MAX_NAMED else None)
        known = set(store.sql(f"select run_id from runs where {test}", params)["run_id"].to_list())
        for run_id in run_ids:
            if run_id not in known:
                names = dict(store.sql("select run_id, name from runs").iter_rows())
                raise errors.no_run(f"there is no run {run_id!r}", run_id, names)
    return run_ids


def where(**wanted: Sequence[str | int] | None) -> tuple[str, list[Any]]:
    """Return SQL that tests each column for one of its values, and that SQL's parameters.

    A column with None is not tested. The values are constants, so they can prune the scan.
    """
    given = {column: values for column, values in wanted.items() if values is not None}
    tests = [
        f"{column} in ({', '.join('?' * len(values))})" if values else "false"
        for column, values in given.items()
    ]
    return " and ".join(tests) or "true", [value for values in given.values() for value in values]


def metric_keys(store: Views) -> set[str]:
    """Return the key of every metric in the store."""
    return set(store.sql("select distinct key from summary")["key"])


def warn_if_misspelt(store: Views, keys: Iterable[str]) -> None:
    """Warn of keys that are near a metric's. No error: an open run may yet log them."""
    if missing := list(keys):
        warn_if_near("no run has a metric", missing, metric_keys(store))


def only(frame: pl.DataFrame, run_ids: Iterable[str] | None) -> pl.DataFrame:
    """Return the rows of those runs, or all rows for None."""
    return frame if run_ids is None else frame.filter(pl.col("run_id").is_in(list(run_ids)))


def matching(
    store: Views,
    frame: pl.DataFrame,
    *,
    project: Texts | None,
    tag: Texts | None,
    status: Texts | None,
    config: Mapping[str, Any] | None,
) -> pl.DataFrame:
    """Return the rows of the runs frame that pass every filter that is given."""
    for name in (statuses := checked_texts(status, "status")) or ():
        if name not in STATUSES:
            hint = suggestion(name, STATUSES) or f": use one of {', '.join(STATUSES)}"
            raise InvalidError(f"there is no status {name!r}{hint}")
    projects, tags = checked_texts(project, "project"), checked_texts(tag, "tag") or []
    warn_if_near("no run has the project", projects or [], frame["project"].unique())
    warn_if_near("no run has the tag", tags, _tags_in(frame))
    tests = [pl.col("tags").list.contains(pl.lit(name)) for name in tags]
    for column, wanted in (("project", projects), ("status", statuses)):
        if wanted is not None:
            tests.append(pl.col(column).is_in(wanted))
    if tests:
        frame = frame.filter(*tests)
    return frame if config is None else only(frame, _configured(store, config))


def grouping(runs: pl.DataFrame, by: Texts) -> pl.DataFrame:
    """Return the columns of the runs frame that `by` names, under those names."""
    columns = {}
    for name in checked_texts(by, "by") or ():
        column = "run_group" if name == "group" and name not in runs.columns else name
        if column not in runs.columns and len(runs):
            raise errors.not_found(f"no run has a config entry {name!r}", name, runs.columns)
        columns[name] = runs.get_column(column, default=pl.Series([], dtype=pl.String))
    if not columns:
        raise InvalidError("by must name a config entry, or 'group', 'project' or 'name'")
    return pl.DataFrame(columns)


def in_order(groups: pl.DataFrame) -> pl.DataFrame:
    """Sort by every column from left to right, with nulls last."""
    return groups.sort(pl.nth(range(groups.width)), nulls_last=True, maintain_order=True)


def seeds_among(store: Tables, runs: Runs | None, crashed: bool) -> pl.DataFrame:
    """Return the rows of the runs frame that count as seeds of a mean."""
    frame = only(store.runs(), known_ids(store, runs))
    return frame if crashed else frame.filter(~pl.col("status").is_in(DIED))


def _tags_in(runs: pl.DataFrame) -> Iterator[str]:
    for tags in runs["tags"].unique().to_list():
        yield from tags


def _configured(store: Views, config: Mapping[str, Any]) -> set[str] | None:
    check_type(config, Mapping, "config must be a dict")
    wanted = dict(leaves(plain_config(_with_lists(config))))
    test, params = where(key=list(wanted))
    entries = store.sql(f"select run_id, key, number, text from params where {test}", params)
    if unknown := wanted.keys() - set(entries["key"].unique()):
        known = store.sql("select distinct key from params")["key"]
        warn_if_near("no run has the config entry", unknown, known)
    passing = []
    for key, value in wanted.items():
        choices = [value, *value] if type(value) is list else [value]
        own = entries.filter(pl.col("key") == key).group_by("number", "text").agg("run_id")
        pairs = own.select("number", "text").iter_rows()
        same = [any(_same(choice, *pair) for choice in choices) for pair in pairs]
        run_ids = own["run_id"].filter(pl.Series(same, dtype=pl.Boolean)).to_list()
        passing.append(set().union(*run_ids))
    return set.intersection(*passing) if passing else None


def _with_lists(value: Any) -> Any:
    """Turn columns and ranges into lists of choices. A config would keep them as text."""
    if isinstance(value, Mapping):
        return {key: _with_lists(inner) for key, inner in value.items()}
    return list(value) if isinstance(value, pl.Series | range) else value


def _same(value: object, number: float | None, text: str | None) -> bool:
    """Numbers match however they are spelt, but "007" is not 7, and nor are long seeds rounded."""
    if text_of(value) == text:
        return True
    if isinstance(value, str) or (own := number_in(value)) is None or number is None:
        return False
    if isinstance(value, int) and abs(value) >= 2**53:
        return False
    return own == number or (math.isnan(own) and math.isnan(number))
