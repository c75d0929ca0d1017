"""The arguments that several subcommands take."""

from typing import Annotated

import typer

from runstore.cli.tables import Format

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
FolderArgument = Annotated[str, typer.Argument(metavar="DIR", help="Where to write.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="DIR", help="The store. [default: $RUNSTORE_DIR, else ./runstore-data]"
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", help="csv and json are never cut.")]
