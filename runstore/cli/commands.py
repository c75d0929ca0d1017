"""The subcommands."""

import sys
from typing import Annotated

import typer

import runstore
from runstore.cli.tables import Format, print_table

app = typer.Typer(
    help="Look at recorded machine-learning runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="DIR", help="The store. [default: $RUNSTORE_DIR, else ./runstore-data]"
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", help="csv and json are never cut.")]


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


@app.command()
def ls(store: StoreOption = None, form: FormatOption = Format.table) -> None:
    """List the runs. csv and json have every column, and the config."""
    opened = runstore.open(store)
    if form is not Format.table:
        print_table(opened.runs(), form)
        return
    query = """
        select run_id, project, name, status, step, attempts, started_at
        from runs order by started_at, run_id
    """
    print_table(opened.sql(query), form)


@app.command()
def show(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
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
    moved = runstore.open(store).compact()
    print(f"Compacted {moved:,} event{'' if moved == 1 else 's'}.")


@app.command()
def demo(store: StoreOption = None) -> None:
    """Train a small sweep, kill one run, resume it, and query the results."""
    from runstore.demo import run_demo

    run_demo(store)
