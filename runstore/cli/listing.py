"""`runstore ls`, `best`, `seeds`, `diff` and `diverge`: tables of runs."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

import runstore
from runstore.cli import options, paper
from runstore.cli.tables import FOR_PAPER, Format, print_table

if TYPE_CHECKING:
    import polars as pl

    from runstore.store import Store

_LABELS = ["run_id", "project", "name", "status", "step", "attempts", "started_at"]
_WHOLE = (Format.csv, Format.json)  # the formats that leave no column out
_MAX_CONFIG = 6  # columns of it, in a table
_MAX_ASKED = 20  # runs that are read for their objective

LimitOption = Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the first N rows.")]


class Mode(enum.StrEnum):
    """Whether the highest or the lowest value is the best."""

    max = "max"
    min = "min"


def ls(
    project: options.ProjectOption = None,
    tag: options.TagOption = None,
    status: options.StatusOption = None,
    config: options.ConfigOption = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns to show beside run_id.")
    ] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="[default: oldest first]")
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Greatest or newest first.")] = False,
    limit: LimitOption = None,
    store: options.StoreOption = None,
    form: options.FormatOption = Format.table,
) -> None:
    """List the runs.

    A column is one of the view runs, a config entry, or a metric: val/acc for its last value,
    val/acc:max or val/acc:min. By default csv and json have all but the metrics.
    """
    from runstore.query.analysis import listing

    with options.opened(store) as opened:
        runs = opened.runs(**options.filters(project, tag, status, config))
        if columns is not None:
            names = ["run_id", *filter(None, map(str.strip, columns.split(",")))]
        else:
            names = [*(runs.columns if form in _WHOLE else _LABELS), *filter(None, [sort])]
        table = listing.arranged(opened, runs, names, sort, reverse)
    print_table(table[:limit], form)


def best(
    key: Annotated[str, typer.Argument(metavar="KEY", help="The metric.")],
    mode: Annotated[
        Mode | None, typer.Option(help="[default: min if the runs minimize KEY, else max]")
    ] = None,
    by: options.ByOption = None,
    crashed: options.CrashedOption = False,
    metrics: Annotated[
        bool, typer.Option("--metrics", help="Show the best step's metrics, and not the config.")
    ] = False,
    project: options.ProjectOption = None,
    tag: options.TagOption = None,
    status: options.StatusOption = None,
    config: options.ConfigOption = None,
    limit: LimitOption = None,
    store: options.StoreOption = None,
    form: options.FormatOption = Format.table,
) -> None:
    """Rank the runs by their best value of a metric."""
    from runstore.query.analysis import listing

    if by and metrics:
        raise typer.BadParameter("give --by or --metrics, not both")
    with options.opened(store) as opened:
        listing.check_logged(opened, [key])
        runs = options.chosen(opened, None, options.filters(project, tag, status, config))
        mode = mode or (Mode.min if _is_minimized(opened, key, runs) else Mode.max)
        if by:
            keys = [key] if form in FOR_PAPER else key
            table = opened.seeds(keys, by, stat=mode.value, runs=runs, crashed=crashed)
            table = listing.ordered(table, table["mean"], reverse=mode is Mode.max)
            table = paper.condensed(table, [key]) if form in FOR_PAPER else table
        elif metrics:
            table = opened.at_best(key, mode.value, runs=runs)
        else:
            table = opened.best(key, mode.value, runs=runs)
            table = table if form in _WHOLE else _with_what_varies(table)
    print_table(table[:limit], form)


def seeds(
    keys: Annotated[
        list[str], typer.Argument(metavar="KEY...", help="Metrics, as in val/acc:max or loss.")
    ],
    by: options.ByOption = None,
    crashed: options.CrashedOption = False,
    project: options.ProjectOption = None,
    tag: options.TagOption = None,
    status: options.StatusOption = None,
    config: options.ConfigOption = None,
    store: options.StoreOption = None,
    form: options.FormatOption = Format.table,
) -> None:
    """Give the mean and standard deviation of results over seeds.

    val/acc is each run's last value; or say val/acc:max or val/acc:min.
    """
    from runstore.query.analysis import listing

    if not by:
        raise typer.BadParameter("give --by, with a config entry, group, project or name")
    keys = list(dict.fromkeys(keys))
    with options.opened(store) as opened:
        listing.check_logged(opened, keys, with_stats=True)
        runs = options.chosen(opened, None, options.filters(project, tag, status, config))
        table = opened.seeds(keys, by, runs=runs, crashed=crashed)
    print_table(paper.condensed(table, keys) if form in FOR_PAPER else table, form)


def diff(
    runs: options.RunsArgument,
    store: options.StoreOption = None,
    form: options.FormatOption = Format.table,
) -> None:
    """Show the config entries in which runs differ."""
    print_table(runstore.open(store).diff(runs), form)


def diverge(
    run: options.RunArgument,
    other: Annotated[
        str,
        typer.Argument(metavar="OTHER", help="Its id.", autocompletion=options.complete_run),
    ],
    store: options.StoreOption = None,
    form: options.FormatOption = Format.table,
) -> None:
    """Show where the curves of two runs part."""
    print_table(runstore.open(store).diverge(run, other), form)


def _is_minimized(store: Store, key: str, among: list[str] | None) -> bool:
    """Say whether the newest run that has `key` as its objective minimizes it."""
    from runstore.query.runs import recent

    for run_id in recent.runs_with(store, key, among)[::-1][:_MAX_ASKED]:
        if (objective := store.run(run_id).objective) and objective[0] == key:
            return objective[1] == "min"
    return False


def _with_what_varies(ranked: pl.DataFrame) -> pl.DataFrame:
    """Keep the config entries that are most like a sweep's: those with few values."""
    columns = ranked.get_columns()
    varying = sorted((c for c in columns[3:] if c.n_unique() > 1), key=lambda c: c.n_unique())
    return ranked[:, :3].hstack(varying[:_MAX_CONFIG])
