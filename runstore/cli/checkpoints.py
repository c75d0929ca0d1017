"""`runstore checkpoint`."""

import re
from typing import Annotated

import typer

import runstore
from runstore.cli.options import Command, FormatOption, RunArgument, StoreOption
from runstore.cli.tables import Format, print_table

app = typer.Typer(help="List and export checkpoints.", no_args_is_help=True, rich_markup_mode=None)


@app.command(cls=Command)
def ls(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Only this run's.")] = None,
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """List the checkpoints that can be loaded."""
    opened = runstore.open(store)
    if run is not None:
        opened.run(run)  # a misspelt id is an error, not an empty table
    query = "from checkpoints where run_id = coalesce(?, run_id) order by run_id, step, time"
    print_table(opened.sql(query, [run]), form)


@app.command(cls=Command)
def export(
    run: RunArgument,
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A .pt or .safetensors file, or with --format a folder."
        ),
    ],
    which: Annotated[str, typer.Option(help="last, best, a name or a step.")] = "last",
    only: Annotated[
        str | None, typer.Option(metavar="NAME", help="One registered object, such as model.")
    ] = None,
    store: StoreOption = None,
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="huggingface or dcp, for a folder."),
    ] = None,
    max_file_size: Annotated[
        int, typer.Option(metavar="BYTES", help="In a folder. It bounds the memory too.")
    ] = 2_000_000_000,
) -> None:
    """Write a checkpoint as files that torch, safetensors or transformers loads."""
    stored = runstore.open(store).run(run)
    try:
        checkpoint = stored.checkpoint(which)
    except KeyError:
        if not re.fullmatch(r"-?[0-9]+", which):  # digits are a step, unless they are a name
            raise
        checkpoint = stored.checkpoint(int(which))
    checkpoint.export(path, only, format=form, max_file_size=max_file_size)
    print(f"Exported step {checkpoint.step} of run {run} to {path}.")
