"""`runstore export`, `source` and `import`."""

import sys
from pathlib import PurePath
from typing import Annotated

import typer

import runstore
from runstore import naming
from runstore.cli.options import FolderArgument, RunArgument, StoreOption
from runstore.errors import InvalidError, counted
from runstore.printing import inert

_TABLES = (".csv", ".parquet", ".jsonl")


def export(
    words: Annotated[list[str], typer.Argument(metavar="[RUN]... TARGET", show_default=False)],
    to: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="csv, parquet, jsonl, tensorboard, wandb or comet."),
    ] = None,
    keys: Annotated[
        list[str] | None, typer.Option("--key", metavar="KEY", help="Only this key. Repeatable.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep TensorBoard's files up to date.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Write runs as a folder, a table of metrics, or for TensorBoard, W&B or Comet.

    \b
    export RUN DIR                      config, logs, results, media and source
    export [RUN]... metrics.csv         or .parquet or .jsonl
    export [RUN]... DIR --to tensorboard
    export [RUN]... PROJECT --to wandb  or comet; also OWNER/PROJECT

    With no RUN, all are exported.
    """
    *runs, target = words
    opened = runstore.open(store)
    if not runs and len(opened.sql("select run_id from runs where run_id = ?", [target])):
        raise InvalidError(f"{target!r} is a run: say where to export it to, after its id")
    is_table = PurePath(target).suffix.lower() in _TABLES
    if len(runs) == 1 and not (to or is_table or keys or follow):
        opened.run(runs[0]).export(target)
        print(f"Exported run {runs[0]} to the folder {target}.")
        return
    if follow and to == "tensorboard":
        print(f"Keeping {target} up to date. Ctrl-C stops it.", flush=True)
    done = opened.export(target, to=to, runs=runs or None, keys=keys or None, follow=follow)
    which = f"run {done.runs[0]}" if len(done.runs) == 1 else counted(len(done.runs), "run")
    print(f"Exported {counted(done.records, 'record')} of {which} to {target}.")


def source(
    run: RunArgument,
    folder: FolderArgument,
    attempt: Annotated[
        int | None, typer.Option(help="[default: as it was submitted, else the latest]")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write out a run's source snapshot, over any files of the same names."""
    runstore.open(store).run(run).export_source(folder, attempt)
    print(f"Wrote the source of run {run} to {folder}.")


def import_(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files and folders.")],
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the tool's own, else default]")
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that counts a table's steps.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="A table's decimal mark: . or ,")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of text that is not Unicode, as cp1252.")
    ] = None,
    store: StoreOption = None,
    dates: Annotated[
        str | None, typer.Option(metavar="ORDER", help="Of a table's dates: dmy, mdy or ymd.")
    ] = None,
    run_columns: Annotated[
        list[str] | None,
        typer.Option("--run-column", metavar="COLUMN", help="A run for each value. Repeatable."),
    ] = None,
    config_columns: Annotated[
        list[str] | None,
        typer.Option("--config-column", metavar="COLUMN", help="Config, not a key. Repeatable."),
    ] = None,
    restarts: Annotated[
        str | None,
        typer.Option(
            metavar="HOW", help="If a table's steps start again: split, continue or keep."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and their keys, and write nothing.")
    ] = False,
) -> None:
    """Import runs from TensorBoard, W&B, MLflow, CSV and JSON. Safe to repeat."""
    from runstore.interchange.imports.importer import import_into, reading_of
    from runstore.interchange.imports.report import plan, summary

    columns = run_columns or (), config_columns or ()
    reading = reading_of(step, decimal, encoding, dates, *columns, restarts, dry_run)
    report = import_into(naming.locate(store), paths, project, reading)
    for kind, messages in (("note", report.notes), ("failed", report.failures)):
        for message in messages:
            print(f"{kind}: {inert(message)}", file=sys.stderr)
    print(*map(inert, plan(report)), summary(report), sep="\n")
    if report.failures:
        raise typer.Exit(1)
