"""`runstore sql` and `views`."""

import json
import sys
from typing import Annotated

import typer

import runstore
from runstore.cli.options import FolderArgument, FormatOption, StoreOption
from runstore.cli.tables import Format, print_table


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL; - reads stdin.")],
    store: StoreOption = None,
    form: FormatOption = Format.table,
    params: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object for $name, or a list for ?.")
    ] = None,
) -> None:
    """Run a query. "show tables" lists the views."""
    try:
        values = None if params is None else json.loads(params)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"--params is not JSON: {error}") from None
    print_table(runstore.open(store).sql(sys.stdin.read() if query == "-" else query, values), form)


def views(folder: FolderArgument, store: StoreOption = None) -> None:
    """Write the views, as they are now, for DuckDB without runstore."""
    print(f"Wrote {runstore.open(store).write_views(folder)}. Open it with duckdb -init.")
