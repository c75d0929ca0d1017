"""The subcommands."""

import sys
from typing import Annotated

import typer

import runstore
from runstore import progress
from runstore.cli import (
    checkpoints,
    disk,
    execution,
    exports,
    importing,
    labels,
    listing,
    remote,
    ui,
    verify,
    watching,
)
from runstore.cli.options import FolderArgument, FormatOption, RunArgument, StoreOption
from runstore.cli.tables import Format, print_table

app = typer.Typer(
    help="Look at recorded machine-learning runs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(checkpoints.app, name="checkpoint")
app.command(context_settings=execution.SETTINGS)(execution.exec)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"runstore {runstore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(listing.ls)
app.command()(listing.best)
app.command()(listing.diff)
app.command()(watching.plot)
app.command()(watching.tail)
app.command()(remote.push)
app.command()(remote.pull)
app.command("import")(importing.import_)
app.command()(ui.ui)


@app.command()
def show(
    run: RunArgument,
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """Show one run: its status, config, attempts, metrics and checkpoints."""
    from runstore.cli.show import print_run

    print_run(runstore.open(store), run, form)


@app.command()
def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL; - reads stdin.")],
    store: StoreOption = None,
    form: FormatOption = Format.table,
) -> None:
    """Run a query. "show tables" lists the views."""
    print_table(runstore.open(store).sql(sys.stdin.read() if query == "-" else query), form)


@app.command()
def compact(store: StoreOption = None) -> None:
    """Move every run's log into Parquet. Safe while runs are being written."""
    moved = runstore.open(store).compact(progress=True)
    print(f"Compacted {moved:,} event{'' if moved == 1 else 's'}.")


app.command()(labels.rename)
app.command()(labels.tag)
app.command()(labels.edit)


app.command()(exports.export)


@app.command()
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


app.command()(verify.verify)
app.command()(disk.du)
app.command()(disk.rm)


@app.command()
def undelete(
    run: RunArgument,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete the run that has the id now.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Bring back a run that was deleted or overwritten."""
    runstore.open(store).undelete(run, replace=replace)
    print(f"Run {run} is back.")


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    store: StoreOption = None,
) -> None:
    """Remove deleted runs for good, and every blob that nothing needs."""
    from rich.filesize import decimal

    with progress.bar("Collecting", None, True):
        found = runstore.open(store).gc(dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    print(f"{verb} {found.files:,} file{'' if found.files == 1 else 's'}, {decimal(found.bytes)}.")
    if found.runs:
        print(f"Deleted or overwritten runs: {', '.join(found.runs)}")


@app.command()
def demo(store: StoreOption = None) -> None:
    """Train a small sweep, kill one run, resume it, and query the results."""
    from runstore.demo import run_demo

    run_demo(store)
