"""`runstore export` and `source`."""

from pathlib import PurePath
from typing import Annotated

import typer

import runstore
from runstore.cli.options import FolderArgument, RunArgument, StoreOption
from runstore.errors import InvalidError, counted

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
        print(f"Mirroring into {target}. Ctrl-C stops it.", flush=True)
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
